//! Windows and acknowledgements, in both directions.

use std::time::Duration;

use passt_inany::Family;
use passt_tcp::Pool;

use crate::rig::Rig;
use crate::script::*;

/// Sends all that is offered until the window closes, and returns how much that was.
fn fill(rig: &mut Rig, mut sent: usize, mut window: usize) -> usize {
    while window > 0 {
        rig.guest_sends(&segments(sent..sent + window));
        sent += window;
        let answer = rig.last();
        assert_eq!(answer.acked(), sent, "a byte inside the window was dropped");
        window = answer.offered();
        assert!(window == 0 || window >= MSS, "a tiny window of {window}");
    }
    sent
}

#[test]
fn a_full_socket_closes_the_window_and_room_reopens_it_at_once() {
    let mut rig = Rig::established();
    rig.socket.capacity = 100_000;
    let sent = fill(&mut rig, 0, 60_000);
    while rig.pool.held() > 0 {
        rig.expect(&[]);
        rig.peer_reads(50_000);
    }
    let update = rig.last();
    assert!(update.header.ack && update.acked() == sent && update.offered() >= 65_536);
    assert_eq!(rig.uploaded(), bytes(0..sent));
}

#[test]
fn a_socket_that_takes_less_than_it_claims_or_nothing_loses_no_byte() {
    for capacity in [0, 1, 30_000] {
        let mut rig = Rig::established();
        (rig.socket.capacity, rig.socket.boast) = (capacity, 500_000);
        let sent = fill(&mut rig, 0, 60_000);
        rig.socket.capacity = 1 << 22;
        rig.peer_reads(0);
        assert_eq!(rig.uploaded(), bytes(0..sent));
    }
}

#[test]
fn a_socket_smaller_than_a_segment_still_gets_a_window_for_one() {
    for pool in [Pool::default(), Pool::new(0)] {
        let mut rig = Rig {
            pool,
            ..Rig::scripted(Family::V4, 65520)
        }
        .opened_with(syn(65480, true));
        rig.socket.capacity = 20_000;
        rig.guest_sends(&[data(0..20_000)]);
        rig.peer_reads(20_000);
        assert!(rig.last().offered() >= 65480);
    }
}

#[test]
fn the_window_outgrows_a_small_socket_that_keeps_up() {
    let mut rig = Rig::established();
    rig.socket.capacity = 80_000;
    let mut window = 0;
    for start in (0..3_000_000).step_by(60_000) {
        rig.guest_sends(&[data(start..start + 60_000)]);
        rig.peer_reads(usize::MAX);
        window = rig.last().offered();
    }
    assert!(window > 500_000 && rig.pool.held() == 0);
    assert!(rig.pool.promised() > 500_000);
    rig.wait(Duration::from_secs(3));
    assert_eq!(rig.pool.promised(), 0);
}

#[test]
fn a_distant_peer_keeps_the_socket_full_so_that_it_can_grow() {
    let mut rig = Rig::established();
    rig.socket.capacity = 80_000;
    let mut sent = fill(&mut rig, 0, 60_000);
    for _round_trip in 0..12 {
        assert_eq!(rig.socket.queued.len(), rig.socket.capacity);
        rig.socket.capacity = (rig.socket.capacity * 2).min(2 << 20);
        rig.peer_reads(usize::MAX);
        if let Some(update) = rig.take().pop() {
            sent = fill(&mut rig, sent, update.offered());
        }
        assert!(rig.pool.held() <= 1 << 20);
    }
    assert!(sent > 12 << 20);
}

#[test]
fn at_the_limit_of_the_pool_bytes_stay_unacknowledged() {
    let mut rig = Rig {
        pool: Pool::new(16 << 10),
        ..Rig::established()
    };
    rig.socket.capacity = 1000;
    rig.guest_sends(&segments(0..60_000));
    let acked = rig.last().acked();
    assert!((1000..=1000 + (16 << 10)).contains(&acked) && rig.pool.refusals() > 0);
    rig.socket.capacity = 1 << 20;
    rig.peer_reads(0);
    rig.guest_sends(&segments(acked..60_000));
    assert_eq!(rig.uploaded(), bytes(0..60_000));
}

#[test]
fn a_batch_is_one_write_and_one_acknowledgement() {
    let mut rig = Rig::established();
    rig.guest_sends(&segments(0..40 * MSS));
    rig.expect(&["A 0+0 ack 58400"]);
    assert_eq!(rig.socket.sends, 1);
}

#[test]
fn a_window_that_shrinks_to_zero_restarts_from_the_acknowledgement() {
    for same_batch in [false, true] {
        let mut rig = Rig::established();
        rig.peer_sends(&bytes(0..3 * MSS));
        rig.take();
        if same_batch {
            rig.guest_sends(&[ack(MSS).window(0), ack(MSS)]);
        } else {
            rig.guest_sends(&[ack(MSS).window(0)]);
            rig.expect(&[]);
            rig.guest_sends(&[ack(MSS)]);
        }
        rig.expect(&["A 1460+1460 ack 0", "PA 2920+1460 ack 0"]);
    }
}

#[test]
fn probes_rediscover_a_window_and_a_slow_guest_is_not_reset() {
    let mut rig = Rig::established();
    rig.guest_sends(&[ack(0).window(0)]);
    rig.peer_sends(&bytes(0..100));
    for _ in 0..2000 {
        assert!(rig.wait(Duration::from_secs(10)) <= 5);
        assert_eq!(rig.last().brief(), "A -1+0 ack 0");
        rig.guest_sends(&[ack(0).window(0)]);
    }
    assert_eq!(
        rig.socket.peeks, 0,
        "work was done for a guest that cannot take it"
    );
    rig.guest_sends(&[ack(0)]);
    rig.expect(&["PA 0+100 ack 0"]);
}

#[test]
fn keep_alives_are_answered_and_their_window_used_but_signal_no_loss() {
    let mut rig = Rig::closed().opened_with(syn(1460, false));
    rig.guest_sends(&[ack(0).window(1600)]);
    rig.peer_sends(&bytes(0..2 * MSS));
    rig.expect(&["PA 0+1460 ack 0"]);
    for _ in 0..4 {
        rig.guest_sends(&[ack(0).at(-1).window(1600)]);
        rig.expect(&["A 1460+0 ack 0"]);
    }
    rig.guest_sends(&[ack(0).at(-1)]);
    rig.expect(&["PA 1460+1460 ack 0"]);
}

#[test]
fn tiny_messages_are_pushed_without_delay() {
    let mut rig = Rig::scripted(Family::V4, 65520).opened_with(syn(65480, true));
    rig.guest_sends(&[ack(0).window(60_000)]);
    for start in 0..3 {
        rig.peer_sends(&bytes(start..start + 1));
        rig.guest_sends(&[data(start..start + 1).window(60_000)]);
        rig.expect(&[
            &format!("PA {start}+1 ack {start}"),
            &format!("A {0}+0 ack {0}", start + 1),
        ]);
        assert_eq!(rig.uploaded().len(), start + 1);
    }
}

#[test]
fn full_segments_fit_the_largest_frame() {
    for (family, mtu) in Family::ALL
        .into_iter()
        .flat_map(|family| [65519, 65520, 65521].map(|mtu| (family, mtu)))
    {
        let mut rig = Rig::scripted(family, mtu).opened_with(syn(u16::MAX, true));
        rig.peer_sends(&bytes(0..200_000));
        assert_eq!(
            rig.take()
                .iter()
                .map(|packet| packet.payload.len())
                .sum::<usize>(),
            200_000
        );
    }
}
