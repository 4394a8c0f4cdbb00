//! `--allow`, `--deny` and `--isolate`.

use std::net::SocketAddr;

use passt_inany::Endpoint;
use passt_rules::Protocol::{Icmp, Tcp, Udp};
use passt_rules::{Action, HostView, Pattern, Policy, Protocol};

fn policy(rules: &[&str]) -> Policy {
    let mut policy = Policy::default();
    for rule in rules {
        let (action, pattern) = rule.split_once(' ').unwrap();
        let action = if action == "allow" {
            Action::Allow
        } else {
            Action::Deny
        };
        policy.push(action, pattern.parse().unwrap());
    }
    assert!(
        policy
            .rules()
            .map(|rule| rule.to_string())
            .eq(rules.iter().copied())
    );
    policy
}

fn endpoint(text: &str) -> Endpoint {
    text.parse::<SocketAddr>().unwrap().into()
}

fn allows(policy: &Policy, protocol: Protocol, to: &str) -> bool {
    let own =
        ["192.0.2.2/24", "2001:db8:1::2/64", "127.0.0.1/8"].map(|prefix| prefix.parse().unwrap());
    let mut host = HostView::default();
    host.addresses = own.into();
    host.on_link = own.into();

    policy.allows(protocol, endpoint(to), &host)
}

/// `deny target` must stop exactly the addresses `inside`, both separated by spaces.
fn assert_covers(target: &str, inside: &str, outside: &str) {
    let policy = policy(&[&format!("deny {target}")]);
    for (addrs, expected) in [(inside, false), (outside, true)] {
        for addr in addrs.split_whitespace() {
            let to = if addr.contains(':') {
                format!("[{addr}]:80")
            } else {
                format!("{addr}:80")
            };
            assert_eq!(allows(&policy, Tcp, &to), expected, "{target} and {addr}");
        }
    }
}

#[test]
fn every_spelling_of_a_pattern_is_understood() {
    for (text, canonical) in [
        ("TCP:Any:443\r\n", "tcp:any:443"),
        ("udp:10.0.0.0/8:53-54", "udp:10.0.0.0/8:53-54"),
        ("icmp:lan", "icmp:lan"),
        ("host:22", "host:22"),
        ("192.0.2.1/32", "192.0.2.1"),
        ("2001:db8::1:80", "2001:db8::1:80"),
        ("tcp:::1", "tcp:::1"),
        ("[::1]", "::1"),
        ("[::1]:80", "[::1]:80"),
        ("[2001:db8::/32]:80", "[2001:db8::/32]:80"),
        ("[2001:db8::]/32:80", "[2001:db8::/32]:80"),
        ("2001:DB8::/32:80", "[2001:db8::/32]:80"),
        ("::ffff:10.0.0.0/104", "10.0.0.0/8"),
        ("::/0", "::/0"),
        ("TCP:Internet:443", "tcp:internet:443"),
        ("FiLEs.test.", "files.test"),
        ("tcp:*.SourCe.test.:22-23", "tcp:*.source.test:22-23"),
        ("*.test", "*.test"),
        ("_ldap._tcp.corp", "_ldap._tcp.corp"),
        ("lan.:80", "lan.:80"),
        (".Example.org.:443", ".example.org:443"),
        ("DNS:any", "dns:any"),
        ("tcp:nas.test:22  IN\tlan", "tcp:nas.test:22 in lan"),
        ("UNIX:/run/My Bus", "unix:/run/My Bus"),
        ("10.1.2.3/8", "10.0.0.0/8"),
    ] {
        let pattern: Pattern = text.parse().expect(text);
        assert_eq!(pattern.to_string(), canonical);
        assert_eq!(canonical.parse(), Ok(pattern));
    }
}

#[test]
fn a_bad_pattern_names_its_fault() {
    for (text, fault) in [
        ("", "bad target \"\""),
        ("lna", "bad target \"lna\""),
        ("10.0.0.256", "bad target"),
        ("10.0.0", "bad target"),
        ("*", "bad target"),
        ("*.", "bad name"),
        ("..example.org", "*.example.org"),
        ("example.*", "bad name \"example.*\""),
        ("example.org..", "bad name"),
        ("dns:lan", "dns:NAME"),
        ("dns:a.test:53", "without a port"),
        ("any in lan", "if it is for a name"),
        ("a.test in", "unexpected"),
        ("unix:", "unix:PATH"),
        ("a..b", "bad name"),
        ("bücher.example", "xn--"),
        ("https://files.test/simple", "is a URL"),
        ("files.test/simple", "bad target"),
        ("tcp:443", "bad target \"443\""),
        ("sctp:any", "\"sctp\""),
        ("10.0.0.0/33", "\"10.0.0.0/33\""),
        ("0.0.0.0", "expected any"),
        ("any:0", "\"0\" is not a port"),
        ("any:90-80", "\"90-80\""),
        ("icmp:any:80", "ICMP has no ports"),
    ] {
        let message = text.parse::<Pattern>().unwrap_err().to_string();
        assert!(message.contains(fault), "{text}: {message}");
    }
}

#[test]
fn the_first_match_decides_and_no_match_allows() {
    let policy = policy(&[
        "allow tcp:203.0.113.1:443-444",
        "deny 203.0.113.0/24",
        "allow any",
    ]);
    assert!(allows(&policy, Tcp, "203.0.113.1:444"));
    assert!(!allows(&policy, Tcp, "203.0.113.1:445"));
    assert!(!allows(&policy, Udp, "203.0.113.1:443"));
    assert!(!allows(&policy, Icmp, "203.0.113.1:443"));
    assert!(allows(&Policy::default(), Tcp, "127.0.0.1:22"));
}

#[test]
fn an_echo_identifier_is_not_a_port() {
    let policy = policy(&["allow any:443", "deny any"]);
    assert!(allows(&policy, Udp, "203.0.113.1:443"));
    assert!(!allows(&policy, Icmp, "203.0.113.1:443"));
}

#[test]
fn host_is_loopback_and_its_own_addresses() {
    let inside = "127.0.0.1 127.9.9.9 ::1 0.0.0.0 :: 192.0.2.2 2001:db8:1::2 ::ffff:192.0.2.2";
    assert_covers("host", inside, "192.0.2.1 2001:db8:1::1 10.0.0.1");
}

#[test]
fn lan_is_what_the_internet_does_not_route() {
    assert_covers(
        "lan",
        "10.1.2.3 172.16.0.0 172.31.255.255 192.168.0.1 100.64.0.0 100.127.255.255 169.254.0.9
         224.0.0.251 255.255.255.255 192.0.2.255 fe80::1 fec0::1 feff::1 fc00::1 fdff::1 ff02::1 2001:db8:1::9",
        "172.32.0.0 100.63.255.255 100.128.0.0 192.0.3.1 2001:db8:2::1 127.0.0.1",
    );
}

#[test]
fn internet_is_neither_host_nor_lan() {
    assert_covers(
        "internet",
        "203.0.113.1 2001:db8:2::1 64:ff9b::203.0.113.1",
        "127.0.0.1 0.0.0.0 :: 192.0.2.2 192.0.2.1 10.0.0.1 fec0::1 ff02::1 64:ff9b::10.0.0.1 64:ff9b::127.0.0.1",
    );
}

#[test]
fn no_other_spelling_gets_round_a_rule() {
    assert_covers(
        "127.0.0.1",
        "0.0.0.0 ::ffff:127.0.0.1 ::ffff:0.0.0.0",
        "::1",
    );
    assert_covers("::1", "::", "0.0.0.0");
    assert_covers(
        "203.0.113.0/24",
        "::ffff:203.0.113.7 64:ff9b::203.0.113.7",
        "64:ff9b::1",
    );
    assert_covers("::/0", "2001:db8::1", "203.0.113.7");
}

#[test]
fn isolation_follows_the_users_rules() {
    let mut policy = policy(&["allow tcp:host:5432"]);
    policy.isolate();
    for (to, expected) in [
        ("127.0.0.1:5432", true),
        ("127.0.0.1:22", false),
        ("192.0.2.1:80", false),
        ("203.0.113.1:80", true),
    ] {
        assert_eq!(allows(&policy, Tcp, to), expected, "{to}");
    }
}

#[test]
fn isolation_fails_closed_without_a_view_of_the_host() {
    let mut policy = policy(&["allow tcp:host:5432", "allow 203.0.113.1"]);
    policy.isolate();
    for (to, expected) in [
        ("127.0.0.1:5432", true),
        ("203.0.113.1:80", true),
        ("127.0.0.1:22", false),
        ("192.0.2.2:22", false),
        ("192.0.2.2:5432", false),
    ] {
        let is_allowed = policy.allows(Tcp, endpoint(to), &HostView::default());
        assert_eq!(is_allowed, expected, "{to}");
    }
}

#[test]
fn the_forwarder_is_closed_only_by_a_rule_that_names_its_address() {
    let forward = endpoint("169.254.1.1:53");
    for (rules, expected) in [
        (
            &["deny any", "deny lan", "deny 0.0.0.0/0", "deny udp:any:53"][..],
            true,
        ),
        (&["deny tcp:169.254.1.1", "deny 169.254.1.1:853"], true),
        (&["allow 169.254.1.1:53", "deny 169.254.1.1"], true),
        (&["allow any", "deny 169.254.1.1"], false),
    ] {
        assert_eq!(
            policy(rules).judge_forwarder(Udp, forward).is_allowed,
            expected,
            "{rules:?}"
        );
    }
}
