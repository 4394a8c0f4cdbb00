//! The two levels of the sandbox, and falling from the first to the second.

use std::{fmt, io};

use nix::errno::Errno;
use nix::mount::MsFlags;
use nix::sched::{CloneFlags, unshare};
use nix::unistd::pivot_root;

use crate::error::{Context, Error, Policed, Result};
use crate::landlock::{self, Files};
use crate::namespaces::{become_namespace_admin, detach};
use crate::process::{Role, ensure_one_thread, fork_daemon};
use crate::root::{empty_root, stop_propagation};

/// How a process is kept from the rest of the system. Both come with seccomp and no capabilities.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    /// Its own namespaces, with an empty file system.
    Namespaces,
    /// Landlock: no files, and no signals or abstract sockets outside. Needs Linux 6.12.
    Landlock,
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Namespaces => "namespaces",
            Self::Landlock => "landlock",
        })
    }
}

/// The steps of start-up that need namespaces, in their order.
///
/// Policies refuse different steps: a container's filter the first, AppArmor only the mounts. So
/// each is tried, and the first that is refused selects [`Level::Landlock`] and skips the others.
#[derive(Debug)]
pub struct Sandbox {
    minimum: Level,
    chroot_fallback: bool,
    refusal: Option<Error>,
}

impl Sandbox {
    /// With `chroot_fallback`, the old mounts may stay in place, out of sight, on a system where
    /// they cannot be removed.
    pub fn new(minimum: Level, chroot_fallback: bool) -> Self {
        Self {
            minimum,
            chroot_fallback,
            refusal: None,
        }
    }

    /// The level, which is final after [`detach`](Self::detach).
    pub fn level(&self) -> Level {
        match self.refusal {
            None => Level::Namespaces,
            Some(_) => Level::Landlock,
        }
    }

    /// Why the level is [`Level::Landlock`].
    pub fn refusal(&self) -> Option<&Error> {
        self.refusal.as_ref()
    }

    /// Gets the right to make namespaces, by making a user namespace if need be.
    pub fn become_namespace_admin(&mut self) -> Result<()> {
        self.attempt(become_namespace_admin)
    }

    /// Forks a daemon, the first process of a new PID namespace.
    ///
    /// It shares the standard streams, so that it can report a failure, until it is ready.
    pub fn daemonise(&mut self) -> Result<Role> {
        self.attempt(|| {
            unshare(CloneFlags::CLONE_NEWPID).policed_context("cannot create a PID namespace")
        })?;
        fork_daemon()
    }

    /// Leaves the caller's mount, IPC and UTS namespaces. Threads started earlier stay behind.
    pub fn detach(&mut self) -> Result<()> {
        self.attempt(detach)?;
        if self.minimum == Level::Namespaces {
            return Ok(());
        }
        // Learn now whether `remove_files` would be refused.
        self.attempt(|| stop_propagation(MsFlags::MS_PRIVATE))?;
        match pivot_root("", "") {
            Err(refusal @ (Errno::EPERM | Errno::ENOSYS)) if !self.chroot_fallback => {
                self.attempt(|| Err(refusal).policed_context("cannot change the root"))
            }
            _ => Ok(()),
        }
    }

    /// Gives up the file system. Under Landlock, the caller must have one thread.
    pub fn remove_files(&self) -> Result<()> {
        match self.level() {
            Level::Namespaces => empty_root(self.chroot_fallback),
            Level::Landlock => (ensure_one_thread().map_err(io::Error::from))
                .and_then(|()| landlock::isolate(Files::None, &[]))
                .context("cannot give up the file system with Landlock"),
        }
    }

    fn attempt(&mut self, step: impl FnOnce() -> Result<()>) -> Result<()> {
        if self.refusal.is_some() {
            return Ok(());
        }
        match step() {
            Ok(()) => {}
            Err(refusal) if self.minimum == Level::Namespaces => return Err(refusal),
            Err(refusal) if landlock::has_scopes() => self.refusal = Some(refusal),
            Err(refusal) => {
                let what = "there is no sandbox, since Landlock needs Linux 6.12 with that \
                            module enabled, and namespaces are refused";
                return Err(Error::new(what, refusal));
            }
        }
        Ok(())
    }
}
