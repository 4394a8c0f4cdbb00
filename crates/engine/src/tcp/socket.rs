//! The kernel's side of a translated connection.

use std::io;
use std::time::Duration;

use arrayvec::ArrayVec;
use passt_linux::{Interest, MAX_SPANS, Span, SpanMut};
use passt_tcp::{HostSocket, Peeked, Rest};
use passt_wire::Bytes;

use super::dial::STREAM_INTEREST;
use super::time_wait::allow_reuse;
use crate::io::{EntryId, Env, Owner, Quota, Side, Socket, zero_if_would_block};

/// Without `SO_PEEK_OFF`, every read copies all that is in flight again, so little may be.
const MAX_SKIPPED: usize = 512 << 10;
/// The longest keep-alive interval that Linux takes, in seconds, and the most probes.
const MAX_KEEP_INTERVAL: i32 = 32767;
const MAX_KEEP_COUNT: i32 = 127;

/// Where the socket's next peek starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Cursor {
    /// At the first byte. Most short connections never need another.
    Unset,
    At(u32),
    /// At the first byte: `SO_PEEK_OFF` came to TCP with Linux 6.9, and 6.10 for IPv6.
    Unsupported,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Closer {
    Guest,
    Peer,
}

#[derive(Debug)]
pub(super) struct PeerSocket {
    socket: Box<dyn Socket>,
    cursor: Cursor,
    /// Under a rate limit: the bytes in the socket that have been read once, and so are paid for.
    paid: u32,
    /// The peer has ended its stream.
    peer_closed: bool,
    /// The peer has sent urgent data, at which reads stop short.
    saw_urgent: bool,
    has_failed: bool,
    /// Which side had closed first, once we have shut the socket down.
    first_to_close: Option<Closer>,
}

impl PeerSocket {
    pub(super) fn new(socket: Box<dyn Socket>) -> Self {
        Self {
            socket,
            cursor: Cursor::Unset,
            paid: 0,
            peer_closed: false,
            saw_urgent: false,
            has_failed: false,
            first_to_close: None,
        }
    }

    pub(super) fn get(&self) -> &dyn Socket {
        &*self.socket
    }

    pub(super) fn into_inner(self) -> Box<dyn Socket> {
        self.socket
    }

    pub(super) fn has_failed(&self) -> bool {
        self.has_failed
    }

    pub(super) fn first_to_close(&self) -> Option<Closer> {
        self.first_to_close
    }

    /// Ends our stream to the peer.
    pub(super) fn shut_down(&mut self) -> io::Result<()> {
        self.first_to_close = Some(match self.peer_closed {
            true => Closer::Peer,
            false => Closer::Guest,
        });
        if !self.peer_closed {
            allow_reuse(&*self.socket);
        }
        // The stream is whole, so the kernel may deliver it even if we are killed.
        self.socket.finish_on_close();
        self.socket.shutdown()
    }

    /// The socket was shut down before it came to us, as in a migration.
    pub(super) fn note_shut_down(&mut self) {
        self.first_to_close = Some(Closer::Peer);
        self.socket.finish_on_close();
    }

    /// The socket of connection `id`, as [`passt_tcp`] uses it.
    #[inline]
    pub(super) fn lend<'a>(
        &'a mut self,
        id: EntryId,
        scratch: &'a mut [u8],
        env: &'a mut Env,
    ) -> Peer<'a> {
        Peer {
            inner: self,
            scratch,
            env,
            id,
        }
    }

    /// Returns how many bytes a peek must still skip to get to `offset`.
    fn seek(&mut self, offset: usize) -> usize {
        match self.cursor {
            Cursor::Unsupported => return offset,
            Cursor::Unset if offset == 0 => return 0,
            Cursor::At(position) if position as usize == offset => return 0,
            _ => {}
        }
        let moved = self
            .socket
            .set_option(libc::SOL_SOCKET, libc::SO_PEEK_OFF, offset as i32);
        self.cursor = moved.map_or(Cursor::Unsupported, |()| Cursor::At(offset as u32));
        if self.cursor == Cursor::Unsupported {
            offset
        } else {
            0
        }
    }

    /// `None` if `offset` is out of reach for now.
    fn peek(
        &mut self,
        offset: usize,
        room: &[SpanMut<'_>],
        scratch: &mut [u8],
    ) -> io::Result<Option<usize>> {
        let len = match self.seek(offset) {
            0 => zero_if_would_block(self.socket.peek(room))?,
            skip if skip > MAX_SKIPPED => return Ok(None),
            skip => {
                let scratch = SpanMut::from(scratch);
                let skipped = (0..skip)
                    .step_by(scratch.len())
                    .map(|start| scratch.take(skip - start));
                let mut spans = ArrayVec::<_, MAX_SPANS>::new();
                spans.extend(skipped.chain(room.iter().copied()).take(MAX_SPANS));
                zero_if_would_block(self.socket.peek(&spans))?.saturating_sub(skip)
            }
        };
        if let Cursor::At(position) = &mut self.cursor {
            *position += len as u32;
        }
        Ok(Some(len))
    }
}

/// A socket, with what it borrows from the engine for one call.
pub(super) struct Peer<'a> {
    inner: &'a mut PeerSocket,
    scratch: &'a mut [u8],
    env: &'a mut Env,
    id: EntryId,
}

impl Peer<'_> {
    pub(super) fn env(&mut self) -> &mut Env {
        self.env
    }

    pub(super) fn has_failed(&self) -> bool {
        self.inner.has_failed
    }

    /// The socket itself, for reading past the connection. Its peeks start at the first byte.
    pub(super) fn raw(&mut self) -> &dyn Socket {
        if matches!(self.inner.cursor, Cursor::At(_)) {
            let _ = self
                .inner
                .socket
                .set_option(libc::SOL_SOCKET, libc::SO_PEEK_OFF, -1);
            self.inner.cursor = Cursor::Unset;
        }
        &*self.inner.socket
    }

    /// The connection must hear of any data in `ready`, and so read until the socket is drained.
    pub(super) fn on_ready(&mut self, ready: Interest) {
        let inner = &mut *self.inner;
        inner.peer_closed |= ready.contains(Interest::READ_CLOSED);
        inner.has_failed |= ready.contains(Interest::ERROR);
        inner.saw_urgent |= ready.contains(Interest::URGENT);
    }

    #[inline]
    fn peek_freely(&mut self, offset: usize, room: &[SpanMut<'_>]) -> io::Result<Peeked> {
        let inner = &mut *self.inner;
        // A short read proves that the socket is drained, but not at urgent data,
        // and only counting tells whether the stream ends there.
        let unread = (inner.peer_closed || inner.saw_urgent)
            .then(|| inner.socket.unread())
            .transpose()?;
        let len = match unread {
            Some(unread) if unread <= offset => Some(0),
            _ => inner.peek(offset, room, self.scratch)?,
        };
        let rest = match (len, unread) {
            (None, _) => Rest::More,
            (Some(len), Some(unread)) if offset + len < unread => Rest::More,
            (Some(_), Some(_)) if inner.peer_closed => Rest::End,
            (Some(len), _) if len == room.iter().map(|span| span.len()).sum() => Rest::More,
            _ => Rest::Drained,
        };
        Ok(Peeked {
            len: len.unwrap_or(0),
            rest,
        })
    }
}

/// Under a rate limit or a quota.
impl Peer<'_> {
    /// Has what the guest sends from here on count against `quota`.
    pub(super) fn set_quota(&mut self, quota: Option<&Quota>) {
        self.env.limits().set_quota(self.id, quota);
    }

    #[cold]
    fn send_limited(&mut self, data: Bytes<'_>) -> io::Result<usize> {
        let (id, now) = (self.id, self.env.now());
        let allowance = self
            .env
            .limits()
            .allowance(id, Side::Guest, now)
            .ok_or(io::ErrorKind::QuotaExceeded)?;
        let spans: ArrayVec<_, MAX_SPANS> = data.take(allowance).spans().take(MAX_SPANS).collect();
        let sent = if allowance == 0 {
            0
        } else {
            zero_if_would_block(self.inner.socket.send(&spans))?
        };
        self.env.limits().charge(id, Side::Guest, sent);
        // The socket is not full, and so would not report room by itself.
        if sent == allowance && sent < data.len() {
            self.await_room();
        }
        Ok(sent)
    }

    #[cold]
    fn peek_limited(&mut self, offset: usize, room: &[SpanMut<'_>]) -> io::Result<Peeked> {
        let (id, now, paid) = (self.id, self.env.now(), self.inner.paid as usize);
        let allowed = paid
            .saturating_add(self.env.limits().room(Side::Host, now))
            .saturating_sub(offset);
        let room = shortened(room, allowed);
        let mut peeked = match room.is_empty() {
            // The end of the stream costs nothing.
            true => match self.inner.socket.unread()? <= offset && self.inner.peer_closed {
                true => Peeked {
                    len: 0,
                    rest: Rest::End,
                },
                false => Peeked {
                    len: 0,
                    rest: Rest::More,
                },
            },
            false => self.peek_freely(offset, &room)?,
        };
        if peeked.len > 0 {
            let end = paid.max(offset + peeked.len);
            self.env.limits().charge(id, Side::Host, end - paid);
            self.inner.paid = end as u32;
        }
        if peeked.rest == Rest::More
            && peeked.len == allowed
            && self.env.limits().wait(id, Side::Host)
        {
            peeked.rest = Rest::Drained;
        }
        Ok(peeked)
    }
}

/// The first `len` bytes of `room`.
pub(super) fn shortened<'a>(
    room: &[SpanMut<'a>],
    mut len: usize,
) -> ArrayVec<SpanMut<'a>, MAX_SPANS> {
    let spans = room.iter().map(|span| {
        let span = span.take(len);
        len -= span.len();
        span
    });
    spans
        .filter(|span| !span.is_empty())
        .take(MAX_SPANS)
        .collect()
}

impl HostSocket for Peer<'_> {
    fn send(&mut self, data: &[Span<'_>]) -> io::Result<usize> {
        let sent = match self.env.limits().applies_to(self.id) {
            true => self.send_limited(Bytes::new(data)),
            false => zero_if_would_block(self.inner.socket.send(data)),
        };
        sent.inspect_err(|_| self.inner.has_failed = true)
    }

    fn send_room(&mut self) -> usize {
        // The kernel's bookkeeping comes out of the same space.
        let room = self
            .inner
            .socket
            .send_space()
            .map_or(0, |space| space - space / 8);
        let now = self.env.now();
        room.min(self.env.limits().room(Side::Guest, now))
    }

    fn await_room(&mut self) {
        // Polling a full socket is what makes it report room.
        if !self.env.limits().wait(self.id, Side::Guest) {
            let owner = Owner::Stream(self.id, Side::Host);
            self.env
                .rewatch(&*self.inner.socket, owner, STREAM_INTEREST);
        }
    }

    fn peek(&mut self, offset: usize, room: &[SpanMut<'_>]) -> io::Result<Peeked> {
        match self.env.limits().limits_rate() {
            true => self.peek_limited(offset, room),
            false => self.peek_freely(offset, room),
        }
    }

    fn discard(&mut self, count: usize) -> io::Result<()> {
        self.inner.socket.discard(count)?;
        if let Cursor::At(position) = &mut self.inner.cursor {
            *position = position.saturating_sub(count as u32);
        }
        self.inner.paid = self.inner.paid.saturating_sub(count as u32);
        Ok(())
    }

    fn grow_receive_buffer(&mut self, len: usize) {
        // `SO_RCVBUF` would fix the size. A failure only costs speed.
        for mark in [len as i32, 1] {
            let _ = self
                .inner
                .socket
                .set_option(libc::SOL_SOCKET, libc::SO_RCVLOWAT, mark);
        }
    }

    fn shutdown(&mut self) -> io::Result<()> {
        self.inner.shut_down()
    }

    fn unacknowledged(&mut self) -> usize {
        self.inner.socket.unacknowledged().unwrap_or(0)
    }

    fn has_received_fin(&mut self) -> bool {
        self.inner.socket.has_received_fin()
    }

    /// Setting the idle time starts the kernel's timer, which then sends one probe and rests.
    fn probe_peer(&mut self) {
        let options = [
            (libc::SOL_TCP, libc::TCP_KEEPINTVL, MAX_KEEP_INTERVAL),
            (libc::SOL_TCP, libc::TCP_KEEPCNT, MAX_KEEP_COUNT),
            (libc::SOL_SOCKET, libc::SO_KEEPALIVE, 1),
            (libc::SOL_TCP, libc::TCP_KEEPIDLE, 1),
        ];
        for (level, name, value) in options {
            // Without a probe, the peer is taken for silent.
            let _ = self.inner.socket.set_option(level, name, value);
        }
    }

    fn peer_silence(&mut self) -> Option<Duration> {
        self.inner.socket.kernel()?.peer_silence()
    }
}
