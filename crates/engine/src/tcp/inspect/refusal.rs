//! The rest of a connection whose first message was denied: the guest gets our reply, and a clean end.

use std::time::{Duration, Instant};

use passt_tcp::{Peeked, Rest};
use passt_wire::SpanMut;

/// How long the guest may take to read the reply and close. It is then reset.
const TIMEOUT: Duration = Duration::from_secs(10);

/// Stands in for the server. What the guest still sends, such as a body, goes nowhere.
#[derive(Debug)]
pub(super) struct Refusal {
    reply: Vec<u8>,
    expires: Instant,
}

impl Refusal {
    pub(super) fn new(reply: Vec<u8>, now: Instant) -> Self {
        Self {
            reply,
            expires: now + TIMEOUT,
        }
    }

    pub(super) fn deadline(&self) -> Instant {
        self.expires
    }

    pub(super) fn peek(&self, offset: usize, room: &[SpanMut<'_>]) -> Peeked {
        let waiting = self.reply.get(offset..).unwrap_or_default();
        let len = super::copy_into(room, waiting);
        Peeked {
            len,
            rest: if len < waiting.len() {
                Rest::More
            } else {
                Rest::End
            },
        }
    }

    pub(super) fn discard(&mut self, count: usize) {
        self.reply.drain(..count.min(self.reply.len()));
    }

    pub(super) fn memory(&self) -> usize {
        self.reply.capacity()
    }
}
