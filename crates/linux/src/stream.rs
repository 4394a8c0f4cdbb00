//! Moving bytes through TCP sockets.

use std::io;
use std::ptr;

use nix::errno::Errno;
use nix::sys::socket::{Shutdown, shutdown};

use crate::io::counted;
use crate::{MAX_SPANS, Socket, Span, SpanMut};

/// A message of `spans`, with no address and no control data.
pub(crate) fn message(spans: &[Span<'_>]) -> libc::msghdr {
    // SAFETY: all zeros is a valid, empty `msghdr`.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    message.msg_iov = spans.as_ptr().cast_mut().cast();
    message.msg_iovlen = spans.len().min(MAX_SPANS) as _;
    message
}

impl Socket {
    /// Sends as much of `data` as the socket takes, without raising `SIGPIPE`.
    pub fn send(&self, data: &[Span<'_>]) -> io::Result<usize> {
        let flags = libc::MSG_NOSIGNAL;
        // SAFETY: spans are laid out as iovecs, and cover readable memory.
        counted(unsafe {
            match data {
                // Spares the kernel from copying a message header and a vector.
                [one] => libc::send(self.raw(), one.as_ptr().cast(), one.len(), flags),
                _ => libc::sendmsg(self.raw(), &message(data), flags),
            }
        })
    }

    /// Copies received bytes into `room`, and leaves them in the socket.
    pub fn peek(&self, room: &[SpanMut<'_>]) -> io::Result<usize> {
        let mut message = message(SpanMut::as_spans(room));
        // SAFETY: spans are laid out as iovecs, and these cover writable memory.
        counted(unsafe { libc::recvmsg(self.raw(), &mut message, libc::MSG_PEEK) })
    }

    /// Drops `count` bytes that have been received, without copying them.
    pub fn discard(&self, mut count: usize) -> io::Result<()> {
        // A read stops short at urgent data.
        while count > 0 {
            // SAFETY: TCP writes nothing with this flag; another protocol would fail on the null buffer.
            match counted(unsafe {
                libc::recv(self.raw(), ptr::null_mut(), count, libc::MSG_TRUNC)
            })? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                dropped => count = count.saturating_sub(dropped),
            }
        }
        Ok(())
    }

    /// The number of received bytes that wait to be read.
    pub fn unread(&self) -> io::Result<usize> {
        let mut count: libc::c_int = 0;
        // SAFETY: the request writes an `int`.
        Errno::result(unsafe { libc::ioctl(self.raw(), libc::FIONREAD, &mut count) })?;
        Ok(count as usize)
    }

    /// The free space in the send buffer, which also pays for the kernel's bookkeeping.
    pub fn send_space(&self) -> io::Result<usize> {
        let memory: [u32; 6] = self.option(libc::SOL_SOCKET, libc::SO_MEMINFO)?;
        let size = memory[libc::SK_MEMINFO_SNDBUF as usize];
        Ok(size.saturating_sub(memory[libc::SK_MEMINFO_WMEM_QUEUED as usize]) as usize)
    }

    /// Ends the stream to the peer.
    pub fn shutdown(&self) -> io::Result<()> {
        Ok(shutdown(self.raw(), Shutdown::Write)?)
    }

    /// Makes closing the socket reset the connection.
    pub fn reset_on_close(&self) {
        // A `struct linger`: on, for no time. This cannot fail on a socket.
        let _ = self.set_option_to(libc::SOL_SOCKET, libc::SO_LINGER, &[1_i32, 0]);
    }
}
