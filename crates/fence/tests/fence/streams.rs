//! TLS, HTTP and other protocols under both kinds of list.

use passt_fence::Reason::{self, Ambiguous, Incomplete, NoName, NotAllowed, Rule, TooLong};
use passt_fence::dns::SearchList;
use passt_fence::inspect::{MAX_HEAD_LEN, Next};

use crate::guest::Guest;
use crate::hello::{hello, hello_for, server_name};
use crate::stream::{Stream, refusal};

const WEB: &str = "203.0.113.1:80";
const TLS: &str = "203.0.113.1:443";
const OTHER: &str = "203.0.113.1:7000";
const GOOD: &str = "GET / HTTP/1.1\r\nHost: good.test\r\n\r\n";
const BAD: &str = "GET / HTTP/1.1\r\nHost: bad.test\r\n\r\n";
const UPGRADE: &str =
    "GET / HTTP/1.1\r\nHost: good.test\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n";
const SWITCHED: &str = "HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\n\r\n";
const FRAME: &[u8] = b"\x81\x82mask\x05\x08";

fn allow_list() -> Guest {
    let mut guest = Guest::new("allow good.test, allow tcp:site.test:80, allow tcp:site.test:443");
    guest.resolve("good.test", "203.0.113.1");
    guest
}

fn block_list() -> Guest {
    Guest::new("deny bad.test")
}

fn post(rest: &str) -> String {
    format!("POST / HTTP/1.1\r\nHost: good.test\r\n{rest}")
}

#[test]
fn honest_requests_pass_untouched_and_the_next_is_still_judged() {
    let len = BAD.len();
    for request in [
        GOOD.into(),
        "\r\nPROPFIND * HTTP/1.0\nA: b\nhOsT:\tGOOD.test.:8080 \n\n".into(),
        "M-SEARCH /?u=http://bad.test HTTP/1.1\r\nHost: good.test\r\n\r\n".into(),
        post("Accept: a,\r\n b\r\n\r\n"),
        post(&format!(
            "Authorization: Negotiate {}\r\n\r\n",
            "A".repeat(40_000)
        )),
        post(&format!("Content-Length: {len}\r\n\r\n{BAD}\r\n")),
        post("Content-Length: 1\r\nContent-Length: 1\r\n\r\nx"),
        post(&format!(
            "Transfer-Encoding: Chunked\r\n\r\n{len:X};a=\"b\"\r\n{BAD}\r\n01\r\nx\r\n0\r\nSum: 1\r\n\r\n"
        )),
    ] {
        for (mut guest, denial) in [(allow_list(), NotAllowed), (block_list(), Rule)] {
            for to in [WEB, OTHER] {
                assert_eq!(
                    refusal(&mut guest, to, request.repeat(2)),
                    None,
                    "{request:.80}"
                );
                assert_eq!(refusal(&mut guest, to, request.clone() + BAD), Some(denial));
                assert_eq!(
                    Stream::open(&mut guest, to).send(&request).send(BAD).text(),
                    request
                );
            }
        }
    }
}

#[test]
fn random_pipelines_are_followed_exactly() {
    let (mut rng, mut guest) = (fastrand::Rng::with_seed(7), allow_list());
    for _ in 0..100 {
        let mut stream = String::new();
        for _ in 0..rng.usize(1..5) {
            let noise = [BAD, "\r\n", "0\r\n\r\n", "\x16\x03", "x"];
            let mut data = || {
                (0..rng.usize(1..4))
                    .map(|_| noise[rng.usize(..5)])
                    .collect::<String>()
            };
            let [a, b] = [data(), data()];
            stream += &match rng.bool() {
                true => post(&format!("Content-Length: {}\r\n\r\n{a}", a.len())),
                false => post(&format!(
                    "Transfer-Encoding: chunked\r\n\r\n{:x}\r\n{a}\r\n{:x}\r\n{b}\r\n0\r\n\r\n",
                    a.len(),
                    b.len()
                )),
            };
        }
        assert_eq!(refusal(&mut guest, WEB, &stream), None);
        assert_eq!(refusal(&mut guest, WEB, stream + BAD), Some(NotAllowed));
    }
}

#[test]
fn bodies_are_not_copied_and_an_idle_connection_keeps_no_memory() {
    let (mut guest, data) = (allow_list(), "x".repeat(0x10000));
    let mut stream = Stream::open(&mut guest, WEB);
    stream.send(post(&format!("Content-Length: 65536\r\n\r\n{data}")));
    stream.send(post(&format!(
        "Transfer-Encoding: chunked\r\n\r\n10000\r\n{data}\r\n0\r\n\r\n"
    )));
    assert_eq!(
        (stream.unread, stream.inspector.memory()),
        (2 * data.len(), 0)
    );
    assert_eq!(stream.inspector.deadline(), None);
}

#[test]
fn ambiguous_framing_is_refused_only_under_an_allow_list() {
    let chunked = |body| post(&format!("Transfer-Encoding: chunked\r\n\r\n{body}"));
    for request in [
        post("Content-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n"),
        post("Transfer-Encoding: chunked\r\nContent-Length: 0\r\n\r\n0\r\n\r\n"),
        post("Content-Length: 0\r\nContent-Length: 1\r\n\r\nx"),
        post("Content-Length: +1\r\n\r\nx"),
        post("Content-Length : 1\r\n\r\nx"),
        post("Content_Length: 1\r\n\r\nx"),
        post("Content-Length: 18446744073709551617\r\n\r\nx"),
        post("A: b\r\n Content-Length: 1\r\n\r\nx"),
        post("A: b\nContent-Length: 1\r\n\r\nx"),
        post("A: b\rContent-Length: 1\r\n\r\nx"),
        post("Connection: content-length\r\nContent-Length: 1\r\n\r\nx"),
        post("Transfer-Encoding: chunked, identity\r\n\r\n"),
        post("Transfer-Encoding:\r\n chunked\r\n\r\n0\r\n\r\n"),
        post("Host: site.test\r\n\r\n"),
        post(" site.test\r\n\r\n"),
        "POST / HTTP/1.0\r\nHost: good.test\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n".into(),
        "GET http://good.test:80@site.test/ HTTP/1.1\r\nHost: good.test\r\n\r\n".into(),
        "get  /a b\thttp/1.1\r\nHost: good.test\r\n\r\n".into(),
        chunked("1\nx\r\n0\r\n\r\n"),
        chunked("1\r\nxy\r\n0\r\n\r\n"),
        chunked("0x1\r\nx\r\n0\r\n\r\n"),
        chunked("1;a=\"\r\nx\r\n0\r\n\r\n"),
        chunked("10000000000000001\r\nx\r\n0\r\n\r\n"),
        chunked("0\r\nHost: site.test\r\n\r\n"),
        format!("{GOOD}\0\r\n{GOOD}"),
        format!("{GOOD}PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"),
    ] {
        for to in [WEB, OTHER] {
            assert_eq!(
                refusal(&mut allow_list(), to, &request),
                Some(Ambiguous),
                "{request:?}"
            );
            assert_eq!(
                refusal(&mut block_list(), to, &request),
                None,
                "{request:?}"
            );
        }
    }
}

#[test]
fn a_block_list_finds_its_name_in_an_odd_request() {
    for request in [
        post("Host: bad.test\r\n\r\n"),
        post("Host : bad.test\r\n\r\n"),
        "GET http://bad.test/ HTTP/1.1\r\nHost: good.test\r\n\r\n".into(),
        "CONNECT good.test:443 HTTP/1.1\r\nHost: bad.test\r\n\r\n".into(),
        format!(
            "GET / HTTP/1.1\r\nHost: bad.test\r\nA: {}",
            "a".repeat(MAX_HEAD_LEN)
        ),
    ] {
        assert_eq!(
            refusal(&mut block_list(), WEB, &request),
            Some(Rule),
            "{request:.80}"
        );
    }
}

#[test]
fn other_protocols_pass_except_on_the_web_ports_of_an_allow_list() {
    let mongodb = |id: u32| {
        [
            [0x316, id, 0, 2013].map(u32::to_le_bytes).concat(),
            vec![0; 0x306],
        ]
        .concat()
    };
    let mut openings: Vec<Vec<u8>> = [0, 1, 0x105, 0x7fff_01c8].map(mongodb).into();
    let lines = [
        "INFO served GET /index.html HTTP/1.1 in 3 ms\n",
        "INFO served GET /index.html HTTP/1.1\n",
        "PRIVMSG #web :is HTTP/2 faster?\r\n",
        "GET TEMP\r\n",
        "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
        "{\"ping\": 1}",
        "\x16\0\0\0",
        "x",
    ];
    openings.extend(lines.map(|line| line.repeat(100).into()));
    openings.extend([
        hello(&[], 500),
        hello_for("203.0.113.1"),
        b"GET / HTTP/1.0\r\n\r\n".into(),
    ]);
    for opening in openings {
        assert_eq!(refusal(&mut block_list(), WEB, &opening), None);
        assert_eq!(refusal(&mut allow_list(), OTHER, &opening), None);
        assert_eq!(refusal(&mut allow_list(), TLS, &opening), Some(NoName));
    }
    let log = "GET /index.html HTTP/1.1\n".repeat(6000);
    assert_eq!(refusal(&mut allow_list(), OTHER, log), None);
    assert_eq!(
        refusal(&mut allow_list(), TLS, "SSH-2.0-OpenSSH_9.9 Debian\r\n\0\0"),
        None
    );
    let disguised = "SSH-2.0-x a HTTP/1.1\r\nHost: bad.test\r\n\r\n";
    assert_eq!(refusal(&mut allow_list(), WEB, disguised), Some(NoName));
}

#[test]
fn a_hello_is_read_across_records() {
    for fragment in [1, 2, 5, 100, 16384] {
        let hello = |name| {
            [
                hello(&server_name(&[name]), fragment),
                b"\x17\x03\x03early".into(),
            ]
            .concat()
        };
        for to in [TLS, OTHER] {
            assert_eq!(refusal(&mut allow_list(), to, hello("Good.test.")), None);
            assert_eq!(
                refusal(&mut allow_list(), to, hello("bad.test")),
                Some(NotAllowed)
            );
            assert_eq!(
                refusal(&mut block_list(), to, hello("bad.test")),
                Some(Rule)
            );
        }
    }
    let after_empty_record = [vec![22, 3, 1, 0, 0], hello_for("bad.test")].concat();
    assert_eq!(
        refusal(&mut allow_list(), OTHER, after_empty_record),
        Some(NotAllowed)
    );
}

#[test]
fn an_ambiguous_hello_is_refused_only_under_an_allow_list() {
    let extensions = [
        server_name(&["good.test", "site.test"]),
        [server_name(&["good.test"]), server_name(&["site.test"])].concat(),
        server_name(&["site.test\0.good.test"]),
        [server_name(&["good.test"]), vec![0]].concat(),
    ];
    let mut interrupted = hello(&server_name(&["good.test"]), 100);
    interrupted[105] = 21;
    for hello in extensions
        .map(|all| hello(&all, 16384))
        .into_iter()
        .chain([interrupted])
    {
        assert_eq!(refusal(&mut allow_list(), OTHER, &hello), Some(Ambiguous));
        assert_eq!(refusal(&mut block_list(), TLS, &hello), None);
    }
}

#[test]
fn a_head_has_limits_of_size_and_time() {
    let long = "a".repeat(MAX_HEAD_LEN);
    for request in [
        post(&format!("A: {long}\r\n\r\n")),
        format!("GET /{long} HTTP/1.1\r\n\r\n"),
    ] {
        assert_eq!(refusal(&mut allow_list(), OTHER, &request), Some(TooLong));
        assert_eq!(refusal(&mut block_list(), WEB, &request), None);
    }
    let mut guest = allow_list();
    for start in [post("").as_bytes(), &hello_for("good.test")[..99]] {
        let mut stream = Stream::open(&mut guest, OTHER);
        assert_eq!(stream.send(start).wait(29_999).refusal, None);
        assert_eq!(stream.wait(30_000).refusal, Some(Incomplete));
        assert_eq!(stream.text(), "");
    }
}

#[test]
fn a_sender_that_waits_for_a_reply_does_not_hang() {
    for (mut guest, denial) in [(allow_list(), NotAllowed), (block_list(), Rule)] {
        assert_eq!(Stream::open(&mut guest, OTHER).send("ping").text(), "ping");
        for short in ["GET /", "P", "\x16"] {
            let mut stream = Stream::open(&mut guest, OTHER);
            assert_eq!(stream.send(short).text(), "");
            assert_eq!(stream.wait(200).text(), short);
        }
        let mut stream = Stream::open(&mut guest, OTHER);
        assert_eq!(
            stream.send(&BAD[..5]).wait(200).send(&BAD[5..]).text(),
            &BAD[..5]
        );
        assert_eq!(stream.refusal, Some(denial));
    }
}

#[test]
fn an_upgrade_counts_only_if_the_server_accepts_it() {
    let mut guest = allow_list();
    let mut stream = Stream::open(&mut guest, WEB);
    assert!(!stream.inspector.wants_response());
    assert!(stream.send(UPGRADE).inspector.wants_response());
    assert_eq!(stream.respond(SWITCHED).inspector.next(), Next::Done);
    for (next, reason) in [(BAD.as_bytes(), NotAllowed), (FRAME, Ambiguous)] {
        let mut stream = Stream::open(&mut guest, WEB);
        stream
            .send(UPGRADE)
            .respond("HTTP/1.1 200 OK\r\n\r\n")
            .send(next);
        assert_eq!(
            (stream.refusal, stream.text()),
            (Some(reason), UPGRADE.into())
        );
    }
}

#[test]
fn a_later_upgrade_passes_but_hides_no_request() {
    let mut guest = allow_list();
    let start = [GOOD, UPGRADE].concat();
    let mut stream = Stream::open(&mut guest, WEB);
    // Whatever the server sends now may be the body of the first response.
    assert!(!stream.send(&start).inspector.wants_response());
    let cases: [(&[&[u8]], Option<Reason>); 4] = [
        (&[FRAME, b"Host: x\r\n\r\n", FRAME], None),
        (&[BAD.as_bytes()], Some(NotAllowed)),
        (&[FRAME, b"\r\n", BAD.as_bytes()], Some(Ambiguous)),
        (&[b"PRI * HTTP/2.0\r\n\r\n"], Some(Ambiguous)),
    ];
    for (rest, expected) in cases {
        assert_eq!(
            refusal(&mut guest, WEB, [start.as_bytes(), &rest.concat()].concat()),
            expected
        );
    }
}

#[test]
fn an_offer_of_http2_is_removed_where_names_are_required() {
    let mut guest = allow_list();
    let offer = post("Upgrade: h2c\r\n\r\n");
    assert_eq!(
        Stream::open(&mut guest, WEB).send(&offer).text(),
        post("\r\n")
    );
    assert_eq!(Stream::open(&mut guest, OTHER).send(&offer).text(), offer);
}

#[test]
fn a_cache_takes_requests_for_allowed_sites() {
    let mut guest = allow_list();
    for (line, host, expected) in [
        ("GET http://site.test/a", "site.test", None),
        ("GET http://site.test:25/a", "site.test", Some(NotAllowed)),
        ("GET http://bad.test/a", "good.test", Some(NotAllowed)),
        ("GET http://site.test/a", "bad.test", Some(NotAllowed)),
        ("GET http://198.51.100.2/a", "good.test", Some(NotAllowed)),
        ("GET /a", "198.51.100.2", Some(NotAllowed)),
        ("GET /a", "203.0.113.1:7000", None),
        ("CONNECT site.test:443", "site.test:443", None),
        ("CONNECT site.test:22", "site.test:22", Some(NotAllowed)),
    ] {
        let request = format!("{line} HTTP/1.1\r\nHost: {host}\r\n\r\n");
        assert_eq!(refusal(&mut guest, OTHER, &request), expected, "{request}");
    }
}

#[test]
fn a_tunnel_is_read_like_a_connection_to_its_target() {
    let mut guest = allow_list();
    let connect = "CONNECT site.test:443 HTTP/1.1\r\n\r\n";
    for (response, inner, expected) in [
        ("200 OK", hello_for("site.test"), None),
        ("200 OK", hello_for("bad.test"), Some(NotAllowed)),
        ("200 OK", hello(&[], 500), Some(NoName)),
        ("200 OK\r\nContent-Length: 0", hello_for("site.test"), None),
        (
            "200 OK\r\nContent-Length: 0",
            [hello_for("site.test"), BAD.into()].concat(),
            Some(Ambiguous),
        ),
        ("403 No", hello_for("site.test"), Some(Ambiguous)),
        (
            "407 Who",
            [connect.into(), hello_for("site.test")].concat(),
            None,
        ),
    ] {
        let mut stream = Stream::open(&mut guest, OTHER);
        stream
            .send(connect)
            .respond(format!("HTTP/1.1 {response}\r\n\r\n"))
            .send(&inner);
        assert_eq!(stream.refusal, expected, "{response}");
        assert_eq!(stream.delivered.ends_with(&inner), expected.is_none());
    }
}

#[test]
fn a_short_host_stands_for_the_name_that_was_looked_up() {
    let mut guest = Guest::new("allow *.corp.test");
    guest
        .fence
        .set_search_list(SearchList::new(["corp.test"], 1));
    for (host, expected) in [("db", None), ("bad.test", Some(NotAllowed))] {
        guest.resolve(&format!("{host}.corp.test"), "203.0.113.1");
        assert_eq!(
            refusal(&mut guest, WEB, GOOD.replace("good.test", host)),
            expected
        );
    }
}

#[test]
fn a_name_for_the_record_holds_nothing_up() {
    let mut guest = Guest::new("deny tcp:any:25");
    for name in ["bad.test", "good.test"] {
        guest.resolve(name, "203.0.113.1");
    }
    let connect = b"CONNECT bad.test:25 HTTP/1.1\r\n\r\n".to_vec();
    for opening in [hello_for("bad.test"), BAD.into(), connect] {
        let mut stream = Stream::open(&mut guest, TLS);
        for (at, byte) in opening.iter().enumerate() {
            assert_eq!(stream.send([*byte]).delivered.len(), at + 1);
            assert!(stream.inspector.is_optional());
        }
        assert_eq!(stream.names, ["bad.test"]);
        assert_eq!(stream.inspector.next(), Next::Done);
    }
}

#[test]
fn a_proxy_that_is_allowed_by_address_takes_no_request_that_cannot_be_judged() {
    let mut guest = Guest::new("allow good.test, allow 203.0.113.1");
    let connect = "CONNECT bad.test:443 HTTP/1.1\r\n\r\n";
    for request in [
        "GET http://user@bad.test/ HTTP/1.1\r\n\r\n".into(),
        post("Content-Length: +0\r\n\r\n") + connect,
        format!("{GOOD}\0\r\n{connect}"),
    ] {
        assert_eq!(refusal(&mut guest, OTHER, request), Some(Ambiguous));
    }
    assert_eq!(refusal(&mut guest, OTHER, BAD.repeat(2)), None);
}

#[test]
fn an_audit_reports_every_request_even_under_rules_without_names() {
    let mut guest = Guest::new("deny any");
    guest.fence.set_audit(true);
    guest.resolve("good.test", "203.0.113.1");
    let requests = format!("{GOOD}{BAD}GET http://third.test/ HTTP/1.1\r\n\r\n");
    let mut stream = Stream::open(&mut guest, WEB);
    assert_eq!(stream.send(&requests).text(), requests);
    assert_eq!(stream.audited, ["good.test", "bad.test", "third.test"]);
}
