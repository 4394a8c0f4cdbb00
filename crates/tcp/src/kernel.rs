//! A [`HostSocket`] on Linux's own TCP, for callers that have no socket layer of their own.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use passt_inany::ScopedEndpoint;
use passt_linux::{Interest, Socket, SocketKind, Watcher};
use passt_wire::{Span, SpanMut};

use crate::{Connection, Ending, HostSide, HostSocket, Peeked, Rest};

const INTEREST: Interest = Interest::READ
    .union(Interest::WRITE)
    .union(Interest::READ_CLOSED)
    .union(Interest::EDGE);
/// Before Linux 6.10 a peek may have to copy all that precedes its offset, so that is limited.
const MAX_SKIPPED: usize = 512 << 10;

/// A non-blocking TCP socket in a [`Poller`](crate::Poller).
///
/// Pass its events to [`Connection::on_ready`], and end it with [`close`](Self::close). If it is
/// merely dropped, the peer sees a reset, and so takes no stream for complete that is not.
#[derive(Debug)]
pub struct KernelSocket {
    socket: Socket,
    watcher: Watcher,
    token: u64,
    has_peek_offset: bool,
    peer_closed: bool,
}

impl KernelSocket {
    /// Starts connecting, for [`Connection::from_guest`]. Its events carry `token`.
    pub fn connect(peer: SocketAddr, watcher: Watcher, token: u64) -> io::Result<Self> {
        let ScopedEndpoint { endpoint, scope } = peer.into();
        let socket = Socket::new(endpoint.addr.family(), SocketKind::Stream)?;
        socket.connect(endpoint, scope)?;
        Self::new(socket, watcher, token)
    }

    /// Takes over a connected stream, for [`Connection::to_guest`]. Its events carry `token`.
    pub fn adopt(stream: std::net::TcpStream, watcher: Watcher, token: u64) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        let family = match stream.local_addr()? {
            SocketAddr::V4(_) => crate::Family::V4,
            SocketAddr::V6(_) => crate::Family::V6,
        };
        Self::new(Socket::from_fd(stream.into(), family), watcher, token)
    }

    fn new(socket: Socket, watcher: Watcher, token: u64) -> io::Result<Self> {
        // The guest has chosen the size of its segments already.
        socket.enable(libc::SOL_TCP, libc::TCP_NODELAY)?;
        socket.enable(libc::SOL_SOCKET, libc::SO_OOBINLINE)?;
        socket.reset_on_close();
        watcher.add(&socket, token, INTEREST)?;
        Ok(Self {
            has_peek_offset: (socket.set_option(libc::SOL_SOCKET, libc::SO_PEEK_OFF, 0)).is_ok(),
            socket,
            watcher,
            token,
            peer_closed: false,
        })
    }

    /// Closes the socket as the connection's [`ending`](Connection::ending) says.
    pub fn close(self, ending: Ending) {
        if ending == Ending::Finished {
            self.socket.finish_on_close();
        }
    }

    fn peek_at(&self, offset: usize, room: &[SpanMut<'_>]) -> io::Result<usize> {
        if self.has_peek_offset {
            (self.socket).set_option(libc::SOL_SOCKET, libc::SO_PEEK_OFF, offset as i32)?;
            return self.socket.peek(room);
        }
        if offset > MAX_SKIPPED {
            return Ok(0);
        }
        let mut skipped = vec![0; offset];
        let mut spans = vec![SpanMut::from(&mut skipped[..])];
        spans.extend(room);
        Ok(self.socket.peek(&spans)?.saturating_sub(offset))
    }
}

impl HostSocket for KernelSocket {
    fn send(&mut self, data: &[Span<'_>]) -> io::Result<usize> {
        match self.socket.send(data) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(0),
            outcome => outcome,
        }
    }

    fn send_room(&mut self) -> usize {
        // The kernel's bookkeeping comes out of the same space.
        (self.socket.send_space()).map_or(0, |space| space - space / 8)
    }

    fn await_room(&mut self) {
        // This polls the socket, which makes a full one report room. It fails only for an unknown one.
        let _ = self.watcher.modify(&self.socket, self.token, INTEREST);
    }

    fn peek(&mut self, offset: usize, room: &[SpanMut<'_>]) -> io::Result<Peeked> {
        let left = self.socket.unread()?.saturating_sub(offset);
        let len = if left > 0 {
            self.peek_at(offset, room)?
        } else {
            0
        };
        let rest = match (len < left, self.peer_closed) {
            (true, _) => Rest::More,
            (false, true) => Rest::End,
            (false, false) => Rest::Drained,
        };
        Ok(Peeked { len, rest })
    }

    fn discard(&mut self, count: usize) -> io::Result<()> {
        self.socket.discard(count)
    }

    fn grow_receive_buffer(&mut self, len: usize) {
        // A failure only costs speed.
        let _ = self.socket.grow_receive_buffer(len);
    }

    fn shutdown(&mut self) -> io::Result<()> {
        self.socket.shutdown()
    }

    fn peer_silence(&mut self) -> Option<Duration> {
        self.socket.peer_silence()
    }

    /// Setting the idle time starts the kernel's timer. The longest interval leaves it at one probe.
    fn probe_peer(&mut self) {
        for (level, name, value) in [
            (libc::SOL_TCP, libc::TCP_KEEPINTVL, 32767),
            (libc::SOL_TCP, libc::TCP_KEEPCNT, 127),
            (libc::SOL_SOCKET, libc::SO_KEEPALIVE, 1),
            (libc::SOL_TCP, libc::TCP_KEEPIDLE, 1),
        ] {
            // Without a probe, the peer is taken for silent.
            let _ = self.socket.set_option(level, name, value);
        }
    }

    fn unacknowledged(&mut self) -> usize {
        self.socket.unacknowledged().unwrap_or(0)
    }

    fn has_received_fin(&mut self) -> bool {
        self.socket.has_received_fin()
    }
}

impl Connection {
    /// Reports an event of the connection's [`KernelSocket`], through the other `on_*` methods.
    pub fn on_ready(&mut self, ready: Interest, host: &mut HostSide<'_, KernelSocket>) {
        host.socket.peer_closed |= ready.contains(Interest::READ_CLOSED);
        if ready.contains(Interest::ERROR) {
            return self.reset();
        }
        if ready.intersects(Interest::READ | Interest::READ_CLOSED) {
            self.on_readable();
        }
        if ready.contains(Interest::WRITE) {
            self.on_writable(host);
        }
    }
}
