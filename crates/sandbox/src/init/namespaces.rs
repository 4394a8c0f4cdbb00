//! Making a command's namespaces, and making them habitable.

use std::ffi::OsStr;
use std::os::fd::RawFd;
use std::os::unix::process::CommandExt;
use std::{fs, io, process};

use nix::errno::Errno;
use nix::mount::{MsFlags, mount};
use nix::sched::CloneFlags;
use nix::unistd::{getegid, geteuid, sethostname};

use super::LaunchOptions;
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
pub(crate) unsafe fn fork_into_namespaces(
    own_user: bool,
    options: LaunchOptions,
    keep: &[RawFd],
) -> Result<Option<Pid>> {
    let mut flags = CloneFlags::CLONE_NEWNET
        | CloneFlags::CLONE_NEWNS
        | CloneFlags::CLONE_NEWIPC
        | CloneFlags::CLONE_NEWUTS;
    flags.set(CloneFlags::CLONE_NEWUSER, own_user);
    flags.set(CloneFlags::CLONE_NEWPID, !options.no_pidns);
    let child = fork_into(flags).policed_context("cannot create namespaces for the command")?;
    match child {
        Some(pid) if own_user => {
            map_ids(pid, options.keep_id)
                .policed_context("cannot map our user into the new user namespace")?;
        }
        Some(_) => {}
        // What root opened for us is not for a process that its new user can trace.
        // SAFETY: the caller vouches for it.
        None => unsafe { close_all_but(keep) }.unwrap_or_else(|_| exit_now(1)),
    }
    Ok(child)
}

fn map_ids(pid: Pid, keep_id: bool) -> io::Result<()> {
    let Identity { uid, gid } = Identity::current();
    let map = |id: u32| format!("{} {id} 1", if keep_id { id } else { 0 });
    fs::write(format!("/proc/{pid}/uid_map"), map(uid.into()))?;
    fs::write(format!("/proc/{pid}/setgroups"), "deny")?;
    fs::write(format!("/proc/{pid}/gid_map"), map(gid.into()))
}

/// Containers often forbid some of these steps, and most commands do without them.
pub(crate) fn prepare(hostname: &OsStr, options: LaunchOptions, report: fn(&Error)) {
    let set = |name: &str, value: &str| fs::write(format!("/proc/sys/net/ipv4/{name}"), value);
    let group = if options.keep_id { getegid().into() } else { 0 };
    let steps = [
        (!options.no_pidns).then(mount_proc),
        Some(sethostname(hostname).context("cannot set the host name")),
        Some(set("ping_group_range", &format!("{group} {group}")).context("cannot allow ping")),
        (options.keep_id)
            .then(|| set("ip_unprivileged_port_start", "0").context("cannot allow low ports")),
    ];
    let failures = steps.into_iter().flatten().filter_map(Result::err);
    failures.for_each(|failure| report(&failure));
}

/// Makes the next program start without capabilities, as it does for any user but root.
pub(crate) fn forgo_capabilities() -> Result<()> {
    if !geteuid().is_root() {
        return Ok(());
    }
    let bits = (libc::SECBIT_NOROOT | libc::SECBIT_NOROOT_LOCKED) as libc::c_ulong;
    // SAFETY: this takes no pointer.
    Errno::result(unsafe { libc::prctl(libc::PR_SET_SECUREBITS, bits) })
        .map(drop)
        .context("cannot take root's capabilities from the command")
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
