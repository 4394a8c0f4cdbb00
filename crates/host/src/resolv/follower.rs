//! Following `resolv.conf` and the hosts file for a process that has no file system.
//!
//! A [`Follower`] runs where the file can be seen and sends its contents, each
//! time they change, to [`Updates`] in the sandbox.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::{self, Path, PathBuf};
use std::time::Instant;
use std::{io, mem};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockType, recv, send, socketpair};

use super::hosts::HostsFile;
use super::watch::{FollowedHosts, MAX_CONTENTS, ResolvWatch, read};
use crate::{RemovalWatch, ResolvConf};

/// The first byte of each message.
mod kind {
    pub(super) const RESOLV_CONF: u8 = 0;
    /// A piece of the hosts file, which may be too long for one message.
    pub(super) const HOSTS_PIECE: u8 = 1;
    pub(super) const HOSTS_END: u8 = 2;
}

/// Reads the `resolv.conf` at `path`, and prepares to follow it.
///
/// A file that is missing or unreadable counts as empty. Whoever runs the
/// [`Follower`] after a `fork` must drop its copy of [`Updates`].
pub fn follow_resolv_conf(path: impl AsRef<Path>) -> io::Result<(ResolvConf, Follower, Updates)> {
    let path = path::absolute(path)?;
    let (socket, other) = socketpair(
        AddressFamily::Unix,
        SockType::SeqPacket,
        None,
        SockFlag::SOCK_CLOEXEC,
    )?;
    let sent = read(&path);
    Ok((
        ResolvConf::parse(&sent),
        Follower {
            path,
            socket,
            sent,
            hosts: None,
        },
        Updates {
            socket: other,
            hosts_so_far: Vec::new(),
            hosts: None,
        },
    ))
}

/// The receiving end. Its descriptor is readable when there is news.
#[derive(Debug)]
pub struct Updates {
    socket: OwnedFd,
    hosts_so_far: Vec<u8>,
    hosts: Option<HostsFile>,
}

impl Updates {
    /// Takes one message, and returns the next version of `resolv.conf` if that is what came.
    /// An error means that the follower is gone.
    pub fn receive(&mut self) -> io::Result<Option<ResolvConf>> {
        let (socket, flags) = (self.socket.as_raw_fd(), MsgFlags::MSG_DONTWAIT);
        let peek = flags | MsgFlags::MSG_PEEK | MsgFlags::MSG_TRUNC;
        let len = match recv(socket, &mut [], peek) {
            Err(Errno::EAGAIN | Errno::EINTR) => return Ok(None),
            len => len?,
        };
        let mut message = vec![0; len.min(1 + MAX_CONTENTS)];
        recv(socket, &mut message, flags)?;
        let room = HostsFile::MAX_LEN - self.hosts_so_far.len();
        match message.split_first() {
            Some((&kind::RESOLV_CONF, contents)) => return Ok(Some(ResolvConf::parse(contents))),
            Some((&kind::HOSTS_PIECE, piece)) if piece.len() <= room => {
                self.hosts_so_far.extend(piece);
            }
            Some((&kind::HOSTS_END, _)) => {
                self.hosts = Some(HostsFile(mem::take(&mut self.hosts_so_far)));
            }
            Some(_) => return Err(io::ErrorKind::InvalidData.into()),
            None => return Err(io::ErrorKind::UnexpectedEof.into()),
        }
        Ok(None)
    }

    /// The hosts file's new version, if [`receive`](Self::receive) has completed one.
    pub fn take_hosts(&mut self) -> Option<HostsFile> {
        self.hosts.take()
    }
}

impl AsFd for Updates {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// The sending end, which needs to see the file system.
#[derive(Debug)]
pub struct Follower {
    path: PathBuf,
    socket: OwnedFd,
    sent: Vec<u8>,
    hosts: Option<FollowedHosts>,
}

/// Why a [`Follower`] has stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stop {
    /// Its [`Updates`] were closed.
    Closed,
    /// The file of its [`RemovalWatch`] is gone.
    Removed,
}

impl Follower {
    /// Reads the hosts file at `path`, and follows that too: see [`Updates::take_hosts`].
    pub fn follow_hosts(&mut self, path: impl AsRef<Path>) -> io::Result<HostsFile> {
        let (contents, followed) = FollowedHosts::open(path.as_ref())?;
        self.hosts = Some(followed);
        Ok(contents)
    }

    /// Sends each new version of the file, until [`Updates`] is closed.
    ///
    /// It uses the inotify instance of `removal`, which nobody else may read meanwhile, and stops
    /// when that file is gone. It calls `on_wake` with the time whenever it wakes up, and wakes
    /// up no later than the time that this returns.
    pub fn run(
        self,
        removal: Option<RemovalWatch>,
        on_wake: &mut dyn FnMut(Instant) -> Option<Instant>,
    ) -> io::Result<Stop> {
        let mut watch = ResolvWatch::new(self.path, self.sent, self.hosts, removal)?;
        loop {
            let now = Instant::now();
            match send_news(&self.socket, &mut watch, now) {
                Err(Errno::EPIPE | Errno::ECONNRESET) => return Ok(Stop::Closed),
                outcome => outcome?,
            }
            if watch.has_seen_removal() {
                return Ok(Stop::Removed);
            }
            let deadline = on_wake(now).into_iter().chain(watch.next_deadline()).min();
            // Rounded up, so that the deadline has passed afterwards.
            let milliseconds = deadline.map(|due| due.duration_since(now).as_millis() + 1);
            let timeout = milliseconds.map(|wait| u16::try_from(wait).unwrap_or(u16::MAX));
            let mut fds =
                [self.socket.as_fd(), watch.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            match poll(&mut fds, timeout) {
                Ok(_) if fds[0].any() == Some(true) => return Ok(Stop::Closed),
                Ok(_) | Err(Errno::EINTR) => {}
                Err(error) => return Err(error.into()),
            }
        }
    }
}

fn send_news(socket: &OwnedFd, watch: &mut ResolvWatch, now: Instant) -> nix::Result<()> {
    let send = |kind, body: &[u8]| {
        let message = [&[kind], body].concat();
        send(socket.as_raw_fd(), &message, MsgFlags::MSG_NOSIGNAL).map(drop)
    };
    if let Some(contents) = watch.new_contents(now) {
        send(kind::RESOLV_CONF, contents)?;
    }
    if let Some(hosts) = watch.take_hosts() {
        let mut pieces = hosts.as_bytes().chunks(MAX_CONTENTS);
        pieces.try_for_each(|piece| send(kind::HOSTS_PIECE, piece))?;
        send(kind::HOSTS_END, &[])?;
    }
    Ok(())
}

impl AsFd for Follower {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
