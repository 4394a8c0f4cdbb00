//! Lookups, flows and openings, as one guest makes them.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use passt_fence::dns::{Answer, Query};
use passt_fence::proxy::Scheme;
use passt_fence::{Fence, Proxy, Reading, Route, Ruling};
use passt_inany::Endpoint;
use passt_rules::Protocol::{Icmp, Tcp, Udp};
use passt_rules::{HostView, Policy, Protocol};

const OFFERED: &str = "10.0.0.53";

struct Guest {
    fence: Fence,
    host: HostView,
    now: Instant,
}

fn endpoint(text: &str) -> Endpoint {
    text.parse::<SocketAddr>().unwrap().into()
}

fn query(name: &str) -> Vec<u8> {
    let mut query = vec![0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0];
    for label in name.split('.') {
        query.push(label.len() as u8);
        query.extend(label.bytes());
    }
    query.extend([0, 0, 1, 0, 1]);
    query
}

impl Guest {
    fn new(rules: &str, proxy: Option<(Scheme, &str)>) -> Self {
        let mut policy = Policy::default();
        policy
            .push_lines(rules.replace(',', "\n").as_bytes())
            .unwrap();
        let proxy = proxy.map(|(scheme, exempt)| {
            let mut proxy = Proxy::new(scheme, vec![endpoint("192.0.2.1:1080")]);
            exempt
                .split_whitespace()
                .for_each(|rule| proxy.exempt(rule.parse().unwrap()));
            proxy
        });
        let mut host = HostView::default();
        host.addresses = vec!["192.0.2.2/24".parse().unwrap()];
        Self {
            fence: Fence::new(policy, proxy),
            host,
            now: Instant::now(),
        }
    }

    /// The address that the guest gets for `name`, if the host's resolver would say `truth`.
    fn resolve(&mut self, name: &str, truth: &str) -> Option<String> {
        let query = query(name);
        let reply = self.fence.judge_query(&query).reply.unwrap_or_else(|| {
            let answer = Query::parse(&query).unwrap().answer(truth.parse().ok());
            self.fence.learn(&answer, self.now);
            answer
        });
        Some(Answer::parse(&reply)?.addresses[0].0.to_string())
    }

    fn ruling(&self, protocol: Protocol, to: &str) -> Ruling {
        let offered = [OFFERED.parse().unwrap()];
        self.fence
            .judge(protocol, endpoint(to), &self.host, &offered, self.now)
    }

    fn route(&self, protocol: Protocol, to: &str) -> Option<Route> {
        let ruling = self.ruling(protocol, to);
        ruling.verdict.is_allowed.then_some(ruling.route)
    }

    fn passes(&self, to: &str, reading: Reading) -> bool {
        let ruling = self.ruling(Tcp, to);
        assert!(ruling.verdict.is_allowed);
        let verdict = self.fence.judge_opening(endpoint(to), &reading, &self.host);
        !ruling.reads_opening || verdict.is_none_or(|verdict| verdict.is_allowed)
    }
}

fn named(name: &str) -> Reading {
    Reading::Named(name.parse().unwrap())
}

#[test]
fn a_lookup_opens_its_address_on_the_rules_ports_for_a_while() {
    let mut guest = Guest::new("allow tcp:a.test:22, allow tcp:b.test:25, deny any", None);
    assert_eq!(guest.route(Tcp, "203.0.113.1:22"), None);
    assert_eq!(guest.resolve("c.test", "203.0.113.1"), None);
    for name in ["a.test", "b.test"] {
        guest.resolve(name, "203.0.113.1").unwrap();
    }
    for (port, name) in [(22, "a.test"), (25, "b.test")] {
        let ruling = guest.ruling(Tcp, &format!("203.0.113.1:{port}"));
        assert!(ruling.verdict.is_allowed && ruling.name.unwrap().as_str() == name);
    }
    assert_eq!(guest.route(Tcp, "203.0.113.1:23"), None);
    guest.now += Duration::from_secs(600);
    assert_eq!(guest.route(Tcp, "203.0.113.1:22"), None);
}

#[test]
fn the_name_in_an_opening_must_be_allowed_too() {
    let mut guest = Guest::new("allow 203.0.113.9, allow a.test, deny any", None);
    guest.resolve("a.test", "203.0.113.1");
    for (port, reading, expected) in [
        (443, named("a.test"), true),
        (443, named("b.test"), false),
        (443, Reading::Nameless, false),
        (80, Reading::Undecided, false),
        (8080, named("b.test"), false),
        (8080, Reading::Unreadable, false),
        (8080, Reading::Nameless, true),
    ] {
        assert_eq!(
            guest.passes(&format!("203.0.113.1:{port}"), reading),
            expected,
            "{port} {reading:?}"
        );
    }
    assert!(!guest.ruling(Tcp, "203.0.113.9:443").reads_opening);
}

#[test]
fn a_denied_name_is_stopped_where_all_else_is_allowed() {
    let mut guest = Guest::new("deny a.test, deny tcp:b.test:22", None);
    assert!(!guest.passes("203.0.113.1:443", named("a.test")));
    assert!(guest.passes("203.0.113.1:443", Reading::Nameless));
    guest.resolve("b.test", "203.0.113.2").unwrap();
    assert_eq!(guest.route(Tcp, "203.0.113.2:22"), None);
    assert_eq!(guest.route(Tcp, "203.0.113.2:23"), Some(Route::Direct));
}

#[test]
fn a_guest_cannot_choose_who_answers() {
    let mut guest = Guest::new(
        "allow 203.0.113.9:53, allow a.test, deny any, deny 203.0.113.8",
        None,
    );
    guest.resolve("a.test", "203.0.113.1");
    for (server, route) in [
        ("203.0.113.1", Some(Route::Resolvers)),
        ("203.0.113.8", None),
        ("203.0.113.9", Some(Route::Direct)),
        (OFFERED, Some(Route::Direct)),
    ] {
        assert_eq!(guest.route(Udp, &format!("{server}:53")), route, "{server}");
    }
    let over_tls = endpoint("169.254.1.1:853");
    assert!(!guest.fence.judge_forwarder(Tcp, over_tls).is_allowed);
    let plain = Guest::new("deny any", None);
    assert!(plain.fence.judge_forwarder(Tcp, over_tls).is_allowed);
    assert_eq!(plain.route(Udp, "203.0.113.1:53"), None);
}

#[test]
fn a_proxy_takes_all_tcp_but_the_hosts_and_the_exempt() {
    let mut guest = Guest::new(
        "deny any:25",
        Some((Scheme::Socks5, "10.0.0.0/8 *.corp:22")),
    );
    guest.resolve("git.corp", "203.0.113.2");
    for (protocol, to, route) in [
        (Tcp, "203.0.113.1:22", Some(Route::Proxy)),
        (Tcp, "203.0.113.1:25", None),
        (Udp, "203.0.113.1:123", None),
        (Icmp, "203.0.113.1:53", None),
        (Udp, "203.0.113.1:53", Some(Route::Resolvers)),
        (Tcp, "127.0.0.1:22", Some(Route::Direct)),
        (Udp, "10.0.0.1:123", Some(Route::Direct)),
        (Tcp, "203.0.113.2:22", Some(Route::Direct)),
        (Tcp, "203.0.113.2:80", Some(Route::Proxy)),
    ] {
        assert_eq!(guest.route(protocol, to), route, "{protocol} {to}");
    }
}

#[test]
fn a_stand_in_is_judged_and_passed_on_as_its_name() {
    let rules = "deny lan, allow tcp:a.test:443, allow internet:80, deny any";
    let mut guest = Guest::new(rules, Some((Scheme::Http, "git.corp")));
    assert_eq!(guest.resolve("a.test", "").unwrap(), "198.18.0.1");
    assert_eq!(guest.resolve("b.test", "").unwrap(), "198.18.0.2");
    assert_eq!(guest.resolve("git.corp", "10.0.0.1").unwrap(), "10.0.0.1");
    for name in ["10.0.0.1", "0x7f000001", "2130706433", "a.localhost"] {
        assert_eq!(guest.resolve(name, ""), None, "{name}");
    }
    for (to, is_allowed) in [
        ("1:443", true),
        ("2:443", false),
        ("2:80", true),
        ("3:80", false),
    ] {
        let route = guest.route(Tcp, &format!("198.18.0.{to}"));
        assert_eq!(route, is_allowed.then_some(Route::ProxyByName), "{to}");
    }
    assert!(!guest.passes("198.18.0.1:443", named("b.test")));
}
