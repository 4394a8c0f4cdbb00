//! ARP, neighbour discovery and router advertisements.

use super::*;

on_every_link!(slaac_alone_reaches_the_network);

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

on_links!(the_gateway_shows_its_real_mac_address_unless_it_stands_for_the_host: tap Tap, stream Stream);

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

on_links!(checking_for_duplicates_finds_none: tap Tap, stream Stream);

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

#[test]
#[ignore = "needs root, for a lab"]
fn without_ndp_the_guest_hears_of_no_router_and_no_neighbour() {
    lab(|| {
        let guest = bare_guest(Link::Stream, "--no-ndp");
        guest.ip(&format!(
            "address add {HOST6}/64 dev eth0; address add {HOST4}/24 dev eth0"
        ));
        assert_eq!(mac_of(&guest, GATEWAY6), None);
        eventually("a solicitation", || {
            guest.counter("Icmp6OutRouterSolicits") > 0
        });
        // An answer to either question would come before this one.
        eventually("ARP still works", || mac_of(&guest, GATEWAY4));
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
        eventually("a solicitation", || {
            guest.counter("Icmp6OutRouterSolicits") > 0
        });
        // An advertisement would come before this answer.
        eventually("an answer", || mac_of(&guest, GATEWAY6));
        assert_eq!(guest.counter("Icmp6InRouterAdvertisements"), 0);
    });
}
