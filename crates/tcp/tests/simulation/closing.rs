//! Half-closing, closing, and long silences.

use std::time::Duration;

use passt_tcp::Ending;

use crate::rig::Rig;
use crate::script::*;

const MINUTE: Duration = Duration::from_secs(60);

#[test]
fn the_end_of_the_stream_waits_for_held_and_missing_data() {
    let mut rig = Rig::established();
    rig.socket.capacity = 1000;
    rig.guest_sends(&[data(2000..3000).fin()]);
    rig.guest_sends(&[data(0..2000)]);
    assert_eq!(rig.last().acked(), 3001);
    for _ in 0..2 {
        assert!(!rig.socket.shut_down);
        rig.peer_reads(1000);
    }
    assert!(rig.socket.shut_down);
    assert_eq!(rig.uploaded(), bytes(0..3000));
}

#[test]
fn lost_data_and_a_lost_fin_are_sent_again() {
    let mut rig = Rig::established();
    rig.peer_sends(&bytes(0..100));
    rig.peer_closes();
    rig.expect(&["PA 0+100 ack 0", "FA 100+0 ack 0"]);
    rig.wait(ms(220));
    rig.expect(&["PA 0+100 ack 0", "FA 100+0 ack 0"]);
    rig.guest_sends(&[ack(100)]);
    rig.wait(ms(220));
    rig.expect(&["FA 100+0 ack 0"]);
    rig.guest_sends(&[ack(101).fin()]);
    rig.expect(&["A 101+0 ack 1"]);
    assert_eq!(rig.ending, Some(Ending::Finished));
}

#[test]
fn a_download_after_a_half_close_recovers_and_ends_with_the_last_ack() {
    let mut rig = Rig::established();
    rig.guest_sends(&[bare().fin().window(2 * MSS + 16)]);
    assert!(rig.socket.shut_down);
    rig.peer_sends(&bytes(0..3 * MSS));
    rig.peer_closes();
    rig.take();
    rig.guest_sends(&[ack(0).at(1).sacking(MSS..2 * MSS)]);
    rig.expect(&["PA 0+1460 ack 1", "FPA 2920+1460 ack 1"]);
    rig.guest_sends(&[ack(3 * MSS).at(1)]);
    assert_eq!(rig.ending, None);
    rig.guest_sends(&[ack(3 * MSS + 1).at(1)]);
    assert_eq!(rig.ending, Some(Ending::Finished));
}

#[test]
fn a_quiet_half_closed_connection_lasts_while_the_guest_knows_it() {
    let mut rig = Rig::established();
    rig.peer_closes();
    rig.guest_sends(&[ack(1)]);
    rig.take();
    for _ in 0..600 {
        rig.wait(MINUTE);
        rig.expect(&["A -1+0 ack 0"]);
        rig.guest_sends(&[ack(1)]);
    }
    rig.wait(MINUTE);
    rig.guest_sends(&[bare().rst()]);
    assert_eq!(rig.ending, Some(Ending::Aborted));
}

#[test]
fn a_guest_that_is_gone_is_given_up_after_hours() {
    let mut rig = Rig::established();
    rig.wait(239 * MINUTE);
    assert_eq!(rig.ending, None);
    rig.wait(MINUTE);
    assert_eq!(rig.ending, Some(Ending::Aborted));
}

#[test]
fn a_slow_peer_gets_the_data_of_a_guest_that_closed_and_forgot() {
    let mut rig = Rig::established();
    rig.socket.capacity = 1000;
    rig.guest_sends(&[data(0..2000).fin()]);
    rig.wait(MINUTE);
    rig.guest_sends(&[bare().at(2001).rst()]);
    rig.peer_reads(1000);
    assert_eq!(
        (rig.ending, rig.uploaded()),
        (Some(Ending::Finished), bytes(0..2000))
    );
}

#[test]
fn a_keep_alive_is_answered_only_once_the_peer_has_answered_ours() {
    let mut rig = Rig::established();
    rig.socket.peer_silence = Some(MINUTE / 2);
    for probes in 1..=2 {
        rig.guest_sends(&[bare().at(-1)]);
        rig.wait(MINUTE / 60);
        rig.expect(&[]);
        assert_eq!(rig.socket.probes, probes);
    }
    rig.socket.peer_silence = Some(Duration::ZERO);
    rig.wait(MINUTE / 30);
    rig.expect(&["A 0+0 ack 0"]);

    // A peer that has just been heard is not asked.
    rig.guest_sends(&[bare().at(-1)]);
    rig.expect(&["A 0+0 ack 0"]);
    assert_eq!(rig.socket.probes, 2);
}

#[test]
fn the_last_acknowledgement_leaves_nothing_unread() {
    let mut rig = Rig::established();
    rig.guest_sends(&[bare().fin()]);
    rig.peer_sends(&bytes(0..10));
    rig.peer_closes();
    let header = ack(11).at(1).header.to_bytes();
    let spans = [header[..].into()];
    let last = passt_tcp::Segment::parse(passt_wire::Bytes::new(&spans));
    rig.event(|connection, host| {
        connection.on_segments(&last, host);
        assert!(connection.ending().is_some() && host.socket.incoming.is_empty());
    });
}

#[test]
fn a_forgotten_upload_is_finished_unless_the_peer_never_reads() {
    for (read, ending) in [(1000, Ending::Finished), (0, Ending::Aborted)] {
        let mut rig = Rig::established();
        rig.socket.capacity = 1000;
        rig.guest_sends(&[data(0..2000).fin()]);
        rig.event(|connection, _| connection.on_forgotten());
        rig.peer_reads(read);
        rig.wait(241 * MINUTE);
        assert_eq!((rig.ending, rig.pool.held()), (Some(ending), 0));
    }
}

#[test]
fn a_reset_in_answer_to_a_repeated_acknowledgement_is_no_abort() {
    let mut rig = Rig::established();
    rig.socket.capacity = 1000;
    rig.peer_closes();
    rig.guest_sends(&[data(0..3000).acking(1).fin()]);
    rig.guest_sends(&[ack(1).at(3000).fin(), bare().at(3001).rst()]);
    (0..2).for_each(|_| rig.peer_reads(1000));
    assert_eq!(
        (rig.ending, rig.uploaded()),
        (Some(Ending::Finished), bytes(0..3000))
    );
}

#[test]
fn a_peer_that_keeps_reading_may_take_longer_than_any_limit() {
    let mut rig = Rig::established();
    rig.socket.capacity = 1000;
    rig.peer_closes();
    rig.guest_sends(&[data(0..4000).acking(1).fin()]);
    for _ in 0..3 {
        rig.wait(200 * MINUTE);
        rig.peer_reads(1000);
    }
    assert_eq!(
        (rig.ending, rig.uploaded()),
        (Some(Ending::Finished), bytes(0..4000))
    );
}
