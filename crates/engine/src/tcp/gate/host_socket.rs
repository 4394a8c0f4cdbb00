//! A gate, as the connection sees it.

use std::io;
use std::time::Duration;

use passt_tcp::{HostSocket, Peeked};
use passt_wire::{Bytes, Span, SpanMut};

use super::{Filter, Gate, StreamEnd};
use crate::tcp::socket::Peer;

/// The most that is taken between two looks. The rest waits in the connection's pool.
const MAX_UNSEEN: usize = 4096;
/// Past this much that the socket has not taken, nothing more is.
const MAX_PASSED: usize = 16 << 10;
/// The room that a gate claims to have. The pool makes up the difference.
const NOMINAL_ROOM: usize = 64 << 10;

/// A connection's socket, behind its gate if it has one.
pub(in crate::tcp) struct Gated<'a> {
    pub(in crate::tcp) peer: Peer<'a>,
    pub(in crate::tcp) gate: Option<&'a mut Gate>,
}

impl Gate {
    pub(super) fn room(&self) -> usize {
        match self.filter {
            Filter::Open => 0,
            _ if self.queues.passed.len() >= MAX_PASSED => 0,
            _ => MAX_UNSEEN.saturating_sub(self.queues.unseen),
        }
    }

    #[cold]
    fn take(&mut self, data: Bytes<'_>) -> io::Result<usize> {
        let (len, held) = (data.len().min(self.room()), &mut self.queues.held);
        let start = held.len();
        held.resize(start + len, 0);
        data.copy_to(&mut held[start..]);
        self.queues.unseen += len;
        self.owes_room |= len < data.len();
        self.has_changed |= len > 0;
        self.settle_charge().map(|()| len)
    }
}

impl Gated<'_> {
    fn lookups(&mut self) -> Option<&mut super::Lookups> {
        match &mut self.gate.as_mut()?.filter {
            Filter::Lookups(lookups) => Some(lookups),
            Filter::Opening(_) | Filter::Open => None,
        }
    }
}

impl HostSocket for Gated<'_> {
    #[inline]
    fn send(&mut self, data: &[Span<'_>]) -> io::Result<usize> {
        match &mut self.gate {
            Some(gate) => gate.take(Bytes::new(data)),
            None => self.peer.send(data),
        }
    }

    #[inline]
    fn send_room(&mut self) -> usize {
        match self.gate {
            Some(_) => NOMINAL_ROOM,
            None => self.peer.send_room(),
        }
    }

    fn await_room(&mut self) {
        if let Some(gate) = &mut self.gate {
            gate.owes_room = true;
        }
        self.peer.await_room();
    }

    #[inline]
    fn peek(&mut self, offset: usize, room: &[SpanMut<'_>]) -> io::Result<Peeked> {
        match self.lookups() {
            Some(lookups) => Ok(lookups.peek(offset, room)),
            None => self.peer.peek(offset, room),
        }
    }

    #[inline]
    fn discard(&mut self, count: usize) -> io::Result<()> {
        if let Some(gate) = &mut self.gate {
            gate.has_changed = true;
        }
        match self.lookups() {
            Some(lookups) => lookups.discard(count),
            None => self.peer.discard(count)?,
        }
        Ok(())
    }

    fn peekable(&mut self) -> usize {
        match self.gate {
            Some(_) => 0,
            None => self.peer.peekable(),
        }
    }

    fn shutdown(&mut self) -> io::Result<()> {
        match &mut self.gate {
            Some(gate) => (gate.queues.guest_end, gate.has_changed) = (StreamEnd::Held, true),
            None => self.peer.shutdown()?,
        }
        Ok(())
    }

    fn keep_alive(&mut self, idle: Duration) {
        self.peer.keep_alive(idle);
    }

    fn unacknowledged(&mut self) -> usize {
        let queues = self.gate.as_ref().map(|gate| &gate.queues);
        queues.map_or(0, |queues| queues.unseen + queues.passed.len()) + self.peer.unacknowledged()
    }

    fn has_received_fin(&mut self) -> bool {
        self.peer.has_received_fin()
    }
}
