//! Aliases for the host, the source of outbound flows, and protocols that are off.

use std::net::IpAddr;
use std::time::Duration;

use passt_testkit::*;

on_links!(the_gateway_leads_to_the_hosts_loopback_unless_told_otherwise: tap Tap, stream Stream);
on_links!(chosen_aliases_work_in_both_directions: tap Tap, vhost_user VhostUser);
on_links!(a_protocol_that_is_off_is_dropped_silently: tap Tap, stream Stream);

/// The guest's TCP and UDP to `asked` arrive at `real` in `server`. Returns their common source.
#[track_caller]
fn assert_leads(guest: &Net, asked: impl ToString, server: &Net, real: impl ToString) -> IpAddr {
    let (asked, real) = ((asked.to_string(), 7000), (real.to_string(), 7000));
    let pair = guest.pair_via(&asked, server, &real);
    chat(&pair);
    let source = round_trip(&guest.udp_to(&asked), &server.udp(&real), 100).ip();
    assert_eq!(pair.1.peer_addr().unwrap().ip(), source);
    source
}

fn the_gateway_leads_to_the_hosts_loopback_unless_told_otherwise(link: Link) {
    let guest = Guest::start(link, "");
    assert_leads(&guest, GATEWAY4, HOST, "127.0.0.1");
    assert_leads(&guest, GATEWAY6, HOST, "::1");
    for options in ["--no-map-gw", "--map-host-loopback none"] {
        let guest = Guest::start(link, options);
        assert_leads(&guest, GATEWAY4, REMOTE, GATEWAY4);
        assert_leads(&guest, GATEWAY6, REMOTE, GATEWAY6);
    }
}

fn chosen_aliases_work_in_both_directions(link: Link) {
    let aliases = [
        (
            "--map-host-loopback",
            "169.254.1.3",
            "127.0.0.1".to_string(),
        ),
        ("--map-host-loopback", "fc00::3", "::1".to_string()),
        ("--map-guest-addr", "169.254.1.2", HOST4.to_string()),
        ("--map-guest-addr", "fc00::2", HOST6.to_string()),
    ];
    let options = aliases
        .each_ref()
        .map(|(option, alias, _)| format!("{option} {alias}"));
    let guest = Guest::start(
        link,
        &format!("--no-splice -t 8000 -u 8000 {}", options.join(" ")),
    );
    for (_, alias, real) in aliases {
        assert_leads(&guest, alias, HOST, &real);
        let (forward, server) = ((real, 8000), ("::", 8000));
        let tcp = HOST
            .pair_via(&forward, &guest, server)
            .1
            .peer_addr()
            .unwrap();
        let udp = round_trip(&HOST.udp_to(&forward), &guest.udp(server), 100);
        assert_eq!(
            [tcp, udp].map(|peer| peer.ip().to_canonical().to_string()),
            [alias; 2]
        );
    }
    assert_leads(&guest, GATEWAY4, REMOTE, GATEWAY4);
}

#[test]
#[ignore = "needs root, for a lab"]
fn the_host_never_appears_under_the_guests_own_address() {
    lab(|| {
        let guest = Guest::pasta("--no-map-gw -t 8000");
        let seen = |host| HOST.pair(&guest, (host, 8000)).1.peer_addr().unwrap().ip();
        assert_eq!(seen(HOST4), GATEWAY4);
        let far = HOST.pair_via((HOST6, 8000), &guest, ("::", 8000)).1;
        let substitute: IpAddr = "2001:db8:1:0:9855:9aff:fe55:9a55".parse().unwrap();
        assert_eq!(far.peer_addr().unwrap().ip(), substitute);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn outbound_chooses_the_source_address() {
    lab(|| {
        let sources = ["192.0.2.3", "2001:db8:1::3"];
        HOST.ip("address add 192.0.2.3/24 dev eth0; address add 2001:db8:1::3/64 dev eth0 preferred_lft 0");
        let guest = Guest::pasta(&format!("-o {} -o {}", sources[0], sources[1]));
        for (far, source) in FAR.into_iter().zip(sources) {
            assert_eq!(assert_leads(&guest, far, REMOTE, far).to_string(), source);
        }
        assert_leads(&guest, GATEWAY4, HOST, "127.0.0.1");
        assert_leads(&guest, GATEWAY6, HOST, "::1");
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn outbound_interfaces_carry_the_flows_and_are_the_template() {
    lab(|| {
        HOST.ip("link add eth1 type veth peer name eth1 netns remote");
        for (net, end) in [(REMOTE, 1), (HOST, 2)] {
            net.sysctl("net.ipv6.conf.eth1.accept_dad", "0");
            net.ip(&format!(
                "link set eth1 up; address add 203.0.113.{end}/24 dev eth1
                 address add 2001:db8:3::{end}/64 dev eth1"
            ));
        }
        HOST.ip("route add default via 203.0.113.1 metric 2000; route add default via 2001:db8:3::1 metric 2000");
        let guest = Guest::pasta("--outbound-if4 eth1 --outbound-if6 eth1");
        assert_contains(
            &guest.ip("address show"),
            &["203.0.113.2/24", "2001:db8:3::2/64"],
        );
        for (far, source) in FAR.into_iter().zip(["203.0.113.2", "2001:db8:3::2"]) {
            assert_eq!(assert_leads(&guest, far, REMOTE, far).to_string(), source);
        }
        assert_leads(&guest, "203.0.113.1", HOST, "127.0.0.1");
        assert_leads(&guest, "2001:db8:3::1", HOST, "::1");
    });
}

fn a_protocol_that_is_off_is_dropped_silently(link: Link) {
    for far in FAR {
        let (tcp, udp) = (REMOTE.listen((far, 7000)), REMOTE.udp((far, 7000)));
        let pings = |guest: &Guest, seconds: u32| {
            guest.try_sh(&format!("ping -c1 -W{seconds} {far}")).status == 0
        };

        let guest = Guest::start(link, "--no-tcp");
        let attempt = guest.connect_within((far, 7000), Duration::from_millis(500));
        assert_eq!(attempt.unwrap_err().kind(), std::io::ErrorKind::TimedOut);
        round_trip(&guest.udp_to((far, 7000)), &udp, 100);
        assert_nothing_came(&tcp);

        let guest = Guest::start(link, "--no-udp");
        let client = guest.udp_to((far, 7000));
        client.send(b"anyone?").unwrap();
        assert!(pings(&guest, 10));
        assert_nothing_came(&udp);
        assert_nothing_came(&client);

        let guest = Guest::start(link, "--no-icmp");
        // This option ends neighbour discovery too.
        guest.ip(&format!(
            "neighbour replace {GATEWAY6} lladdr 9a:55:9a:55:9a:55 dev eth0"
        ));
        assert!(!pings(&guest, 1));
        chat(&(guest.connect((far, 7000)).unwrap(), accept(&tcp)));
    }
}
