//! DHCP and DHCPv6.

use super::*;

on_every_link!(dhclient_gets_the_hosts_configuration);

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

on_links!(options_replace_the_hosts_configuration: tap Tap, stream Stream);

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
