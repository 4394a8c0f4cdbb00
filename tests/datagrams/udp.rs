//! UDP between a real kernel as the guest and other machines.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};
use std::time::Duration;

use etherparse::{Icmpv4Header, Icmpv4Type, icmpv4::DestUnreachableHeader};
use nix::sys::socket::{setsockopt, sockopt};
use passt_testkit::*;
use socket2::{Domain, Protocol, SockRef, Socket, Type};

on_every_link!(
    datagrams_of_every_size_pass,
    datagrams_beyond_the_mtu_pass_as_fragments,
    bursts_keep_their_order_and_boundaries,
    a_segmented_send_arrives_as_its_datagrams,
    a_closed_port_is_refused,
    a_destination_that_the_host_refuses_costs_only_that_datagram,
    a_source_port_is_kept_only_where_it_is_free,
    all_peers_of_a_socket_see_one_port_and_strangers_are_not_heard,
    multicast_leaves_and_does_not_come_back,
    forwarded_multicast_keeps_its_group,
);

const GROUP4: Ipv4Addr = Ipv4Addr::new(239, 255, 255, 250);
const GROUP6: Ipv6Addr = Ipv6Addr::new(0xff05, 0, 0, 0, 0, 0, 0, 0xc);

fn datagrams_of_every_size_pass(link: Link) {
    let guest = Guest::start(link, "-u 8000");
    for (far, host, largest) in [(FAR4, HOST4, 65507), (FAR6, HOST6, 65527)] {
        let outbound = (guest.udp_to((far, 7000)), REMOTE.udp((far, 7000)));
        let inbound = (REMOTE.udp_to((host, 8000)), guest.udp((host, 8000)));
        for (client, server) in [outbound, inbound] {
            for len in [0, 1, 17, 18, 19, 1401, 9000, 60001, largest] {
                round_trip(&client, &server, len);
            }
        }
    }
}

fn datagrams_beyond_the_mtu_pass_as_fragments(link: Link) {
    for mtu in [1500, 1280] {
        let guest = Guest::start(link, &format!("--mtu {mtu}"));
        for (far, headers, reassembled) in [(FAR4, 28, "IpReasmOKs"), (FAR6, 48, "Ip6ReasmOKs")] {
            let (client, server) = (guest.udp_to((far, 7000)), REMOTE.udp((far, 7000)));
            round_trip(&client, &server, mtu - headers);
            assert_eq!(
                guest.counter(reassembled),
                0,
                "a datagram that fits was cut up"
            );
            for len in [mtu - headers + 1, 20001, 65000] {
                round_trip(&client, &server, len);
            }
            assert_eq!(guest.counter(reassembled), 3, "a frame exceeded the MTU");
        }
    }
}

fn bursts_keep_their_order_and_boundaries(link: Link) {
    let guest = Guest::start(link, "--mtu 1500");
    // Runs of one size invite batching; a shorter, longer or empty datagram must end a batch.
    let runs = [
        (20, 1000),
        (1, 999),
        (5, 1000),
        (3, 1200),
        (2, 0),
        (10, 33),
        (1, 1400),
    ];
    let burst: Vec<Vec<u8>> = runs
        .into_iter()
        .flat_map(|(count, len)| (0..count).map(move |_| noise(len)))
        .collect();
    for far in FAR {
        let (client, server) = (guest.udp_to((far, 7000)), REMOTE.udp((far, 7000)));
        server.connect(round_trip(&client, &server, 1)).unwrap();
        for (source, sink) in [(&client, &server), (&server, &client)] {
            // So that the whole burst is waiting when it looks.
            guest.daemon.signal(Signal::SIGSTOP);
            for datagram in &burst {
                source.send(datagram).unwrap();
            }
            guest.daemon.signal(Signal::SIGCONT);
            for datagram in &burst {
                assert_same(&receive(sink).0, datagram);
            }
        }
    }
}

fn a_segmented_send_arrives_as_its_datagrams(link: Link) {
    let guest = Guest::start(link, "--mtu 1500");
    for far in FAR {
        let (client, server) = (guest.udp_to((far, 7000)), REMOTE.udp((far, 7000)));
        server.connect(round_trip(&client, &server, 1)).unwrap();
        for (source, sink) in [(&client, &server), (&server, &client)] {
            let whole = noise(30 * 1200 + 77);
            send_segmented(source, &whole, 1200);
            for datagram in whole.chunks(1200) {
                assert_same(&receive(sink).0, datagram);
            }
        }
    }
}

fn a_closed_port_is_refused(link: Link) {
    let guest = Guest::start(link, "");
    // The gateway's address leads to the host's loopback.
    for address in [FAR4, FAR6, GATEWAY4, GATEWAY6] {
        let client = guest.udp_to((address, 7000));
        assert_eq!(
            error_after_sending(&client),
            ErrorKind::ConnectionRefused,
            "{address}"
        );
    }
    guest.daemon.assert_idle();
}

fn a_destination_that_the_host_refuses_costs_only_that_datagram(link: Link) {
    let guest = Guest::start(link, "");
    for (far, nowhere, forbidden) in [
        (FAR4, "203.0.113.1", "203.0.113.2"),
        (FAR6, "2001:db8:9::1", "2001:db8:9::2"),
    ] {
        HOST.ip(&format!(
            "route add unreachable {nowhere}; route add prohibit {forbidden}"
        ));
        let (client, server) = (guest.udp((any(far), 0)), REMOTE.udp((far, 7000)));
        for to in [nowhere, &far.to_string(), forbidden, &far.to_string()] {
            client.send_to(to.as_bytes(), (to, 7000)).unwrap();
        }
        for _ in 0..2 {
            assert_eq!(receive(&server).0, far.to_string().as_bytes());
        }

        let client = guest.udp_to((nowhere, 7000));
        // Without this, Linux tells a UDP socket only of refusals.
        match far {
            IpAddr::V4(_) => setsockopt(&client, sockopt::Ipv4RecvErr, &true).unwrap(),
            IpAddr::V6(_) => setsockopt(&client, sockopt::Ipv6RecvErr, &true).unwrap(),
        }
        let kind = error_after_sending(&client);
        let unreachable = [ErrorKind::HostUnreachable, ErrorKind::NetworkUnreachable];
        assert!(unreachable.contains(&kind), "{nowhere}: {kind:?}");
    }
    guest.daemon.assert_idle();
}

/// With its buffer full, a socket has no room for the details of an error.
#[test]
#[ignore = "needs root, for a lab"]
fn an_error_without_details_costs_nothing() {
    lab(|| {
        let guest = Guest::pasta("");
        let (client, server) = (guest.udp_to((FAR4, 7000)), REMOTE.udp((FAR4, 7000)));
        let seen = round_trip(&client, &server, 10);
        guest.daemon.signal(Signal::SIGSTOP);
        let stranger = REMOTE.udp_to(seen);
        while HOST.counter("UdpRcvbufErrors") == 0 {
            (0..1000).for_each(|_| _ = stranger.send(b"x").unwrap());
        }
        let sent = frames::udp((HOST4, seen.port()), (FAR4, 7000), b"");
        let refusal = Icmpv4Type::DestinationUnreachable(DestUnreachableHeader::Port);
        let header = Icmpv4Header::with_checksum(refusal, &sent[14..]).to_bytes();
        let raw = REMOTE.enter(|| {
            Socket::new(
                Domain::IPV4,
                Type::from(libc::SOCK_RAW),
                Some(Protocol::ICMPV4),
            )
        });
        raw.unwrap()
            .send_to(&[&header[..], &sent[14..]].concat(), &seen.into())
            .unwrap();
        eventually("the error has arrived", || {
            HOST.counter("IcmpInDestUnreachs") == 1
        });

        guest.daemon.signal(Signal::SIGCONT);
        eventually("the socket is drained", || {
            HOST.sh(&format!("ss -Huan sport = {}", seen.port()))
                .split_whitespace()
                .nth(1)
                == Some("0")
        });
        guest.daemon.assert_idle();
        assert_eq!(round_trip(&client, &server, 10), seen);
    });
}

fn error_after_sending(client: &UdpSocket) -> ErrorKind {
    client.send(b"anyone?").unwrap();
    client.recv(&mut [0]).unwrap_err().kind()
}

fn a_source_port_is_kept_only_where_it_is_free(link: Link) {
    let guests = [(); 2].map(|()| Guest::start(link, ""));
    for (far, host, port) in [(FAR4, HOST4, 5000), (FAR6, HOST6, 5001)] {
        let server = REMOTE.udp((far, 7000));
        let [first, second] = guests.each_ref().map(|guest| guest.udp((host, port)));
        for client in [&first, &second] {
            client.connect((far, 7000)).unwrap();
        }
        for _ in 0..3 {
            assert_eq!(round_trip(&first, &server, 100).port(), port);
            assert_ne!(round_trip(&second, &server, 100).port(), port);
        }
    }
}

fn all_peers_of_a_socket_see_one_port_and_strangers_are_not_heard(link: Link) {
    let guest = Guest::start(link, "");
    for (far, other) in [(FAR4, GATEWAY4), (FAR6, GATEWAY6)] {
        let client = guest.udp((any(far), 0));
        let [first, second, stranger] =
            [(far, 7000), (far, 7001), (other, 7000)].map(|at| REMOTE.udp(at));
        // A refusal from one peer must not cost another its datagram.
        for port in [7999, 7000, 7999, 7001] {
            client.send_to(b"hello", (far, port)).unwrap();
        }
        let seen = receive(&first).1;
        assert_eq!(receive(&second).1, seen);
        for peer in [&stranger, &second, &first] {
            peer.send_to(b"answer", seen).unwrap();
        }
        assert_eq!([(); 2].map(|()| receive(&client).1.port()), [7001, 7000]);
    }
}

#[test]
#[ignore = "needs root, for a lab"]
fn one_shot_flows_expire_while_a_conversation_stays() {
    lab(|| {
        let guest = Guest::pasta("");
        let (client, server) = (guest.udp_to((FAR4, 7000)), REMOTE.udp((FAR4, 7000)));
        round_trip(&client, &server, 10);
        let seen = round_trip(&client, &server, 10);
        let before = guest.daemon.descriptors();
        let queries: Vec<_> = (0..50).map(|_| guest.udp_to((FAR4, 7000))).collect();
        for query in &queries {
            round_trip(query, &server, 10);
        }
        assert!(guest.daemon.descriptors() > before);
        within(Duration::from_secs(40), "their sockets are closed", || {
            guest.daemon.descriptors() <= before
        });
        server.send_to(b"later", seen).unwrap();
        assert_eq!(receive(&client).0, b"later");
    });
}

fn multicast_leaves_and_does_not_come_back(link: Link) {
    let guest = Guest::start(link, "-u 1900");
    for group in [IpAddr::V4(GROUP4), IpAddr::V6(GROUP6)] {
        let _host_has_joined = member(HOST, group, 0);
        let (inside, outside) = (member(&guest, group, 1900), member(REMOTE, group, 1900));
        let sender = guest.udp_to((group, 1900));
        match group {
            IpAddr::V4(_) => sender.set_multicast_loop_v4(false).unwrap(),
            IpAddr::V6(_) => sender.set_multicast_loop_v6(false).unwrap(),
        }
        sender.send(b"search").unwrap();
        assert_eq!(receive(&outside).0, b"search");
        guest.await_handled();
        assert_nothing_came(inside);
    }
}

fn forwarded_multicast_keeps_its_group(link: Link) {
    let guest = Guest::start(link, "-u 1900");
    REMOTE.ip("route add 224.0.0.0/4 dev eth0");
    for group in [IpAddr::V4(GROUP4), IpAddr::V6(GROUP6)] {
        let _host_has_joined = member(HOST, group, 0);
        let inside = member(&guest, group, 1900);
        eventually("the guest's report has come", || {
            HOST.ip("maddress show dev eth0")
                .contains(&format!("{group} users 2"))
        });
        REMOTE.udp_to((group, 1900)).send(b"notify").unwrap();
        assert_eq!(receive(&inside).0, b"notify");
        guest.await_handled();
        assert_nothing_came(inside);
    }
}

/// A socket that receives only what is addressed to `group`.
fn member(net: &Net, group: IpAddr, port: u16) -> UdpSocket {
    let eth0 = net.enter(|| nix::net::if_::if_nametoindex("eth0")).unwrap();
    let socket = net.udp((group, port));
    match group {
        IpAddr::V4(group) => {
            let eth0 = socket2::InterfaceIndexOrAddress::Index(eth0);
            SockRef::from(&socket)
                .join_multicast_v4_n(&group, &eth0)
                .unwrap();
        }
        IpAddr::V6(group) => socket.join_multicast_v6(&group, eth0).unwrap(),
    }
    socket
}
