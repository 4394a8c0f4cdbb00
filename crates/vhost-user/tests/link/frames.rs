//! Frames pass whole, whatever the driver, and nobody is woken needlessly.

use passt_tap::{Full, Gso, Offload, Offloads, Sink};
use passt_testkit::noise;
use passt_testkit::vmm::{Features, Profile};
use passt_vhost_user::{Bytes, Link};

use crate::rig::*;

const LENGTHS: [usize; 9] = [14, 42, 60, 61, 1514, 4084, 4085, 9000, 65535];

#[test]
fn frames_from_the_guest_arrive_whole_and_their_buffers_return() {
    for profile in PROFILES {
        let (mut rig, mut card) = Rig::with(profile);
        let frames = LENGTHS.map(noise);
        frames.iter().for_each(|frame| transmit(&mut card, frame));
        assert_eq!(rig.received(), frames);
        assert_eq!(card.transmit.reclaim(), frames.len());
    }
}

#[test]
fn frames_for_the_guest_are_padded_and_shown_at_once() {
    for profile in PROFILES {
        let (mut rig, mut card) = Rig::with(profile);
        // Enough rounds to use every buffer, also the one across two regions.
        for _ in 0..12 {
            card.replenish();
            let frames = LENGTHS.map(noise);
            frames.iter().for_each(|frame| rig.send(frame).unwrap());
            assert!(!card.receive.has_used());
            rig.link.flush();
            assert_eq!(arrived(&mut card), frames.map(padded));
        }
    }
}

#[test]
fn bursts_of_any_shape_keep_the_stream_intact() {
    let mut random = fastrand::Rng::with_seed(1);
    let stream = noise(2 << 20);
    for profile in PROFILES {
        let (mut rig, mut card) = Rig::with(profile);
        for _ in 0..100 {
            card.replenish();
            let frame_payload = random.choice([1, 5, 536, 1460, 4030, 65000]).unwrap();
            let scale = random.choice([10, 5000, 1 << 20]).unwrap();
            let (total, available) = (random.usize(1..2 * scale), random.usize(..scale));
            let sealed = rig
                .burst(&stream[..available], frame_payload, total)
                .unwrap();

            let payloads: Vec<_> = sealed.iter().map(|frame| &frame[BURST_HEADER..]).collect();
            assert!(
                payloads
                    .iter()
                    .all(|payload| (1..=frame_payload).contains(&payload.len()))
            );
            let sent = payloads.concat();
            assert!(stream.starts_with(&sent));
            let at_least = total.min(available).min(50 * frame_payload).min(200_000);
            assert!((at_least..=total.min(available)).contains(&sent.len()));
            let expected: Vec<_> = sealed.into_iter().map(padded).collect();
            assert!(arrived(&mut card) == expected);
        }
    }
}

#[test]
fn small_unmerged_buffers_shorten_bursts_and_drop_long_frames() {
    let (mut rig, mut card) = Rig::with(Profile {
        receive: &[1526],
        ..Profile::PLAIN
    });
    card.replenish();
    assert_eq!(rig.send(&noise(1515)), Ok(()));
    let sealed = rig.burst(&noise(3000), 65000, 65000).unwrap();
    assert_eq!(
        sealed.iter().map(Vec::len).collect::<Vec<_>>(),
        [1514, 1514, 134]
    );
    let first = card.dequeue().unwrap();
    assert_eq!(
        (&first[10..HEADER], &first[HEADER..]),
        (&[1, 0][..], &sealed[0][..])
    );
}

#[test]
fn a_frame_longer_than_the_whole_ring_is_dropped_not_refused() {
    let (mut rig, mut card) = Rig::with(Profile {
        queue_size: 8,
        ..Profile::LINUX
    });
    card.replenish();
    assert_eq!(rig.send(&noise(40_000)), Ok(()));
    rig.assert_carries(&mut card);
}

#[test]
fn frames_of_impossible_length_cost_only_themselves() {
    let (mut rig, mut card) = Rig::with(Profile::LINUX);
    card.enqueue(&[0; 5]);
    transmit(&mut card, &noise(13));
    card.transmit
        .describe(card.transmit.descriptors, 0, (0, 1 << 20), 0, 0);
    card.transmit.offer_head(0);
    let good = noise(14);
    transmit(&mut card, &good);
    assert_eq!(rig.received(), [good]);
    assert_eq!(card.transmit.reclaim(), 4);
}

#[test]
fn offloads_follow_the_driver() {
    let all = Features::all();
    for (features, offloads) in [
        (all, Offloads::all()),
        (all - Features::GUEST_CSUM, Offloads::empty()),
        (all - Features::GUEST_TSO4, Offloads::all() - Offloads::TSO4),
        (all - Features::GUEST_USO6, Offloads::all() - Offloads::USO),
        (Features::GUEST_CSUM, Offloads::CHECKSUM),
    ] {
        let (rig, _card) = Rig::with(Profile {
            features,
            ..Profile::LINUX
        });
        assert_eq!(rig.link.offloads(), offloads);
    }
}

#[test]
fn offloads_travel_in_the_virtio_header() {
    let (mut rig, mut card) = Rig::with(PROFILES[3]);
    let offload = Offload::partial_checksum(34, 16).segmented(Gso::Tcp4(1460), 54);
    let frame = noise(5000);
    card.replenish();
    rig.link
        .send(Bytes::new(&[frame[..].into()]), offload)
        .unwrap();
    rig.link.flush();
    let with_header = card.dequeue().unwrap();
    assert_eq!(
        with_header[..HEADER],
        [1, 1, 54, 0, 0xb4, 5, 34, 0, 16, 0, 4, 0]
    );
    card.enqueue(&with_header);
    card.transmit.publish();
    assert_eq!(rig.received_with_offloads(), [(frame, offload)]);
}

#[test]
fn a_legacy_driver_has_a_shorter_header() {
    let (mut rig, mut card) = Rig::with(Profile {
        features: Features::empty(),
        ..Profile::PLAIN
    });
    let frame = noise(100);
    card.replenish();
    rig.send(&frame).unwrap();
    rig.link.flush();
    let with_header = card.dequeue().unwrap();
    assert_eq!(with_header, [&[0; 10], &frame[..]].concat());
    card.enqueue(&with_header);
    card.transmit.publish();
    assert_eq!(rig.received(), [frame]);
}

#[test]
fn empty_buffers_are_announced_only_after_they_ran_out() {
    for profile in PROFILES {
        let (mut rig, mut card) = Rig::with(profile);
        card.replenish();
        let frame = noise(60);
        for _ in 0..3 {
            rig.wake();
            rig.assert_carries(&mut card);
            let kicks = card.receive.kicks;
            card.replenish();
            assert_eq!(card.receive.kicks, kicks);

            while rig.send(&frame).is_ok() {}
            assert_eq!(rig.burst(&frame, 60, 60), Err(Full));
            rig.link.flush();
            assert!(!rig.wake());
            arrived(&mut card);
            card.replenish();
            assert!(rig.wake(), "a refusal must be followed by a wake-up");
        }
    }
}

#[test]
fn the_guest_is_called_once_a_flush_and_only_if_it_asks() {
    for profile in PROFILES {
        let (mut rig, mut card) = Rig::with(profile);
        assert_eq!(card.receive.calls(), 1, "a new descriptor is signalled");
        card.replenish();
        let frame = noise(60);
        for asks in [true, false, true] {
            if asks {
                card.receive.ask_for_call();
            }
            rig.send(&frame).unwrap();
            rig.burst(&frame, 10, 60).unwrap();
            assert_eq!(card.receive.calls(), 0);
            rig.link.flush();
            rig.link.flush();
            assert_eq!(card.receive.calls(), u64::from(asks));
            assert_eq!(arrived(&mut card).len(), 7);
        }
    }
}

#[test]
fn indices_wrap_without_a_lost_frame_or_kick() {
    let (mut rig, mut card) = Rig::with(Profile {
        queue_size: 1024,
        ..Profile::LINUX
    });
    let frame = [7; 60];
    for _ in 0..70 {
        (0..1000).for_each(|_| transmit(&mut card, &frame));
        assert!(rig.wake());
        assert_eq!(rig.received().len(), 1000);
        card.transmit.reclaim();
        card.replenish();
        (0..1000).for_each(|_| rig.send(&frame).unwrap());
        rig.link.flush();
        assert_eq!(card.receive.reclaim(), 1000);
    }
    assert_eq!(card.transmit.kicks, 70);
}
