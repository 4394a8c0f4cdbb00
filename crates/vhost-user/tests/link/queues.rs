//! A second queue pair is a link of its own.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use passt_testkit::noise;
use passt_testkit::vmm::{BackEnd, Card, Profile, Ring};
use passt_vhost_user::{Bytes, Full, Link, LinkEvent, Offload, Poller, Sink, VhostUserLink};
use vhost::vhost_user::VhostUserFrontend;

use crate::rig::*;

struct Second {
    link: Box<dyn Link>,
    poller: Poller,
}

impl Second {
    /// Takes a turn if something woke the link. Returns the frames and events that came of it.
    fn turn(&mut self) -> (Vec<Vec<u8>>, String) {
        let mut frames = Vec::new();
        for event in self.poller.wait(Some(Duration::ZERO)).unwrap() {
            self.link.on_ready(event.token, event.ready);
            while self
                .link
                .receive(&mut |batch| frames.extend(batch.iter().map(|(frame, _)| copy(frame))))
            {
            }
        }
        self.link.flush();
        let events: Vec<_> = std::iter::from_fn(|| self.link.next_event()).collect();
        (frames, format!("{events:?}"))
    }

    fn send(&mut self, frame: &[u8]) -> Result<(), Full> {
        let sent = self
            .link
            .send(Bytes::new(&[frame.into()]), Offload::default());
        self.link.flush();
        sent
    }
}

fn two_pairs() -> (Rig, Second, Card) {
    let mut links = Vec::new();
    let mut rig = Rig::of(|vmm| {
        let mut first = VhostUserLink::with_queue_pairs(vmm, 2).unwrap();
        links = first.take_queues();
        assert!(first.take_queues().is_empty());
        first
    });
    let socket = rig.connect();
    let mut card = rig
        .serve(|| Card::with_pairs(BackEnd::new(socket)?, Profile::LINUX, 2))
        .unwrap();
    assert_eq!(card.back_end.pairs, 2);
    card.replenish();
    rig.serve(|| card.start()).unwrap();
    // The second thread may well start after the guest has.
    let (mut link, poller) = (links.remove(0), Poller::new().unwrap());
    link.attach(poller.watcher(0)).unwrap();
    let mut second = Second { link, poller };
    assert_eq!(second.turn().1, "[Up]");
    assert!(matches!(rig.link.next_event(), Some(LinkEvent::Up)));
    (rig, second, card)
}

fn transmit_second(card: &mut Card, frame: &[u8]) {
    let [_, ring] = &mut card.further[0];
    ring.enqueue(&[&[0; HEADER], frame].concat());
    ring.publish();
}

#[test]
fn each_pair_carries_its_own_frames() {
    let (mut rig, mut second, mut card) = two_pairs();
    let frame = noise(300);
    transmit_second(&mut card, &frame);
    assert!(rig.received().is_empty());
    assert_eq!(second.turn().0, [frame.as_slice()]);
    second.send(&frame).unwrap();
    assert_eq!(card.further[0][0].dequeue().unwrap()[HEADER..], frame);
    assert_eq!(second.link.offloads(), rig.link.offloads());
    rig.assert_carries(&mut card);
}

#[test]
fn pairs_that_nobody_took_are_not_offered() {
    let mut rig = Rig::of(|vmm| VhostUserLink::with_queue_pairs(vmm, 4).unwrap());
    assert_eq!(rig.plug_in(Profile::LINUX).back_end.pairs, 1);
}

#[test]
fn a_disabled_pair_is_down_and_discards_what_is_left_in_it() {
    let (mut rig, mut second, mut card) = two_pairs();
    let mut front_end = card.back_end.front_end.clone();
    let mut enable = |on| {
        rig.serve(|| (2..4).try_for_each(|ring| front_end.set_vring_enable(ring, on)))
            .unwrap()
    };
    enable(false);
    assert_eq!(second.turn().1, "[Down]");
    transmit_second(&mut card, &noise(100));
    assert!(second.turn().0.is_empty());
    assert_eq!(card.further[0][1].reclaim(), 1);
    assert_eq!(second.send(&noise(100)), Err(Full));

    enable(true);
    assert_eq!(second.turn().1, "[Up]");
    assert_eq!(second.send(&noise(100)), Ok(()));
    enable(false);
    enable(true);
    assert_eq!(second.turn().1, "[Down, Up]");
    assert!(rig.link.next_event().is_none());
}

#[test]
fn a_bad_chain_in_the_second_pair_drops_the_vmm() {
    let (mut rig, mut second, mut card) = two_pairs();
    let [_, ring] = &mut card.further[0];
    ring.describe(ring.descriptors, 0, (0, 100), Ring::NEXT, 0);
    ring.offer_head(0);
    ring.publish();
    second.turn();
    rig.assert_dropped();
    assert_eq!(second.turn().1, "[Down]");
    assert_eq!(second.send(&noise(100)), Err(Full));
}

#[test]
fn no_frame_is_lost_or_doubled_when_rings_stop_under_a_busy_thread() {
    let (mut rig, mut second, mut card) = two_pairs();
    let done = AtomicBool::new(false);
    let numbered = |number: u64| number.to_be_bytes().repeat(10);
    let mut received = 0;
    let mut take_all = |card: &mut Card| {
        while let Some(frame) = card.further[0][0].dequeue() {
            assert_eq!(frame[HEADER..], numbered(received));
            received += 1;
        }
        card.replenish();
        received
    };
    let sent = std::thread::scope(|scope| {
        let sender = scope.spawn(|| {
            let mut sent = 0;
            while !done.load(Ordering::Relaxed) {
                sent += u64::from(second.send(&numbered(sent)).is_ok());
                std::thread::yield_now();
            }
            sent
        });
        for round in 1..20 {
            while take_all(&mut card) < 300 * round {
                std::thread::yield_now();
            }
            rig.serve(|| card.stop().and_then(|()| card.start()))
                .unwrap();
        }
        done.store(true, Ordering::Relaxed);
        sender.join().unwrap()
    });
    assert_eq!(take_all(&mut card), sent);
}
