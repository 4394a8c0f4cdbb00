//! Pausing downloads while a request is on its way to a near peer and back.
//!
//! Each burst wakes the programs at both ends of its transfer. A program that a message wakes
//! just then may queue behind them for a millisecond, which is many times its round trip.
//!
//! Gain: beside a download, the slowest requests take 0.4 of the time, and the median 0.7.
//! Cost: that download loses at most a third of its time, during which we poll.

use std::time::{Duration, Instant};

/// The longest wait for an answer.
const ANSWER: Duration = Duration::from_micros(500);
/// The time that the guest gets to read a message.
const READING: Duration = Duration::from_micros(100);
/// Waiting is in vain for a peer that took longer than this to answer last time.
const NEAR: Duration = Duration::from_millis(2);
/// After a hold, bulk runs at least this many times as long.
const BULK_SHARE: u32 = 2;

#[derive(Debug, Default)]
pub(crate) struct DownloadPause {
    /// When the request was sent that has no answer yet.
    asked: Option<Instant>,
    peer_is_near: bool,
    /// The start and the end of the latest hold.
    latest: Option<(Instant, Instant)>,
    is_enforced: bool,
    has_held: bool,
}

impl DownloadPause {
    /// The guest has sent a small message.
    #[inline]
    pub(crate) fn on_request(&mut self, now: Instant) {
        self.asked = Some(now);
        if self.peer_is_near {
            self.hold_for(ANSWER, now);
        }
    }

    /// The guest has been sent a small message.
    #[inline]
    pub(crate) fn on_message(&mut self, now: Instant) {
        if let Some(asked) = self.asked.take() {
            self.peer_is_near = now < asked + NEAR;
        }
        self.hold_for(READING, now);
    }

    /// Downloads miss their turns until [`Self::end_round`], if the hold is on. Only a driver
    /// calls it: on a clock that stands still, they would never have another.
    #[inline]
    pub(crate) fn begin_round(&mut self, now: Instant) {
        (self.is_enforced, self.has_held) = (self.is_on(now), false);
    }

    #[inline]
    pub(crate) fn end_round(&mut self) {
        self.is_enforced = false;
    }

    /// Whether a download misses the turn that it has now.
    #[inline]
    pub(crate) fn holds_download(&mut self) -> bool {
        self.has_held = self.is_enforced;
        self.has_held
    }

    /// Whether a download missed its turn in the last round.
    pub(crate) fn has_held(&self) -> bool {
        self.has_held
    }

    fn is_on(&self, now: Instant) -> bool {
        self.latest.is_some_and(|(_, end)| now < end)
    }

    fn hold_for(&mut self, length: Duration, now: Instant) {
        let start = match self.latest {
            Some((start, end)) if now < end => start,
            Some((start, end)) if now < end + (end - start) * BULK_SHARE => return,
            _ => now,
        };
        self.latest = Some((start, (now + length).min(start + ANSWER + READING)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The microseconds of each `period` that are held, if requests are answered after `delay`.
    fn held(period: u32, delay: u32) -> u32 {
        const PERIODS: u32 = 1000;
        let (mut hold, start) = (DownloadPause::default(), Instant::now());
        let is_held = |micros: &u32| {
            let now = start + Duration::from_micros((*micros).into());
            match micros % period {
                0 => hold.on_request(now),
                phase if phase == delay => hold.on_message(now),
                _ => {}
            }
            hold.is_on(now)
        };
        ((0..period * PERIODS).filter(is_held).count() as u32).div_ceil(PERIODS)
    }

    #[test]
    fn bulk_waits_until_a_near_peers_answer_is_read() {
        assert_eq!(held(1200, 150), 250);
    }

    #[test]
    fn downloads_are_held_only_in_a_drivers_round() {
        let (mut hold, now) = (DownloadPause::default(), Instant::now());
        hold.on_message(now);
        assert!(!hold.holds_download());
        hold.begin_round(now);
        assert!(hold.holds_download());
        hold.end_round();
        assert!(hold.has_held());
        assert!(!hold.holds_download());
    }

    #[test]
    fn bulk_does_not_wait_for_a_distant_peer() {
        assert_eq!(held(4000, 3000), 100);
    }

    #[test]
    fn no_pattern_of_messages_takes_more_than_a_third_of_the_time() {
        for (period, delay) in [(30, 10), (90, 80), (300, 150), (600, 590), (1500, 1400)] {
            assert!(held(period, delay) <= period / 3 + 1, "{period}, {delay}");
        }
    }
}
