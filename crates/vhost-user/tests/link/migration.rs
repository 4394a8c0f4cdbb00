//! What a VMM needs from us to move its guest.

use std::fs::File;
use std::io::{Read, Write};
use std::sync::atomic::{AtomicU8, Ordering};

use passt_testkit::noise;
use passt_testkit::vmm::Profile;
use passt_vhost_user::{Link, LinkEvent};
use vhost::vhost_user::message::VhostTransferStateDirection::{LOAD, SAVE};

use crate::protocol::message;
use crate::rig::*;

const PAGE: usize = 4096;

#[test]
fn every_page_that_changes_is_logged() {
    for profile in PROFILES {
        let (mut rig, mut card) = Rig::with(Profile {
            queue_size: 64,
            ..profile
        });
        let log = rig.serve(|| card.log_writes()).unwrap();
        let steps: [fn(&mut Rig); 5] = [
            |rig| rig.send(&noise(20)).unwrap(),
            |rig| rig.send(&noise(30_000)).unwrap(),
            |rig| drop(rig.burst(&noise(20_000), 9000, 100_000).unwrap()),
            |rig| while rig.send(&noise(3000)).is_ok() {},
            |rig| assert_eq!(rig.received().len(), 5),
        ];
        for step in steps {
            arrived(&mut card);
            card.replenish();
            transmit(&mut card, &noise(100));
            log.write(0, &vec![0; log.size()]);
            let before = card.memory.read(0, card.memory.size());
            step(&mut rig);
            rig.link.flush();
            let after = card.memory.read(0, card.memory.size());

            let pages = before.chunks(PAGE).zip(after.chunks(PAGE)).enumerate();
            let changed: Vec<_> = pages
                .filter(|(_, (old, new))| old != new)
                .map(|(page, _)| page)
                .collect();
            let is_logged = |page: &usize| {
                log.word::<AtomicU8>(page / 8).load(Ordering::Relaxed) >> (page % 8) & 1 == 1
            };
            let logged: Vec<_> = (0..after.len() / PAGE).filter(is_logged).collect();
            assert!(!changed.is_empty());
            assert_eq!(logged, changed);
        }
    }
}

#[test]
fn state_passes_through_the_owner_who_says_how_it_went() {
    let (mut rig, card) = Rig::with(Profile::LINUX);
    let back_end = &card.back_end;
    assert!(
        rig.serve(|| back_end.check()).is_err(),
        "nothing was transferred"
    );
    for success in [true, false] {
        let (reader, writer) = std::io::pipe().unwrap();
        rig.serve(|| back_end.begin_transfer(SAVE, writer)).unwrap();
        let Some(LinkEvent::SaveState(pipe)) = rig.link.next_event() else {
            panic!("no request to save");
        };
        File::from(pipe).write_all(b"state").unwrap();

        rig.serve(|| back_end.begin_transfer(LOAD, reader)).unwrap();
        let Some(LinkEvent::LoadState(pipe)) = rig.link.next_event() else {
            panic!("no request to load");
        };
        assert_eq!(std::io::read_to_string(File::from(pipe)).unwrap(), "state");
        rig.link.state_transferred(success);
        assert_eq!(rig.serve(|| back_end.check()).is_ok(), success);
    }
}

#[test]
fn the_check_is_answered_when_the_transfer_ends() {
    let (mut rig, mut card) = Rig::with(Profile::LINUX);
    rig.serve(|| card.back_end.begin_transfer(LOAD, std::io::pipe()?.0))
        .unwrap();
    let (socket, mut reply) = (&mut card.back_end.socket, [0; 20]);
    socket.set_nonblocking(true).unwrap();
    socket.write_all(&message(43, 0, &[])).unwrap();
    rig.wake();
    assert!(socket.read(&mut reply).is_err());
    rig.link.state_transferred(true);
    socket.read_exact(&mut reply).unwrap();
    assert_eq!(reply[..], message(43, 4, &[0; 8]));
}

#[test]
fn a_guest_that_moved_here_is_announced() {
    let (mut rig, mut card) = Rig::with(Profile::LINUX);
    let mac = [0x52, 0x54, 0, 1, 2, 3];
    card.back_end
        .socket
        .write_all(&message(19, 0, &[&mac[..], &[0; 2]].concat()))
        .unwrap();
    rig.wake();
    let [frame] = &rig.received()[..] else {
        panic!("not one frame");
    };
    assert_eq!(
        (frame.len(), &frame[6..12], &frame[12..14]),
        (60, &mac[..], &[0x80, 0x35][..])
    );
    assert!(rig.received().is_empty());
}
