//! Broadcast, and joining groups for the guest.

use super::*;

on_every_link!(broadcast_goes_out_and_comes_in_once);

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
    guest.await_handled();
    assert_nothing_came(&inside);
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
            guest.await_handled();
            assert_nothing_came(&server);
        }
    });
}

on_every_link!(the_host_joins_and_leaves_with_the_guest);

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

on_links!(old_versions_of_igmp_and_mld_are_followed: tap Tap, stream Stream);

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
