//! One side goes away, and the other still gets what was acknowledged.

use passt_tcp::Ending;

use crate::link::Packet;
use crate::rig::Rig;
use crate::script::*;

/// The peer has sent three segments and reset. The guest has taken one and closed its window.
fn flushing() -> Rig {
    let mut rig = Rig::established();
    rig.guest_sends(&[ack(0).window(1600)]);
    rig.peer_sends(&bytes(0..3 * MSS));
    rig.guest_sends(&[ack(MSS).window(0)]);
    rig.peer_resets();
    rig.take();
    rig
}

/// The guest has reset after 3,000 acknowledged bytes, of which the socket has taken 1,000.
fn draining() -> Rig {
    let mut rig = Rig::established();
    rig.socket.capacity = 1000;
    rig.guest_sends(&[data(0..3000)]);
    assert_eq!(rig.last().acked(), 3000);
    rig.guest_sends(&[bare().at(3000).rst()]);
    rig
}

#[test]
fn the_peers_reset_follows_its_data_even_if_that_is_lost() {
    let mut rig = Rig::established();
    rig.socket.incoming.extend(bytes(0..10));
    rig.peer_resets();
    rig.expect(&["PA 0+10 ack 0"]);
    rig.wait(ms(220));
    rig.expect(&["PA 0+10 ack 0"]);
    rig.guest_sends(&[ack(10)]);
    rig.expect(&["RA 10+0 ack 0"]);
    assert_eq!(rig.ending, Some(Ending::Aborted));
}

#[test]
fn a_stream_that_ended_before_the_reset_ends_cleanly() {
    let mut rig = Rig::established();
    rig.socket.incoming.extend(bytes(0..10));
    rig.socket.peer_closed = true;
    rig.peer_resets();
    rig.expect(&["PA 0+10 ack 0", "FA 10+0 ack 0"]);
    rig.guest_sends(&[ack(11)]);
    rig.expect(&["RA 11+0 ack 0"]);
}

#[test]
fn a_failed_write_is_not_acknowledged() {
    let mut rig = Rig::established();
    rig.socket.broken = true;
    rig.guest_sends(&[data(0..10)]);
    rig.expect(&["RA 0+0 ack 0"]);
}

#[test]
fn a_guest_that_only_reads_may_pause_for_an_hour() {
    let mut rig = flushing();
    for _ in 0..60 {
        rig.wait(ms(60_000));
        rig.take();
        rig.guest_sends(&[ack(MSS).at(-1).window(0)]);
        rig.expect(&["A 1460+0 ack 0"]);
    }
    rig.guest_sends(&[ack(MSS).fin()]);
    rig.expect(&["A 1460+1460 ack 1", "PA 2920+1460 ack 1"]);
    rig.guest_sends(&[ack(3 * MSS).at(1)]);
    rig.expect(&["RA 4380+0 ack 1"]);
}

#[test]
fn a_guest_that_writes_and_does_not_read_is_reset() {
    for (written, timeout) in [(10, 30_000), (MSS, 3000)] {
        let mut rig = flushing();
        rig.guest_sends(&[data(0..written).acking(MSS).window(0)]);
        rig.wait(ms(timeout - 1));
        assert_eq!(rig.ending, None);
        rig.wait(ms(1));
        assert_eq!(rig.last().brief(), "RA 1460+0 ack 0");
    }
}

#[test]
fn a_guest_that_waits_for_our_window_is_invited_to_send() {
    let mut rig = Rig::established();
    rig.socket.capacity = 1000;
    rig.guest_sends(&segments(0..65_535));
    rig.guest_sends(&[ack(0).at(65_535).window(0)]);
    rig.peer_sends(&bytes(0..10));
    rig.peer_resets();
    assert!(rig.last().offered() > MSS);
    assert_eq!((rig.pool.held(), rig.pool.promised()), (0, 0));
}

#[test]
fn data_that_came_with_a_reset_during_the_handshake_is_delivered() {
    let outbound: fn(&mut Rig) = |rig| rig.guest_sends(&[syn(1460, true)]);
    let openings: [(_, Packet); 2] = [(outbound, bare()), (Rig::peer_connects, syn_ack())];
    for (open, answer) in openings {
        let mut rig = Rig::closed();
        open(&mut rig);
        rig.socket.incoming.extend(bytes(0..10));
        rig.peer_resets();
        assert!(rig.last().header.syn);
        rig.guest_sends(&[answer]);
        rig.expect(&["PA 0+10 ack 0"]);
        rig.guest_sends(&[ack(10)]);
        rig.expect(&["RA 10+0 ack 0"]);
    }
}

#[test]
fn the_guests_reset_is_passed_on_at_once_if_the_peer_has_everything() {
    let mut rig = Rig::established();
    rig.guest_sends(&[data(0..10)]);
    rig.peer_reads(10);
    rig.guest_sends(&[bare().at(10).rst()]);
    assert_eq!(rig.ending, Some(Ending::Aborted));
}

#[test]
fn the_guests_reset_follows_its_data_to_a_slow_peer() {
    let mut rig = draining();
    for _ in 0..3 {
        rig.wait(ms(29_000));
        assert_eq!(rig.ending, None);
        rig.peer_reads(1000);
    }
    rig.wait(ms(500));
    rig.expect(&[]);
    assert_eq!(
        (rig.ending, rig.socket.shut_down),
        (Some(Ending::Aborted), false)
    );
    assert_eq!(rig.socket.delivered, bytes(0..3000));
}

#[test]
fn a_peer_that_does_not_read_is_reset_and_sooner_if_it_writes() {
    for (written, timeout) in [(0, 30_000), (5000, 3000)] {
        let mut rig = draining();
        rig.peer_sends(&bytes(0..written));
        rig.wait(ms(timeout - 1));
        assert_eq!(rig.ending, None);
        rig.wait(ms(501));
        assert_eq!((rig.ending, rig.pool.held()), (Some(Ending::Aborted), 0));
    }
}

#[test]
fn an_answer_to_a_guest_that_has_closed_does_not_cost_the_upload() {
    let mut rig = Rig::established();
    rig.guest_sends(&[data(0..1000).fin()]);
    rig.peer_sends(&bytes(0..10));
    rig.guest_sends(&[bare().at(1001).rst()]);
    rig.wait(ms(600_000));
    assert_eq!((rig.ending, rig.socket.shut_down), (None, true));
    rig.peer_reads(1000);
    rig.wait(ms(500));
    assert_eq!(rig.ending, Some(Ending::Aborted));
}

#[test]
fn an_abort_resets_the_guest_at_once_and_only_once() {
    let mut rig = Rig::established();
    rig.guest_sends(&[data(0..5)]);
    rig.peer_sends(&bytes(0..10));
    rig.take();
    let connection = rig.connection.as_mut().unwrap();
    let reset = connection.abort().unwrap();
    assert!(connection.abort().is_none());
    assert_eq!(connection.ending(), Some(Ending::Aborted));
    rig.send_reset(reset);
    rig.expect(&["RA 10+0 ack 5"]);
}
