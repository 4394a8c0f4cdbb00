//! The kernel's interface for supervising system calls: see `seccomp_unotify(2)`.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::{io, mem};

use libc::c_long;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::unistd::Pid;

use super::calls;
use crate::{bpf, seccomp};

nix::ioctl_readwrite!(receive, b'!', 0, libc::seccomp_notif);
nix::ioctl_readwrite!(send, b'!', 1, libc::seccomp_notif_resp);
nix::ioctl_write_ptr!(check_id, b'!', 2, u64);
nix::ioctl_write_int_bad!(
    set_flags,
    nix::request_code_write!(b'!', 4, size_of::<u64>())
);

/// Switches between caller and supervisor on one processor, which is much quicker.
const SYNC_WAKE_UP: libc::c_int = 1;

pub(super) struct Listener(OwnedFd);

/// A call that waits for its [`Reply`].
pub(super) struct Request {
    id: u64,
    pub(super) thread: Pid,
    pub(super) number: c_long,
    pub(super) arguments: [u64; 6],
}

#[derive(Clone, Copy)]
pub(super) enum Reply {
    /// The kernel runs the call, as it would have without us.
    Continue,
    Done,
    Failed(Errno),
}

impl Listener {
    /// Filters the calling thread.
    pub(super) fn install() -> io::Result<Self> {
        let filter = bpf::compile_supervised(calls::supervised())?;
        // A call that a signal had interrupted would be made twice.
        let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER
            | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV
            | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
        let fd = seccomp::install(&filter, flags)?;
        // SAFETY: the descriptor is new, and ours alone.
        let listener = unsafe { OwnedFd::from_raw_fd(fd as RawFd) };
        // SAFETY: this takes no pointer.
        unsafe { set_flags(listener.as_raw_fd(), SYNC_WAKE_UP) }?;
        Ok(Self(listener))
    }

    /// Waits for a call. `None` once no process has the filter.
    pub(super) fn next(&self) -> io::Result<Option<Request>> {
        loop {
            let mut fds = [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)];
            match poll(&mut fds, PollTimeout::NONE) {
                Err(Errno::EINTR) => continue,
                outcome => outcome?,
            };
            if fds[0].revents() == Some(PollFlags::POLLHUP) {
                return Ok(None);
            }
            // SAFETY: all zeros is a valid notification, and the kernel insists on it.
            let mut notification: libc::seccomp_notif = unsafe { mem::zeroed() };
            // SAFETY: the notification is writable.
            match unsafe { receive(self.0.as_raw_fd(), &mut notification) } {
                // The caller was interrupted meanwhile.
                Err(Errno::ENOENT | Errno::EINTR) => continue,
                outcome => outcome?,
            };
            return Ok(Some(Request {
                id: notification.id,
                thread: Pid::from_raw(notification.pid.cast_signed()),
                number: notification.data.nr as c_long,
                arguments: notification.data.args,
            }));
        }
    }

    pub(super) fn ensure_waiting(&self, request: &Request) -> nix::Result<()> {
        // SAFETY: the number is readable.
        unsafe { check_id(self.0.as_raw_fd(), &request.id) }.map(drop)
    }

    pub(super) fn reply(&self, request: &Request, reply: Reply) {
        let (error, flags) = match reply {
            Reply::Continue => (0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
            Reply::Done => (0, 0),
            Reply::Failed(error) => (-(error as i32), 0),
        };
        let mut response = libc::seccomp_notif_resp {
            id: request.id,
            val: 0,
            error,
            flags,
        };
        // SAFETY: the response is writable. This fails only if the caller was killed.
        let _ = unsafe { send(self.0.as_raw_fd(), &mut response) };
    }
}

impl From<OwnedFd> for Listener {
    fn from(fd: OwnedFd) -> Self {
        Self(fd)
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
