//! One epoll set, shared by parts that don't know each other.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};

bitflags::bitflags! {
    /// What to wait for on a descriptor, or what happened to it.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Interest: i32 {
        /// It can be read.
        const READ = libc::EPOLLIN;
        /// It can be written.
        const WRITE = libc::EPOLLOUT;
        /// The peer has finished sending.
        const READ_CLOSED = libc::EPOLLRDHUP;
        /// TCP urgent data has arrived.
        const URGENT = libc::EPOLLPRI;
        /// An error is pending. Always reported.
        const ERROR = libc::EPOLLERR;
        /// Both directions are closed. Always reported.
        const HANG_UP = libc::EPOLLHUP;
        /// Report changes, not states.
        const EDGE = libc::EPOLLET;
    }
}

const CLASS_SHIFT: u32 = 56;
const TOKEN_MASK: u64 = (1 << CLASS_SHIFT) - 1;

/// A descriptor that is ready.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Event {
    /// The class of the [`Watcher`] that added it.
    pub class: u8,
    /// The token that it was added with.
    pub token: u64,
    /// What happened.
    pub ready: Interest,
}

/// An epoll set. Its own descriptor is readable when it has events.
#[derive(Debug)]
pub struct Poller {
    epoll: Arc<Epoll>,
    events: [EpollEvent; Self::MAX_EVENTS],
}

impl Poller {
    /// The most events that one [`Poller::wait`] returns.
    pub const MAX_EVENTS: usize = 128;

    /// An empty set.
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            epoll: Arc::new(Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?),
            events: [EpollEvent::empty(); Self::MAX_EVENTS],
        })
    }

    /// A handle that adds descriptors whose events carry `class`.
    pub fn watcher(&self, class: u8) -> Watcher {
        let epoll = self.epoll.clone();
        Watcher { epoll, class }
    }

    /// Waits for events, a signal, or `timeout` rounded up to a millisecond.
    pub fn wait(
        &mut self,
        timeout: Option<Duration>,
    ) -> io::Result<impl ExactSizeIterator<Item = Event>> {
        let timeout = timeout.map_or(EpollTimeout::NONE, |timeout| {
            let rounded_up = timeout.saturating_add(Duration::from_nanos(999_999));
            rounded_up.try_into().unwrap_or(EpollTimeout::MAX)
        });
        let count = match self.epoll.wait(&mut self.events, timeout) {
            Err(Errno::EINTR) => 0,
            other => other?,
        };
        Ok(self.events[..count].iter().map(|event| Event {
            class: (event.data() >> CLASS_SHIFT) as u8,
            token: event.data() & TOKEN_MASK,
            ready: Interest::from_bits_truncate(event.events().bits()),
        }))
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.0.as_fd()
    }
}

/// Adds descriptors to a [`Poller`], each with a token of up to 56 bits.
///
/// Closing a descriptor removes it, unless a copy is open anywhere, also in
/// another process: call [`Watcher::remove`] on those.
#[derive(Clone, Debug)]
pub struct Watcher {
    epoll: Arc<Epoll>,
    class: u8,
}

impl Watcher {
    /// Starts watching `fd`.
    pub fn add(&self, fd: impl AsFd, token: u64, interest: Interest) -> io::Result<()> {
        Ok(self.epoll.add(fd, self.event(token, interest))?)
    }

    /// Changes what `fd` is watched for, and reports it again if it is ready.
    pub fn modify(&self, fd: impl AsFd, token: u64, interest: Interest) -> io::Result<()> {
        Ok(self.epoll.modify(fd, &mut self.event(token, interest))?)
    }

    /// Stops watching `fd`.
    pub fn remove(&self, fd: impl AsFd) -> io::Result<()> {
        Ok(self.epoll.delete(fd)?)
    }

    fn event(&self, token: u64, interest: Interest) -> EpollEvent {
        let data = u64::from(self.class) << CLASS_SHIFT | token & TOKEN_MASK;
        EpollEvent::new(EpollFlags::from_bits_truncate(interest.bits()), data)
    }
}

/// Whether the peer of a stream socket has closed it, even with data left to read.
pub fn has_hung_up(socket: &impl AsFd) -> bool {
    // With nothing asked for, only errors and hang-ups are reported.
    let mut fds = [PollFd::new(socket.as_fd(), PollFlags::empty())];
    poll(&mut fds, PollTimeout::ZERO) == Ok(1)
}
