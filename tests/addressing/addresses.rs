//! Finding the guest, and showing it addresses and ports that work.

use std::net::{IpAddr, SocketAddr};

use etherparse::TransportSlice;
use nix::sys::signal::Signal;
use passt_testkit::*;
use socket2::{Domain, Protocol, SockRef, Socket, Type};

on_every_link!(
    a_published_port_is_kept_when_the_guest_speaks_first,
    a_stray_packet_does_not_redirect_published_ports,
    large_datagrams_reach_a_bridge_container,
);
on_links!(a_vm_with_only_slaac_is_reached_before_it_has_spoken: stream Stream, vhost_user VhostUser);
on_links!(a_burst_survives_a_shaped_uplink: tap Tap, stream Stream, vhost_user VhostUser);

const PODMAN: &str = "--no-map-gw --map-guest-addr 169.254.1.2";

/// A container that `guest` routes and masquerades for, as on one of Podman's bridge networks.
fn bridge_container(guest: &Net) -> Container {
    let inner = Container::start();
    for net in [guest, &inner] {
        net.sysctl("net.ipv6.conf.default.accept_dad", "0");
    }
    guest.sysctl("net.ipv4.ip_forward", "1");
    guest.sysctl("net.ipv6.conf.all.forwarding", "1");
    guest.ip(&format!(
        "link add inner0 index 30 type veth peer name eth0 index 31 netns {}; link set inner0 up
         address add 10.88.0.1/16 dev inner0; address add fd00:88::1/64 dev inner0",
        inner.holder.pid
    ));
    inner.ip(
        "link set eth0 up; address add 10.88.0.2/16 dev eth0; address add fd00:88::2/64 dev eth0
              route add default via 10.88.0.1; route add default via fd00:88::1",
    );
    guest.sh("nft 'add table inet nat; add chain inet nat out { type nat hook postrouting priority 100; }
              add chain inet nat in { type nat hook prerouting priority -100; }
              add rule inet nat out iifname inner0 masquerade
              add rule inet nat in tcp dport 8081 dnat ip6 to [fd00:88::2]:80'");
    for far in FAR {
        chat(&inner.pair(REMOTE, (far, 7000)));
    }
    inner
}

fn a_published_port_is_kept_when_the_guest_speaks_first(link: Link) {
    let cases = [
        (FAR4, 7001, format!("-u {HOST4}/7001")),
        (FAR6, 7002, format!("-u {HOST6}/7002")),
        (FAR4, 7003, format!("-u 0.0.0.0/7003:{HOST4}/7003")),
        (FAR4, 7004, format!("-u 7004 -o {HOST4}")),
        (FAR4, 7005, "-u 7005 --outbound-if4 eth0".into()),
        (FAR6, 7006, "-u 7006 --outbound-if6 eth0".into()),
        (FAR4, 7007, "-u %eth0/7007".into()),
    ];
    for (far, published, options) in cases {
        let guest = Guest::start(link, &options);
        let service = guest.udp((any(far), published));
        service.connect((far, 7000)).unwrap();
        let seen = round_trip(&service, &REMOTE.udp((far, 7000)), 100);
        assert_eq!(seen.port(), published, "{options}");
    }
}

fn a_stray_packet_does_not_redirect_published_ports(link: Link) {
    let guest = Guest::start(link, "-t 8000");
    let inner = bridge_container(&guest);
    for (source, far, host) in [("10.88.0.2", FAR4, HOST4), ("fd00:88::2", FAR6, HOST6)] {
        // Connection tracking does not know this FIN, so it is not masqueraded.
        let mut frame = Vec::new();
        let fin = frames::ip(source.parse().unwrap(), far)
            .tcp(40000, 443, 1, 8192)
            .ack(1)
            .fin();
        fin.write(&mut frame, &[]).unwrap();
        let before = inner.counter("TcpInSegs");
        let to = SocketAddr::new(far, 0);
        let raw = inner.enter(|| {
            Socket::new(
                Domain::for_address(to),
                Type::RAW,
                Some(Protocol::from(255)),
            )
        });
        raw.unwrap().send_to(&frame[14..], &to.into()).unwrap();
        eventually("its reset has come", || inner.counter("TcpInSegs") > before);
        chat(&REMOTE.pair(&guest, (host, 8000)));
    }
}

#[test]
#[ignore = "needs root, for a lab"]
fn the_host_reaches_a_published_port_at_each_of_its_addresses() {
    lab(|| {
        let others = ["203.0.113.2", "2001:db8:3::2"].map(|text| text.parse::<IpAddr>().unwrap());
        HOST.ip("address add 203.0.113.2/24 dev eth0; address add 2001:db8:3::2/64 dev eth0 nodad");
        for (port, options) in [(8000, ""), (8001, PODMAN)] {
            let guest = Guest::pasta(&format!("{options} -t {port} -u {port}"));
            for own in [HOST4, HOST6].into_iter().chain(others) {
                chat(&HOST.pair_via((own, port), &guest, ("::", port)));
                round_trip(&HOST.udp_to((own, port)), &guest.udp(("::", port)), 100);
            }
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn the_host_reaches_a_bridge_container_over_ipv6() {
    lab(|| {
        // With the usual link-local gateway, the host's loopback too is shown as link-local.
        for (port, options) in [(8000, PODMAN), (8001, "-g fe80::1")] {
            let rules = format!("[::]/{port}:[fd00:88::2]/80");
            let guest = Guest::pasta(&format!(
                "{options} -t '{rules}' -u '{rules}' -t 1{port}:8081"
            ));
            let inner = bridge_container(&guest);
            for own in ["::1".parse().unwrap(), HOST6] {
                chat(&HOST.pair_via((own, port), &inner, ("::", 80)));
                round_trip(&HOST.udp_to((own, port)), &inner.udp(("::", 80)), 100);
            }
            chat(&HOST.pair_via((HOST6, 10000 + port), &inner, ("::", 80)));
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn the_hosts_alias_leads_to_the_host_wherever_its_address_is() {
    lab(|| {
        let aliases = "--map-guest-addr 169.254.1.2 --map-guest-addr fd00:1::2";
        let assert_leads = |options: &str, real: [IpAddr; 2]| {
            let guest = Guest::pasta(&format!("{aliases} {options}"));
            for (alias, real) in ["169.254.1.2", "fd00:1::2"].into_iter().zip(real) {
                chat(&guest.pair_via((alias, 7000), HOST, (real, 7000)));
            }
        };
        assert_leads(
            "-a 10.0.2.100/24 -g 10.0.2.2 -a fd00:2::100",
            [HOST4, HOST6],
        );
        assert_leads("-a 192.0.2.100/24 -a 2001:db8:1::100", [HOST4, HOST6]);

        HOST.ip(&format!(
            "address change {HOST4}/24 dev eth0 preferred_lft 0; address change {HOST6}/64 dev eth0 preferred_lft 0"
        ));
        assert_leads("", [HOST4, HOST6]);

        HOST.ip(&format!(
            "address flush dev eth0 scope global; address add {HOST4} dev lo; address add {HOST6} dev lo"
        ));
        assert_leads("", [HOST4, HOST6]);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn the_hosts_alias_leads_to_a_neighbour_that_the_guest_hides() {
    lab(|| {
        REMOTE.ip("address add 192.0.2.100/24 dev eth0");
        let guest = Guest::pasta(&format!("{PODMAN} -a 192.0.2.100/24"));
        let _neighbour = REMOTE.listen(("192.0.2.100", 7000));
        eventually("the neighbour is found", || {
            guest.connect(("169.254.1.2", 7000))
        });
    });
}

fn a_vm_with_only_slaac_is_reached_before_it_has_spoken(link: Link) {
    for (port, options, checks_for_duplicates) in [
        (8000, "", "1"),
        (8001, "", "0"),
        (8002, "-a 2001:db8:7::2", "0"),
    ] {
        let options = format!("{options} -t {port}");
        let mut guest = Guest::attach(link, &options);
        guest.sysctl("net.ipv6.conf.eth0.accept_dad", checks_for_duplicates);
        guest.sysctl("net.ipv6.conf.eth0.addr_gen_mode", "3");
        guest.ip("link set eth0 up");
        let _listener = guest.listen(("::", port));
        let assert_reached = |guest: &Guest| {
            let before = guest.counter("TcpPassiveOpens");
            eventually("a connection comes through", || {
                REMOTE.connect((HOST6, port)).is_ok() && guest.counter("TcpPassiveOpens") > before
            });
        };
        assert_reached(&guest);
        guest.restart_passt(&options);
        assert_reached(&guest);
    }
}

fn large_datagrams_reach_a_bridge_container(link: Link) {
    let guest = Guest::start(link, "");
    let inner = bridge_container(&guest);
    for far in FAR {
        let (client, server) = (inner.udp_to((far, 7000)), REMOTE.udp((far, 7000)));
        let seen = round_trip(&client, &server, 100);
        // So that both are read at once, and could share a frame.
        guest.daemon.signal(Signal::SIGSTOP);
        server.send_to(&[0; 4000], seen).unwrap();
        server.send_to(&[0; 100], seen).unwrap();
        guest.daemon.signal(Signal::SIGCONT);
        // An IPv6 router does not fragment, so the large one only teaches us the size.
        if far.is_ipv4() {
            assert_eq!(receive(&client).0.len(), 4000);
        }
        assert_eq!(receive(&client).0.len(), 100);
        for len in [1473, 4000, 20_000] {
            round_trip(&client, &server, len);
        }
    }
}

fn a_burst_survives_a_shaped_uplink(link: Link) {
    HOST.sh("tc qdisc add dev eth0 root tbf rate 20mbit burst 10k limit 4m");
    // The shaper runs on any CPU, and a veth delivers through that CPU's queue, so packets
    // could overtake each other. This steers them all to one queue.
    HOST.sh("ip netns exec remote sh -c 'echo 1 >/sys/class/net/eth0/queues/rx-0/rps_cpus'");
    let guest = Guest::start(link, "");
    for far in FAR {
        let (client, server) = (guest.udp_to((far, 7000)), REMOTE.udp((far, 7000)));
        nix::sys::socket::setsockopt(&server, nix::sys::socket::sockopt::RcvBufForce, &(8 * MIB))
            .unwrap();
        SockRef::from(&client).set_send_buffer_size(MIB).unwrap();
        round_trip(&client, &server, 1);
        let datagram = |index: u16| index.to_be_bytes().repeat(600);
        for index in 0..800 {
            client.send(&datagram(index)).unwrap();
        }
        // All are read first, so that a loss and a wrong order fail differently.
        let received: Vec<_> = (0..800).map(|_| receive(&server).0).collect();
        for (index, got) in (0..).zip(received) {
            assert_eq!(got[..2], datagram(index)[..2], "out of order");
            assert_same(&got, &datagram(index));
        }
    }
}

#[test]
#[ignore = "needs root, for a lab"]
fn an_unreachable_destination_draws_an_error_and_then_a_reset() {
    lab(|| {
        HOST.ip("route add unreachable 203.0.113.0/24; route add unreachable 2001:db8:9::/48");
        REMOTE.sysctl("net.ipv4.ip_forward", "1");
        REMOTE.sysctl("net.ipv6.conf.all.forwarding", "1");
        let (_, link) = Frames::passt("");
        // The host refuses the first of each version, and its router the second.
        for (guest, to) in [
            (HOST4, "203.0.113.1"),
            (HOST4, "10.1.1.1"),
            (HOST6, "2001:db8:9::1"),
            (HOST6, "2001:db8:a::1"),
        ] {
            let mut syn = Vec::new();
            let headers = frames::ip(guest, to.parse().unwrap()).tcp(40000, 80, 1000, 8192);
            headers.syn().write(&mut syn, &[]).unwrap();
            link.send(&syn);
            link.find(|packet| match packet.transport? {
                TransportSlice::Icmpv4(error) => (error.type_u8() == 3).then_some(()),
                TransportSlice::Icmpv6(error) => (error.type_u8() == 1).then_some(()),
                other => panic!("{other:?} came before the error about {to}"),
            });
            link.find(|packet| match packet.transport? {
                TransportSlice::Tcp(tcp) => {
                    (tcp.rst() && tcp.acknowledgment_number() == 1001).then_some(())
                }
                _ => None,
            });
        }
    });
}
