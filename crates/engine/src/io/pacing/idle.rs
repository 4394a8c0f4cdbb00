//! How to wait when there is nothing to do.
//!
//! Waking a process costs the waker and the woken more than a packet does. Two kinds
//! of traffic pay that for every packet, and each has its remedy. Any other, and
//! whatever is light or paced, just sleeps.

use std::time::{Duration, Instant};

use super::SMALL;
use crate::io::{PerSide, Side};

/// The longest pause that counts as short, and so the longest poll.
const SHORT: Duration = Duration::from_micros(150);
/// The short pauses that make an exchange. A paced request and its answer make only a few.
const EXCHANGE: u8 = 16;
/// The short pauses that make a flood of datagrams.
const FLOOD: u8 = 8;
/// The length of [`Wait::Nap`]. The kernel adds its timer slack, by default 50 µs.
pub(crate) const NAP: Duration = Duration::from_micros(120);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Wait {
    /// Until an event.
    Sleep,
    /// Not at all: small messages go back and forth, and waking up would be most of their latency.
    ///
    /// Gain: 3 times the round trips, and 1.7 times the new connections.
    /// Cost: a processor that nobody else wants is busy while the exchange lasts.
    Poll,
    /// Briefly, deaf to events: a flood of datagrams then comes in batches, and wakes nobody.
    ///
    /// Gain: 1.6 times the rate of UDP down, and 1.2 times up. TCP batches by itself, and gains
    /// nothing. Cost: other traffic waits for the end of one nap, and then suspends them.
    Nap,
}

/// The payload bytes that have been moved since the start.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Traffic {
    pub(crate) from: PerSide<u64>,
    /// Those that were in datagrams.
    pub(crate) in_datagrams: u64,
}

#[derive(Debug, Default)]
pub(crate) struct Pace {
    /// Short pauses after small messages. A long one takes `EXCHANGE` off, so a few are survived.
    exchanges: u8,
    /// The side that alone has sent, nothing but datagrams, and before how many short pauses.
    flood: Option<(Side, u8)>,
    /// As it was when the last pause began.
    traffic: Traffic,
    /// When the present pause began.
    idle_since: Option<Instant>,
}

impl Pace {
    /// There is nothing to do.
    pub(crate) fn on_idle(&mut self, now: Instant, traffic: Traffic) -> Wait {
        match self.idle_since {
            None => self.classify(traffic),
            // A nap has found nothing.
            Some(_) => self.flood = None,
        }
        let since = *self.idle_since.get_or_insert(now);
        if self.naps() {
            Wait::Nap
        } else if self.exchanges >= EXCHANGE && now < since + SHORT {
            Wait::Poll
        } else {
            Wait::Sleep
        }
    }

    fn naps(&self) -> bool {
        self.flood.is_some_and(|(_, pauses)| pauses >= FLOOD)
    }

    fn classify(&mut self, traffic: Traffic) {
        let before = std::mem::replace(&mut self.traffic, traffic);
        let moved = |side| traffic.from[side] - before.from[side];
        let total = moved(Side::Host) + moved(Side::Guest);
        self.exchanges = match total {
            ..=SMALL => (self.exchanges + 1).min(4 * EXCHANGE),
            _ => 0,
        };
        // Bare acknowledgements say nothing either way.
        if total == 0 {
            return;
        }
        let is_flood = total > SMALL && traffic.in_datagrams - before.in_datagrams == total;
        let mut sides = Side::BOTH.into_iter();
        let sender = sides.find(|side| is_flood && moved(*side) == total);
        self.flood = sender.map(|sender| match self.flood {
            Some((side, pauses)) if side == sender => (side, pauses.saturating_add(1)),
            _ => (sender, 0),
        });
    }

    /// An event has come.
    pub(crate) fn on_event(&mut self, now: Instant) {
        let pause = self.idle_since.take().map(|since| now - since);
        if !self.naps() && pause.is_some_and(|pause| pause >= SHORT) {
            self.exchanges = self.exchanges.saturating_sub(EXCHANGE);
            self.flood = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The bytes from the guest and from the host, and then a pause in microseconds.
    type Step = ([u64; 2], u64);
    const UDP: bool = true;
    const TCP: bool = false;

    /// The different waits in the second half of 200 rounds of `steps`.
    fn settled(is_udp: bool, steps: &[Step]) -> Vec<Wait> {
        let (mut pace, mut traffic) = (Pace::default(), Traffic::default());
        let mut now = Instant::now();
        let step = |&([up, down], pause): &Step| {
            traffic.from.guest += up;
            traffic.from.host += down;
            traffic.in_datagrams += u64::from(is_udp) * (up + down);
            let (wait, pause) = (pace.on_idle(now, traffic), Duration::from_micros(pause));
            now += pause;
            if pause > SHORT {
                assert_eq!(pace.on_idle(now, traffic), Wait::Sleep, "it never stops");
            }
            pace.on_event(now);
            wait
        };
        let half = 100 * steps.len();
        let mut waits = Vec::from_iter(steps.iter().cycle().take(2 * half).map(step));
        waits.drain(..half);
        waits.dedup();
        waits
    }

    #[test]
    fn a_fast_exchange_is_polled_for() {
        for protocol in [TCP, UDP] {
            let waits = settled(protocol, &[([64, 0], 20), ([0, 64], 20)]);
            assert_eq!(waits, [Wait::Poll]);
        }
    }

    #[test]
    fn only_a_flood_of_datagrams_is_napped_on() {
        for moved in [[0, 1400], [1400, 0]] {
            let steps = [(moved, 10), ([0, 0], 10)];
            assert_eq!(settled(UDP, &steps), [Wait::Nap]);
            assert_eq!(settled(TCP, &steps), [Wait::Sleep]);
        }
    }

    #[test]
    fn requests_suspend_naps() {
        let mut steps = vec![([0, 1400], 20); FLOOD.into()];
        steps.push(([64, 0], 20));
        assert_eq!(settled(UDP, &steps), [Wait::Sleep]);
    }

    #[test]
    fn paced_traffic_and_large_exchanges_just_sleep() {
        for steps in [
            &[([64, 0], 20), ([0, 64], 1000)][..],
            &[([1400, 0], 500)],
            &[([0, 32 << 10], 1000)],
            &[([4096, 0], 20), ([0, 4096], 20)],
        ] {
            assert_eq!(settled(UDP, steps), [Wait::Sleep], "{steps:?}");
        }
    }
}
