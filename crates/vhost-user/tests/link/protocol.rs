//! Rings start, stop and change as the VMM says.

use std::io::{Read, Write};

use passt_tap::{Full, Sink};
use passt_testkit::noise;
use passt_testkit::vmm::{Features, Profile};
use passt_vhost_user::{Link, LinkEvent, VhostUserLink};
use vhost::VhostBackend;
use vhost::vhost_user::VhostUserFrontend;

use crate::rig::*;

/// A message of version 1.
pub(crate) fn message(code: u32, flags: u32, payload: &[u8]) -> Vec<u8> {
    let header = [code, 1 | flags, payload.len() as u32].map(u32::to_ne_bytes);
    [header.as_flattened(), payload].concat()
}

#[test]
fn every_feature_that_the_driver_knows_is_offered() {
    assert_eq!(Rig::with(Profile::LINUX).1.features, Features::all());
}

#[test]
fn offloads_can_be_withheld() {
    let mut rig = Rig::of(|vmm| VhostUserLink::new(vmm).without_offloads());
    let mut card = rig.plug_in(Profile::LINUX);
    let rest =
        Features::MRG_RXBUF | Features::INDIRECT_DESC | Features::EVENT_IDX | Features::VERSION_1;
    assert_eq!(card.features, rest);
    assert!(rig.link.offloads().is_empty());
    rig.assert_carries(&mut card);
}

#[test]
fn frames_are_refused_before_the_rings_start_and_after_they_stop() {
    let mut rig = Rig::new();
    let frame = noise(100);
    assert_eq!(rig.send(&frame), Err(Full));
    let mut card = rig.stopped_card(Profile::LINUX);
    card.replenish();
    for _ in 0..2 {
        let before = card.memory.read(0, 1 << 20);
        transmit(&mut card, &frame);
        assert_eq!(rig.send(&frame), Err(Full));
        assert_eq!(rig.burst(&frame, 100, 100), Err(Full));
        assert!(rig.received().is_empty() && rig.link.next_event().is_none());
        assert!(card.memory.read(0, 1 << 20) == before);

        rig.serve(|| card.start()).unwrap();
        assert!(matches!(rig.link.next_event(), Some(LinkEvent::Up)));
        assert_eq!(rig.received(), [frame.as_slice()]);
        rig.send(&frame).unwrap();
        rig.serve(|| card.stop()).unwrap();
        assert_eq!(arrived(&mut card), [frame.as_slice()], "stopping publishes");
    }
}

#[test]
fn a_disabled_ring_gets_no_frames() {
    let (mut rig, mut card) = Rig::with(Profile::LINUX);
    card.replenish();
    rig.serve(|| card.back_end.front_end.set_vring_enable(0, false))
        .unwrap();
    assert_eq!(rig.send(&noise(60)), Err(Full));
    rig.serve(|| card.back_end.front_end.set_vring_enable(0, true))
        .unwrap();
    assert!(rig.received().is_empty());
    rig.assert_carries(&mut card);
}

#[test]
fn the_memory_table_can_change_under_running_rings() {
    let (mut rig, mut card) = Rig::with(Profile::LINUX);
    rig.assert_carries(&mut card);
    rig.serve(|| card.back_end.front_end.set_mem_table(&card.regions()))
        .unwrap();
    assert!(rig.received().is_empty() && rig.link.next_event().is_none());
    rig.assert_carries(&mut card);
}

#[test]
fn a_vmm_can_leave_and_another_connect() {
    let (mut rig, mut card) = Rig::with(Profile::PLAIN);
    rig.assert_carries(&mut card);
    card.back_end
        .socket
        .shutdown(std::net::Shutdown::Both)
        .unwrap();
    rig.assert_dropped();
    card.transmit.kick.write(1).unwrap();
    assert!(!rig.wake(), "the old kick is still watched");
}

#[test]
fn a_message_may_come_a_byte_at_a_time() {
    let mut rig = Rig::new();
    let mut socket = rig.connect();
    for byte in message(11, 0, &[1, 0, 0, 0, 0, 0, 0, 0]) {
        socket.write_all(&[byte]).unwrap();
        while rig.wake() {}
    }
    let mut reply = [0; 20];
    socket.read_exact(&mut reply).unwrap();
    assert_eq!(reply[..], message(11, 4, &[1, 0, 0, 0, 0, 0, 0, 0]));
}

#[test]
fn many_messages_at_once_are_served_in_turns() {
    let mut rig = Rig::new();
    let mut socket = rig.connect();
    socket
        .write_all(&[message(3, 0, &[]).repeat(1000), message(17, 0, &[])].concat())
        .unwrap();
    assert!(std::iter::from_fn(|| rig.wake().then_some(())).count() > 10);
    let mut reply = [0; 20];
    socket.read_exact(&mut reply).unwrap();
    assert_eq!(reply[..], message(17, 4, &1_u64.to_ne_bytes()));
}

#[test]
fn an_unknown_request_is_refused_if_the_vmm_asks_how_it_went() {
    let (mut rig, mut card) = Rig::with(Profile::LINUX);
    card.back_end
        .socket
        .write_all(&message(999, 8, &[1, 2, 3]))
        .unwrap();
    rig.wake();
    let mut reply = [0; 20];
    card.back_end.socket.read_exact(&mut reply).unwrap();
    assert_eq!(reply[..], message(999, 4, &1_u64.to_ne_bytes()));
    rig.assert_carries(&mut card);
}
