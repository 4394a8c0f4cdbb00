//! The resolvers and the search list in a lease.

use super::*;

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
