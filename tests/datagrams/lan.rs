//! Broadcast, multicast, and answers that come from elsewhere than was asked.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6, UdpSocket};

use passt_testkit::*;
use socket2::{SockRef, Type};

on_every_link!(
    broadcast_goes_out_and_comes_in_once,
    the_host_joins_and_leaves_with_the_guest,
    a_search_is_answered_in_both_directions,
    host_and_guests_share_the_port_of_mdns,
    a_server_may_answer_from_another_port,
);
on_links!(old_versions_of_igmp_and_mld_are_followed: tap Tap, stream Stream);

const SUBNET: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 255));
const EVERYBODY: IpAddr = IpAddr::V4(Ipv4Addr::BROADCAST);
const SSDP: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(239, 255, 255, 250)),
    IpAddr::V6(Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 0xc)),
];
const MDNS: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(224, 0, 0, 251)),
    IpAddr::V6(Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 0xfb)),
];

fn eth0(net: &Net) -> u32 {
    net.enter(|| nix::net::if_::if_nametoindex("eth0")).unwrap()
}

/// A socket as discovery programs make it: on a shared port, and free to broadcast.
fn open(net: &Net, like: IpAddr, port: u16) -> UdpSocket {
    let socket = net.socket(like, Type::DGRAM);
    socket.set_reuse_address(true).unwrap();
    if like.is_ipv4() {
        socket.set_broadcast(true).unwrap();
        // The remote machine has no default route.
        let own = if net.path() == REMOTE.path() {
            Ipv4Addr::new(192, 0, 2, 1)
        } else {
            Ipv4Addr::UNSPECIFIED
        };
        socket.set_multicast_if_v4(&own).unwrap();
    } else {
        socket.set_only_v6(true).unwrap();
        socket.set_multicast_if_v6(eth0(net)).unwrap();
    }
    socket
        .bind(&SocketAddr::new(any(like), port).into())
        .unwrap();
    socket.into()
}

fn member(net: &Net, group: IpAddr, port: u16) -> UdpSocket {
    let socket = open(net, group, port);
    let index = eth0(net);
    match group {
        IpAddr::V4(group) => SockRef::from(&socket)
            .join_multicast_v4_n(&group, &socket2::InterfaceIndexOrAddress::Index(index)),
        IpAddr::V6(group) => socket.join_multicast_v6(&group, index),
    }
    .unwrap();
    socket
}

fn host_is_in(group: IpAddr) -> bool {
    let groups = HOST.ip("maddress show dev eth0");
    groups
        .split_whitespace()
        .any(|word| word == group.to_string())
}

/// A member in the guest, for which the host has joined.
fn forwarded_member(guest: &Net, group: IpAddr, port: u16) -> UdpSocket {
    let socket = member(guest, group, port);
    eventually("the host joins", || host_is_in(group));
    socket
}

/// Each of `hearers` gets what `sender` sends, and gets it once. Returns whom each saw.
#[track_caller]
fn assert_heard_once(
    sender: &UdpSocket,
    to: (IpAddr, u16),
    hearers: &[&UdpSocket],
) -> Vec<SocketAddr> {
    let messages = [noise(100), noise(100)];
    let mut sources = Vec::new();
    // A copy of the first message would come before the second.
    for message in &messages {
        sender.send_to(message, to).unwrap();
        sources.clear();
        for hearer in hearers {
            let (got, source) = receive(hearer);
            assert_same(&got, message);
            sources.push(source);
        }
    }
    sources
}

fn errors_heard_by(net: &Net) -> u64 {
    net.counter("IcmpInDestUnreachs") + net.counter("Icmp6InDestUnreachs")
}

fn broadcast_goes_out_and_comes_in_once(link: Link) {
    let guest = Guest::start(link, "-u 7000");
    let [inside, outside] = [&guest, REMOTE].map(|net| open(net, SUBNET, 7000));
    SockRef::from(&outside).bind_device(Some(b"eth0")).unwrap();
    let client = open(&guest, SUBNET, 0);
    for to in [SUBNET, EVERYBODY] {
        let everybody = [&inside, &outside];
        assert_eq!(
            assert_heard_once(&inside, (to, 7000), &everybody)[1],
            (HOST4, 7000).into()
        );
        assert_eq!(
            assert_heard_once(&outside, (to, 7000), &everybody)[0],
            (GATEWAY4, 7000).into()
        );
        assert_heard_once(&client, (to, 7000), &everybody);
        client.send_to(b"to a closed port", (to, 7001)).unwrap();
    }
    assert_silent(&inside);
    assert_eq!(errors_heard_by(&guest), 0);
}

#[test]
#[ignore = "needs root, for a lab"]
fn broadcast_crosses_between_a_private_subnet_and_the_hosts() {
    lab(|| {
        let guest = Guest::pasta("-a 10.0.2.100/24 -g 10.0.2.2 -u 7000");
        let [inside, outside] = [&guest, REMOTE].map(|net| open(net, SUBNET, 7000));
        let private = "10.0.2.255".parse().unwrap();
        assert_heard_once(&inside, (private, 7000), &[&inside, &outside]);
        assert_heard_once(&outside, (SUBNET, 7000), &[&inside, &outside]);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn the_guests_dhcp_never_reaches_the_lan() {
    lab(|| {
        let guest = Guest::pasta("--no-dhcp --no-dhcpv6");
        let [servers6, all_servers6] = ["ff02::1:2", "ff05::1:3"].map(|text| text.parse().unwrap());
        for (to, port) in [
            (SUBNET, 67),
            (EVERYBODY, 67),
            (EVERYBODY, 68),
            (servers6, 547),
            (all_servers6, 547),
        ] {
            let listen = |port| {
                if to.is_multicast() {
                    member(REMOTE, to, port)
                } else {
                    open(REMOTE, to, port)
                }
            };
            let [server, other] = [port, 7000].map(listen);
            let client = open(&guest, to, 0);
            client.send_to(b"a lease, please", (to, port)).unwrap();
            assert_heard_once(&client, (to, 7000), &[&other]);
            assert_silent(&server);
        }
    });
}

fn the_host_joins_and_leaves_with_the_guest(link: Link) {
    let guest = Guest::start(link, "-u 7000");
    for group in SSDP {
        let inside = forwarded_member(&guest, group, 7000);
        let filter =
            format!("udp and ether multicast and not ether broadcast and dst host {group}");
        let log = scratch("tcpdump");
        let mut tcpdump = guest.spawn(&format!(
            "tcpdump -Z root -npc 1 --immediate-mode -i eth0 '{filter}' >{log} 2>&1"
        ));
        eventually("tcpdump listens", || {
            std::fs::read_to_string(&log).is_ok_and(|text| text.contains("listening on"))
        });
        assert_heard_once(&open(REMOTE, group, 0), (group, 7000), &[&inside]);
        assert_eq!(
            tcpdump.wait(),
            Some(0),
            "the frame has the group's MAC address"
        );

        drop(inside);
        eventually("the host leaves", || !host_is_in(group));
    }
}

fn old_versions_of_igmp_and_mld_are_followed(link: Link) {
    let guest = Guest::start(link, "-u 7000");
    guest.sysctl("net.ipv6.conf.eth0.force_mld_version", "1");
    guest.sysctl("net.ipv4.conf.eth0.force_igmp_version", "2");
    for group in SSDP {
        drop(forwarded_member(&guest, group, 7000));
        eventually("the host leaves", || !host_is_in(group));
    }
    guest.sysctl("net.ipv4.conf.eth0.force_igmp_version", "1");
    forwarded_member(&guest, SSDP[0], 7000);
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_new_passt_and_a_later_rule_learn_the_groups_that_the_guest_is_in() {
    lab(|| {
        let mut guest = Guest::start(Link::Stream, "-u 7000");
        let members = SSDP.map(|group| forwarded_member(&guest, group, 7000));
        guest.restart_passt("-c control");
        assert!(!SSDP.into_iter().any(host_is_in));
        as_user("pesto -A -u 7000 control").success();
        for (group, inside) in SSDP.into_iter().zip(&members) {
            eventually("the host joins", || host_is_in(group));
            assert_heard_once(&open(REMOTE, group, 0), (group, 7000), &[inside]);
        }
        as_user("pesto -D -u 7000 control").success();
        eventually("the host leaves with the last rule", || {
            !SSDP.into_iter().any(host_is_in)
        });

        as_user("pesto -A -u 7000 control").success();
        eventually("the host joins", || SSDP.into_iter().all(host_is_in));
        guest.disconnect_vmm();
        eventually("the host leaves with the VM", || {
            !SSDP.into_iter().any(host_is_in)
        });
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_member_that_names_its_source_is_joined_for_that_source() {
    lab(|| {
        let guest = Guest::pasta("-u 7000");
        let group = Ipv4Addr::new(232, 1, 1, 1);
        let inside = open(&guest, group.into(), 7000);
        let [source, own] = [[192, 0, 2, 1], [192, 0, 2, 2]].map(Ipv4Addr::from);
        SockRef::from(&inside)
            .join_ssm_v4(&source, &group, &own)
            .unwrap();
        eventually("the host asks for that source", || {
            HOST.sh("cat /proc/thread-self/net/mcfilter")
                .contains("0xe8010101 0xc0000201")
        });
        assert_heard_once(
            &open(REMOTE, group.into(), 0),
            (group.into(), 7000),
            &[&inside],
        );
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn the_number_of_groups_is_limited() {
    lab(|| {
        let guest = Guest::pasta("-u 7000");
        let before = guest.daemon.descriptors();
        let group = |index: u32| IpAddr::from(Ipv4Addr::from_bits(0xef01_0000 + index));
        let first = forwarded_member(&guest, group(0), 7000);
        let others: Vec<_> = (1..300)
            .map(|index| member(&guest, group(index), 7001))
            .collect();
        let joined = || HOST.ip("maddress show dev eth0").matches(" 239.1.").count();
        eventually("the limit is reached", || joined() == 256);
        eventually("the limit is logged", || {
            syslog().contains("256 multicast memberships")
        });
        assert_heard_once(&open(REMOTE, group(0), 0), (group(0), 7000), &[&first]);

        drop((first, others));
        eventually("all is given back", || {
            joined() == 0 && guest.daemon.descriptors() == before
        });
    });
}

fn a_search_is_answered_in_both_directions(link: Link) {
    let guest = Guest::start(link, "--no-map-gw -u 1900");
    let search = |asker: &Net, group, device: &UdpSocket| {
        let client = open(asker, group, 0);
        let seen = assert_heard_once(&client, (group, 1900), &[device])[0];
        device.send_to(b"200 OK", seen).unwrap();
        let (answer, source) = receive(&client);
        assert_eq!((&answer[..], source.port()), (&b"200 OK"[..], 1900));
        client.send_to(b"tell me more", source).unwrap();
        assert_eq!(receive(device).0, b"tell me more");
    };
    for group in SSDP {
        search(&guest, group, &member(REMOTE, group, 1900));
        search(REMOTE, group, &forwarded_member(&guest, group, 1900));
    }
    search(&guest, SUBNET, &open(REMOTE, SUBNET, 1900));
    search(REMOTE, SUBNET, &open(&guest, SUBNET, 1900));
}

#[test]
#[ignore = "needs root, for a lab"]
fn only_neighbours_may_answer_a_search() {
    lab(|| {
        let guest = Guest::pasta("--no-map-gw");
        for (group, far, host) in [(SSDP[0], FAR4, HOST4), (SSDP[1], FAR6, HOST6)] {
            let client = open(&guest, group, 0);
            let [device, own] = [REMOTE, HOST].map(|net| member(net, group, 1900));
            let seen = assert_heard_once(&client, (group, 1900), &[&device, &own]);
            REMOTE
                .udp((far, 1901))
                .send_to(b"from afar", (host, seen[0].port()))
                .unwrap();
            for (answerer, asker) in [device, own].iter().zip(seen) {
                answerer.send_to(b"from the link", asker).unwrap();
                assert_eq!(receive(&client).0, b"from the link");
            }
        }
    });
}

fn host_and_guests_share_the_port_of_mdns(link: Link) {
    // The host's responder is there first.
    let own = MDNS.map(|group| member(HOST, group, 5353));
    let guests = [
        Guest::start(link, "-u 5353"),
        Guest::pasta("--no-map-gw -u 5353"),
    ];
    for (group, own) in MDNS.into_iter().zip(own) {
        let [first, second] = guests.each_ref().map(|guest| member(guest, group, 5353));
        eventually("both have joined", || {
            HOST.ip("maddress show dev eth0")
                .contains(&format!("{group} users 3"))
        });
        let everybody = [&own, &first, &second, &member(REMOTE, group, 5353)];
        for sender in everybody {
            let sources = assert_heard_once(sender, (group, 5353), &everybody);
            assert!(
                sources.iter().all(|source| source.port() == 5353),
                "{sources:?}"
            );
        }
        // The same bytes from another responder are no echo.
        for sender in [&first, &second, &own] {
            sender.send_to(b"the same question", (group, 5353)).unwrap();
        }
        for hearer in everybody {
            for _ in 0..3 {
                assert_eq!(receive(hearer).0, b"the same question");
            }
        }
        assert_silent(&first);
    }
}

#[test]
#[ignore = "needs root, for a lab"]
fn mdns_needs_no_options_even_beside_the_hosts_responder() {
    lab(|| {
        let own = member(HOST, MDNS[0], 5353);
        let container = Container::start();
        daemon("pasta", &format!("--config-net {}", container.holder.pid));
        let inside = member(&container, MDNS[0], 5353);
        // It speaks before its port is forwarded.
        assert_eq!(
            assert_heard_once(&inside, (MDNS[0], 5353), &[&own, &inside])[0].port(),
            5353
        );
        eventually("it has joined", || {
            HOST.ip("maddress show dev eth0")
                .contains("224.0.0.251 users 2")
        });
        assert_heard_once(
            &open(REMOTE, MDNS[0], 5353),
            (MDNS[0], 5353),
            &[&own, &inside],
        );
    });
}

fn a_server_may_answer_from_another_port(link: Link) {
    let guest = Guest::start(link, "");
    let loopback = "127.0.0.1".parse().unwrap();
    for (asked, machine, real, stranger) in [
        (FAR4, REMOTE, FAR4, GATEWAY4),
        (FAR6, REMOTE, FAR6, GATEWAY6),
        (GATEWAY4, HOST, loopback, HOST4),
    ] {
        let (client, server) = (guest.udp((any(asked), 0)), machine.udp((real, 69)));
        client.send_to(b"read", (asked, 69)).unwrap();
        let asker = receive(&server).1;
        machine
            .udp((stranger, 69))
            .send_to(b"from a stranger", asker)
            .unwrap();
        let transfer = machine.udp((real, 0));
        transfer.send_to(b"data", asker).unwrap();
        let (data, source) = receive(&client);
        assert_eq!(data, b"data");
        assert_eq!(
            source,
            (asked, transfer.local_addr().unwrap().port()).into()
        );
        client.send_to(b"thanks", source).unwrap();
        assert_eq!(receive(&transfer), (b"thanks".into(), asker));
    }
}

#[test]
#[ignore = "needs root, for a lab"]
fn answers_from_elsewhere_pass_through_the_rules() {
    lab(|| {
        let log = scratch("flows");
        let guest = Guest::pasta(&format!(
            "--no-map-gw --allow udp:{FAR4}:69 --allow {} --allow udp:{GATEWAY4}:1900 --deny any \
             --flow-log {log}",
            SSDP[0]
        ));
        for (asked, server, other) in [
            (FAR4, REMOTE.udp((FAR4, 69)), REMOTE.udp((FAR4, 0))),
            (
                SSDP[0],
                member(REMOTE, SSDP[0], 1900),
                REMOTE.udp((GATEWAY4, 0)),
            ),
        ] {
            let client = open(&guest, asked, 0);
            let port = server.local_addr().unwrap().port();
            let asker = assert_heard_once(&client, (asked, port), &[&server])[0];
            other.send_to(b"denied", asker).unwrap();
            server.send_to(b"allowed", asker).unwrap();
            assert_eq!(receive(&client).0, b"allowed");
            let denied = format!("\"guest_peer\":\"{}\"", other.local_addr().unwrap());
            eventually("the denial is logged", || {
                let lines = std::fs::read_to_string(&log).unwrap();
                lines
                    .lines()
                    .any(|line| line.contains("\"deny\"") && line.contains(&denied))
            });
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn an_isolated_guest_has_no_part_in_the_lan() {
    lab(|| {
        let guest = Guest::pasta("--isolate -u 7000");
        for to in [SUBNET, SSDP[0], SSDP[1]] {
            let listen = |net, port| {
                if to.is_multicast() {
                    member(net, to, port)
                } else {
                    open(net, to, port)
                }
            };
            let [inside, outside] = [&guest, REMOTE].map(|net| listen(net, 7000));
            assert_heard_once(&inside, (to, 7000), &[&inside]);
            assert_silent(&outside);
            assert!(!host_is_in(to));
            // Not even if the host is a member for its own sake.
            let _own = listen(HOST, 7001);
            assert_heard_once(&outside, (to, 7000), &[&outside]);
            assert_silent(&inside);
        }
        assert_eq!(errors_heard_by(&guest), 0);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_rule_for_an_interface_joins_and_answers_there() {
    lab(|| {
        HOST.ip("link add eth1 type veth peer name eth1 netns remote; link set eth1 up");
        REMOTE.ip("link set eth1 up");
        let guest = Guest::pasta("-u %eth1/7000");
        let inside = member(&guest, SSDP[1], 7000);
        eventually("the host joins", || {
            HOST.ip("maddress show dev eth1").contains("ff02::c")
        });
        assert!(!host_is_in(SSDP[1]));
        let eth1 = REMOTE
            .enter(|| nix::net::if_::if_nametoindex("eth1"))
            .unwrap();
        let client = REMOTE.udp(("::", 0));
        let group = SocketAddrV6::new("ff02::c".parse().unwrap(), 7000, 0, eth1);
        eventually("the link is up", || client.send_to(b"anyone?", group));
        inside.send_to(b"here", receive(&inside).1).unwrap();
        assert_eq!(receive(&client).0, b"here");
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_fenced_guest_cannot_take_the_unicast_of_the_hosts_responder() {
    lab(|| {
        let (own, control) = (member(HOST, MDNS[0], 5353), scratch("control"));
        let assert_undisturbed = || {
            assert_heard_once(&REMOTE.udp((GATEWAY4, 0)), (HOST4, 5353), &[&own]);
            assert_eq!(HOST.sh("ss -Huan sport = :5353").lines().count(), 1);
        };
        let container = Container::start();
        let inside = container.udp(("0.0.0.0", 5353));
        let options = format!(
            "--config-net -c {control} --deny host {}",
            container.holder.pid
        );
        daemon("pasta", &options);
        let far = member(REMOTE, MDNS[0], 5353);
        assert_heard_once(&inside, (MDNS[0], 5353), &[&far]);
        assert_silent(&own);
        assert_undisturbed();

        as_user(&format!("pesto --deny 10.0.0.0/8 {control}")).success();
        eventually("the port is shared", || {
            HOST.sh("ss -Huan sport = :5353").lines().count() == 2
        });
        as_user(&format!("pesto --deny host {control}")).success();
        assert_undisturbed();
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_group_is_no_way_to_a_host_that_the_rules_deny() {
    lab(|| {
        let control = scratch("control");
        let guest = Guest::pasta(&format!("--no-map-gw -u 1900 -c {control}"));
        let inside = forwarded_member(&guest, SSDP[0], 1900);
        let [own, far] = [HOST, REMOTE].map(|net| member(net, SSDP[0], 1900));
        let to = (SSDP[0], 1900);
        assert_heard_once(&inside, to, &[&inside, &own, &far]);

        as_user(&format!("pesto --deny host {control}")).success();
        assert_heard_once(&inside, to, &[&inside, &far]);
        assert_heard_once(&own, to, &[&own, &far]);
        assert_heard_once(&far, to, &[&inside, &own, &far]);

        as_user(&format!("pesto --deny 10.0.0.0/8 {control}")).success();
        assert_heard_once(&inside, to, &[&inside, &own, &far]);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn behind_a_proxy_no_group_is_joined_or_heard() {
    lab(|| {
        let guest = Guest::pasta(&format!("--proxy socks5://{FAR4}:1080 -u 7000"));
        let inside = member(&guest, SSDP[0], 7000);
        assert_heard_once(&inside, (SSDP[0], 7000), &[&inside]);
        assert_silent(&inside);
        assert!(!host_is_in(SSDP[0]));
        let _own = member(HOST, SSDP[0], 7001);
        open(REMOTE, SSDP[0], 0)
            .send_to(b"hello", (SSDP[0], 7000))
            .unwrap();
        assert_silent(&inside);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn groups_and_broadcast_leave_by_the_outbound_interface() {
    lab(|| {
        HOST.ip("link add eth1 type veth peer name eth1 netns remote; link set eth1 up; address add 10.9.0.2/24 dev eth1");
        REMOTE.ip("link set eth1 up; address add 10.9.0.1/24 dev eth1");
        let guest = Guest::pasta("-4 -i eth0 --outbound-if4 eth1");
        let far = open(REMOTE, SSDP[0], 7000);
        let (group, there) = (
            Ipv4Addr::new(239, 255, 255, 250),
            Ipv4Addr::new(10, 9, 0, 1),
        );
        far.join_multicast_v4(&group, &there).unwrap();
        for to in [SSDP[0], EVERYBODY] {
            let seen = assert_heard_once(&open(&guest, to, 0), (to, 7000), &[&far]);
            assert_eq!(seen[0].ip(), IpAddr::from([10, 9, 0, 2]));
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn an_answer_to_the_hosts_responder_does_not_come_back() {
    lab(|| {
        let own = member(HOST, MDNS[0], 5353);
        let guest = Guest::pasta("-u 0.0.0.0/5353");
        let inside = member(&guest, MDNS[0], 5353);
        let asker = assert_heard_once(&own, (MDNS[0], 5353), &[&own, &inside])[1];
        inside.send_to(b"answer", asker).unwrap();
        assert_silent(&inside);
    });
}
