//! Changing and inspecting a running instance.

use std::io::Write;
use std::os::unix::net::UnixStream;

use passt_testkit::*;
use serde_json::json;

on_links!(rules_change_while_flows_carry_on: tap Tap, stream Stream, vhost_user VhostUser);
on_links!(the_status_lists_both_sides_of_each_flow: tap Tap, stream Stream);

/// Runs pesto on the socket of `-c control`.
fn pesto(arguments: &str) -> Ran {
    as_user(&format!("pesto {arguments} control"))
}

/// The listed rules, without their spaces.
fn rules() -> Vec<String> {
    let listing = pesto("").success();
    let rules = listing.lines().filter(|line| line.contains("=>"));
    rules.map(|line| line.replace(' ', "")).collect()
}

#[track_caller]
fn assert_refused(arguments: &str, facts: &[&str]) {
    let before = rules();
    let ran = pesto(arguments);
    assert_eq!(ran.status, 1, "{arguments}: {}", ran.stderr);
    assert_contains(&ran.stderr, facts);
    assert_eq!(rules(), before);
}

fn rules_change_while_flows_carry_on(link: Link) {
    let guest = Guest::start(link, "-c control -t 8000 -t 8009");
    let established = REMOTE.pair(&guest, (HOST4, 8000));
    let untouched = || sh("ss -Hltne sport = 8009");
    let listener = untouched();

    pesto("--add -t 0.0.0.0/8001:81 -u [::]/8001:81 --delete -t 8000").success();
    assert!(!HOST.listens_on(8000));
    assert_eq!(untouched(), listener, "it was bound anew");
    chat(&REMOTE.pair_via((HOST4, 8001), &guest, (HOST4, 81)));
    let (client, server) = (REMOTE.udp_to((HOST6, 8001)), guest.udp((HOST6, 81)));
    round_trip(&client, &server, 100);

    pesto("-D -u [::]/8001:81").success();
    let flows = status("control")["flows"].to_string().to_lowercase();
    assert!(flows.contains("tcp") && !flows.contains("udp"), "{flows}");

    // The same port, under a rule that conflicts with the old one.
    pesto("-D -t 0.0.0.0/8001:81 -A -t 8001:82").success();
    chat(&REMOTE.pair_via((HOST6, 8001), &guest, (HOST6, 82)));
    exchange(established, MIB);
}

#[test]
#[ignore = "needs root, for a lab"]
fn options_replace_add_delete_and_clear_in_order() {
    lab(|| {
        let guest = Guest::pasta("-c control -t 2222:22 -u 5353 -T 7000");
        assert_contains(
            &pesto("").success(),
            &[
                "passt/pasta configuration (control)",
                "HOST",
                "SPLICE",
                "TCP [*]:2222  =>  22",
            ],
        );
        pesto("-t 8000 -t 8001").success();
        assert_eq!(
            rules(),
            [
                "TCP[*]:8000=>8000",
                "TCP[*]:8001=>8001",
                "TCP[*]%lo:7000=>7000"
            ]
        );
        pesto("-A -t 8002 -C host -u 8003 -T 7001 -D -T 7000").success();
        assert_eq!(rules(), ["UDP[*]:8003=>8003", "TCP[*]%lo:7001=>7001"]);
        chat(&guest.pair(HOST, ("127.0.0.1", 7001)));
        assert!(!guest.listens_on(7000));

        let shown = pesto("--show --udp-ports=none --clear SPLICE -A -t 8004").success();
        let (before, after) = shown.split_once("Updated").unwrap();
        assert!(before.contains("8003") && after.contains("8004") && !after.contains("8003"));
        assert_contains(
            &pesto("--debug -t none").stderr,
            &["Received", "8004", "Sending"],
        );
        assert!(rules().is_empty());
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn the_command_lines_of_podman_and_rootlesskit_work() {
    lab(|| {
        assert_contains(&as_user("pesto --version").success(), &["pesto "]);
        let guest = Guest::pasta("-c control");
        for (options, host, port, target) in [
            ("-t 0.0.0.0/8000 -t [::]/8000".into(), HOST6, 8000, 8000),
            (
                format!("-t 0.0.0.0/8000-8001:{HOST4}/80-81"),
                HOST4,
                8001,
                81,
            ),
            (format!("-t [::]/8000:{HOST6}/80"), HOST6, 8000, 80),
            (format!("--tcp-ports={HOST6}/8000:80"), HOST6, 8000, 80),
        ] {
            pesto(&format!("--add {options}")).success();
            chat(&REMOTE.pair_via((host, port), &guest, (host, target)));
            pesto(&format!("-D {options}")).success();
            assert!(!HOST.listens_on(port));
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn an_automatic_rule_can_be_added_later() {
    lab(|| {
        let guest = Guest::pasta("-c control");
        let listener = guest.listen((HOST4, 8000));
        pesto("-t auto").success();
        let near = eventually("the port is forwarded", || REMOTE.connect((HOST4, 8000)));
        chat(&(near, accept(&listener)));
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_refused_change_exits_1_and_changes_nothing() {
    lab(|| {
        let guest = Guest::start(Link::Stream, "-c control -4 -t 0.0.0.0/8000");
        let _busy = HOST.listen((HOST4, 7001));
        assert_refused("-t 7000-7002", &["7001", "in use"]);
        assert_refused("-t 8000 -t 7001", &["7001"]);
        assert_refused("-A -t 7000 -t 8000", &["8000", "overlaps"]);
        assert_refused("-D -t 9000", &["no rule", "9000"]);
        assert_refused("-t 70000", &["70000"]);
        assert_refused("-t ::1/7000", &["IPv6"]);
        assert_refused("-T 7000", &["only pasta"]);
        assert_refused("-t auto", &["only with pasta"]);
        assert_refused("-C nosuch", &["nosuch", "HOST"]);
        assert_refused("--json", &["--status"]);
        assert_refused("--status --show", &["--show"]);
        assert_refused("--status -t 7000", &["--status"]);
        assert!(!HOST.listens_on(7000) && !HOST.listens_on(7002));
        chat(&REMOTE.pair(&guest, (HOST4, 8000)));
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn the_status_follows_the_hosts_resolvers() {
    lab(|| {
        let _passt = Link::Stream.passt("-c control");
        assert_eq!(status("control")["configuration"]["dns"], FAR4.to_string());
        sh("echo nameserver 203.0.113.9 >/etc/resolv.conf");
        eventually("it shows", || {
            status("control")["configuration"]["dns"] == "203.0.113.9"
        });
        assert_eq!(status("control")["configuration"]["dns_search"], "");
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn only_the_owner_may_connect() {
    lab(|| {
        let container = Container::start();
        as_user(&format!(
            "umask 0; pasta -q -c control {}",
            container.holder.pid
        ))
        .success();
        let stranger = try_sh("setpriv --reuid=1001 --regid=1000 --clear-groups pesto control");
        assert_eq!(stranger.status, 1);
        assert_contains(&stranger.stderr, &["control", "Permission denied"]);
        pesto("").success();
    });
}

fn the_status_lists_both_sides_of_each_flow(link: Link) {
    let guest = Guest::start(link, "-c control -u 8000:53 --deny lan");
    let pair = guest.pair_via((GATEWAY4, 7000), HOST, ("127.0.0.1", 7000));
    chat(&pair);
    let client = REMOTE.udp_to((HOST6, 8000));
    let peer = round_trip(&client, &guest.udp((HOST6, 53)), 77);
    let expected = [
        json!({
            "protocol": "tcp", "direction": "outbound", "state": "established",
            "guest": pair.0.local_addr().unwrap(), "guest_peer": "192.0.2.1:7000",
            "host": pair.1.peer_addr().unwrap(), "host_peer": "127.0.0.1:7000",
            "bytes_from_guest": 100, "bytes_to_guest": 100,
        }),
        json!({
            "protocol": "udp", "direction": "inbound",
            "guest": "[2001:db8:1::2]:53", "guest_peer": peer,
            "host": "[2001:db8:1::2]:8000", "host_peer": peer,
            "bytes_from_guest": 77, "bytes_to_guest": 77,
        }),
    ];
    outlast("delayed acknowledgements, and a flow's first second", 1100);
    let status = status("control");
    for expected in &expected {
        let mut flows = status["flows"].as_array().unwrap().iter();
        let flow = flows
            .find(|flow| flow["guest"] == expected["guest"])
            .expect("a flow is missing");
        for (name, value) in expected.as_object().unwrap() {
            assert_eq!(&flow[name], value, "{name} of {flow}");
        }
        assert!(flow["age_seconds"].as_u64() >= Some(1));
    }
    assert_eq!(status["configuration"]["guest_address_v4"], "192.0.2.2/24");
    assert_eq!(status["inbound"], json!(["UDP [*]:8000  =>  53"]));
    assert_eq!(status["policy"], json!(["deny lan"]));
    assert_contains(
        &pesto("--status").success(),
        &["-> 127.0.0.1:7000", "deny lan", "Counters:\n"],
    );
}

#[test]
#[ignore = "needs root, for a lab"]
fn clients_that_stop_reading_or_never_speak_stall_nothing() {
    lab(|| {
        let guest = Guest::pasta("-c control");
        // Their listing is larger than a socket's buffer.
        let (client, server) = (guest.udp((HOST4, 0)), REMOTE.udp((FAR4, 7000)));
        for port in 10_000..12_000 {
            let sink = REMOTE.udp((FAR4, port));
            client.send_to(b"open", (FAR4, port)).unwrap();
            receive(&sink);
        }
        let mut stalled = UnixStream::connect("control").unwrap();
        stalled.write_all(&[0xff]).unwrap();
        let _silent = UnixStream::connect("control").unwrap();

        exchange(guest.pair(REMOTE, (FAR4, 7000)), MIB);
        round_trip(&guest.udp_to((FAR4, 7000)), &server, 100);
        guest.daemon.assert_idle();
        assert!(status("control")["flows"].as_array().unwrap().len() > 2000);
    });
}
