//! Making mounts permanent for a process that has `CAP_SYS_ADMIN` over them.
//!
//! The kernel locks every mount when it copies a mount namespace for another user namespace. So
//! ours is copied there and back, and the original ends when we leave it.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use nix::errno::Errno;
use nix::sched::{CloneFlags, setns, unshare};
use nix::unistd::{fchdir, geteuid};

use crate::error::{Policed, Result};
use crate::mounts::open_path;
use crate::process::in_child;

pub(super) fn lock_mounts(own_user: bool) -> Result<()> {
    // Such a command has no capability, except in a copy that is locked anyway.
    if !own_user && !geteuid().is_root() {
        return Ok(());
    }
    copy_there_and_back().policed_context("cannot lock the command's mounts")
}

fn copy_there_and_back() -> io::Result<()> {
    // The child shares our descriptors, and replaces these two.
    let (namespace, directory) = (open_path("/")?, open_path("/")?);
    let flags = CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_FILES;
    in_child(flags, || {
        replace(&namespace, File::open("/proc/self/ns/mnt")?.into())?;
        // Unlike ".", this takes no right to search the directory.
        replace(&directory, open_path("/proc/self/cwd/")?)
    })?;
    setns(&namespace, CloneFlags::CLONE_NEWNS)?;
    match fchdir(&directory) {
        // Root has started us in a directory that is closed to the command's user.
        Ok(()) | Err(Errno::EACCES) => Ok(unshare(CloneFlags::CLONE_NEWNS)?),
        Err(error) => Err(error.into()),
    }
}

fn replace(old: &OwnedFd, new: OwnedFd) -> io::Result<()> {
    // SAFETY: the descriptor stays open throughout.
    Errno::result(unsafe { libc::dup3(new.as_raw_fd(), old.as_raw_fd(), libc::O_CLOEXEC) })?;
    Ok(())
}
