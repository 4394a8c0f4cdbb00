//! A host socket, and the peer behind it.

use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use passt_tcp::{HostSocket, Peeked, Rest};
use passt_wire::{Bytes, Span, SpanMut};

#[derive(Debug, Default)]
pub(crate) struct FakeSocket {
    /// The size of the send buffer, what is in it, and what the peer has read.
    pub(crate) capacity: usize,
    pub(crate) queued: Vec<u8>,
    pub(crate) delivered: Vec<u8>,
    /// How much more room the socket claims than it has.
    pub(crate) boast: usize,
    pub(crate) awaits_room: bool,
    pub(crate) shut_down: bool,

    /// What the peer has sent, less what was discarded.
    pub(crate) incoming: VecDeque<u8>,
    pub(crate) peer_closed: bool,
    /// Peeks past this offset find nothing, as without `SO_PEEK_OFF`.
    pub(crate) reach: Option<usize>,

    /// Writes fail.
    pub(crate) broken: bool,
    /// The failure has been announced. Only then does the stream end, as in the engine.
    pub(crate) has_hung_up: bool,
    /// The socket has failed, and no call has reported that yet.
    pub(crate) has_error: bool,
    pub(crate) peer_silence: Option<Duration>,
    pub(crate) probes: usize,
    /// All that `send` has taken, including what a failure dropped.
    pub(crate) taken: usize,
    pub(crate) sends: usize,
    pub(crate) peeks: usize,
}

impl FakeSocket {
    fn room(&self) -> usize {
        self.capacity.saturating_sub(self.queued.len())
    }

    /// As in Linux, what was received stays readable, and what was to be sent is dropped.
    pub(crate) fn fail(&mut self) {
        self.broken = true;
        self.has_hung_up = true;
        self.has_error = true;
        self.awaits_room = false;
        self.queued.clear();
    }

    /// The peer reads up to `count` bytes. Returns whether the socket reports room, as Linux does.
    pub(crate) fn drain(&mut self, count: usize) -> bool {
        let count = count.min(self.queued.len());
        self.delivered.extend(self.queued.drain(..count));
        self.room() >= self.queued.len() / 2
            && self.room() > 0
            && std::mem::take(&mut self.awaits_room)
    }
}

impl HostSocket for FakeSocket {
    fn send(&mut self, data: &[Span<'_>]) -> io::Result<usize> {
        assert!(!self.shut_down, "data after the end of the stream");
        if self.broken {
            self.has_error = false;
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        let (data, start) = (Bytes::new(data), self.queued.len());
        self.queued.resize(start + data.len().min(self.room()), 0);
        let taken = data.copy_to(&mut self.queued[start..]);
        self.awaits_room |= taken < data.len();
        self.taken += taken;
        self.sends += 1;
        Ok(taken)
    }

    fn send_room(&mut self) -> usize {
        self.room() + self.boast
    }

    fn await_room(&mut self) {
        self.awaits_room = true;
    }

    fn peek(&mut self, offset: usize, room: &[SpanMut<'_>]) -> io::Result<Peeked> {
        self.peeks += 1;
        if self.reach.is_some_and(|reach| offset > reach) {
            return Ok(Peeked {
                len: 0,
                rest: Rest::More,
            });
        }
        let mut left = &self.incoming.make_contiguous()[offset..];
        let available = left.len();
        if available == 0 && !self.peer_closed && std::mem::take(&mut self.has_error) {
            return Err(io::ErrorKind::ConnectionReset.into());
        }
        room.iter()
            .for_each(|span| left = &left[span.copy_from(left)..]);
        let rest = match (left.is_empty(), self.peer_closed || self.has_hung_up) {
            (false, _) => Rest::More,
            (true, false) => Rest::Drained,
            (true, true) => Rest::End,
        };
        Ok(Peeked {
            len: available - left.len(),
            rest,
        })
    }

    fn discard(&mut self, count: usize) -> io::Result<()> {
        self.incoming.drain(..count);
        Ok(())
    }

    fn unacknowledged(&mut self) -> usize {
        self.queued.len()
    }

    fn has_received_fin(&mut self) -> bool {
        self.peer_closed
    }

    fn shutdown(&mut self) -> io::Result<()> {
        if self.broken {
            return Err(io::ErrorKind::NotConnected.into());
        }
        assert!(
            !std::mem::replace(&mut self.shut_down, true),
            "shut down twice"
        );
        Ok(())
    }

    fn peer_silence(&mut self) -> Option<Duration> {
        self.peer_silence
    }

    fn probe_peer(&mut self) {
        self.probes += 1;
    }
}
