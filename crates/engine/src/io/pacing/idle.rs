//! How to wait when there is nothing to do.
//!
//! Waking a process costs the waker and the woken more than a packet does. Two kinds
//! of traffic pay that for every packet, and each has its remedy. Any other, and
//! whatever is light or paced, just sleeps.

use std::time::{Duration, Instant};

use super::stream::Stream;
use super::{Interactive, SMALL};
use crate::io::{PerSide, Side};

/// The longest pause that counts as short, and so the longest poll.
pub(super) const SHORT: Duration = Duration::from_micros(150);
/// The short pauses that make a pattern. A paced request and its answer make only a few.
pub(super) const STREAK: u8 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Wait {
    /// Until an event.
    Sleep,
    /// Not at all: small messages go back and forth, and waking up would be most of their latency.
    Poll,
    /// This long, deaf to events: a stream then comes in batches, and its sender wakes nobody.
    Nap(Duration),
}

#[derive(Debug, Default)]
pub(crate) struct Pace {
    /// Short pauses after small messages. A long one takes a whole streak off, so a few are survived.
    exchanges: u8,
    /// The traffic since data last changed direction, as a request and its answer do.
    stream: Option<Stream>,
    /// The payload bytes from each side when the last pause began.
    traffic: PerSide<u64>,
    /// When the present pause began.
    idle_since: Option<Instant>,
    napped: bool,
}

impl Pace {
    /// There is nothing to do, and `traffic` has been moved since the start.
    pub(crate) fn on_idle(
        &mut self,
        now: Instant,
        traffic: PerSide<u64>,
        interactive: &Interactive,
    ) -> Wait {
        let is_new = self.idle_since.is_none();
        let since = *self.idle_since.get_or_insert(now);
        if is_new {
            self.classify(traffic, now);
        } else if let (true, Some(stream)) = (self.napped, &mut self.stream) {
            stream.on_nap_found_nothing();
        }
        let stream = self.stream.as_ref().filter(|_| is_new);
        let nap = stream.and_then(|stream| stream.nap(now, interactive.latest()));
        self.napped = nap.is_some();
        match nap {
            Some(length) => Wait::Nap(length),
            None if self.exchanges >= STREAK && now < since + SHORT => Wait::Poll,
            None => Wait::Sleep,
        }
    }

    fn classify(&mut self, traffic: PerSide<u64>, now: Instant) {
        let before = std::mem::replace(&mut self.traffic, traffic);
        let moved = |side| traffic[side] - before[side];
        let total = moved(Side::Host) + moved(Side::Guest);
        self.exchanges = if total > SMALL {
            0
        } else {
            (self.exchanges + 1).min(4 * STREAK)
        };
        // Bare acknowledgements say nothing either way.
        if total == 0 {
            return;
        }
        let sender = Side::BOTH.into_iter().find(|side| moved(*side) == total);
        match &mut self.stream {
            Some(stream) if Some(stream.sender) == sender => stream.on_data(total, now),
            other => *other = sender.map(|sender| Stream::new(sender, now)),
        }
    }

    /// An event has come.
    pub(crate) fn on_event(&mut self, now: Instant) {
        let Some(pause) = self.idle_since.take().map(|since| now - since) else {
            return;
        };
        if self.napped {
            self.stream.iter_mut().for_each(Stream::on_nap_found_data);
        } else if pause >= SHORT {
            self.exchanges = self.exchanges.saturating_sub(STREAK);
            (self.stream.iter_mut()).for_each(|stream| stream.on_long_pause(pause));
        }
    }
}
