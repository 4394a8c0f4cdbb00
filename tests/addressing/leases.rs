//! What a guest is told by DHCP, DHCPv6, router advertisements and ARP.

use std::fs;

use passt_testkit::*;

const BOTH_RESOLVERS: &str =
    "nameserver 198.51.100.1\nnameserver 2001:db8:2::1\nsearch lab.test other.test\n";

/// A guest whose interface is up, with nothing but a link-local address.
fn bare_guest(link: Link, options: &str) -> Guest {
    let name = if link == Link::Tap { "-I eth0" } else { "" };
    let guest = Guest::attach(link, &format!("{name} {options}"));
    guest.sysctl("net.ipv6.conf.eth0.accept_dad", "0");
    guest.ip("link set eth0 up");
    eventually("a link-local address", || {
        guest
            .sh("ip -6 address show eth0 -tentative")
            .contains("fe80::")
    });
    guest
}

/// dhclient for one IP version, with a script that only records the lease.
struct Client {
    process: Process,
    record: String,
}

impl Client {
    fn start(guest: &Net, version: u8) -> Self {
        let [script, record, conf, leases] = ["script", "record", "conf", "leases"].map(scratch);
        let note = format!("env | sed -n 's/^new_//p' >{record}.new; mv {record}.new {record}");
        fs::write(
            &script,
            format!("#!/bin/sh\ncase $reason in BOUND*) {note};; esac\n"),
        )
        .unwrap();
        let wanted = "request subnet-mask, routers, domain-name-servers, domain-search, host-name,
            interface-mtu, dhcp6.name-servers, dhcp6.domain-search, dhcp6.fqdn;";
        fs::write(&conf, wanted).unwrap();
        sh(&format!("chmod +x {script}; touch {leases}"));
        let process = guest.spawn(&format!(
            "dhclient -{version} -d -q --no-pid -sf {script} -cf {conf} -lf {leases} eth0"
        ));
        Self { process, record }
    }

    fn lease(mut self) -> String {
        let lease = eventually("a lease", || fs::read_to_string(&self.record));
        self.process.kill();
        lease
    }
}

fn lease(guest: &Net, version: u8) -> String {
    Client::start(guest, version).lease()
}

/// Only the client of `version` gets a lease.
fn assert_only_lease(guest: &Net, version: u8) {
    let other = Client::start(guest, if version == 4 { 6 } else { 4 });
    lease(guest, version);
    pause(2500);
    assert!(other.process.is_alive() && fs::metadata(other.record).is_err());
}

/// The IPv6 routes of a guest that has heard a router advertisement.
fn advertised_routes(guest: &Net) -> String {
    eventually("a router advertisement", || {
        Some(guest.sh("ip -6 route")).filter(|routes| routes.contains("default via fe80::"))
    })
}

/// The MAC address that the guest finds for `neighbour`, if any.
fn mac_of(guest: &Net, neighbour: std::net::IpAddr) -> Option<String> {
    guest.udp_to((neighbour, 9)).send(b"").unwrap();
    let entry = guest.ip(&format!("neighbour show {neighbour}"));
    let mut words = entry
        .split_whitespace()
        .skip_while(|word| *word != "lladdr");
    words.nth(1).map(String::from)
}

fn dhclient_gets_the_hosts_configuration(link: Link) {
    fs::write("/etc/resolv.conf", BOTH_RESOLVERS).unwrap();
    let dns = if link == Link::Tap {
        "--dhcp-dns --dhcp-search"
    } else {
        ""
    };
    let guest = bare_guest(link, dns);
    assert_contains(
        &lease(&guest, 4),
        &[
            "ip_address=192.0.2.2\n",
            "subnet_mask=255.255.255.0\n",
            "routers=192.0.2.1\n",
            "interface_mtu=65520\n",
            "domain_name_servers=198.51.100.1\n",
            "domain_search=lab.test. other.test.\n",
        ],
    );
    assert_contains(
        &lease(&guest, 6),
        &[
            "ip6_address=2001:db8:1::2\n",
            "dhcp6_name_servers=2001:db8:2::1\n",
            "dhcp6_domain_search=lab.test. other.test.\n",
        ],
    );
}

fn slaac_alone_reaches_the_network(link: Link) {
    let guest = bare_guest(link, "--mtu 1400");
    assert_contains(&advertised_routes(&guest), &["2001:db8:1::/64", "mtu 1400"]);
    eventually("an address from the prefix", || {
        guest
            .sh("ip -6 address show eth0 -tentative")
            .contains("2001:db8:1:")
    });
    exchange(guest.pair(REMOTE, (FAR6, 7000)), 10_000);
}

on_every_link!(
    dhclient_gets_the_hosts_configuration,
    slaac_alone_reaches_the_network
);

fn options_replace_the_hosts_configuration(link: Link) {
    let dns = if link == Link::Tap {
        "--dhcp-dns --dhcp-search"
    } else {
        ""
    };
    let guest = bare_guest(
        link,
        &format!(
            "{dns} -m 9000 -a 10.1.2.3 -n 255.255.252.0 -g 10.1.0.1 -a 2001:db8:7::7 -g fe80::77 \
             -D 10.9.9.1 -D 10.9.9.2 -D 2001:db8:9::1 -S 'a.test b.a.test' -H vm --fqdn vm.a.test"
        ),
    );
    assert_contains(
        &lease(&guest, 4),
        &[
            "ip_address=10.1.2.3\n",
            "subnet_mask=255.255.252.0\n",
            "routers=10.1.0.1\n",
            "interface_mtu=9000\n",
            "domain_name_servers=10.9.9.1 10.9.9.2\n",
            "domain_search=a.test. b.a.test.\n",
            "host_name=vm\n",
            "fqdn_fqdn=vm.a.test",
        ],
    );
    assert_contains(
        &lease(&guest, 6),
        &[
            "ip6_address=2001:db8:7::7\n",
            "dhcp6_name_servers=2001:db8:9::1\n",
            "vm.a.test",
        ],
    );
    assert_contains(
        &advertised_routes(&guest),
        &["via fe80::77", "2001:db8:7::/64"],
    );
}

fn the_gateway_shows_its_real_mac_address_unless_it_stands_for_the_host(link: Link) {
    REMOTE.ip("link set eth0 address 02:00:00:00:00:01");
    HOST.ip("neighbour flush dev eth0");
    let mapped = Guest::start(link, "-M 02:00:00:00:00:99");
    let unmapped = Guest::start(link, "--no-map-gw");
    for gateway in [GATEWAY4, GATEWAY6] {
        exchange(HOST.pair(REMOTE, (gateway, 7000)), 1);
        eventually("the real address", || {
            mac_of(&unmapped, gateway).is_some_and(|mac| mac == "02:00:00:00:00:01")
        });
        assert_eq!(
            eventually("an answer", || mac_of(&mapped, gateway)),
            "02:00:00:00:00:99"
        );
    }
}

fn checking_for_duplicates_finds_none(link: Link) {
    let guest = bare_guest(link, "");
    guest.sysctl("net.ipv6.conf.eth0.accept_dad", "1");
    guest.ip(&format!(
        "address add {HOST6}/64 dev eth0; address add 2001:db8:1::77/64 dev eth0"
    ));
    guest.sh(&format!("busybox arping -D -c 1 -w 1 -I eth0 {HOST4}"));
    eventually("the check ends", || {
        guest.sh("ip -6 address show tentative").is_empty()
    });
    assert_contains(
        &guest.sh("ip -6 address show -dadfailed"),
        &["1::2/64", "1::77/64"],
    );
}

on_links!(options_replace_the_hosts_configuration: tap Tap, stream Stream);
on_links!(the_gateway_shows_its_real_mac_address_unless_it_stands_for_the_host: tap Tap, stream Stream);
on_links!(checking_for_duplicates_finds_none: tap Tap, stream Stream);

#[test]
#[ignore = "needs root, for a lab"]
fn resolvers_search_list_and_mtu_can_each_be_withheld() {
    lab(|| {
        fs::write("/etc/resolv.conf", BOTH_RESOLVERS).unwrap();
        for (link, options, expected) in [
            (Link::Tap, "", [false, false, true]),
            (Link::Tap, "--dhcp-dns", [true, false, true]),
            (Link::Tap, "--dhcp-search -m 0", [false, true, false]),
            (Link::Stream, "--no-dhcp-dns", [false, true, true]),
            (Link::Stream, "--no-dhcp-search", [true, false, true]),
            (Link::Stream, "-D none -S none -m 0", [false, false, false]),
        ] {
            let guest = bare_guest(link, options);
            let [v4, v6] = [4, 6]
                .map(|version| Client::start(&guest, version))
                .map(Client::lease);
            let told = |lease: &str| {
                ["name_servers", "domain_search", "mtu"].map(|key| lease.contains(key))
            };
            assert_eq!(told(&v4), expected, "{options}: {v4}");
            assert_eq!(told(&v6)[..2], expected[..2], "{options}: {v6}");
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn an_address_without_a_length_is_classful() {
    lab(|| {
        for (options, mask) in [
            ("-a 10.1.2.3", "255.0.0.0"),
            ("-a 172.16.2.3", "255.255.0.0"),
            ("-a 10.1.2.3/20", "255.255.240.0"),
            ("-a 10.1.2.3 -n 28", "255.255.255.240"),
        ] {
            let lease = lease(&bare_guest(Link::Stream, options), 4);
            assert_contains(&lease, &[&format!("subnet_mask={mask}\n")]);
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_resolver_on_the_hosts_loopback_is_advertised_under_an_address_that_leads_to_it() {
    lab(|| {
        fs::write("/etc/resolv.conf", "nameserver 127.0.0.53\n").unwrap();
        Dns::serve(HOST, "127.0.0.53", "203.0.113.1");
        for (options, advertised) in [
            ("", "192.0.2.1"),
            ("--dns-forward 169.254.1.1", "169.254.1.1"),
        ] {
            let guest = Guest::start(Link::Stream, options);
            assert_contains(
                &lease(&guest, 4),
                &[&format!("name_servers={advertised}\n")],
            );
            assert_eq!(guest.lookup(advertised).as_deref(), Some("203.0.113.1"));
        }
        assert!(!lease(&bare_guest(Link::Stream, "--no-map-gw"), 4).contains("name_servers"));
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_later_lease_follows_resolv_conf() {
    lab(|| {
        let guest = bare_guest(Link::Stream, "");
        fs::write(
            "/etc/resolv.conf",
            "nameserver 198.51.100.7\nsearch new.test\n",
        )
        .unwrap();
        eventually("the new resolver is advertised", || {
            let lease = lease(&guest, 4);
            lease.contains("name_servers=198.51.100.7\n") && lease.contains("search=new.test.\n")
        });
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_loopback_resolver_that_comes_later_is_advertised_and_reached_too() {
    lab(|| {
        let guest = Guest::start(Link::Stream, "");
        Dns::serve(HOST, "127.0.0.53", "203.0.113.1");
        fs::write("/etc/resolv.conf", "nameserver 127.0.0.53\n").unwrap();
        eventually("the gateway is advertised", || {
            lease(&guest, 4).contains("name_servers=192.0.2.1\n")
        });
        assert_eq!(guest.lookup(GATEWAY4).as_deref(), Some("203.0.113.1"));
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn without_dhcp_or_ipv4_only_dhcpv6_answers() {
    lab(|| {
        for options in ["--no-dhcp", "-6"] {
            assert_only_lease(&bare_guest(Link::Stream, options), 6);
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn without_dhcpv6_or_ipv6_only_dhcp_answers() {
    lab(|| {
        for options in ["--no-dhcpv6", "-4"] {
            assert_only_lease(&bare_guest(Link::Stream, options), 4);
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn without_ndp_the_guest_hears_of_no_router_and_no_neighbour() {
    lab(|| {
        let guest = bare_guest(Link::Stream, "--no-ndp");
        guest.ip(&format!(
            "address add {HOST6}/64 dev eth0; address add {HOST4}/24 dev eth0"
        ));
        assert_eq!(mac_of(&guest, GATEWAY6), None);
        eventually("ARP still works", || mac_of(&guest, GATEWAY4));
        pause(1500);
        let counters = [
            "OutRouterSolicits",
            "InRouterAdvertisements",
            "InNeighborAdvertisements",
        ];
        assert_eq!(
            counters.map(|name| guest.counter(&format!("Icmp6{name}")) > 0),
            [true, false, false]
        );
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn without_router_advertisements_neighbours_are_still_found() {
    lab(|| {
        let guest = bare_guest(Link::Stream, "--no-ra");
        guest.ip(&format!("address add {HOST6}/64 dev eth0"));
        eventually("an answer", || mac_of(&guest, GATEWAY6));
        eventually("a solicitation", || {
            guest.counter("Icmp6OutRouterSolicits") > 0
        });
        pause(300);
        assert_eq!(guest.counter("Icmp6InRouterAdvertisements"), 0);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn minimal_dhcp_clients_get_a_reply_they_can_use() {
    lab(|| {
        let (_passt, link) = Frames::passt("");
        let fixed = [&[1, 1, 6][..], &[0; 233]].concat();
        let bootp = [0; 64];
        let padded_rapid_commit_and_junk = [99, 130, 83, 99, 0, 53, 1, 1, 0, 80, 0, 255, 7, 7];
        for options in [&bootp[..], &padded_rapid_commit_and_junk] {
            link.send(&frames::udp(
                "0.0.0.0:68",
                "255.255.255.255:67",
                &[&fixed, options].concat(),
            ));
            let reply = link.udp_payload(68);
            assert_eq!(reply[16..20], [192, 0, 2, 2]);
            assert_eq!(
                reply[240..243],
                [53, 1, 5],
                "an acknowledgement, as the first option"
            );
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_dhcpv6_client_from_another_network_is_told_so_at_its_old_address() {
    lab(|| {
        let (_passt, link) = Frames::passt("");
        let old = "2001:db8:9::9".parse::<std::net::Ipv6Addr>().unwrap();
        let (confirm, client_id) = ([4, 0, 0, 1], [0, 1, 0, 2, 0, 3]);
        let address = [&[0, 5, 0, 24][..], &old.octets(), &[0; 8]].concat();
        let request = [&confirm[..], &client_id, &[0, 3, 0, 40], &[0; 12], &address].concat();
        link.send(&frames::udp((old, 546), "[ff02::1:2]:547", &request));
        let reply = link.udp_payload(546);
        let not_on_link = [0, 13, 0, 2, 0, 4];
        for part in [&address[..], &not_on_link] {
            assert!(
                reply.windows(part.len()).any(|found| found == part),
                "{reply:?}"
            );
        }
    });
}
