//! Small processes that keep a right which the main process gives up.

use std::ffi::CStr;
use std::io;
use std::os::fd::{BorrowedFd, RawFd};

use nix::sys::prctl;
use nix::sys::signal::SigSet;
use nix::unistd::{ForkResult, chdir, setsid};

use crate::descriptors::{close_all_but, open_null, release_standard_streams};
use crate::error::{Context, Result};
use crate::process::{exit_now, fork_alone};
use crate::{Keep, Pid, Profile, drop_capabilities, landlock, restrict};

/// Runs `body` in a child process called `name`, under `profile`. The caller must have one thread.
///
/// The child keeps only `descriptors`, the capabilities in `keep` and, where the kernel has
/// Landlock, the files that its profile needs. It exits with the status
/// that `body` returns, which it should do once its parent has gone. If it cannot be confined,
/// it exits with status 1 without running `body`.
///
/// # Safety
///
/// `body` must neither use nor drop any other descriptor that is open now, a log's included.
pub unsafe fn fork_helper(
    name: &CStr,
    profile: Profile,
    keep: Keep,
    descriptors: &[RawFd],
    body: impl FnOnce() -> u8,
) -> Result<Pid> {
    if let ForkResult::Parent { child } = fork_alone().context("cannot start a helper")? {
        return Ok(Pid(child.as_raw()));
    }
    // SAFETY: these stay open until `body` runs.
    let kept = Vec::from_iter(
        descriptors
            .iter()
            .map(|fd| unsafe { BorrowedFd::borrow_raw(*fd) }),
    );
    // SAFETY: the caller vouches for `body`, and this function never returns in the child.
    let confined = (unsafe { leave_parent(name, descriptors) }.context("cannot detach the helper"))
        .and_then(|()| landlock::isolate(profile.files(), &kept).context("cannot apply Landlock"))
        .and_then(|()| drop_capabilities(keep))
        .and_then(|()| restrict(profile));
    exit_now(confined.map_or(1, |()| body().into()))
}

/// Gives a new child its name, and lets go of the terminal and of all but `descriptors`.
///
/// # Safety
///
/// Nothing may use or drop another descriptor afterwards.
pub(crate) unsafe fn leave_parent(name: &CStr, descriptors: &[RawFd]) -> io::Result<()> {
    prctl::set_name(name)?;
    // What the terminal sends is for the parent to act on.
    setsid()?;
    SigSet::empty().thread_set_mask()?;
    // SAFETY: the caller vouches for it.
    unsafe { close_all_but(descriptors) }?;
    release_standard_streams(&open_null()?)?;
    Ok(chdir("/")?)
}
