//! What is particular to vhost-user, with the real kernel behind the mock VMM.

use std::io::Write;

use passt_testkit::vmm::{BackEnd, Card, Profile, Ring};
use passt_testkit::*;

#[test]
#[ignore = "needs root, for a lab"]
fn segments_cross_whole_in_both_directions_at_a_small_mtu() {
    lab(|| {
        let guest = Guest::start(Link::VhostUser, "--mtu 1500");
        let frames = || -> usize {
            let counters = guest.sh("awk '/eth0/ { print $3 + $11 }' /proc/net/dev");
            counters.trim().parse().unwrap()
        };
        for far in FAR {
            let (near, far) = guest.pair(REMOTE, (far, 7000));
            for (source, sink) in [(&near, &far), (&far, &near)] {
                let before = frames();
                transfer(source, sink, 16 * MIB);
                let frames = frames() - before;
                assert!(frames < 16 * MIB / 1500 / 2, "{frames} frames");
            }
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_transfer_waits_while_the_rings_are_stopped() {
    lab(|| {
        for link in [Link::VhostUser, Link::PlainVhostUser] {
            let mut guest = Guest::start(link, "");
            let (near, far) = guest.pair(REMOTE, (FAR4, 7000));
            let transfers = [(&near, &far), (&far, &near)];
            guest.vmm().stop();
            let transfers = transfers.map(|(source, sink)| Transfer::start(source, sink, 32 * MIB));
            guest.daemon.assert_idle();
            for _ in 0..5 {
                guest.vmm().resume();
                pace(10);
                guest.vmm().stop();
            }
            guest.vmm().resume();
            transfers.into_iter().for_each(Transfer::finish);
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn connections_outlast_vmms_that_misbehave() {
    let misdeeds: [fn(&mut Card); 3] = [
        |card| {
            let ring = &mut card.transmit;
            ring.describe(ring.descriptors, 0, (0, 100), Ring::NEXT, 0);
            ring.offer_head(0);
            ring.publish();
        },
        |card| {
            card.memory.file().set_len(0).unwrap();
            card.transmit.kick.write(1).unwrap();
        },
        |card| card.back_end.socket.write_all(&[0xfd; 12]).unwrap(),
    ];
    lab(|| {
        let mut guest = Guest::start(Link::VhostUser, "");
        let ends = guest.pair(REMOTE, (FAR4, 7000));
        let descriptors = guest.daemon.descriptors();
        for misdeed in misdeeds {
            guest.disconnect_vmm();
            let back_end = BackEnd::connect(guest.socket_path()).unwrap();
            let mut card = Card::new(back_end, Profile::LINUX).unwrap();
            card.start().unwrap();
            misdeed(&mut card);
            eventually("passt hangs up", || {
                passt_linux::has_hung_up(&card.back_end.socket)
            });
            guest.connect_vmm();
            chat(&ends);
            assert_eq!(guest.daemon.descriptors(), descriptors);
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_guest_without_receive_buffers_costs_no_cpu() {
    lab(|| {
        let mut guest = Guest::start(Link::VhostUser, "");
        let (near, far) = guest.pair(REMOTE, (FAR4, 7000));
        let (client, server) = (guest.udp_to((FAR4, 7)), REMOTE.udp((FAR4, 7)));
        let source = round_trip(&client, &server, 100);
        guest.disconnect_vmm();
        let back_end = BackEnd::connect(guest.socket_path()).unwrap();
        let mut card = Card::new(back_end, Profile::LINUX).unwrap();
        card.start().unwrap();

        let download = Transfer::start(&far, &near, MIB);
        server.send_to(b"waiting", source).unwrap();
        guest.daemon.assert_idle();
        drop(card);
        guest.connect_vmm();
        download.finish();
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_frame_holds_at_most_128_datagrams() {
    // The checksum is left undone, and UDP is to be cut into single bytes.
    const HEADER: [u8; 12] = [1, 5, 42, 0, 1, 0, 34, 0, 6, 0, 0, 0];
    lab(|| {
        let (_daemon, socket) = Link::VhostUser.passt("");
        let mut card = Card::new(BackEnd::connect(&socket).unwrap(), Profile::LINUX).unwrap();
        card.start().unwrap();
        let server = REMOTE.udp((FAR4, 7));
        for payload in [&[b'a'; 129][..], &[b'b'; 128], b"c"] {
            card.enqueue(&[&HEADER[..], &frames::udp((HOST4, 5000), (FAR4, 7), payload)].concat());
            card.transmit.publish();
        }
        (0..128).for_each(|_| assert_eq!(receive(&server).0, b"b"));
        assert_eq!(receive(&server).0, b"c");
    });
}
