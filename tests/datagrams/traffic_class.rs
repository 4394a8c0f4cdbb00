//! DSCP and ECN.

use std::io::IoSliceMut;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, AsRawFd};

use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};
use passt_testkit::*;
use socket2::{SockRef, Type};

on_every_link!(each_datagram_keeps_its_class, a_connection_keeps_its_dscp);

/// Expedited forwarding with ECT(0), the same with congestion experienced, none, and ECT(1).
const CLASSES: [u8; 4] = [0xba, 0xbb, 0, 0x01];

fn set_class(socket: &impl AsFd, like: IpAddr, class: u8) {
    match like {
        IpAddr::V4(_) => SockRef::from(socket).set_tos_v4(class.into()),
        IpAddr::V6(_) => SockRef::from(socket).set_tclass_v6(class.into()),
    }
    .unwrap();
}

fn next_class(socket: &UdpSocket) -> u8 {
    let (mut payload, mut control) = ([0; 200], nix::cmsg_space!(i32));
    let mut parts = [IoSliceMut::new(&mut payload)];
    let message = recvmsg::<()>(
        socket.as_raw_fd(),
        &mut parts,
        Some(&mut control),
        MsgFlags::empty(),
    );
    match message.unwrap().cmsgs().unwrap().next() {
        Some(ControlMessageOwned::Ipv4Tos(class)) => class,
        Some(ControlMessageOwned::Ipv6TClass(class)) => class as u8,
        other => panic!("no traffic class in {other:?}"),
    }
}

/// Sends all at once and of one size, so that a batch would join them if it could.
#[track_caller]
fn assert_carried(sender: &UdpSocket, to: SocketAddr, receiver: &UdpSocket) {
    match to.ip() {
        IpAddr::V4(_) => SockRef::from(receiver).set_recv_tos_v4(true),
        IpAddr::V6(_) => SockRef::from(receiver).set_recv_tclass_v6(true),
    }
    .unwrap();
    let sent = CLASSES.repeat(10);
    for &class in &sent {
        set_class(sender, to.ip(), class);
        sender.send_to(&[0; 100], to).unwrap();
    }
    let got: Vec<_> = sent.iter().map(|_| next_class(receiver)).collect();
    assert_eq!(got, sent);
}

fn each_datagram_keeps_its_class(link: Link) {
    let guest = Guest::start(link, "-u 8000");
    for (far, host) in [(FAR4, HOST4), (FAR6, HOST6)] {
        let outbound = (guest.udp_to((far, 7000)), REMOTE.udp((far, 7000)));
        let inbound = (REMOTE.udp_to((host, 8000)), guest.udp((host, 8000)));
        for (client, server) in [outbound, inbound] {
            let seen = round_trip(&client, &server, 1);
            assert_carried(&client, client.peer_addr().unwrap(), &server);
            assert_carried(&server, seen, &client);
        }
    }
}

#[test]
#[ignore = "needs root, for a lab"]
fn datagrams_keep_their_class_on_the_loopback_bypass() {
    lab(|| {
        let guest = Guest::pasta("-u 8000 -U 9000");
        for loopback in ["127.0.0.1", "::1"].map(|text| text.parse::<IpAddr>().unwrap()) {
            for (near, far, port) in [(HOST, &*guest, 8000), (&guest, HOST, 9000)] {
                let (client, server) = (
                    near.udp_to((loopback, port)),
                    far.udp((any(loopback), port)),
                );
                let seen = round_trip(&client, &server, 1);
                assert_carried(&client, (loopback, port).into(), &server);
                assert_carried(&server, seen, &client);
            }
        }
    });
}

/// Counts the host's TCP packets that arrive at the remote machine with `dscp`, from now on.
fn count(name: &str, dscp: u8) -> impl Fn() -> u64 {
    REMOTE.sh(&format!(
        "nft 'add table inet {name}; add counter inet {name} seen
         add chain inet {name} in {{ type filter hook input priority 0; }}
         add rule inet {name} in meta l4proto tcp ip dscp {dscp} counter name seen
         add rule inet {name} in meta l4proto tcp ip6 dscp {dscp} counter name seen'"
    ));
    let list = format!("nft list counter inet {name} seen");
    move || {
        let listing = REMOTE.sh(&list);
        let mut words = listing
            .split_whitespace()
            .skip_while(|word| *word != "packets");
        words.nth(1).unwrap().parse().unwrap()
    }
}

fn a_connection_keeps_its_dscp(link: Link) {
    let guest = Guest::start(link, "-t 8000");
    let (first, later) = (count("first", 46), count("later", 8));
    for (far, host) in [(FAR4, HOST4), (FAR6, HOST6)] {
        let listener = REMOTE.listen((far, 7000));
        let client = guest.socket(far, Type::STREAM);
        set_class(&client, far, 46 << 2);
        let before = first();
        client.connect(&SocketAddr::new(far, 7000).into()).unwrap();
        assert!(first() > before, "the SYN is marked");

        // As ssh does, either end of a connection may change its mark on the way.
        let (outside, inside) = REMOTE.pair(&guest, (host, 8000));
        for pair in [(client.into(), accept(&listener)), (inside, outside)] {
            let before = later();
            set_class(&pair.0, far, 8 << 2);
            chat(&pair);
            assert!(later() > before);
        }
    }
}
