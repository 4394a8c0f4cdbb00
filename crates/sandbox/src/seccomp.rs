//! Installing a list of allowed system calls.

use std::io;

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
    seccompiler::apply_filter_all_threads(&bpf::compile(profile).context(step)?)
        .map_err(|error| match error {
            seccompiler::Error::Prctl(cause) | seccompiler::Error::Seccomp(cause) => cause,
            other => io::Error::other(other),
        })
        .policed_context(step)
        .map_err(|error| error.advise(&[libc::EINVAL], "The kernel needs CONFIG_SECCOMP_FILTER"))
}
