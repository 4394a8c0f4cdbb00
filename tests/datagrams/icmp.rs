//! ping, traceroute, and errors from routers.

use std::fs;
use std::net::{IpAddr, UdpSocket};
use std::time::Duration;

use etherparse::{IcmpEchoHeader, Icmpv4Header, Icmpv4Type, Icmpv6Header, Icmpv6Type};
use passt_testkit::*;
use socket2::{Domain, Protocol, Socket, Type};

on_every_link!(
    pings_of_every_size_are_answered_by_their_destination,
    identifier_and_sequence_may_be_zero,
    traceroute_finds_each_hop,
    the_guest_learns_of_a_narrow_path,
    one_warning_says_how_to_allow_ping,
);

/// The machine beyond the gateway.
const BEYOND: [&str; 2] = ["203.0.113.2", "2001:db8:3::2"];

fn pings_of_every_size_are_answered_by_their_destination(link: Link) {
    let guest = Guest::start(link, "--mtu 1500");
    for far in FAR {
        for size in [0, 57, 1400, 5000] {
            let printed = guest.sh(&format!("ping -c 3 -i 0.01 -w 10 -s {size} {far}"));
            assert_contains(
                &printed,
                &[&format!("{} bytes from {far}: icmp_seq=1 ", size + 8)],
            );
            assert!(
                !printed.contains("wrong data") && !printed.contains("DUP"),
                "{printed}"
            );
        }
    }
    REMOTE.sysctl("net.ipv4.icmp_echo_ignore_all", "1");
    assert_contains(
        &guest.try_sh(&format!("ping -c 1 -W 0.3 {FAR4}")).stdout,
        &[" 0 received"],
    );
}

fn identifier_and_sequence_may_be_zero(link: Link) {
    let guest = Guest::start(link, "");
    for far in FAR {
        let socket = raw_icmp_socket(&guest, far);
        for (id, seq) in [(0, 0), (0, 1), (7, 0), (0xffff, 0xffff)] {
            let echo = IcmpEchoHeader { id, seq };
            let (request, reply_type) = match far {
                IpAddr::V4(_) => (
                    Icmpv4Header::with_checksum(Icmpv4Type::EchoRequest(echo), &[])
                        .to_bytes()
                        .to_vec(),
                    0,
                ),
                IpAddr::V6(_) => (
                    Icmpv6Header::new(Icmpv6Type::EchoRequest(echo))
                        .to_bytes()
                        .to_vec(),
                    129,
                ),
            };
            socket.send(&request).unwrap();
            let reply = *receive(&socket).0.last_chunk::<8>().unwrap();
            assert_eq!((reply[0], &reply[4..]), (reply_type, &request[4..]));
        }
    }
}

fn raw_icmp_socket(net: &Net, to: IpAddr) -> UdpSocket {
    let protocol = if to.is_ipv4() {
        Protocol::ICMPV4
    } else {
        Protocol::ICMPV6
    };
    let domain = Domain::for_address((to, 0).into());
    let socket = UdpSocket::from(
        net.enter(|| Socket::new(domain, Type::RAW, Some(protocol)))
            .unwrap(),
    );
    socket
        .set_read_timeout(Some(Duration::from_secs(5)))
        .unwrap();
    socket.connect((to, 0)).unwrap();
    socket
}

fn traceroute_finds_each_hop(link: Link) {
    let guest = Guest::start(link, "--no-map-gw");
    machine_beyond_the_gateway();
    for (gateway, destination) in [GATEWAY4, GATEWAY6].into_iter().zip(BEYOND) {
        // The second keeps one flow for all probes, and so changes its TTL from one datagram to the next.
        for method in ["", "--udp --port=7000", "--icmp"] {
            let printed = guest.sh(&format!(
                "traceroute -n -q 1 -N 1 -m 3 -w 5,0,0 {method} {destination}"
            ));
            let hops: Vec<_> = printed
                .lines()
                .skip(1)
                .filter_map(|hop| hop.split_whitespace().nth(1))
                .collect();
            assert_eq!(
                hops,
                [&gateway.to_string(), destination],
                "{method}\n{printed}"
            );
        }
    }
}

fn the_guest_learns_of_a_narrow_path(link: Link) {
    let guest = Guest::start(link, "--mtu 1500");
    let beyond = machine_beyond_the_gateway();
    for (net, interface) in [(REMOTE, "eth1"), (&beyond, "eth0")] {
        net.ip(&format!("link set {interface} mtu 1300"));
    }
    for address in BEYOND {
        let (client, server) = (guest.udp_to((address, 7000)), beyond.udp((address, 7000)));
        client.send(&[0; 1400]).unwrap();
        let error = client.recv(&mut [0]).unwrap_err();
        assert_eq!(error.raw_os_error(), Some(libc::EMSGSIZE));
        assert_contains(&guest.ip(&format!("route get {address}")), &["mtu 1300"]);
        round_trip(&client, &server, 1400);
    }
}

fn machine_beyond_the_gateway() -> Container {
    let beyond = Container::start();
    for net in [REMOTE, &beyond] {
        net.sysctl("net.ipv6.conf.default.accept_dad", "0");
        net.sysctl("net.ipv4.icmp_ratelimit", "0");
        net.sysctl("net.ipv6.icmp.ratelimit", "0");
    }
    REMOTE.sysctl("net.ipv4.ip_forward", "1");
    REMOTE.sysctl("net.ipv6.conf.all.forwarding", "1");
    REMOTE.ip(&format!(
        "link add eth1 index 30 up type veth peer name eth0 netns {}
         address add 203.0.113.1/24 dev eth1; address add 2001:db8:3::1/64 dev eth1 nodad",
        beyond.holder.pid
    ));
    beyond.ip("link set eth0 up
         address add 203.0.113.2/24 dev eth0; route add default via 203.0.113.1
         address add 2001:db8:3::2/64 dev eth0 nodad; route add default via 2001:db8:3::1");
    beyond
}

fn one_warning_says_how_to_allow_ping(link: Link) {
    HOST.sysctl("net.ipv4.ping_group_range", "1 0");
    let guest = Guest::start(link, "--log-file log");
    for far in [FAR4, FAR6, FAR4] {
        assert_contains(
            &guest.try_sh(&format!("ping -c 1 -W 0.2 {far}")).stdout,
            &[" 0 received"],
        );
    }
    // The remedy needs no restart.
    HOST.sysctl("net.ipv4.ping_group_range", "0 2147483647");
    guest.sh(&format!("ping -c 1 -W 5 {FAR4}"));
    let log = fs::read_to_string("log").unwrap();
    assert_eq!(
        log.lines()
            .filter(|line| line.contains("ping_group_range"))
            .count(),
        1,
        "{log}"
    );
}
