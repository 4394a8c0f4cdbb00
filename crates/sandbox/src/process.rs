//! The life of a process: forking, daemonising, ending, and collecting children.

use std::fs::{self, File};
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::ExitStatusExt;
use std::panic::{self, PanicHookInfo};
use std::process::ExitStatus;
use std::ptr;

use nix::errno::Errno;
use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::{SigHandler, Signal, signal};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork, setsid};

use crate::Pid;
use crate::descriptors::{open_null, release_standard_streams};
use crate::error::{Context, Result};

/// The status of any Rust program that has panicked.
const PANICKED: i32 = 101;

/// Which of the two processes [`daemonise`](crate::Sandbox::daemonise) has returned in.
#[derive(Debug)]
pub enum Role {
    /// The process that the caller started.
    Launcher(Launcher),
    /// The new process.
    Daemon(Daemon),
}

pub(crate) fn fork_daemon() -> Result<Role> {
    let start = || -> io::Result<Role> {
        let (listening, telling) = io::pipe()?;
        Ok(match fork_alone()? {
            ForkResult::Parent { child } => Role::Launcher(Launcher { child, listening }),
            ForkResult::Child => {
                setsid()?;
                let null = open_null()?;
                Role::Daemon(Daemon { telling, null })
            }
        })
    };
    start().context("cannot start the daemon")
}

/// Waits for the daemon.
#[derive(Debug)]
pub struct Launcher {
    child: nix::unistd::Pid,
    listening: PipeReader,
}

impl Launcher {
    /// The daemon's PID once it is ready, or `None` if it gave up and exited.
    pub fn wait(mut self) -> Result<Option<Pid>> {
        if self.listening.read_exact(&mut [0]).is_ok() {
            return Ok(Some(Pid(self.child.as_raw())));
        }
        match waitpid(self.child, None) {
            Ok(WaitStatus::Signaled(_, signal, _)) => {
                Err(io::Error::other(format!("it was killed by {signal}")))
                    .context("cannot start the daemon")
            }
            _ => Ok(None),
        }
    }
}

/// A daemon that its launcher still waits for.
#[derive(Debug)]
pub struct Daemon {
    telling: PipeWriter,
    null: File,
}

impl Daemon {
    /// Releases the standard streams, and the launcher. Fails if that has gone.
    pub fn ready(mut self) -> Result<()> {
        release_standard_streams(&self.null)
            .and_then(|()| self.telling.write_all(&[0]))
            .context("cannot report readiness")
    }
}

/// Makes a panic end the process with status 101, once `report` has been told of it.
///
/// Aborting takes system calls that no [`Profile`](crate::Profile) allows, so the caller would
/// see only SIGSYS.
pub fn exit_on_panic(report: fn(&PanicHookInfo<'_>)) {
    panic::set_hook(Box::new(move |panic| {
        report(panic);
        exit_now(PANICKED)
    }));
}

/// Ends the process without running destructors, which in a forked child are the parent's.
pub(crate) fn exit_now(status: i32) -> ! {
    // SAFETY: this only ends the process.
    unsafe { libc::_exit(status) }
}

pub(crate) fn fork_alone() -> nix::Result<ForkResult> {
    ensure_one_thread()?;
    // SAFETY: there is no other thread, so the child inherits no held lock.
    unsafe { fork() }
}

/// Like `fork`, with `clone` flags. The child gets `None`.
pub(crate) fn fork_into(flags: CloneFlags) -> nix::Result<Option<Pid>> {
    ensure_one_thread()?;
    // An inherited "ignore" would discard the child's exit status.
    // SAFETY: the default action runs no code of ours.
    unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
    let flags = (flags.bits() | libc::SIGCHLD) as libc::c_ulong;
    // s390x takes the stack first.
    let [first, second] = match cfg!(target_arch = "s390x") {
        true => [0, flags],
        false => [flags, 0],
    };
    // SAFETY: without a new stack this is a fork, and there is no other thread
    // whose locks the child could inherit.
    let pid = Errno::result(unsafe { libc::syscall(libc::SYS_clone, first, second, 0, 0, 0) })?;
    Ok((pid != 0).then_some(Pid(pid as libc::pid_t)))
}

/// Runs `job` in a child made with `flags`, and waits for it. Only its `errno` comes back.
pub(crate) fn in_child(flags: CloneFlags, job: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    let Some(child) = fork_into(flags)? else {
        exit_now(job().map_or_else(|error| error.raw_os_error().unwrap_or(libc::EIO), |()| 0))
    };
    match waitpid(nix::unistd::Pid::from_raw(child.0), None)? {
        WaitStatus::Exited(_, 0) => Ok(()),
        WaitStatus::Exited(_, code) => Err(io::Error::from_raw_os_error(code)),
        _ => Err(Errno::EINTR.into()),
    }
}

pub(crate) fn ensure_one_thread() -> nix::Result<()> {
    // This changes nothing, and is invalid exactly when there is another thread.
    let is_alone = match unshare(CloneFlags::CLONE_THREAD) {
        Ok(()) => true,
        Err(Errno::EINVAL) => false,
        // A security policy forbids the question.
        Err(denial) => fs::read_dir("/proc/self/task").map_err(|_| denial)?.count() == 1,
    };
    is_alone.then_some(()).ok_or(Errno::EDEADLK)
}

/// Whether the process ignores `signal`, as it does with SIGHUP under `nohup`.
pub fn is_ignored(signal: Signal) -> bool {
    // SAFETY: all zeros is a valid `sigaction`.
    let mut action: libc::sigaction = unsafe { std::mem::zeroed() };
    // SAFETY: without a new action, this only writes the present one.
    let is_known = unsafe { libc::sigaction(signal as i32, ptr::null(), &mut action) } == 0;
    is_known && action.sa_sigaction == libc::SIG_IGN
}

/// A child that has ended, if there is one. Unlike nix, this knows real-time signals.
pub fn reap() -> Option<(Pid, ExitStatus)> {
    let mut status = 0;
    // SAFETY: the status is writable.
    let pid = unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) };
    (pid > 0).then(|| (Pid(pid), ExitStatus::from_raw(status)))
}

/// A descriptor that becomes readable when the process ends. Needs Linux 5.3.
pub fn open_process(pid: Pid) -> io::Result<OwnedFd> {
    // SAFETY: this takes no pointers.
    let fd = Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_open, pid.0, 0) })?;
    // SAFETY: the descriptor is new, and ours alone.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as RawFd) })
}
