//! `--allow`, `--deny` and `--isolate`.

use std::fs;
use std::io::ErrorKind;

use passt_testkit::*;

on_links!(the_first_matching_rule_decides: tap Tap, stream Stream, vhost_user VhostUser);
on_links!(rules_judge_the_destination_behind_an_alias: tap Tap, stream Stream);
on_links!(isolation_leaves_only_the_internet_and_names: tap Tap, stream Stream);
on_links!(forwarded_ports_are_answered_whatever_the_rules: tap Tap, stream Stream);

/// TCP and UDP reach `server` at the address that the guest asks for.
#[track_caller]
fn assert_allowed(guest: &Net, server: &Net, address: impl ToString, port: u16) {
    let address = (address.to_string(), port);
    chat(&guest.pair(server, &address));
    round_trip(&guest.udp_to(&address), &server.udp(&address), 100);
}

/// TCP and UDP fail with an error, not by a timeout, and `server` sees neither.
#[track_caller]
fn assert_denied(guest: &Net, server: &Net, address: impl ToString, port: u16) {
    let address = (address.to_string(), port);
    let (tcp, udp) = (server.listen(("::", port)), server.udp(("::", port)));
    let error = guest.connect(&address).expect_err("it connected");
    assert_ne!(error.kind(), ErrorKind::TimedOut, "TCP to {address:?}");
    let client = guest.udp_to(&address);
    client.send(b"anyone?").unwrap();
    let error = client.recv(&mut [0]).expect_err("it was answered");
    assert_ne!(error.kind(), ErrorKind::WouldBlock, "UDP to {address:?}");
    assert_silent(udp);
    tcp.set_nonblocking(true).unwrap();
    assert!(tcp.accept().is_err());
}

/// Waits until a change of the host's has reached the rules.
fn await_denial(guest: &Net, address: &str) {
    let _listener = HOST.listen(("::", 6999));
    eventually("it is denied", || guest.connect((address, 6999)).is_err());
}

fn the_first_matching_rule_decides(link: Link) {
    let allowed =
        format!("--allow {FAR4}:443-444 --allow '[2001:db8:2::/48]:443-444' --allow icmp:{FAR6}");
    let guest = Guest::start(link, &format!("--deny any:444 {allowed} --deny any"));
    for far in FAR {
        assert_allowed(&guest, REMOTE, far, 443);
        assert_denied(&guest, REMOTE, far, 444);
        assert_denied(&guest, REMOTE, far, 80);
    }
    guest.sh(&format!("ping -c1 -W5 {FAR6}"));
    assert_contains(
        &guest.try_sh(&format!("ping -c1 -W5 {FAR4}")).stdout,
        &["+1 errors"],
    );
}

fn rules_judge_the_destination_behind_an_alias(link: Link) {
    let aliases = "--map-guest-addr 169.254.1.2 --map-guest-addr fc00::2";
    let guest = Guest::start(
        link,
        &format!("{aliases} --allow host:7001 --deny host --deny {GATEWAY4}"),
    );
    for alias in [
        &GATEWAY4.to_string(),
        &GATEWAY6.to_string(),
        "169.254.1.2",
        "fc00::2",
    ] {
        assert_denied(&guest, HOST, alias, 7000);
        chat(&guest.pair_via((alias, 7001), HOST, ("::", 7001)));
    }
    assert_allowed(&guest, REMOTE, FAR4, 7000);
}

fn isolation_leaves_only_the_internet_and_names(link: Link) {
    REMOTE.ip("address add 10.0.0.1/32 dev lo; address add fd00::1/128 dev lo");
    HOST.ip("address add 203.0.113.9/32 dev lo; address add 2001:db8:9::9/128 dev lo");
    fs::write("/etc/resolv.conf", "nameserver 127.0.0.53\n").unwrap();
    Dns::serve(HOST, "127.0.0.53", "203.0.113.1");
    let options = "--isolate --dns-forward 169.254.1.1 --map-guest-addr 169.254.1.2";
    let guest = Guest::start(link, &format!("{options} --allow {GATEWAY4}:7001"));

    for address in ["203.0.113.9", "2001:db8:9::9", "169.254.1.2"] {
        assert_denied(&guest, HOST, address, 7000);
    }
    for address in [
        &GATEWAY4.to_string(),
        &GATEWAY6.to_string(),
        "10.0.0.1",
        "fd00::1",
    ] {
        assert_denied(&guest, REMOTE, address, 7000);
    }
    FAR.into_iter()
        .for_each(|far| assert_allowed(&guest, REMOTE, far, 7000));
    assert_allowed(&guest, REMOTE, GATEWAY4, 7001);
    assert_eq!(guest.lookup("169.254.1.1").as_deref(), Some("203.0.113.1"));
    assert_eq!(
        guest.lookup_over_tcp("169.254.1.1").as_deref(),
        Some("203.0.113.1")
    );
}

fn forwarded_ports_are_answered_whatever_the_rules(link: Link) {
    let guest = Guest::start(link, "--deny any -t 8000 -u 8000");
    for (net, host) in [
        (REMOTE, HOST4.to_string()),
        (REMOTE, HOST6.to_string()),
        (HOST, "127.0.0.1".into()),
    ] {
        let (forward, server) = ((host, 8000), ("::", 8000));
        chat(&net.pair_via(&forward, &guest, server));
        round_trip(&net.udp_to(&forward), &guest.udp(server), 100);
    }
}

#[test]
#[ignore = "needs root, for a lab"]
fn an_isolated_command_resolves_names_and_sees_no_host_port() {
    lab(|| {
        let _service = HOST.listen(("127.0.0.1", 7000));
        let script = "sh -c 'getent ahostsv4 name.lab.test; ss -Hltn sport = 7000'";
        for (net, resolver) in [
            (HOST, "127.0.0.53"),
            (REMOTE, "192.0.2.1"),
            (REMOTE, "198.51.100.1"),
        ] {
            fs::write("/etc/resolv.conf", format!("nameserver {resolver}\n")).unwrap();
            Dns::serve(net, resolver, "203.0.113.1");
            let printed =
                as_user(&format!("pasta -q --config-net --isolate -- {script}")).success();
            assert!(printed.contains("203.0.113.1"), "no answer from {resolver}");
            assert!(!printed.contains("7000"), "{printed}");
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn the_bypass_obeys_the_rules() {
    lab(|| {
        let guest = Guest::pasta("-T 7000-7001 -U 7000-7001 --allow host:7001 --deny host");
        for loopback in ["127.0.0.1", "127.0.0.2", "::1", "0.0.0.0"] {
            let (tcp, udp) = (HOST.listen(("::", 7000)), HOST.udp(("::", 7000)));
            guest
                .connect((loopback, 7000))
                .iter()
                .for_each(assert_reset);
            guest.udp_to((loopback, 7000)).send(b"anyone?").unwrap();
            assert_silent(tcp);
            assert_silent(udp);
        }
        assert_allowed(&guest, HOST, "127.0.0.1", 7001);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn host_includes_an_address_that_comes_later() {
    lab(|| {
        let guest = Guest::pasta("--deny host");
        HOST.ip("address add 203.0.113.9/32 dev lo; address add 2001:db8:9::9/128 dev lo");
        await_denial(&guest, "2001:db8:9::9");
        assert_denied(&guest, HOST, "203.0.113.9", 7000);
        assert_denied(&guest, HOST, "2001:db8:9::9", 7000);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn host_includes_whole_ranges_that_are_local() {
    lab(|| {
        HOST.ip("address add 203.0.113.1/25 dev lo");
        let guest = Guest::pasta("--deny host");
        HOST.ip("route add local 203.0.113.128/25 dev lo");
        await_denial(&guest, "203.0.113.200");
        assert_denied(&guest, HOST, "203.0.113.2", 7000);
        assert_denied(&guest, HOST, "203.0.113.200", 7000);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn fragments_do_not_get_round_a_rule() {
    lab(|| {
        let guest = Guest::pasta("--mtu 1500 --deny udp:any:7000");
        for far in FAR {
            let server = REMOTE.udp((far, 7000));
            guest.udp_to((far, 7000)).send(&noise(5000)).unwrap();
            round_trip(&guest.udp_to((far, 7001)), &REMOTE.udp((far, 7001)), 5000);
            assert_silent(server);
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn hand_made_frames_do_not_reach_the_host_under_other_spellings() {
    lab(|| {
        let (host, witness) = (HOST.udp(("::", 7000)), REMOTE.udp((FAR4, 7000)));
        let (_passt, link) = frames::Frames::passt("--deny host");
        for to in ["0.0.0.0", "127.0.0.1", "192.0.2.2"] {
            link.send(&frames::udp(("192.0.2.9", 5000), (to, 7000), b"anyone?"));
        }
        for to in [
            "::",
            "::1",
            "::ffff:127.0.0.1",
            "::ffff:0.0.0.0",
            "::ffff:192.0.2.2",
            "::ffff:192.0.2.1",
        ] {
            link.send(&frames::udp(
                ("2001:db8:1::9", 5000),
                (to, 7000),
                b"anyone?",
            ));
        }
        link.send(&frames::udp(("192.0.2.9", 5001), (FAR4, 7000), b"done"));
        assert_eq!(receive(&witness).0, b"done");
        assert_silent(host);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn allowed_lookups_pass_unless_their_address_is_named() {
    lab(|| {
        Dns::serve(REMOTE, FAR4, "203.0.113.1");
        let guest =
            Guest::pasta("--dns-forward 169.254.1.1 --deny tcp:169.254.1.1 --allow dns:any");
        assert_eq!(guest.lookup("169.254.1.1").as_deref(), Some("203.0.113.1"));
        assert_eq!(guest.lookup_over_tcp("169.254.1.1"), None);
        assert_denied(&guest, REMOTE, FAR4, 7000);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn denials_are_all_counted_but_few_are_logged() {
    lab(|| {
        let container = Container::start();
        let options = "--config-net -c control --log-file log --pid pid --deny any -T none -U none";
        as_user(&format!("pasta {options} {}", container.holder.pid)).success();
        for _ in 0..500 {
            container.connect((FAR4, 7000)).unwrap_err();
        }
        let status = status("control");
        let counters = status["counters"].as_object().unwrap();
        assert!(
            counters
                .iter()
                .any(|(name, count)| name.contains("denied") && count == 500),
            "{counters:?}"
        );
        let logged = fs::read_to_string("log")
            .unwrap()
            .matches("198.51.100.1:7000")
            .count();
        assert!((1..50).contains(&logged), "{logged} lines");
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn the_summary_says_what_of_the_host_is_reachable() {
    lab(|| {
        let summary = |options| as_user(&format!("pasta -d --config-net {options} true")).stderr;
        assert_contains(
            &summary(""),
            &["reach the host's loopback at: 192.0.2.1", "--isolate"],
        );
        let isolated = summary("--isolate");
        assert_contains(&isolated, &["deny host, deny lan"]);
        assert!(!isolated.contains("can reach"), "{isolated}");
    });
}
