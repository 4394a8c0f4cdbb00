//! The verdicts on new flows.

use std::time::Duration;

use passt_fence::dns::{DnsServer, Hosts};
use passt_fence::inspect::Mode;
use passt_fence::proxy::Scheme;
use passt_fence::{NewFlow, Reason, Route, Topic};
use passt_rules::Protocol::{Tcp, Udp};
use simple_dns::TYPE;

use crate::guest::{Guest, address_in, endpoint, proxy, question};

#[test]
fn a_lookup_opens_its_address_on_the_rules_ports_for_a_while() {
    let mut guest = Guest::new("allow tcp:a.test:22, allow tcp:b.test:25");
    assert_eq!(
        guest.judge(Tcp, "203.0.113.1:22").reason,
        Some(Reason::NotAllowed)
    );
    for name in ["a.test", "b.test"] {
        guest.resolve(name, "203.0.113.1").unwrap();
    }
    for (port, name) in [(22, "a.test"), (25, "b.test")] {
        let decision = guest.judge(Tcp, &format!("203.0.113.1:{port}"));
        assert!(decision.is_allowed() && decision.name.unwrap().as_str() == name);
    }
    assert!(!guest.reaches("203.0.113.1:23"));
    guest.now += Duration::from_secs(600);
    assert!(!guest.reaches("203.0.113.1:22"));
}

#[test]
fn an_address_in_use_does_not_expire() {
    let (mut guest, to) = (Guest::new("allow a.test"), "203.0.113.1:22");
    guest.resolve("a.test", "203.0.113.1");
    for _ in 0..3 {
        guest.now += Duration::from_secs(599);
        assert!(guest.reaches(to));
    }
    let open = guest.judge(Tcp, to);
    guest.now += Duration::from_secs(86_400);
    assert!(guest.reaches(to));
    guest.now += Duration::from_secs(86_400);
    guest.fence.release(open, guest.now);
    guest.now += Duration::from_secs(599);
    assert!(guest.reaches(to));
    guest.now += Duration::from_secs(600);
    assert!(!guest.reaches(to));
}

#[test]
fn a_stream_is_read_only_if_a_name_matters() {
    let mut guest = Guest::new("allow 203.0.113.9, deny b.test, allow 203.0.113.8, allow a.test");
    guest.resolve("a.test", "203.0.113.1");
    for (last, mode) in [
        // It could be a proxy.
        (9, Mode::BlockList),
        (8, Mode::BlockList),
        (1, Mode::AllowList),
    ] {
        let decision = guest.judge(Tcp, &format!("203.0.113.{last}:443"));
        assert_eq!(decision.mode, mode);
        assert_eq!(
            guest.fence.inspector(&decision, false).is_some(),
            mode != Mode::Record
        );
    }
    for rules in [
        "allow 203.0.113.9",
        "allow 203.0.113.9, deny b.test, allow any",
    ] {
        assert_eq!(
            Guest::new(rules).judge(Tcp, "203.0.113.9:443").mode,
            Mode::Record
        );
    }
}

#[test]
fn a_denied_name_is_stopped_where_all_else_is_allowed() {
    let mut guest = Guest::new("deny tcp:b.test:22");
    guest.resolve("b.test", "203.0.113.2").unwrap();
    assert!(!guest.reaches("203.0.113.2:22") && guest.reaches("203.0.113.2:23"));
}

#[test]
fn a_guest_cannot_choose_who_answers() {
    let mut guest = Guest::new("allow 203.0.113.9:53, allow a.test, deny any, deny 203.0.113.8");
    guest.resolve("a.test", "203.0.113.1");
    for (protocol, last, is_other_protocol, expected) in [
        (Udp, 1, false, Some((Route::Resolvers, DnsServer::Resolver))),
        (
            Udp,
            1,
            true,
            Some((Route::Direct, DnsServer::AllowedByName)),
        ),
        (
            Tcp,
            1,
            false,
            Some((Route::Direct, DnsServer::AllowedByName)),
        ),
        (Tcp, 2, false, Some((Route::Resolvers, DnsServer::Resolver))),
        (Udp, 2, true, None),
        (Udp, 8, false, None),
        (
            Udp,
            9,
            true,
            Some((Route::Direct, DnsServer::AllowedByAddress)),
        ),
    ] {
        let flow = NewFlow {
            is_other_protocol,
            ..NewFlow::new(protocol, endpoint(&format!("203.0.113.{last}:53")))
        };
        let decision = guest.fence.judge(flow, &guest.host, guest.now);
        let outcome = decision
            .is_allowed()
            .then(|| (decision.route, decision.dns.unwrap()));
        assert_eq!(outcome, expected, "{flow:?}");
    }
    let over_tls = endpoint("169.254.1.1:853");
    assert_eq!(
        guest.fence.judge_forwarder(Tcp, over_tls).reason,
        Some(Reason::EncryptedDns)
    );
    assert!(
        Guest::new("deny lan")
            .fence
            .judge_forwarder(Tcp, over_tls)
            .is_allowed()
    );
}

#[test]
fn the_offered_resolver_answers_from_a_denied_range() {
    for (rules, is_open) in [
        ("deny lan", true),
        ("deny 10.0.0.0/8", true),
        ("deny 10.0.0.53", false),
    ] {
        let mut guest = Guest::new(rules);
        for (port, is_offered_resolver) in [(53, true), (53, false), (80, true)] {
            let flow = NewFlow {
                is_offered_resolver,
                ..NewFlow::new(Udp, endpoint(&format!("10.0.0.53:{port}")))
            };
            let is_allowed = guest.fence.judge(flow, &guest.host, guest.now).is_allowed();
            assert_eq!(is_allowed, is_open && is_offered_resolver && port == 53);
        }
    }
}

#[test]
fn a_name_opens_a_tunnels_address_but_not_the_lan() {
    let mut guest = Guest::new("allow *.test");
    guest.host.addresses.push("198.18.0.1/16".parse().unwrap());
    guest.host.on_link.push("198.18.0.0/16".parse().unwrap());
    for (addr, reason) in [
        ("198.18.0.7", None),
        ("198.18.0.1", Some(Reason::NameLedToHost)),
        ("10.0.0.1", Some(Reason::NameLedIntoLan)),
    ] {
        guest.resolve("a.test", addr);
        assert_eq!(guest.judge(Tcp, &format!("{addr}:443")).reason, reason);
    }
}

#[test]
fn allowed_names_in_the_hosts_file_work() {
    let clean = "203.0.113.1 mirror.test m\n203.0.113.2 bad.test\n";
    let untidy = b"\xef\xbb\xbf 203.0.113.1\tMirror.TEST.  m # caf\xe9\r\n#203.0.113.3 x\r\n\r\n\
        127.0.0.1 localhost\r0.0.0.0 ads.test\nnonsense mirror.test\n203.0.113.2 \xff bad.test";
    assert_eq!(Hosts::parse(untidy), Hosts::parse(clean.as_bytes()));
    let mut guest = Guest::new("allow mirror.test");
    guest.fence.set_hosts(Hosts::parse(untidy));
    assert!(guest.reaches("203.0.113.1:443") && !guest.reaches("203.0.113.2:443"));
    let mut ask = |name| address_in(&guest.own_reply(&question(name, TYPE::A)));
    assert_eq!(
        [ask("mirror.test"), ask("bad.test")],
        [Some("203.0.113.1".into()), None]
    );
}

#[test]
fn an_answer_about_a_name_opens_neither_the_host_nor_the_lan() {
    for (addr, reason) in [
        ("192.0.2.2", Reason::NameLedToHost),
        ("10.0.0.9", Reason::NameLedIntoLan),
    ] {
        let mut guest = Guest::new("ask host, ask lan, ask internet");
        let (name, real) = ("a.test".parse().unwrap(), endpoint(&format!("{addr}:80")));
        let synthetic = endpoint(&format!("{}:80", guest.synthetic("a.test")));
        let once = NewFlow {
            is_approved: true,
            resolved: Some(real.addr),
            ..NewFlow::new(Tcp, synthetic)
        };
        assert_eq!(
            guest.fence.judge(once, &guest.host, guest.now).reason,
            Some(reason)
        );

        guest
            .fence
            .remember(Topic::Name(Tcp, &name, real.port), true);
        assert_eq!(guest.resolve("a.test", addr).unwrap(), addr);
        let question = guest.judge(Tcp, &real.to_string());
        assert_eq!(
            (question.reason, question.name),
            (Some(Reason::Unanswered), None)
        );
        guest
            .fence
            .remember(Topic::Addr(Tcp, real.addr, real.port), true);
        assert!(guest.reaches(&real.to_string()));
    }
}

#[test]
fn a_route_holds_behind_an_allow_for_something_else() {
    for first in ["tcp:any:22", "dns:any", "tcp:db.test:22"] {
        let mut guest = Guest::new(&format!(
            "allow {first}, allow tcp:db.test:5432 to unix:/run/db"
        ));
        let addr = guest.synthetic("db.test");
        assert_eq!(
            guest.route(Tcp, &format!("{addr}:5432")),
            Some(Route::Service)
        );
    }
}

#[test]
fn an_exempt_name_takes_no_other_site_at_its_address_round_the_proxy() {
    let mut guest = Guest::behind(proxy(Scheme::Socks5, "a.test"), "");
    for (name, route) in [
        ("a.test", Route::Direct),
        ("b.test", Route::Tunnel),
        ("a.test", Route::Tunnel),
    ] {
        guest.resolve(name, "203.0.113.1");
        assert_eq!(guest.route(Tcp, "203.0.113.1:443"), Some(route), "{name}");
    }
}

#[test]
fn an_exempt_name_goes_direct_once_it_is_approved() {
    let mut guest = Guest::behind(proxy(Scheme::Socks5h, "a.test"), "ask internet");
    for (name, route) in [("a.test", Route::Direct), ("b.test", Route::Tunnel)] {
        let to = endpoint(&format!("{}:443", guest.synthetic(name)));
        let flow = NewFlow {
            is_approved: true,
            ..NewFlow::new(Tcp, to)
        };
        let decision = guest.fence.judge(flow, &guest.host, guest.now);
        assert_eq!((decision.reason, decision.route), (None, route));
        assert_eq!(decision.name_to_resolve().is_some(), route == Route::Direct);
    }
}

#[test]
fn lookups_are_read_where_a_tunnel_puts_sites_on_the_link() {
    let mut guest = Guest::new("deny lan");
    assert!(!guest.fence.has_tunnel_addresses(&guest.host));
    guest.host.on_link.push("198.18.0.1/16".parse().unwrap());
    assert!(guest.fence.has_tunnel_addresses(&guest.host));
    guest.resolve("a.test", "198.18.0.7");
    assert!(guest.reaches("198.18.0.7:443") && !guest.reaches("198.18.0.8:443"));
}
