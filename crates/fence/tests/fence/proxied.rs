//! Lookups and streams of a guest behind a proxy.

use std::time::Duration;

use passt_fence::dns::SearchList;
use passt_fence::proxy::{Credentials, Scheme};
use passt_fence::{Reason, Route};
use passt_rules::Protocol::{Icmp, Tcp, Udp};
use simple_dns::{Packet, RCODE, TYPE};

use crate::guest::{Guest, PROXY, address_in, bytes, proxy, question};
use crate::hello::hello_for;
use crate::stream::{Stream, TUNNEL};

const LOGIN: &str = "Proxy-Authorization: Basic bWU6cHc=\r\n";
const OK: &str = "HTTP/1.1 200 OK\r\n\r\n";

fn with_login(scheme: Scheme, rules: &str) -> Guest {
    let mut proxy = proxy(scheme, "");
    proxy.credentials = Credentials::from_file(b"me:pw").ok();
    Guest::behind(proxy, rules)
}

fn head(line: &str, fields: &str) -> String {
    format!("{line} HTTP/1.1\r\nHost: good.test\r\n{fields}\r\n")
}

fn port_80(guest: &mut Guest) -> Stream<'_> {
    let to = guest.synthetic("good.test") + ":80";
    assert_eq!(guest.route(Tcp, &to), Some(Route::HttpProxy));
    Stream::open(guest, &to)
}

fn target(guest: &mut Guest, to: &str) -> String {
    let decision = guest.judge(Tcp, to);
    assert!(
        decision.is_allowed() && decision.route == Route::Tunnel,
        "{decision:?}"
    );
    decision.server().authority(passt_inany::Port(443))
}

#[test]
fn each_plain_request_becomes_one_for_the_proxy() {
    for rules in ["", "deny bad.test", "allow good.test"] {
        let mut guest = with_login(Scheme::Http, rules);
        let mut stream = port_80(&mut guest);
        let own = "proxy-authorization: Basic\r\n own\r\nContent-Length: 4\r\n";
        stream
            .send(head("POST /a?b", own) + "body")
            .send(head("OPTIONS *", ""));
        let fields = format!("Content-Length: 4\r\n{LOGIN}");
        assert_eq!(
            stream.text(),
            head("POST http://good.test/a?b", &fields) + "body"
        );
        assert_eq!(
            stream.respond(OK).text(),
            head("OPTIONS http://good.test", LOGIN)
        );
        stream.send(head("GET /", "Upgrade: websocket\r\n"));
        assert_eq!(stream.text(), head("GET http://good.test/", LOGIN));
        assert_eq!(
            stream.send(head("TRACE /", "")).text(),
            head("TRACE http://good.test/", "")
        );
        stream.send(head(
            "POST /",
            "Content-Length: 1\r\nTransfer-Encoding: chunked\r\n",
        ));
        assert_eq!(stream.refusal, Some(Reason::Ambiguous));
    }
}

#[test]
fn a_host_field_does_not_choose_where_the_proxy_connects() {
    let mut guest = Guest::behind(proxy(Scheme::Http, ""), "allow 203.0.113.1");
    let mut stream = Stream::open(&mut guest, "203.0.113.1:80");
    assert_eq!(
        stream.send(head("GET /", "")).text(),
        head("GET http://203.0.113.1/", "")
    );
    assert_eq!(
        stream.send(head("GET http://good.test/", "")).refusal,
        Some(Reason::NotAllowed)
    );
}

#[test]
fn a_proxy_that_relays_further_requests_is_not_given_the_password_for_them() {
    for field in ["Connection: close", "Via: 1.1 p (tinyproxy/1.11.1)"] {
        let mut guest = with_login(Scheme::Http, "");
        let mut stream = port_80(&mut guest);
        stream.send(head("GET /", "").repeat(2)).text();
        stream.respond(format!("HTTP/1.1 200 OK\r\n{field}\r\n\r\n"));
        assert_eq!(stream.text(), head("GET http://good.test/", ""));
    }
}

#[test]
fn what_is_not_plain_http_takes_a_tunnel_unchanged() {
    let upgrade = head("GET /", "Upgrade: websocket\r\n");
    for opening in [
        "SSH-2.0-x\r\n",
        "\r\n\0",
        "ping",
        &upgrade,
        &head("GET  /", ""),
    ] {
        let mut guest = with_login(Scheme::Http, "");
        assert_eq!(
            port_80(&mut guest).send(opening).wait(2000).text(),
            [TUNNEL, opening].concat()
        );
    }
    let mut guest = with_login(Scheme::Http, "allow good.test");
    assert_eq!(port_80(&mut guest).send("\0").refusal, Some(Reason::NoName));
    let mut stream = port_80(&mut guest);
    stream
        .send(&upgrade)
        .respond("HTTP/1.1 400 No\r\n\r\n")
        .text();
    assert_eq!(stream.send(head("GET /", "")).text(), head("GET /", ""));
}

#[test]
fn a_guest_may_speak_to_the_http_proxy_itself() {
    let mut guest = with_login(Scheme::Http, "allow good.test");
    for to in [PROXY.into(), guest.synthetic("proxy.test") + ":3128"] {
        assert_eq!(guest.route(Tcp, &to), Some(Route::ProxyItself));
        let mut stream = Stream::open(&mut guest, &to);
        stream
            .send(head("CONNECT good.test:80", "Proxy-Authorization: own\r\n"))
            .respond(OK);
        assert_eq!(stream.text(), head("CONNECT good.test:80", LOGIN));
        assert_eq!(stream.send(head("GET /", "")).text(), head("GET /", ""));
    }
    let by_address = format!("CONNECT {}:443", guest.synthetic("good.test"));
    let mut stream = Stream::open(&mut guest, PROXY);
    assert_eq!(
        stream.send(head(&by_address, "")).text(),
        head("CONNECT good.test:443", LOGIN)
    );
    assert_eq!(
        stream.respond(OK).send(hello_for("bad.test")).refusal,
        Some(Reason::NotAllowed)
    );
    for (line, reason) in [
        ("CONNECT bad.test:443", Reason::NotAllowed),
        ("GET http://203.0.113.1/", Reason::NotAllowed),
        ("CONNECT 127.1:22", Reason::NameIsAddress),
        ("GET /squid-internal-mgr/menu", Reason::NotAProxyRequest),
    ] {
        let mut stream = Stream::open(&mut guest, PROXY);
        assert_eq!(stream.send(head(line, "")).refusal, Some(reason), "{line}");
        assert_eq!(stream.text(), "");
    }
}

#[test]
fn no_password_follows_a_connect_whose_response_is_unknown() {
    let mut guest = with_login(Scheme::Http, "");
    let mut stream = Stream::open(&mut guest, PROXY);
    let get = head("GET http://good.test/", "");
    stream
        .send(&get)
        .respond(OK)
        .send(head("CONNECT good.test:80", ""))
        .text();
    assert_eq!(stream.send(&get).text(), get);
}

#[test]
fn a_guest_may_speak_to_the_socks_proxy_itself() {
    let mut guest = with_login(Scheme::Socks5h, "allow good.test");
    for (request, expected) in [
        (&b"\x05\x01\0\x03\x09good.test\0\x16"[..], None),
        (
            b"\x05\x01\0\x03\x08bad.test\0\x16",
            Some(Reason::NotAllowed),
        ),
        (
            b"\x05\x01\0\x01\xcb\0\x71\x01\0\x16",
            Some(Reason::NotAllowed),
        ),
        (
            b"\x05\x03\0\x01\0\0\0\0\0\0",
            Some(Reason::NotAProxyRequest),
        ),
    ] {
        let mut stream = Stream::open(&mut guest, PROXY);
        stream
            .send(b"\x05\x03\0\x01\x02\x01\x01a\x01b")
            .send(request);
        assert_eq!(stream.text(), "\x05\x02\0\x02");
        assert_eq!(stream.respond(b"\x05\x02").refusal, expected);
        let passed = if expected.is_none() { request } else { b"" };
        assert_eq!(stream.delivered, [b"\x01\x02me\x02pw", passed].concat());
    }
}

#[test]
fn a_proxy_takes_all_tcp_but_the_hosts_and_the_exempt() {
    let mut guest = Guest::behind(proxy(Scheme::Socks5, "10.0.0.0/8 *.corp:22"), "deny any:25");
    guest.resolve("git.corp", "203.0.113.2");
    assert_eq!(
        guest.resolve("proxy.test", "203.0.113.9").unwrap(),
        "192.0.2.1"
    );
    for (protocol, to, route) in [
        (Tcp, "203.0.113.1:22", Some(Route::Tunnel)),
        (Tcp, "203.0.113.1:25", None),
        (Udp, "203.0.113.1:123", None),
        (Icmp, "203.0.113.1:53", None),
        (Udp, "203.0.113.1:53", Some(Route::Resolvers)),
        (Tcp, "127.0.0.1:22", Some(Route::Direct)),
        (Udp, "10.0.0.1:123", Some(Route::Direct)),
        (Tcp, "203.0.113.2:22", Some(Route::Direct)),
        (Tcp, "203.0.113.2:80", Some(Route::Tunnel)),
    ] {
        assert_eq!(guest.route(protocol, to), route, "{protocol} {to}");
    }
}

#[test]
fn a_synthetic_address_is_judged_and_passed_on_as_its_name() {
    let rules = "deny lan, allow tcp:a.test:443, allow internet:22, deny any";
    let mut guest = Guest::behind(proxy(Scheme::Http, "git.corp"), rules);
    let [a, b] = ["a.test", "b.test"].map(|name| guest.synthetic(name));
    assert_eq!(guest.resolve("git.corp", "10.0.0.1").unwrap(), "10.0.0.1");
    for name in ["10.0.0.1", "0x7f000001", "2130706433", "a.localhost"] {
        assert_eq!(guest.resolve(name, "203.0.113.1"), None, "{name}");
    }
    assert_eq!(target(&mut guest, &format!("{a}:443")), "a.test:443");
    assert_eq!(target(&mut guest, &format!("{b}:22")), "b.test:443");
    assert!(!guest.reaches(&format!("{b}:443")));
    assert_eq!(
        guest.judge(Tcp, "198.18.0.0:22").reason,
        Some(Reason::UnknownAddress)
    );
    let mut stream = Stream::open(&mut guest, &format!("{a}:443"));
    assert_eq!(stream.send(hello_for("b.test")).refusal, Some(Reason::Rule));
}

#[test]
fn a_proxy_is_given_the_name_without_a_search_domain() {
    for (rules, ndots, asked, meant) in [
        ("", 5, "good.example.lab.test", "good.example"),
        (
            "allow good.example",
            5,
            "good.example.lab.test",
            "good.example",
        ),
        ("", 5, "db.lab.test.lab.test", "db.lab.test"),
        ("", 5, "db.lab.test", "db.lab.test"),
        ("", 1, "db.prod.lab.test", "db.prod.lab.test"),
        (
            "allow *.lab.test",
            5,
            "db.prod.lab.test",
            "db.prod.lab.test",
        ),
    ] {
        let mut guest = Guest::behind(proxy(Scheme::Http, ""), rules);
        guest
            .fence
            .set_search_list(SearchList::new(["lab.test."], ndots));
        let to = guest.synthetic(asked) + ":443";
        assert_eq!(target(&mut guest, &to), format!("{meant}:443"));
    }
    let mut guest = Guest::behind(proxy(Scheme::Http, ""), "deny ads.example");
    guest
        .fence
        .set_search_list(SearchList::new(["lab.test"], 5));
    assert_eq!(guest.resolve("ads.example.lab.test", "203.0.113.1"), None);
}

#[test]
fn an_exemption_by_port_exempts_just_that_port() {
    for exemption in ["tcp:any:22", "tcp:good.test:22"] {
        let mut guest = Guest::behind(proxy(Scheme::Http, exemption), "");
        assert!(!guest.fence.answers_all_queries());
        assert_eq!(
            guest.resolve("good.test", "203.0.113.1").unwrap(),
            "203.0.113.1"
        );
        assert_eq!(guest.route(Tcp, "203.0.113.1:22"), Some(Route::Direct));
        assert_eq!(target(&mut guest, "203.0.113.1:443"), "good.test:443");
    }
}

#[test]
fn without_a_working_resolver_the_proxy_still_gets_the_name() {
    let mut guest = Guest::behind(proxy(Scheme::Http, "tcp:any:22"), "");
    let query = question("good.test", TYPE::A);
    let mut replies = Vec::new();
    for rcode in [RCODE::ServerFailure, RCODE::NameError] {
        let sent = guest.forwarded(&query);
        let mut failure = Packet::parse(&sent).unwrap().into_reply();
        *failure.rcode_mut() = rcode;
        replies.push(guest.receive(&bytes(&failure)));
    }
    let sent = guest.forwarded(&query);
    replies.push(
        guest
            .fence
            .answer_unreachable(&mut guest.pending, &sent, guest.now),
    );
    guest.forwarded(&query);
    let deadline = guest.pending.deadline().unwrap();
    assert_eq!(deadline, guest.now + Duration::from_secs(2));
    assert_eq!(
        guest.fence.answer_overdue(&mut guest.pending, guest.now),
        None
    );
    replies.push(guest.fence.answer_overdue(&mut guest.pending, deadline));
    for reply in replies {
        let to = address_in(&reply.unwrap()).unwrap() + ":443";
        assert_eq!(target(&mut guest, &to), "good.test:443");
    }
}
