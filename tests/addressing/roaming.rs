//! The host's addresses and routes change under a running guest.

use std::fs;
use std::net::IpAddr;
use std::time::Duration;

use nix::sys::signal::Signal;
use passt_testkit::*;

const MAP: &str = "--map-guest-addr 169.254.1.2 --map-guest-addr 2001:db8:ff::2";
const ALIASES: [&str; 2] = ["169.254.1.2", "2001:db8:ff::2"];
const MOVED: [&str; 2] = ["192.0.2.50", "2001:db8:1::50"];

fn go_offline() {
    HOST.ip("route delete default; route delete ::/0; address flush dev eth0 scope global");
}

fn go_online([v4, v6]: [impl ToString; 2]) {
    let (v4, v6) = (v4.to_string(), v6.to_string());
    HOST.ip(&format!(
        "address replace {v4}/24 dev eth0; route replace default via {GATEWAY4}
         address replace {v6}/64 dev eth0 nodad; route replace default via {GATEWAY6}"
    ));
}

/// Soon each alias leads to its address on the host.
#[track_caller]
fn assert_aliases_lead_to(guest: &Net, addresses: [&str; 2]) {
    for (alias, address) in ALIASES.into_iter().zip(addresses) {
        let (near, listener) = within(Duration::from_secs(5), "the alias follows the host", || {
            // An attempt that is given up must not leave its connection to the next.
            let listener = HOST.listen((address, 7000));
            guest
                .connect_within((alias, 7000), Duration::from_millis(500))
                .map(|near| (near, listener))
        });
        exchange((near, accept(&listener)), 1000);
    }
}

#[track_caller]
fn assert_reaches(guest: &Net, far: IpAddr) {
    exchange(guest.pair(REMOTE, (far, 7000)), 10_000);
    round_trip(&guest.udp_to((far, 7000)), &REMOTE.udp((far, 7000)), 100);
}

/// A guest that takes what it is offered, as a VM would in local mode.
fn local_mode_guest(link: Link, options: &str) -> Guest {
    if link == Link::Tap {
        return Guest::pasta(options);
    }
    let guest = Guest::attach(link, options);
    guest.ip(
        "link set eth0 up; address add 169.254.2.1/16 dev eth0; route add default via 169.254.2.2",
    );
    eventually("a router advertisement", || {
        guest.sh("ip -6 route").contains("default via fe80::1")
    });
    guest
}

fn the_alias_follows_the_host_and_the_guest_keeps_its_address_and_connections(link: Link) {
    let guest = Guest::start(link, &format!("{MAP} -t 8000"));
    let addresses = || guest.sh("ip -oneline address show scope global");
    let before = addresses();
    let connections = [(GATEWAY4, "127.0.0.1"), (GATEWAY6, "::1")]
        .map(|(gateway, loopback)| guest.pair_via((gateway, 7001), HOST, (loopback, 7001)));
    go_offline();
    go_online(MOVED);

    assert_aliases_lead_to(&guest, MOVED);
    assert_eq!(addresses(), before);
    connections.iter().for_each(chat);
    for (index, own) in [HOST4, HOST6].into_iter().enumerate() {
        assert_reaches(&guest, FAR[index]);
        exchange(
            REMOTE.pair_via((MOVED[index], 8000), &guest, (own, 8000)),
            1000,
        );
        let (_near, far) = HOST.pair_via((MOVED[index], 8000), &guest, (own, 8000));
        assert_eq!(far.peer_addr().unwrap().ip().to_string(), ALIASES[index]);
    }
}

fn the_alias_follows_a_vpn_only_once_the_guests_address_has_left_the_host(link: Link) {
    let guest = Guest::start(link, MAP);
    let connections = FAR.map(|far| guest.pair(REMOTE, (far, 7001)));
    HOST.ip(&format!(
        "route add {FAR4} via {GATEWAY4}; route add {FAR6} via {GATEWAY6}
         tuntap add vpn0 mode tun; link set vpn0 up
         address add 10.8.0.2/24 dev vpn0; address add 2001:db8:8::2/64 dev vpn0 nodad
         route replace default dev vpn0; route replace ::/0 dev vpn0"
    ));
    outlast("the delay with which a change of the host is followed", 500);
    assert_aliases_lead_to(&guest, ["192.0.2.2", "2001:db8:1::2"]);
    connections.iter().for_each(chat);
    HOST.ip("link set eth0 down; address flush dev eth0");
    assert_aliases_lead_to(&guest, ["10.8.0.2", "2001:db8:8::2"]);
}

fn an_address_given_by_the_user_fixes_the_alias(link: Link) {
    let guest = Guest::start(link, &format!("{MAP} -a {HOST4} -a {HOST6}"));
    go_offline();
    go_online(MOVED);
    // The remote machine takes over the host's old addresses.
    REMOTE.ip(&format!(
        "address add {HOST4}/24 dev eth0; address add {HOST6}/64 dev eth0 nodad"
    ));
    outlast("the delay with which a change of the host is followed", 500);
    for (alias, fixed) in ALIASES.into_iter().zip([HOST4, HOST6]) {
        exchange(guest.pair_via((alias, 7000), REMOTE, (fixed, 7000)), 1000);
    }
}

fn a_guest_started_offline_reaches_the_network_once_the_host_does(link: Link) {
    go_offline();
    fs::write("/etc/resolv.conf", "").unwrap();
    let guest = local_mode_guest(link, &format!("{MAP} --dns-forward 169.254.1.1 -t 8000"));
    for far in FAR {
        assert!(guest.connect((far, 7000)).is_err());
    }

    go_online([HOST4, HOST6]);
    Dns::serve(REMOTE, FAR6, "203.0.113.1");
    fs::write("/etc/resolv.conf", format!("nameserver {FAR6}\n")).unwrap();
    for (far, host) in FAR.into_iter().zip([HOST4, HOST6]) {
        assert_reaches(&guest, far);
        exchange(
            REMOTE.pair_via((host, 8000), &guest, (any(host), 8000)),
            1000,
        );
    }
    assert_aliases_lead_to(&guest, ["192.0.2.2", "2001:db8:1::2"]);
    eventually("names resolve", || guest.lookup("169.254.1.1"));
}

fn the_last_change_is_seen_after_more_changes_than_the_kernel_will_queue(link: Link) {
    let guest = Guest::start(link, MAP);
    guest.daemon.signal(Signal::SIGSTOP);
    let flap = "route add 10.9.0.0/16 dev eth0\nroute delete 10.9.0.0/16\n";
    fs::write("storm", flap.repeat(5000)).unwrap();
    sh("ip -batch storm");
    go_offline();
    go_online(MOVED);
    guest.daemon.signal(Signal::SIGCONT);
    assert_aliases_lead_to(&guest, MOVED);
    guest.daemon.assert_idle();
}

fn a_neighbours_new_mac_address_is_announced(link: Link) {
    let guest = Guest::start(link, "");
    for neighbour in ["192.0.2.9", "2001:db8:1::9"] {
        guest.udp_to((neighbour, 9)).send(b"").unwrap();
        for mac in ["02:00:00:00:00:01", "02:00:00:00:00:02"] {
            HOST.ip(&format!(
                "neighbour replace {neighbour} dev eth0 lladdr {mac}"
            ));
            eventually("the guest hears of it", || {
                guest
                    .ip(&format!("neighbour show {neighbour}"))
                    .contains(mac)
            });
        }
    }
}

on_links!(the_alias_follows_the_host_and_the_guest_keeps_its_address_and_connections: tap Tap, stream Stream);
on_links!(the_alias_follows_a_vpn_only_once_the_guests_address_has_left_the_host: tap Tap, stream Stream);
on_links!(an_address_given_by_the_user_fixes_the_alias: tap Tap, stream Stream);
on_links!(a_guest_started_offline_reaches_the_network_once_the_host_does: tap Tap, stream Stream);
on_links!(the_last_change_is_seen_after_more_changes_than_the_kernel_will_queue: tap Tap, stream Stream);
on_links!(a_neighbours_new_mac_address_is_announced: tap Tap, stream Stream);

#[test]
#[ignore = "needs root, for a lab"]
fn an_ip_version_or_a_default_route_that_comes_late_is_used() {
    lab(|| {
        for missing in [
            format!("address delete {HOST4}/24 dev eth0"),
            format!("route delete ::/0; address delete {HOST6}/64 dev eth0"),
            "route delete default; route delete ::/0".into(),
        ] {
            HOST.ip(&missing);
            let guest = Guest::pasta("");
            go_online([HOST4, HOST6]);
            for far in FAR {
                assert_reaches(&guest, far);
            }
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn the_local_network_grows_with_ethernet_routes_but_not_with_a_vpns() {
    lab(|| {
        let guest = Guest::pasta("--deny lan");
        let _listeners = FAR.map(|far| REMOTE.listen((far, 7001)));
        HOST.ip(&format!(
            "route add {FAR4} via {GATEWAY4}; route add {FAR6} via {GATEWAY6}
             tuntap add vpn0 mode tun; link set vpn0 up
             route add 198.0.0.0/8 dev vpn0; route add 2001:db8:2::/48 dev vpn0
             route add 128.0.0.0/1 dev eth0; route add 2000::/3 dev eth0"
        ));
        for (far, subnet) in FAR.into_iter().zip(["198.51.100.0/24", "2001:db8:2::/64"]) {
            HOST.ip(&format!("route add {subnet} dev eth0"));
            eventually("it is denied", || guest.connect((far, 7001)).is_err());
            HOST.ip(&format!("route delete {subnet}"));
            eventually("it is allowed again", || guest.connect((far, 7001)));
            // The routes above came earlier, so they have been seen too.
            FAR.into_iter().for_each(|far| assert_reaches(&guest, far));
        }
    });
}
