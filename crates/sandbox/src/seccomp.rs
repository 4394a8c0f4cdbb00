//! Installing a list of allowed system calls.

use std::io;

use libc::{c_long, c_ulong, sock_filter};
use nix::errno::Errno;
use nix::sys::prctl;

use crate::error::{Context, Policed, Result};
use crate::{Profile, bpf};

/// Allows every thread only the system calls of `profile`; any other ends the process.
///
/// A few that a C library may try on its own, such as opening a file, fail with `EACCES` instead.
/// The process also becomes unable to gain privileges, to dump core, and to be
/// traced by its user's other processes.
pub fn restrict(profile: Profile) -> Result<()> {
    prctl::set_dumpable(false).context("cannot forbid tracing")?;
    let step = "cannot install the seccomp filter";
    let filter = bpf::compile(profile).context(step)?;
    let install_for_all_threads = || -> io::Result<()> {
        prctl::set_no_new_privs()?;
        match install(&filter, libc::SECCOMP_FILTER_FLAG_TSYNC)? {
            0 => Ok(()),
            thread => Err(io::Error::other(format!("thread {thread} has another"))),
        }
    };
    install_for_all_threads()
        .policed_context(step)
        .map_err(|error| error.advise(&[libc::EINVAL], "The kernel needs CONFIG_SECCOMP_FILTER"))
}

/// What the result means depends on `flags`: see `seccomp(2)`.
pub(crate) fn install(filter: &[sock_filter], flags: c_ulong) -> nix::Result<c_long> {
    let program = libc::sock_fprog {
        len: filter.len() as u16,
        filter: filter.as_ptr().cast_mut(),
    };
    let mode = libc::SECCOMP_SET_MODE_FILTER;
    // SAFETY: the kernel only reads the program, which outlives the call.
    Errno::result(unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &program) })
}
