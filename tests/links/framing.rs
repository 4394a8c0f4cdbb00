//! Frames as VMMs really send them, and as they should not.

use std::io::Write;
use std::net::{IpAddr, SocketAddr};

use etherparse::TransportSlice;
use passt_testkit::frames::{self, with_length};
use passt_testkit::*;

const SHORTEST_FRAME: usize = 60;
const BOTH_VERSIONS: [(IpAddr, IpAddr); 2] = [(HOST4, FAR4), (HOST6, FAR6)];

on_every_link!(a_guest_may_take_its_interface_down);

fn padded(mut frame: Vec<u8>) -> Vec<u8> {
    frame.resize(frame.len().max(SHORTEST_FRAME) + 4, 0xee);
    frame
}

/// A datagram must get through, and its answer back.
fn assert_works(link: &Frames) {
    let server = REMOTE.udp((FAR4, 7999));
    link.send(&frames::udp((HOST4, 5999), (FAR4, 7999), b"hello"));
    let (got, client) = receive(&server);
    server.send_to(&got, client).unwrap();
    assert_eq!(link.udp_payload(5999), b"hello");
}

#[test]
#[ignore = "needs root, for a lab"]
fn padding_is_not_udp_payload() {
    lab(|| {
        let (_, link) = Frames::passt("");
        for (guest, far) in BOTH_VERSIONS {
            let server = REMOTE.udp((far, 7000));
            for payload in [&b""[..], b"x"] {
                link.send(&padded(frames::udp((guest, 5000), (far, 7000), payload)));
                assert_eq!(receive(&server).0, payload);
            }
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn padding_is_not_tcp_payload() {
    lab(|| {
        let (_, link) = Frames::passt("");
        for (guest, far) in BOTH_VERSIONS {
            let listener = REMOTE.listen((far, 7000));
            let segment = |sequence| frames::ip(guest, far).tcp(5000, 7000, sequence, 65535);
            let send = |headers: etherparse::PacketBuilderStep<etherparse::TcpHeader>,
                        payload: &[u8]| {
                let mut frame = Vec::new();
                headers.write(&mut frame, payload).unwrap();
                link.send(&padded(frame));
            };
            send(segment(0).syn(), b"");
            let next = link.find(|packet| match packet.transport? {
                TransportSlice::Tcp(tcp) if tcp.syn() => {
                    Some(tcp.sequence_number().wrapping_add(1))
                }
                _ => None,
            });
            send(segment(1).ack(next), b"");
            send(segment(1).ack(next), b"x");
            send(segment(2).ack(next).fin(), b"");
            assert_eq!(read_all(&accept(&listener)), b"x");
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn frames_to_the_guest_have_the_least_length() {
    lab(|| {
        let (_, link) = Frames::passt("");
        let server = REMOTE.udp((FAR4, 7000));
        link.send(&frames::arp_request(HOST4, GATEWAY4));
        link.send(&frames::udp((HOST4, 5000), (FAR4, 7000), b""));
        server.send_to(b"", receive(&server).1).unwrap();
        let (mut arp_reply, mut datagram) = (false, false);
        while !(arp_reply && datagram) {
            let frame = link.receive().unwrap();
            assert!(frame.len() >= SHORTEST_FRAME, "{frame:02x?}");
            arp_reply |= frame[12..22] == [8, 6, 0, 1, 8, 0, 6, 4, 0, 2];
            datagram |= frame[12..14] == [8, 0] && frame[23] == 17;
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn the_vmms_reads_wake_nobody() {
    lab(|| {
        let (passt, link) = Frames::passt("");
        let server = REMOTE.udp((FAR4, 7000));
        link.send(&frames::udp((HOST4, 5000), (FAR4, 7000), b""));
        let client = receive(&server).1;
        for _ in 0..100 {
            let before = unread(&link.0);
            server.send_to(b"x", client).unwrap();
            eventually("it is passed on by itself", || unread(&link.0) > before);
        }
        let before = passt.sleeps();
        for _ in 0..100 {
            assert_eq!(link.udp_payload(5000), b"x");
            pace(2);
        }
        let wakings = passt.sleeps() - before;
        assert!(wakings < 25, "woken {wakings} times");
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_frame_of_the_largest_mtu_is_accepted() {
    lab(|| {
        let (_, link) = Frames::passt("");
        let (server, payload) = (REMOTE.udp((FAR4, 7000)), noise(65507));
        let mut frame = frames::udp((HOST4, 5000), (FAR4, 7000), &payload);
        // The path needs fragments. This moves the DF bit into the identification, and keeps the sum.
        frame.swap(18, 20);
        assert_eq!(frame.len(), 65549);
        for _ in 0..8 {
            link.send(&frame);
            assert_same(&receive(&server).0, &payload);
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn the_stream_may_be_split_anywhere() {
    lab(|| {
        let (_, link) = Frames::passt("");
        let server = REMOTE.udp((FAR4, 7000));
        let payloads = [1, 30, 0, 7].map(noise);
        let frame =
            |payload: &Vec<u8>| with_length(&frames::udp((HOST4, 5000), (FAR4, 7000), payload));
        let stream: Vec<u8> = payloads.iter().flat_map(frame).collect();
        for piece_len in [1, 3, 49, 100, stream.len()] {
            for piece in stream.chunks(piece_len) {
                (&link.0).write_all(piece).unwrap();
                eventually("the piece is read", || unacknowledged(&link.0) == 0);
            }
            for payload in &payloads {
                assert_same(&receive(&server).0, payload);
            }
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn half_a_frame_blocks_nothing_and_is_forgotten_with_its_vmm() {
    lab(|| {
        let (daemon, socket) = Link::Stream.passt("-u 8000");
        let link = Frames::connect(&socket);
        assert_works(&link);
        (&link.0)
            .write_all(&with_length(&[0; 1000])[..500])
            .unwrap();
        daemon.assert_idle();
        REMOTE.udp_to((HOST4, 8000)).send(b"meanwhile").unwrap();
        assert_eq!(link.udp_payload(8000), b"meanwhile");
        drop(link);
        assert_works(&Frames::connect(&socket));
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn an_impossible_length_ends_only_that_connection() {
    lab(|| {
        let (_, socket) = Link::Stream.passt("");
        for length in [0, 13, 1 << 20, u32::MAX] {
            let link = Frames::connect(&socket);
            (&link.0)
                .write_all(&[&length.to_be_bytes()[..], &[0; 60]].concat())
                .unwrap();
            while link.receive().is_some() {}
        }
        assert_works(&Frames::connect(&socket));
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_second_vmm_is_turned_away() {
    lab(|| {
        let (_, socket) = Link::Stream.passt("");
        let first = Frames::connect(&socket);
        assert_works(&first);
        assert_eq!(Frames::connect(&socket).receive(), None);
        assert_works(&first);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_truncated_packet_costs_only_itself() {
    lab(|| {
        let (_, link) = Frames::passt("");
        for (guest, far) in BOTH_VERSIONS {
            let server = REMOTE.udp((far, 7000));
            let whole = frames::udp((guest, 5000), (far, 7000), &noise(40));
            for len in 14..whole.len() {
                link.send(&whole[..len]);
            }
            link.send(&frames::udp((guest, 5000), (far, 7000), b"whole"));
            assert_eq!(receive(&server).0, b"whole");
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn port_zero_and_multicast_sources_are_refused() {
    lab(|| {
        let (_, link) = Frames::passt("");
        for (guest, far, group) in [(HOST4, FAR4, "224.0.0.251"), (HOST6, FAR6, "ff02::fb")] {
            let server = REMOTE.udp((far, 7000));
            let group = SocketAddr::new(group.parse().unwrap(), 5000);
            link.send(&frames::udp((guest, 0), (far, 7000), b"from port zero"));
            link.send(&frames::udp((guest, 5000), (far, 0), b"to port zero"));
            link.send(&frames::udp(group, (far, 7000), b"from a group"));
            link.send(&frames::udp((guest, 5000), (far, 7000), b"proper"));
            assert_eq!(receive(&server).0, b"proper");
        }
        assert_eq!(
            REMOTE.counter("UdpNoPorts") + REMOTE.counter("Udp6NoPorts"),
            0
        );
    });
}

fn a_guest_may_take_its_interface_down(link: Link) {
    let guest = Guest::start(link, "-t 8000 -u 8000");
    let listener = guest.listen(("0.0.0.0", 8000));
    guest.ip("link set eth0 down");
    let client = REMOTE.connect((HOST4, 8000)).unwrap();
    REMOTE.udp_to((HOST4, 8000)).send(b"lost").unwrap();
    guest.daemon.assert_idle();
    guest.ip("link set eth0 up");
    chat(&(client, accept(&listener)));
}
