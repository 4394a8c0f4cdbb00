//! Which of the host's resolvers to ask.

use std::time::{Duration, Instant};

/// How long a resolver may stay silent before the next is asked as well.
pub(crate) const PATIENCE: Duration = Duration::from_millis(500);
/// How often resolvers that were passed over get a copy of a query.
const RECHECK: Duration = Duration::from_secs(30);

/// Which resolvers have failed, and so which to ask first.
#[derive(Debug, Default)]
pub(crate) struct Preference {
    /// By place in the host's list; empty until one fails.
    has_failed: Vec<bool>,
    recheck: Option<Instant>,
}

impl Preference {
    /// The earliest resolver that is not known to fail, or else the earliest.
    pub(crate) fn first(&self) -> usize {
        self.has_failed
            .iter()
            .position(|failed| !failed)
            .unwrap_or(0)
    }

    /// Resolver `index`, of `count`, was silent or has refused. So, then, have
    /// those that were tried on the way to it.
    pub(crate) fn on_failure(&mut self, index: usize, count: usize, now: Instant) {
        self.has_failed.resize(count, false);
        let tried = self.first().min(index)..=index;
        if let Some(tried) = self.has_failed.get_mut(tried) {
            tried.fill(true);
        }
        self.recheck = self.recheck.filter(|at| *at > now).or(Some(now + RECHECK));
    }

    /// Resolver `index` has answered, however late.
    pub(crate) fn on_answer(&mut self, index: usize) {
        if let Some(failed) = self.has_failed.get_mut(index) {
            *failed = false;
        }
    }

    /// The resolvers to give another chance now, without waiting for them.
    pub(crate) fn rechecks(&mut self, now: Instant) -> std::ops::Range<usize> {
        if self.recheck.is_none_or(|recheck| now < recheck) {
            return 0..0;
        }
        self.recheck = Some(now + RECHECK);
        0..self.first()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_slow_answer_does_not_bring_back_a_silent_resolver() {
        let (mut preference, now) = (Preference::default(), Instant::now());
        preference.on_failure(0, 2, now);
        preference.on_failure(1, 2, now);
        preference.on_answer(1);
        assert_eq!(preference.first(), 1);
    }

    #[test]
    fn resolvers_that_were_passed_over_are_rechecked_and_can_return() {
        let (mut preference, now) = (Preference::default(), Instant::now());
        preference.on_failure(1, 3, now);
        assert_eq!((preference.first(), preference.rechecks(now)), (2, 0..0));
        assert_eq!(preference.rechecks(now + RECHECK), 0..2);
        assert_eq!(preference.rechecks(now + RECHECK), 0..0);
        preference.on_answer(0);
        assert_eq!(preference.first(), 0);
    }
}
