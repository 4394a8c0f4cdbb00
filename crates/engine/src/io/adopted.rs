//! Sockets that the embedder hands over, which may be one end of a Unix socket pair.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::socket::{
    AddressFamily, SockFlag, SockType, SockaddrLike, SockaddrStorage, UnixAddr, connect,
    getsockname, getsockopt, socket, sockopt,
};
use nix::unistd::read;
use passt_inany::{Endpoint, Family};
use passt_linux::{self as linux, Envelope, IcmpError, Inbox, Received};
use passt_wire::{Span, SpanMut};

use super::Socket;

/// Connects to the Unix socket at `path`, or with the abstract name after `@`. It fails if the listener's queue is full.
pub(crate) fn connect_unix(path: &Path) -> io::Result<OwnedFd> {
    let address = match path.as_os_str().as_bytes() {
        [b'@', name @ ..] => UnixAddr::new_abstract(name)?,
        _ => UnixAddr::new(path)?,
    };
    let flags = SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC;
    let fd = socket(AddressFamily::Unix, SockType::Stream, flags, None)?;
    connect(fd.as_raw_fd(), &address)?;
    Ok(fd)
}

pub(super) fn adopt(fd: OwnedFd, peer: Endpoint) -> io::Result<Box<dyn Socket>> {
    fcntl(&fd, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    let name: SockaddrStorage = getsockname(fd.as_raw_fd())?;
    Ok(match name.family() {
        Some(AddressFamily::Inet) => Box::new(linux::Socket::from_fd(fd, Family::V4)),
        Some(AddressFamily::Inet6) => Box::new(linux::Socket::from_fd(fd, Family::V6)),
        _ => Box::new(Unix {
            socket: linux::Socket::from_fd(fd, peer.addr.family()),
            peer,
        }),
    })
}

/// A connected Unix socket, which stands for `peer`.
#[derive(Debug)]
struct Unix {
    socket: linux::Socket,
    peer: Endpoint,
}

fn unsupported<T>() -> io::Result<T> {
    Err(io::ErrorKind::Unsupported.into())
}

impl Socket for Unix {
    fn number(&self) -> RawFd {
        self.socket.number()
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.socket.as_fd())
    }

    fn set_option(&self, level: i32, name: i32, value: i32) -> io::Result<()> {
        match level {
            libc::SOL_SOCKET => self.socket.set_option(level, name, value),
            // There is no IP or TCP to tune.
            _ => Ok(()),
        }
    }

    fn bind_to_device(&self, _: &str) -> io::Result<()> {
        unsupported()
    }

    fn bind(&self, _: Endpoint, _: u32) -> io::Result<()> {
        unsupported()
    }

    fn local(&self) -> io::Result<Endpoint> {
        unsupported()
    }

    fn take_error(&self) -> Option<io::Error> {
        self.socket.take_error()
    }

    fn connect(&self, _: Endpoint, _: u32) -> io::Result<()> {
        Err(io::Error::from_raw_os_error(libc::EISCONN))
    }

    fn listen(&self) -> io::Result<()> {
        unsupported()
    }

    fn accept(&self) -> io::Result<(Box<dyn Socket>, Endpoint)> {
        unsupported()
    }

    fn send(&self, data: &[Span<'_>]) -> io::Result<usize> {
        self.socket.send(data)
    }

    fn send_space(&self) -> io::Result<usize> {
        let size = getsockopt(&self.socket, sockopt::SndBuf)?;
        Ok(size.saturating_sub(self.socket.unacknowledged()?))
    }

    fn peek(&self, room: &[SpanMut<'_>]) -> io::Result<usize> {
        self.socket.peek(room)
    }

    /// Only TCP can drop bytes without copying them.
    fn discard(&self, mut count: usize) -> io::Result<()> {
        let mut buffer = [0; 32 << 10];
        while count > 0 {
            let len = count.min(buffer.len());
            match read(&self.socket, &mut buffer[..len])? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                dropped => count -= dropped,
            }
        }
        Ok(())
    }

    fn unread(&self) -> io::Result<usize> {
        self.socket.unread()
    }

    /// What was written is with the other end at once.
    fn unacknowledged(&self) -> io::Result<usize> {
        Ok(0)
    }

    fn has_received_fin(&self) -> bool {
        linux::has_hung_up(&self.socket)
    }

    fn shutdown(&self) -> io::Result<()> {
        self.socket.shutdown()
    }

    /// A Unix socket has no reset.
    fn reset_on_close(&self) {}

    fn finish_on_close(&self) {}

    fn send_to(&self, envelope: &Envelope, payload: &[Span<'_>]) -> io::Result<usize> {
        match envelope.segment {
            // As from a path that cannot segment: the datagrams then come one by one.
            Some(_) => Err(io::Error::from_raw_os_error(libc::EINVAL)),
            None => self.socket.send(payload),
        }
    }

    fn receive<'a>(
        &self,
        inbox: &'a mut Inbox,
        each: &mut dyn FnMut(Received<'a>),
    ) -> io::Result<()> {
        for room in inbox.rooms() {
            let len = read(&self.socket, room)?;
            // A sequenced-packet socket that has ended would read as empty for ever.
            if len == 0 && self.has_received_fin() {
                return Err(io::ErrorKind::WouldBlock.into());
            }
            each(Received::new(self.peer, &room[..len]));
        }
        Ok(())
    }

    fn receive_error<'a>(&self, _: &'a mut [u8]) -> io::Result<Option<IcmpError<'a>>> {
        Err(io::ErrorKind::WouldBlock.into())
    }
}
