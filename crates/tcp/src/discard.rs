//! When acknowledged bytes leave the socket.
//!
//! Each discard from a full socket makes the kernel tell the peer, and makes the peer send.
//! That costs nearly as much for a few bytes as for many, so a slow guest's are gathered.

use std::io;
use std::time::{Duration, Instant};

use crate::ranges::Range;
use crate::{HostSide, HostSocket, Seq};

/// The most that is gathered. The kernel enlarges a socket to several times what is read at once.
const BATCH: usize = 1 << 20;
/// The longest time between two discards in which bytes are gathered. Without it, the peer
/// of a guest that reads a trickle would see no progress for minutes, and give up.
const MAX_DELAY: Duration = Duration::from_millis(16);

/// How far the socket's bytes have been discarded.
#[derive(Debug)]
pub(crate) struct DiscardCursor {
    first: Seq,
    gather_until: Option<Instant>,
}

impl DiscardCursor {
    pub(crate) fn new(first: Seq) -> Self {
        Self {
            first,
            gather_until: None,
        }
    }

    /// Where the byte `seq` is in the socket.
    pub(crate) fn offset(&self, seq: Seq) -> usize {
        seq.since(self.first)
    }

    /// Drops all that is before `flight`.
    pub(crate) fn discard(
        &mut self,
        flight: Range,
        socket: &mut impl HostSocket,
    ) -> io::Result<()> {
        let acked = self.offset(flight.start);
        self.first = flight.start;
        match acked {
            0 => Ok(()),
            count => socket.discard(count),
        }
    }

    /// Drops all that is before `flight`, unless that can wait for the next acknowledgement.
    ///
    /// It can while the socket has as much that is unsent, which feeds the guest until the peer
    /// has caught up. So a distant peer never leaves the guest waiting.
    pub(crate) fn gather(
        &mut self,
        flight: Range,
        host: &mut HostSide<'_, impl HostSocket>,
    ) -> io::Result<()> {
        let acked = self.offset(flight.start);
        let is_early = acked < BATCH && self.gather_until.is_some_and(|end| host.now < end);
        if acked == 0 || (is_early && host.socket.peekable() >= self.offset(flight.end) + acked) {
            return Ok(());
        }
        self.gather_until = Some(host.now + MAX_DELAY);
        self.discard(flight, host.socket)
    }
}
