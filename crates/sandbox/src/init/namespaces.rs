//! Making a command's namespaces, and making them habitable.

use std::ffi::OsStr;
use std::os::fd::RawFd;
use std::os::unix::process::CommandExt;
use std::{fs, io, process};

use nix::mount::{MsFlags, mount};
use nix::sched::CloneFlags;
use nix::unistd::sethostname;

use crate::descriptors::close_all_but;
use crate::error::{Context, Error, Policed, Result};
use crate::process::{exit_now, fork_into};
use crate::root::{NONE, stop_propagation};
use crate::{Identity, Pid};

/// Like `fork`, with new namespaces for the child, in which it returns `None`.
///
/// # Safety
///
/// The child must neither use nor drop any descriptor but the standard streams and `keep`.
pub(crate) unsafe fn fork_into_namespaces(own_user: bool, keep: &[RawFd]) -> Result<Option<Pid>> {
    let mut flags = CloneFlags::CLONE_NEWPID
        | CloneFlags::CLONE_NEWNET
        | CloneFlags::CLONE_NEWNS
        | CloneFlags::CLONE_NEWIPC
        | CloneFlags::CLONE_NEWUTS;
    flags.set(CloneFlags::CLONE_NEWUSER, own_user);
    let child = fork_into(flags).policed_context("cannot create namespaces for the command")?;
    match child {
        Some(pid) if own_user => {
            map_to_root(pid)
                .policed_context("cannot map our user to root in the new user namespace")?;
        }
        Some(_) => {}
        // What root opened for us is not for a process that its new user can trace.
        // SAFETY: the caller vouches for it.
        None => unsafe { close_all_but(keep) }.unwrap_or_else(|_| exit_now(1)),
    }
    Ok(child)
}

fn map_to_root(pid: Pid) -> io::Result<()> {
    let Identity { uid, gid } = Identity::current();
    fs::write(format!("/proc/{pid}/uid_map"), format!("0 {uid} 1"))?;
    fs::write(format!("/proc/{pid}/setgroups"), "deny")?;
    fs::write(format!("/proc/{pid}/gid_map"), format!("0 {gid} 1"))
}

/// Containers often forbid some of these steps, and most commands do without them.
pub(crate) fn prepare(hostname: &OsStr, report: fn(&Error)) {
    let steps = [
        mount_proc(),
        sethostname(hostname).context("cannot set the host name"),
        fs::write("/proc/sys/net/ipv4/ping_group_range", "0 0").context("cannot allow ping"),
    ];
    let failures = steps.iter().filter_map(|done| done.as_ref().err());
    failures.for_each(report);
}

fn mount_proc() -> Result<()> {
    stop_propagation(MsFlags::MS_SLAVE)?;
    let flags = MsFlags::MS_NODEV | MsFlags::MS_NOEXEC | MsFlags::MS_NOSUID;
    mount(Some("proc"), "/proc", Some("proc"), flags, NONE).context("cannot mount a fresh /proc")
}

/// Becomes `program`, or else exits with status 1.
pub(crate) fn exec(mut program: process::Command, report: fn(&Error)) -> ! {
    let step = format!("cannot run {:?}", program.get_program());
    let _ = Err::<(), _>(program.exec())
        .context(step)
        .inspect_err(report);
    exit_now(1)
}
