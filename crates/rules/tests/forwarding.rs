//! Port specifications, and the tables that they fill.

use std::ops::RangeInclusive;

use fastrand::Rng;
use passt_inany::Port;
use passt_rules::Direction::{Inbound, Outbound};
use passt_rules::Protocol::{Tcp, Udp};
use passt_rules::{Capabilities, Error, Forward, ForwardTable};

const EPHEMERAL: &RangeInclusive<Port> = &(Port(32768)..=Port(60999));

fn inbound() -> ForwardTable {
    ForwardTable::new(Inbound, Capabilities::all())
}

/// The rules as listed, with less space and without the protocol.
fn listed(table: &ForwardTable) -> String {
    let rules: Vec<_> = table.rules().iter().map(ToString::to_string).collect();
    rules
        .join(", ")
        .replace("TCP ", "")
        .replace("  =>  ", " > ")
}

fn refusal(mut table: ForwardTable, spec: &str) -> String {
    let before = table.clone();
    let error = table.add_spec(Tcp, spec, EPHEMERAL).expect_err(spec);
    assert_eq!(table, before, "{spec} changed the table");
    error.to_string()
}

#[test]
fn every_form_gives_its_rules() {
    for (spec, expected) in [
        ("none", ""),
        ("22", "[*]:22 > 22"),
        ("2222:22,80", "[*]:2222 > 22, [*]:80 > 80"),
        ("8000-8000:80-80", "[*]:8000 > 80"),
        ("1-65535", "[*]:1-65535 > 1-65535"),
        ("*/22", "[*]:22 > 22"),
        ("/22", "[*]:22 > 22"),
        ("0.0.0.0/22", "[0.0.0.0]:22 > 22"),
        ("::/22", "[::]:22 > 22"),
        ("[::]/22", "[::]:22 > 22"),
        ("::ffff:192.0.2.1/22", "[192.0.2.1]:22 > 22"),
        ("2001:db8::1/80-81:90-91", "[2001:db8::1]:80-81 > 90-91"),
        ("%eth0/22", "[*]%eth0:22 > 22"),
        ("*%eth0.7/22", "[*]%eth0.7:22 > 22"),
        (
            "[fe80::1]%eth0/22,23",
            "[fe80::1]%eth0:22 > 22, [fe80::1]%eth0:23 > 23",
        ),
        ("0.0.0.0/80:10.0.0.2", "[0.0.0.0]:80 > [10.0.0.2]:80"),
        ("0.0.0.0/80:0.0.0.0/81", "[0.0.0.0]:80 > 81"),
        ("::/80-81:fc00::3/90-91", "[::]:80-81 > [fc00::3]:90-91"),
        ("::1/80:10.0.0.2/81", "[::1]:80 > [10.0.0.2]:81"),
        ("22,80:10.0.0.2/81", "[*]:22 > 22, [*]:80 > [10.0.0.2]:81"),
        ("80:[fc00::3]/81", "[*]:80 > [fc00::3]:81"),
        (
            "8000-8002:9000-9002,~8001",
            "[*]:8000 > 9000, [*]:8002 > 9002",
        ),
        ("~1-20,~15-29,20-40,~40", "[*]:30-39 > 30-39"),
        ("80,~80", ""),
        ("40000", "[*]:40000 > 40000"),
        ("auto,80-81:90-91", "[*]:80-81 > 90-91 (auto)"),
        (
            "all",
            "[*]:1-32767 > 1-32767 (best effort), [*]:61000-65535 > 61000-65535 (best effort)",
        ),
        (
            "~1-1023,~61000-65535",
            "[*]:1024-32767 > 1024-32767 (best effort)",
        ),
        (
            "auto,~1-32767",
            "[*]:61000-65535 > 61000-65535 (best effort) (auto)",
        ),
        (
            "::/all:fc00::3,~2-65535",
            "[::]:1 > [fc00::3]:1 (best effort)",
        ),
        (
            "all,~2-32767,~61000-65535,40000",
            "[*]:1 > 1 (best effort), [*]:40000 > 40000",
        ),
        (
            " 22, 23\t,AUTO\r\n",
            "[*]:22 > 22 (auto), [*]:23 > 23 (auto)",
        ),
    ] {
        let mut table = inbound();
        table.add_spec(Tcp, spec, EPHEMERAL).expect(spec);
        assert_eq!(listed(&table), expected, "{spec}");
    }
}

#[test]
fn a_rule_is_listed_as_pesto_does() {
    let mut rule = Forward::mapping(Tcp, Port(2222), Port(2222));
    rule.to = Port(22);

    assert_eq!(rule.to_string(), "TCP [*]:2222  =>  22");
}

#[test]
fn a_bad_specification_names_its_fault() {
    for (spec, fault) in [
        ("", "\"\" is not a port"),
        ("0", "\"0\" is not a port"),
        ("80:0", "\"0\" is not a port"),
        ("70000", "\"70000\""),
        ("90-80", "\"90-80\""),
        ("80,", "\"\" is not a port"),
        ("80,none", "\"none\""),
        ("ssh", "\"ssh\""),
        ("~80:81", "\"80:81\""),
        ("80-82:90", "different lengths"),
        ("all:80", "bad address \"80\""),
        ("192.0.2.300/80", "bad address \"192.0.2.300\""),
        ("2001:db8:::1/80", "bad address \"2001:db8:::1\""),
        ("0.0.0.0/80:10.0.0/81", "bad address \"10.0.0\""),
        ("0.0.0.0/80:127.0.0.1", "--host-lo-to-ns-lo"),
        ("%/80", "not an interface name"),
        ("%a-name-of-16-byte/80", "not an interface name"),
        ("79,80,80", "overlaps"),
        ("all,22", "overlaps"),
    ] {
        let message = refusal(inbound(), spec);
        assert!(message.contains(fault), "{spec}: {message}");
    }
}

#[test]
fn rules_overlap_by_address_whatever_the_interface() {
    for (first, second, overlaps) in [
        ("80-90", "90-100", true),
        ("80-90", "91-100:81-90", false),
        ("80", "::1/80", true),
        ("0.0.0.0/80", "192.0.2.1/80", true),
        ("::/80", "::1/80", true),
        ("%eth0/80", "%eth1/80", true),
        ("0.0.0.0/80", "::/80", false),
        ("::/80", "192.0.2.1/80", false),
        ("192.0.2.1/80", "192.0.2.2/80", false),
    ] {
        for [old, new] in [[first, second], [second, first]] {
            let mut table = inbound();
            table.add_spec(Tcp, old, EPHEMERAL).unwrap();
            table.add_spec(Udp, new, EPHEMERAL).unwrap();
            assert_eq!(
                table.add_spec(Tcp, new, EPHEMERAL).is_err(),
                overlaps,
                "{old} and {new}"
            );
        }
    }
}

#[test]
fn none_contradicts_only_an_earlier_rule_of_its_protocol() {
    let mut table = inbound();
    for (protocol, spec) in [(Tcp, "none"), (Tcp, "80"), (Udp, "none")] {
        table.add_spec(protocol, spec, EPHEMERAL).unwrap();
    }
    assert!(refusal(table, "none").contains("[*]:80"));
}

#[test]
fn what_is_off_cannot_be_used() {
    for (missing, spec, fault) in [
        (Capabilities::TCP, "80", "TCP forwarding"),
        (Capabilities::IPV6, "::1/80", "::1 needs IPv6"),
        (Capabilities::IPV4, "::/80:10.0.0.2", "10.0.0.2 needs IPv4"),
        (Capabilities::AUTO, "auto", "only with pasta"),
        (Capabilities::INTERFACE, "%eth0/80", "\"eth0\""),
    ] {
        let mut table = ForwardTable::new(Inbound, !missing);
        table.add_spec(Tcp, "none", EPHEMERAL).unwrap();
        table.add_spec(Udp, "80", EPHEMERAL).unwrap();
        assert!(refusal(table, spec).contains(fault), "{spec}");
    }
}

#[test]
fn outbound_rules_stay_on_loopback() {
    let mut table = ForwardTable::new(Outbound, Capabilities::all());
    table.add_spec(Tcp, "80:81", EPHEMERAL).unwrap();
    assert_eq!(listed(&table), "[*]%lo:80 > 81");
    for spec in ["127.0.0.1/90", "90:10.0.0.2", "%eth0/90"] {
        assert!(refusal(table.clone(), spec).contains("leave"), "{spec}");
    }
    table.remove_spec(Tcp, "80:81", EPHEMERAL).unwrap();
    assert_eq!(table.rules(), []);
}

#[test]
fn removal_needs_an_exact_match_of_every_rule() {
    let mut table = inbound();
    table.add_spec(Tcp, "22,80-90", EPHEMERAL).unwrap();
    for spec in ["80", "22:23", "0.0.0.0/22", "22,23"] {
        assert!(matches!(
            table.remove_spec(Tcp, spec, EPHEMERAL),
            Err(Error::Missing(_))
        ));
    }
    table.remove_spec(Tcp, "80-90", EPHEMERAL).unwrap();
    assert_eq!(listed(&table), "[*]:22 > 22");
}

#[test]
fn ranges_from_elsewhere_are_checked() {
    for (first, last, to) in [
        (0, 5, 1),
        (6, 5, 1),
        (1, 5, 0),
        (1, 5, 65_532),
        (1, 65_535, 65_535),
    ] {
        let mut rule = Forward::same_ports(Tcp, Port(first)..=Port(last));
        rule.to = Port(to);

        assert!(matches!(inbound().add(rule), Err(Error::OutOfRange(_))));
    }
}

#[test]
fn a_table_has_a_limit() {
    let ports: Vec<_> = (1..=ForwardTable::MAX_RULES)
        .map(|port| port.to_string())
        .collect();
    let mut table = inbound();
    table.add_spec(Tcp, &ports.join(","), EPHEMERAL).unwrap();
    assert!(refusal(table, "5000").contains("1024 rules"));
}

#[test]
fn exclusions_remove_their_ports_and_keep_the_mapping() {
    for seed in 0..500 {
        let mut rng = Rng::with_seed(seed);
        let mut range = || {
            let first = rng.u16(65_480..);
            first..=first.saturating_add(rng.u16(..30))
        };
        let (ports, holes) = (range(), [range(), range(), range()]);
        let (first, last) = (*ports.start(), *ports.end());
        let mut spec = format!("{first}-{last}:1-{}", ports.len());
        spec.extend(
            holes
                .iter()
                .map(|hole| format!(",~{}-{}", hole.start(), hole.end())),
        );

        let mut table = inbound();
        table.add_spec(Tcp, &spec, EPHEMERAL).unwrap();
        let rules = table.rules().iter();
        let mapped = rules.flat_map(|rule| rule.ports().map(|port| (port.0, rule.map(port).0)));
        let kept = ports.filter(|port| !holes.iter().any(|hole| hole.contains(port)));
        assert!(
            mapped.eq(kept.map(|port| (port, port - first + 1))),
            "{spec}"
        );
    }
}
