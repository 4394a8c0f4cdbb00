//! Our other processes: the daemon, and helpers.

use std::ffi::CStr;
use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use nix::errno::Errno;
use nix::sched::{CloneFlags, unshare};
use nix::sys::prctl;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, chdir, fork, setsid};

use crate::Pid;
use crate::descriptors::{close_all_but, open_null, release_standard_streams};
use crate::error::{Result, Step};
use crate::{Keep, Profile, drop_capabilities, restrict};

/// Which of the two processes [`daemonise`] has returned in.
#[derive(Debug)]
pub enum Role {
    /// The process that the caller started.
    Launcher(Launcher),
    /// The new process.
    Daemon(Daemon),
}

/// Forks a daemon, the first process of a new PID namespace.
///
/// It shares the standard streams, so that it can report a failure, until it is ready.
pub fn daemonise() -> Result<Role> {
    unshare(CloneFlags::CLONE_NEWPID).policed_step("create a PID namespace")?;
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
    start().step("start the daemon")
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
                Err(io::Error::other(format!("it was killed by {signal}"))).step("start the daemon")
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
            .step("report readiness")
    }
}

/// Runs `body` in a child process called `name`, without capabilities and under `profile`.
///
/// `channel` is the only descriptor that the child keeps: `body` must use no
/// other that is open now, a log's included. It should return when the channel
/// closes. If the child cannot be confined, it exits without running `body`.
pub fn start_helper<C: AsFd>(
    name: &CStr,
    profile: Profile,
    channel: C,
    body: impl FnOnce(C),
) -> Result<()> {
    if fork_alone().step("start a helper")?.is_parent() {
        return Ok(());
    }
    let leave_parent = || -> io::Result<()> {
        prctl::set_name(name)?;
        close_all_but(Some(channel.as_fd().as_raw_fd()))?;
        release_standard_streams(&open_null()?)?;
        Ok(chdir("/")?)
    };
    let confined = (leave_parent().step("detach the helper"))
        .and_then(|()| drop_capabilities(Keep::Nothing))
        .and_then(|()| restrict(profile));
    end_child(confined.map(|()| body(channel)).is_err().into())
}

/// Ends a forked child without running the destructors of what its parent owns.
pub(crate) fn end_child(status: i32) -> ! {
    // SAFETY: this only ends the process.
    unsafe { libc::_exit(status) }
}

fn fork_alone() -> nix::Result<ForkResult> {
    ensure_one_thread()?;
    // SAFETY: there is no other thread, so the child inherits no held lock.
    unsafe { fork() }
}

pub(crate) fn ensure_one_thread() -> nix::Result<()> {
    // This changes nothing, and is invalid exactly when there is another thread.
    match unshare(CloneFlags::CLONE_THREAD) {
        Err(Errno::EINVAL) => Err(Errno::EDEADLK),
        _ => Ok(()),
    }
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
