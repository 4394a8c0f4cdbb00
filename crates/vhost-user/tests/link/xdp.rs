//! A guest that runs XDP drops offloaded frames, and nobody tells us.

use passt_testkit::noise;
use passt_testkit::vmm::{Card, Profile, Ring};
use passt_vhost_user::{Bytes, Gso, Link, Offload, Offloads, Sink};

use crate::rig::*;

fn send(rig: &mut Rig, frame: &[u8], offload: Offload) {
    rig.link.send(Bytes::new(&[frame.into()]), offload).unwrap();
    rig.link.flush();
}

#[test]
fn frames_of_up_to_a_page_get_their_checksums() {
    const NEEDS_CHECKSUM: u8 = 1;
    const DATA_VALID: u8 = 2;
    for profile in [Profile::LINUX, PROFILES[3]] {
        let (mut rig, mut card) = Rig::with(profile);
        card.replenish();
        for (len, flags) in [(54, DATA_VALID), (1515, DATA_VALID), (5000, NEEDS_CHECKSUM)] {
            let mut frame = noise(len);
            send(&mut rig, &frame, Offload::partial_checksum(34, 16));
            if flags == DATA_VALID {
                let sum = etherparse::checksum::Sum16BitWords::new().add_slice(&frame[34..]);
                frame[50..52].copy_from_slice(&sum.to_ones_complement_with_no_zero().to_ne_bytes());
            }
            let with_header = card.dequeue().unwrap();
            assert_eq!(with_header[0], flags);
            assert_eq!(with_header[HEADER..], padded(frame));
        }
    }
}

fn offer(card: &mut Card, index: u16, offset: usize, len: usize) {
    let (ring, page) = (&mut card.receive, 0x20000 + 4096 * usize::from(index));
    ring.describe(
        ring.descriptors,
        index,
        (page + offset, len),
        Ring::WRITE,
        0,
    );
    ring.offer_head(index);
    ring.publish();
}

#[test]
fn offloads_rest_while_the_newest_buffer_has_headroom() {
    let (mut rig, mut card) = Rig::with(Profile::LINUX);
    let segmented = Offload::partial_checksum(34, 16).segmented(Gso::Tcp4(100), 54);
    (0..4).for_each(|index| offer(&mut card, index, 0, 1536));
    send(&mut rig, &noise(1000), segmented);
    assert_eq!(rig.link.offloads(), Offloads::all());

    offer(&mut card, 4, 256, 3520);
    send(&mut rig, &noise(1000), segmented);
    assert_eq!(rig.link.offloads(), Offloads::empty());

    offer(&mut card, 5, 256, 1536);
    send(&mut rig, &noise(100), Offload::default());
    assert_eq!(rig.link.offloads(), Offloads::all());
}
