//! What lookups open, and which of them leave the host.

use passt_testkit::zone::{next_outcome, outcome, query};

use super::*;

on_links!(a_name_opens_only_its_addresses_and_ports: tap Tap, stream Stream, vhost_user VhostUser);
on_links!(other_names_never_leave_the_host: tap Tap, vhost_user VhostUser);

fn a_name_opens_only_its_addresses_and_ports(link: Link) {
    internet();
    let guest = fenced(link, "--allow 'tcp:*.good.test:7000' --deny any");
    assert_refused(&guest, REMOTE, FAR4, 7000);
    assert_eq!(guest.ask(FORWARDER, "Files.GOOD.test"), FAR4.to_string());
    exchange(guest.pair(REMOTE, (FAR4, 7000)), MIB);
    assert_refused(&guest, REMOTE, FAR6, 7000);
    assert_eq!(
        guest.ask_over_tcp(FORWARDER, "files.good.test AAAA"),
        FAR6.to_string()
    );
    exchange(guest.pair(REMOTE, (FAR6, 7000)), MIB);
    assert_refused(&guest, REMOTE, FAR4, 7001);
    assert_refused(&guest, REMOTE, OTHER4, 7000);
    assert_eq!(guest.ask(FORWARDER, "good.test"), REFUSED);
}

fn other_names_never_leave_the_host(link: Link) {
    let zone = internet();
    let rogue = Dns::serve(REMOTE, OTHER4, OTHER4);
    let guest = fenced(link, "--allow good.test --deny any");
    for server in [FORWARDER, &FAR4.to_string(), &FAR6.to_string(), OTHER4] {
        for ask in [Net::ask, Net::ask_over_tcp] {
            assert_eq!(ask(&guest, server.to_owned(), "secret.bad.test"), REFUSED);
            assert_eq!(
                ask(&guest, server.to_owned(), "good.test"),
                FAR4.to_string()
            );
        }
    }
    let socket = guest.udp_to((FORWARDER, 53));
    for (message, expected) in [
        (query("good.test"), &*FAR4.to_string()),
        (query("secret.bad.test"), REFUSED),
        (
            [&query("good.test")[..], b"secret"].concat(),
            &*FAR4.to_string(),
        ),
    ] {
        socket.send(&message).unwrap();
        assert_eq!(outcome(&receive(&socket).0), expected);
    }
    assert_refused(&guest, REMOTE, FORWARDER, 853);
    assert!(zone.queries().contains("good.test") && !zone.queries().contains("secret"));
    assert_eq!(rogue.queries(), 0);
}

#[test]
#[ignore = "needs root, for a lab"]
fn queries_that_share_a_frame_or_a_connection_are_judged_one_by_one() {
    lab(|| {
        let zone = internet();
        let guest = fenced(Link::Tap, "--allow good.test --deny any");
        let queries: Vec<_> = ["good.test", "evil.test"]
            .repeat(40)
            .into_iter()
            .map(query)
            .collect();
        let count_answers = |outcomes: Vec<String>| {
            let count = |expected: &str| outcomes.iter().filter(|got| *got == expected).count();
            assert_eq!([count(&FAR4.to_string()), count(REFUSED)], [40, 40]);
        };

        let socket = guest.udp_to((FORWARDER, 53));
        for half in queries.chunks(40) {
            send_segmented(&socket, &half.concat(), half[0].len());
        }
        count_answers(
            queries
                .iter()
                .map(|_| outcome(&receive(&socket).0))
                .collect(),
        );

        let framed = |query: &Vec<u8>| [&(query.len() as u16).to_be_bytes()[..], query].concat();
        let bytes: Vec<_> = queries.iter().flat_map(framed).collect();
        for piece in [7, bytes.len()] {
            let mut stream = guest.connect((FORWARDER, 53)).unwrap();
            stream.set_nodelay(true).unwrap();
            bytes
                .chunks(piece)
                .for_each(|piece| stream.write_all(piece).unwrap());
            stream.shutdown(std::net::Shutdown::Write).unwrap();
            count_answers(queries.iter().map(|_| next_outcome(&stream)).collect());
            assert_eq!(read_all(&stream), b"");
        }
        assert!(!zone.queries().contains("evil"));
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_name_never_opens_the_host_and_the_lan_only_if_its_rule_says_so() {
    lab(|| {
        internet();
        let [mapped, open, plain] = [
            "'*.good.test in lan'",
            "'*.good.test in lan' --no-map-gw",
            "'*.good.test' --no-map-gw",
        ]
        .map(|rule| {
            let guest = fenced(Link::Tap, &format!("--allow {rule}"));
            assert_eq!(guest.ask(FORWARDER, "loopback.good.test"), "127.0.0.1");
            assert_eq!(guest.ask(FORWARDER, "lan.good.test"), GATEWAY4.to_string());
            guest
        });
        assert_refused(&mapped, HOST, GATEWAY4, 7000);
        assert_refused(&plain, REMOTE, GATEWAY4, 7000);
        chat(&open.pair(REMOTE, (GATEWAY4, 7000)));
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_name_opens_udp_and_ping_but_not_quic() {
    lab(|| {
        internet();
        let guest = informed(Link::Tap, "--allow good.test --deny any");
        guest.sh(&format!("ping -c1 -W5 {FAR4}"));
        round_trip(&guest.udp_to((FAR4, 123)), &REMOTE.udp((FAR4, 123)), 100);
        let (client, server) = (guest.udp_to((FAR4, 443)), REMOTE.udp((FAR4, 443)));
        client.send(b"hello").unwrap();
        assert_ne!(
            client.recv(&mut [0]).unwrap_err().kind(),
            ErrorKind::WouldBlock
        );
        let guest = informed(Link::Tap, "--allow udp:good.test:443 --deny any");
        round_trip(&guest.udp_to((FAR4, 443)), &server, 100);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_resolver_on_the_hosts_loopback_is_no_way_round() {
    lab(|| {
        let zone = Zone::serve(HOST, "127.0.0.1", &[("good.test", &FAR4.to_string())]);
        let guest = Guest::pasta("-T 53 -U 53 --allow host:53 --allow good.test --deny any");
        for ask in [Net::ask, Net::ask_over_tcp] {
            assert_eq!(ask(&guest, GATEWAY4, "secret.test"), REFUSED);
            assert_eq!(ask(&guest, GATEWAY4, "good.test"), FAR4.to_string());
        }
        assert_eq!(guest.lookup_over_tcp("127.0.0.1"), None);
        assert_eq!(guest.ask("127.0.0.1", "secret.test"), REFUSED);
        assert_eq!(guest.ask("127.0.0.1", "good.test"), FAR4.to_string());
        assert!(!zone.queries().contains("secret") && !zone.queries().contains("lab.test"));
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_long_file_is_read_in_its_place_among_the_options() {
    lab(|| {
        internet();
        let rules = scratch("rules");
        let lines = (0..10_000).map(|number| format!("Allow\t*.n{number}.test # {number}\r\n"));
        fs::write(
            &rules,
            format!("\u{feff}{}ALLOW good.test", lines.collect::<String>()),
        )
        .unwrap();
        let guest = informed(
            Link::Tap,
            &format!("--deny any:7001 --rules {rules} --deny any"),
        );
        chat(&guest.pair(REMOTE, (FAR4, 7000)));
        assert_refused(&guest, REMOTE, FAR4, 7001);

        fs::write(&rules, "deny lan\n\nalow good.test\n").unwrap();
        let ran = as_user(&format!("pasta --rules {rules} true"));
        assert_eq!(ran.status, 1);
        assert_contains(&ran.stderr, &[&rules, "line 3", "alow good.test"]);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn the_summary_and_the_warnings_say_what_is_open() {
    lab(|| {
        let said = |options: &str| {
            let ran = as_user(&format!("passt -e -s {} {options}", scratch("socket")));
            assert_eq!(ran.status, 0, "{}", ran.stderr);
            ran.stderr
        };
        let isolated = said("--isolate --allow tcp:any:443");
        assert_contains(&isolated, &["cannot reach the host", "any name"]);
        assert_contains(
            &said("--allow good.test"),
            &[
                "no rule allows is denied",
                "cannot reach local",
                "Only names",
            ],
        );
        assert_contains(
            &said("--deny any --allow good.test"),
            &["warning", "never match"],
        );
        let tight = said("--allow good.test --deny any");
        assert!(
            !tight.contains("warning") && !tight.contains("can reach the host"),
            "{tight}"
        );
    });
}
