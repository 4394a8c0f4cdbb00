//! How processes that share a log keep out of each other's way.
//!
//! The locks are advisory, and each is on one byte, whatever the file holds there. On a file
//! system without locks, every attempt succeeds.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc::{self, F_RDLCK, F_UNLCK, F_WRLCK, c_int};

/// The kernel cannot wait for a lock with a timeout.
const RETRY_INTERVAL: Duration = Duration::from_millis(1);
/// Far longer than [`Claim::remove_if_unused`] takes.
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
enum Byte {
    /// Exclusive, while the file is being changed.
    Writing,
    /// Shared, for as long as the file is open.
    InUse,
}

fn set(file: &File, byte: Byte, kind: c_int, timeout: Duration) -> io::Result<()> {
    let lock = libc::flock {
        l_type: kind as _,
        l_whence: libc::SEEK_SET as _,
        l_start: byte as _,
        l_len: 1,
        l_pid: 0,
    };
    let deadline = Instant::now() + timeout;
    while let Err(Errno::EAGAIN) = fcntl(file, FcntlArg::F_OFD_SETLK(&lock)) {
        if Instant::now() >= deadline {
            return Err(ErrorKind::WouldBlock.into());
        }
        thread::sleep(RETRY_INTERVAL);
    }
    Ok(())
}

/// Runs `change` while no other process changes `file`.
pub(super) fn exclusively(
    file: &File,
    timeout: Duration,
    change: impl FnOnce() -> io::Result<()>,
) -> io::Result<()> {
    set(file, Byte::Writing, F_WRLCK, timeout)?;
    let outcome = change();
    set(file, Byte::Writing, F_UNLCK, Duration::ZERO).and(outcome)
}

pub(super) fn mark_in_use(file: &File) {
    // If a stranger holds the lock, then nobody can claim the file either.
    let _ = set(file, Byte::InUse, F_RDLCK, REMOVAL_TIMEOUT);
}

/// Lets the process that created a log take that back.
#[derive(Debug)]
pub struct Claim(File);

impl Claim {
    pub(super) fn new(file: &File) -> Option<Self> {
        file.try_clone().ok().map(Self)
    }

    /// Removes the log at `path`, unless it has lines or another process has opened it.
    pub fn remove_if_unused(&self, path: &Path) -> io::Result<()> {
        set(&self.0, Byte::InUse, F_WRLCK, Duration::ZERO)?;
        match self.0.metadata()?.len() {
            0 => fs::remove_file(path),
            _ => Ok(()),
        }
    }
}
