//! Polling before sleeping, but only while that pays.

use std::time::{Duration, Instant};

/// The longest poll, and the longest pause that counts as short.
const WINDOW: Duration = Duration::from_micros(100);
/// The short pauses in a row that start polling. A paced request and its answer
/// make only a few.
const STREAK: u8 = 8;
/// More payload than this between two pauses is bulk, which gains from sleeping:
/// its batches grow, and its sender and receiver have the processor.
const SMALL: u64 = 1024;

/// Recognises a fast exchange of small messages, where waking up is most of the latency.
#[derive(Debug, Default)]
pub(crate) struct Spin {
    streak: u8,
    /// When the present pause began.
    idle_since: Option<Instant>,
    /// The traffic count when the last one began.
    traffic: u64,
}

impl Spin {
    /// There is nothing to do. Returns whether to poll rather than sleep.
    pub(crate) fn on_idle(&mut self, now: Instant, traffic: u64) -> bool {
        if traffic - std::mem::replace(&mut self.traffic, traffic) > SMALL {
            self.streak = 0;
        }
        let since = *self.idle_since.get_or_insert(now);
        self.streak >= STREAK && now < since + WINDOW
    }

    /// An event has come.
    pub(crate) fn on_event(&mut self, now: Instant) {
        if let Some(since) = self.idle_since.take() {
            self.streak = if now < since + WINDOW {
                self.streak.saturating_add(1)
            } else {
                0
            };
        }
    }
}
