//! How to wait when there is nothing to do.
//!
//! Waking a process costs the waker and the woken more than a packet does. Two kinds
//! of traffic pay that for every packet, and each has its remedy. Any other, and
//! whatever is light or paced, just sleeps.

use std::time::{Duration, Instant};

use super::stream::Stream;
use crate::interactive::{Interactive, SMALL};
use crate::side::{PerSide, Side};

/// The longest pause that counts as short, and so the longest poll.
const SHORT: Duration = Duration::from_micros(150);
/// The short pauses that make a pattern. A paced request and its answer make only a few.
const STREAK: u8 = 16;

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

#[cfg(test)]
mod tests {
    use super::super::stream::{NAP, SHORTEST_NAP};
    use super::*;

    /// The waits in the last round of `steps`: bytes in each direction, then a pause in microseconds.
    fn settled(steps: &[([u64; 2], u64)]) -> Vec<Wait> {
        settled_with(steps, |_, _| {})
    }

    /// The same, calling `before` at each step.
    fn settled_with(steps: &[([u64; 2], u64)], before: fn(&mut Interactive, Instant)) -> Vec<Wait> {
        let (mut pace, mut interactive) = (Pace::default(), Interactive::default());
        let (mut now, mut traffic) = (Instant::now(), PerSide::<u64>::default());
        let mut step = |&(moved, pause): &([u64; 2], u64)| {
            traffic.guest += moved[0];
            traffic.host += moved[1];
            before(&mut interactive, now);
            let wait = pace.on_idle(now, traffic, &interactive);
            now += Duration::from_micros(pause);
            if Duration::from_micros(pause) > SHORT {
                let again = pace.on_idle(now, traffic, &interactive);
                assert_eq!(again, Wait::Sleep, "it never stops");
            }
            pace.on_event(now);
            wait
        };
        (0..1000)
            .map(|_| steps.iter().map(&mut step).collect())
            .last()
            .unwrap_or_default()
    }

    fn naps<const N: usize>(micros: [u64; N]) -> [Wait; N] {
        micros.map(|micros| Wait::Nap(Duration::from_micros(micros)))
    }

    #[test]
    fn a_fast_exchange_is_polled_for() {
        assert_eq!(settled(&[([64, 0], 20), ([0, 64], 20)]), [Wait::Poll; 2]);
    }

    #[test]
    fn a_stream_is_napped_on() {
        assert_eq!(
            settled(&[([0, 1400], 10), ([0, 0], 10)]),
            [Wait::Nap(NAP); 2]
        );
    }

    /// The longest nap, in microseconds.
    fn longest(waits: Vec<Wait>) -> Option<u128> {
        let length = |wait| match wait {
            Wait::Nap(length) => Some(length.as_micros()),
            _ => None,
        };
        waits.into_iter().filter_map(length).max()
    }

    #[test]
    fn a_slow_stream_gets_long_naps() {
        let uneven = [([0, 128 << 10], 1000), ([0, 64 << 10], 1000)];
        assert_eq!(longest(settled(&uneven)), Some(2000));
    }

    #[test]
    fn one_long_pause_does_not_slow_a_fast_stream() {
        let mut steps = vec![([0, 256 << 10], 100); 30];
        steps.push(([0, 256 << 10], 2000));
        assert!(longest(settled(&steps)).is_some_and(|nap| nap < 200));
    }

    #[test]
    fn a_sender_with_a_small_window_gets_no_long_naps() {
        assert_eq!(settled(&[([0, 32 << 10], 200)]), naps([400]));
    }

    #[test]
    fn naps_that_end_after_the_data_shrink() {
        let burst = [([0, 32 << 10], 20), ([0, 32 << 10], 200)];
        assert_eq!(settled(&burst), naps([400, 350]));
    }

    #[test]
    fn the_tail_of_a_write_does_not_end_a_stream() {
        let write = [([64 << 10, 0], 900), ([64 << 10, 0], 900), ([192, 0], 900)];
        assert_eq!(settled(&write), naps([1800; 3]));
        let whole_segment = [([64 << 10, 0], 900), ([1472, 0], 900)];
        assert!(!settled(&whole_segment).contains(&Wait::Sleep));
    }

    #[test]
    fn a_stream_with_pauses_longer_than_any_nap_just_sleeps() {
        assert_eq!(settled(&[([0, 200 << 10], 4000)]), [Wait::Sleep]);
    }

    #[test]
    fn a_guest_that_waits_for_its_window_is_not_napped_on() {
        assert_eq!(settled(&[([500_000, 0], 300)]), [Wait::Sleep]);
        assert_eq!(settled(&[([200_000, 0], 100)]), [Wait::Sleep]);
    }

    #[test]
    fn datagrams_keep_naps_short() {
        let waits = settled_with(&[([0, 64 << 10], 200)], Interactive::on_datagram);
        assert_eq!(waits, [Wait::Nap(NAP)]);
    }

    #[test]
    fn a_stream_beside_requests_is_napped_on_only_briefly() {
        let mut steps = vec![([0, 65_000], 20); 50];
        steps.push(([64, 0], 20));
        let waits = settled(&steps);
        assert!(waits.contains(&Wait::Nap(SHORTEST_NAP)) && !waits.contains(&Wait::Nap(NAP)));
    }

    #[test]
    fn paced_traffic_and_large_exchanges_just_sleep() {
        assert_eq!(settled(&[([64, 0], 20), ([0, 64], 1000)]), [Wait::Sleep; 2]);
        assert_eq!(settled(&[([1400, 0], 500)]), [Wait::Sleep]);
        assert_eq!(
            settled(&[([4096, 0], 20), ([0, 4096], 20)]),
            [Wait::Sleep; 2]
        );
    }
}
