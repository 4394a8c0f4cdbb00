//! How patterns of traffic are waited for, once the pace has settled.

use super::idle::*;
use super::stream::{NAP, SHORTEST_NAP};
use super::*;
use crate::io::PerSide;
use std::time::{Duration, Instant};

/// The bytes from the guest and from the host, and then a pause in microseconds.
type Step = ([u64; 2], u64);

/// The waits in the second half of 2,000 rounds of `steps`.
fn settled(steps: &[Step]) -> Vec<Wait> {
    settled_with(steps, |_, _| {})
}

/// The same, calling `before` at each step.
fn settled_with(steps: &[Step], before: fn(&mut Interactive, Instant)) -> Vec<Wait> {
    let (mut pace, mut interactive) = (Pace::default(), Interactive::default());
    let (mut now, mut traffic) = (Instant::now(), PerSide::<u64>::default());
    let step = |&(moved, pause): &Step| {
        traffic.guest += moved[0];
        traffic.host += moved[1];
        before(&mut interactive, now);
        let wait = pace.on_idle(now, traffic, &interactive);
        let pause = Duration::from_micros(pause);
        now += pause;
        let ends_early = match wait {
            Wait::Nap(length) => length < pause,
            Wait::Poll | Wait::Sleep => SHORT < pause,
        };
        if ends_early {
            let again = pace.on_idle(now, traffic, &interactive);
            assert_eq!(again, Wait::Sleep, "it never stops");
        }
        pace.on_event(now);
        wait
    };
    let half = 1000 * steps.len();
    let mut waits = Vec::from_iter(steps.iter().cycle().take(2 * half).map(step));
    waits.split_off(half)
}

/// The wait that `steps` always get, if there is just one.
fn always(steps: &[Step]) -> Option<Wait> {
    let mut waits = settled(steps);
    waits.dedup();
    waits.pop().filter(|_| waits.is_empty())
}

/// The lengths of the naps, in microseconds.
fn naps(waits: &[Wait]) -> impl Iterator<Item = u128> {
    waits.iter().filter_map(|wait| match wait {
        Wait::Nap(length) => Some(length.as_micros()),
        _ => None,
    })
}

#[test]
fn a_fast_exchange_is_polled_for() {
    assert_eq!(always(&[([64, 0], 20), ([0, 64], 20)]), Some(Wait::Poll));
}

#[test]
fn a_stream_is_napped_on() {
    let waits = always(&[([0, 1400], 10), ([0, 0], 10)]);
    assert_eq!(waits, Some(Wait::Nap(NAP)));
}

#[test]
fn a_slow_stream_gets_long_naps() {
    let waits = settled(&[([0, 128 << 10], 1000), ([0, 64 << 10], 1000)]);
    assert_eq!(naps(&waits).max(), Some(2000));
}

#[test]
fn one_long_pause_does_not_slow_a_fast_stream() {
    let mut steps = vec![([0, 256 << 10], 100); 30];
    steps.push(([0, 256 << 10], 2000));
    assert!(naps(&settled(&steps)).max().is_some_and(|nap| nap < 200));
}

#[test]
fn a_sender_with_a_small_window_gets_no_long_naps() {
    assert_eq!(naps(&settled(&[([0, 32 << 10], 200)])).max(), Some(400));
}

#[test]
fn naps_that_end_after_the_data_shrink() {
    let waits = settled(&[([0, 32 << 10], 200)]);
    let from_longest = naps(&waits).skip_while(|&nap| nap < 400);
    let expected = [400, 350, 306, 267, 234, 205, 179, 400];
    assert_eq!(Vec::from_iter(from_longest.take(8)), expected);
}

#[test]
fn the_tail_of_a_write_does_not_end_a_stream() {
    let whole = ([64 << 10, 0], 900);
    let waits = settled(&[whole, whole, ([192, 0], 900)]);
    assert_eq!(naps(&waits).count(), waits.len());
    assert_eq!(naps(&waits).max(), Some(1800));
    assert!(!settled(&[whole, ([1472, 0], 900)]).contains(&Wait::Sleep));
}

#[test]
fn naps_that_find_nothing_become_rare() {
    // These pauses outlast any nap, or the pieces are larger than a nap aims for.
    for step in [([0, 200 << 10], 4000), ([0, 300 << 10], 1500)] {
        let waits = settled(&[step]);
        assert!(naps(&waits).count() < waits.len() / 15, "{step:?}");
    }
}

#[test]
fn a_guest_that_waits_for_its_window_is_not_napped_on() {
    assert_eq!(always(&[([500_000, 0], 300)]), Some(Wait::Sleep));
    assert_eq!(always(&[([200_000, 0], 100)]), Some(Wait::Sleep));
}

#[test]
fn datagrams_keep_naps_short() {
    let waits = settled_with(&[([0, 64 << 10], 200)], Interactive::on_datagram);
    assert_eq!(naps(&waits).min(), Some(NAP.as_micros()));
    assert_eq!(naps(&waits).max(), Some(NAP.as_micros()));
}

#[test]
fn a_stream_beside_requests_is_napped_on_only_briefly() {
    let mut steps = vec![([0, 65_000], 20); 50];
    steps.push(([64, 0], 20));
    let waits = settled(&steps);
    assert_eq!(naps(&waits).max(), Some(SHORTEST_NAP.as_micros()));
}

#[test]
fn paced_traffic_and_large_exchanges_just_sleep() {
    for steps in [
        &[([64, 0], 20), ([0, 64], 1000)][..],
        &[([1400, 0], 500)],
        &[([4096, 0], 20), ([0, 4096], 20)],
    ] {
        assert_eq!(always(steps), Some(Wait::Sleep));
    }
}
