//! What a connection needs from the host.

use std::io;
use std::time::{Duration, Instant};

use passt_wire::{Span, SpanMut};

use crate::Pool;

/// A connected, non-blocking stream socket. Any error resets the connection.
pub trait HostSocket {
    /// Writes as much of `data` as there is room for, which may be nothing.
    ///
    /// After a short write, [`on_writable`](crate::Connection::on_writable) must follow
    /// once there is room.
    fn send(&mut self, data: &[Span<'_>]) -> io::Result<usize>;

    /// About how many bytes [`send`](Self::send) would take now.
    fn send_room(&mut self) -> usize;

    /// Asks for [`on_writable`](crate::Connection::on_writable) as after a short write.
    fn await_room(&mut self);

    /// Copies received bytes, from `offset` on, into `room`, and keeps them.
    fn peek(&mut self, offset: usize, room: &[SpanMut<'_>]) -> io::Result<Peeked>;

    /// Drops the first `count` received bytes, all of which have been peeked.
    fn discard(&mut self, count: usize) -> io::Result<()>;

    /// Lets the peer send at least `len` bytes ahead, if the system's limits allow that. It is
    /// called once, when a download gets going, and must not stop the buffer from growing further.
    fn grow_receive_buffer(&mut self, len: usize) {
        let _ = len;
    }

    /// Ends the stream to the peer.
    fn shutdown(&mut self) -> io::Result<()>;

    /// The time since the peer last sent anything.
    ///
    /// With the default, the guest's keep-alives are answered at once, and reveal no vanished peer.
    fn peer_silence(&mut self) -> Option<Duration> {
        None
    }

    /// Sends the peer one keep-alive, whose answer ends its [silence](Self::peer_silence).
    fn probe_peer(&mut self) {}

    /// How much of what [`send`](Self::send) took the peer has yet to acknowledge. A FIN counts as one.
    ///
    /// A reset from the guest is passed on when this is zero. With the default that is
    /// at once, and the peer misses what is still queued.
    fn unacknowledged(&mut self) -> usize {
        0
    }

    /// Whether the peer had ended its stream before the socket failed.
    ///
    /// With the default, a guest sees a reset after the data of any failed socket.
    fn has_received_fin(&mut self) -> bool {
        false
    }
}

/// The result of [`HostSocket::peek`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peeked {
    /// The number of bytes copied.
    pub len: usize,
    /// What follows them.
    pub rest: Rest,
}

/// What follows the bytes that were peeked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rest {
    /// Perhaps more bytes. If none were copied, they come after the next discard.
    More,
    /// Nothing until [`on_readable`](crate::Connection::on_readable).
    Drained,
    /// The end of the stream.
    End,
}

/// The host's side of a call into a [`Connection`](crate::Connection).
#[derive(Debug)]
#[non_exhaustive]
pub struct HostSide<'a, S> {
    /// The connection's socket.
    pub socket: &'a mut S,
    /// The pool that all connections share; always the same one.
    pub pool: &'a mut Pool,
    /// The time, which never goes back.
    pub now: Instant,
}

impl<'a, S> HostSide<'a, S> {
    /// Joins the parts for one call.
    pub fn new(socket: &'a mut S, pool: &'a mut Pool, now: Instant) -> Self {
        Self { socket, pool, now }
    }
}
