//! A socket behind its filter, as the connection sees it.

use std::io;
use std::time::Duration;

use passt_linux::Interest;
use passt_tcp::{HostSocket, Peeked};
use passt_wire::{Bytes, Span, SpanMut};

use super::{Filter, Kind, StreamEnd};
use crate::tcp::socket::Peer;

/// The room that a filter with its own data claims to have. The pool makes up the difference.
const NOMINAL_ROOM: usize = 64 << 10;

/// A connection's socket, behind its filter if it has one.
pub(in crate::tcp) struct Filtered<'a> {
    peer: Peer<'a>,
    filter: Option<&'a mut Filter>,
}

impl<'a> Filtered<'a> {
    #[inline]
    pub(in crate::tcp) fn new(peer: Peer<'a>, filter: Option<&'a mut Filter>) -> Self {
        Self { peer, filter }
    }

    pub(in crate::tcp) fn on_ready(&mut self, ready: Interest) {
        self.peer.on_ready(ready);
    }

    /// Whether the connection is denied, so that the socket no longer matters.
    pub(in crate::tcp) fn is_refusing(&self) -> bool {
        self.filter.as_deref().is_some_and(Filter::is_refusing)
    }

    /// Whether the guest's data comes from the filter, and goes to it.
    fn has_own_data(&self) -> bool {
        self.filter
            .as_ref()
            .is_some_and(|filter| !matches!(filter.kind, Kind::Names(_)))
    }
}

impl Filter {
    fn take(&mut self, data: Bytes<'_>, peer: &mut Peer<'_>) -> io::Result<usize> {
        let (len, needs_turn) = match &mut self.kind {
            Kind::Names(names) => (names.take(data, peer)?, names.needs_turn()),
            Kind::Lookups(lookups) => {
                let len = lookups.take(data);
                (len, len > 0)
            }
            Kind::Refusal(_) => (data.len(), false),
        };
        // If the socket itself is full, it reports room by itself.
        self.owes_room |= len < data.len() && !self.takes_data();
        self.has_changed |= needs_turn;
        self.update_charge().map(|()| len)
    }
}

impl HostSocket for Filtered<'_> {
    #[inline]
    fn send(&mut self, data: &[Span<'_>]) -> io::Result<usize> {
        match &mut self.filter {
            Some(filter) => filter.take(Bytes::new(data), &mut self.peer),
            None => self.peer.send(data),
        }
    }

    #[inline]
    fn send_room(&mut self) -> usize {
        match self.has_own_data() {
            true => NOMINAL_ROOM,
            false => self.peer.send_room(),
        }
    }

    fn await_room(&mut self) {
        match &mut self.filter {
            // The socket has room, and asking it to report that would wake us for ever.
            Some(filter) if !filter.takes_data() => filter.owes_room = true,
            _ => self.peer.await_room(),
        }
    }

    #[inline]
    fn peek(&mut self, offset: usize, room: &[SpanMut<'_>]) -> io::Result<Peeked> {
        match self.filter.as_deref_mut().map(|filter| &mut filter.kind) {
            None => self.peer.peek(offset, room),
            Some(Kind::Names(names)) => names.peek(offset, room, &mut self.peer),
            Some(Kind::Lookups(lookups)) => Ok(lookups.peek(offset, room)),
            Some(Kind::Refusal(refusal)) => Ok(refusal.peek(offset, room)),
        }
    }

    #[inline]
    fn discard(&mut self, count: usize) -> io::Result<()> {
        match self.filter.as_deref_mut() {
            None => {}
            Some(Filter {
                kind: Kind::Names(names),
                ..
            }) => names.on_discarded(count),
            Some(Filter {
                kind: Kind::Refusal(refusal),
                ..
            }) => {
                refusal.discard(count);
                return Ok(());
            }
            Some(Filter {
                kind: Kind::Lookups(lookups),
                has_changed,
                ..
            }) => {
                *has_changed = true;
                lookups.discard(count);
                return Ok(());
            }
        }
        self.peer.discard(count)
    }

    fn grow_receive_buffer(&mut self, len: usize) {
        self.peer.grow_receive_buffer(len);
    }

    fn shutdown(&mut self) -> io::Result<()> {
        match &mut self.filter {
            Some(filter) => (filter.guest_end, filter.has_changed) = (StreamEnd::Held, true),
            None => self.peer.shutdown()?,
        }
        Ok(())
    }

    fn probe_peer(&mut self) {
        self.peer.probe_peer();
    }

    fn peer_silence(&mut self) -> Option<Duration> {
        self.peer.peer_silence()
    }

    fn unacknowledged(&mut self) -> usize {
        let held = self
            .filter
            .as_ref()
            .is_some_and(|filter| filter.has_deliverable_data());
        usize::from(held) + self.peer.unacknowledged()
    }

    fn has_received_fin(&mut self) -> bool {
        self.peer.has_received_fin()
    }
}
