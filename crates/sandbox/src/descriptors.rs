//! The descriptor table: what was inherited, and how far it can grow.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::error::{Context, Result};

const FIRST_AFTER_STANDARD: RawFd = 3;

/// Closes every descriptor but the standard streams and `keep`, which is returned.
/// Those in `spare` stay open too, for the caller to take.
///
/// If `keep` is a standard stream it is moved, so that neither logging nor daemonising can
/// touch it.
///
/// # Safety
///
/// Nothing in the program may own `keep`, or a descriptor that this closes. That holds if it
/// is called once, before the program opens anything.
pub unsafe fn close_descriptors(keep: Option<RawFd>, spare: &[RawFd]) -> Result<Option<OwnedFd>> {
    // SAFETY: the caller vouches for it.
    unsafe { close_all_but(&[keep.as_slice(), spare].concat()) }
        .context("cannot close inherited descriptors")?;
    // SAFETY: the caller vouches that nothing else owns it.
    keep.map(|fd| unsafe { adopt(fd) }.context(format!("cannot use descriptor {fd}")))
        .transpose()
}

/// # Safety
///
/// Nothing else may own `fd`, unless it is a standard stream.
unsafe fn adopt(fd: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: this only sets a flag, and fails if the descriptor is not open.
    Errno::result(unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) })?;
    if fd >= FIRST_AFTER_STANDARD {
        // SAFETY: it is open, and by this function's contract ours alone.
        return Ok(unsafe { OwnedFd::from_raw_fd(fd) });
    }
    // SAFETY: it is open, and a standard stream is never closed.
    let moved = unsafe { BorrowedFd::borrow_raw(fd) }.try_clone_to_owned()?;
    redirect(fd, &open_null()?)?;
    Ok(moved)
}

/// Closes every descriptor but the standard streams and those in `keep`.
///
/// # Safety
///
/// Whoever owned them must never use or drop them again.
pub(crate) unsafe fn close_all_but(keep: &[RawFd]) -> io::Result<()> {
    let close_range = |first: RawFd, last: RawFd| {
        // SAFETY: by this function's contract, nothing uses these descriptors again.
        first > last || unsafe { libc::syscall(libc::SYS_close_range, first, last, 0) } == 0
    };
    let mut kept: Vec<_> = (0..FIRST_AFTER_STANDARD)
        .chain(keep.iter().copied())
        .collect();
    kept.push(RawFd::MAX);
    kept.sort_unstable();
    let close_between = |pair: &[RawFd]| close_range(pair[0].saturating_add(1), pair[1] - 1);
    if kept.windows(2).all(close_between) {
        return Ok(());
    }
    // Linux before 5.9.
    let entries = fs::read_dir("/proc/self/fd")?;
    let number = |entry: io::Result<fs::DirEntry>| entry.ok()?.file_name().to_str()?.parse().ok();
    for fd in entries.filter_map(number).collect::<Vec<RawFd>>() {
        if fd >= FIRST_AFTER_STANDARD && !keep.contains(&fd) {
            // SAFETY: as above.
            unsafe { libc::close(fd) };
        }
    }
    Ok(())
}

pub(crate) fn open_null() -> io::Result<File> {
    File::options().read(true).write(true).open("/dev/null")
}

/// Lets go of the caller's terminal or pipes.
pub(crate) fn release_standard_streams(null: &File) -> io::Result<()> {
    (0..FIRST_AFTER_STANDARD).try_for_each(|stream| redirect(stream, null))
}

fn redirect(stream: RawFd, to: &File) -> io::Result<()> {
    // SAFETY: the standard stream stays open throughout.
    Errno::result(unsafe { libc::dup3(to.as_raw_fd(), stream, 0) })?;
    Ok(())
}

/// Raises the limit on open descriptors as far as it goes: each flow takes one.
pub fn raise_descriptor_limit() -> Result<()> {
    getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, most)| setrlimit(Resource::RLIMIT_NOFILE, most, most))
        .context("cannot raise the limit on open descriptors")
}

/// Makes room for `count` descriptors now, or as many as are allowed.
///
/// Once a process has two threads, the kernel stops it for an RCU grace period,
/// tens of milliseconds, whenever its descriptor table has to grow.
pub fn reserve_descriptors(count: u16) {
    let allowed = getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(now, _)| now);
    let last = allowed.min(count.into()) as RawFd - 1;
    if let Ok(copy) = fcntl(io::stderr().as_fd(), FcntlArg::F_DUPFD_CLOEXEC(last)) {
        // SAFETY: the descriptor is new, and ours alone.
        drop(unsafe { OwnedFd::from_raw_fd(copy) });
    }
}
