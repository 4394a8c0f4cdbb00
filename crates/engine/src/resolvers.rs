//! Which of the host's resolvers to ask.

use std::time::{Duration, Instant};

/// How long a resolver may stay silent before the next is asked as well.
pub(crate) const PATIENCE: Duration = Duration::from_millis(500);
/// How often resolvers that were passed over get a copy of a query.
const RECHECK: Duration = Duration::from_secs(30);

/// The earliest resolver in the host's list that is not known to fail.
#[derive(Debug, Default)]
pub(crate) struct Preference {
    index: usize,
    recheck: Option<Instant>,
}

impl Preference {
    /// The resolver to ask first.
    pub(crate) fn first(&self) -> usize {
        self.index
    }

    /// Resolver `index`, of `count`, was silent or has refused.
    pub(crate) fn on_failure(&mut self, index: usize, count: usize, now: Instant) {
        if index == self.index {
            (self.index, self.recheck) = ((index + 1) % count.max(1), Some(now + RECHECK));
        }
    }

    /// Resolver `index` has answered, however late.
    pub(crate) fn on_answer(&mut self, index: usize) {
        self.index = self.index.min(index);
    }

    /// The resolvers to give another chance now, without waiting for them.
    pub(crate) fn rechecks(&mut self, now: Instant) -> std::ops::Range<usize> {
        if self.recheck.is_none_or(|recheck| now < recheck) {
            return 0..0;
        }
        self.recheck = Some(now + RECHECK);
        0..self.index
    }
}
