//! Lists as people keep them: `@FILE`, hosts files and `NO_PROXY`.

use std::net::SocketAddr;

use passt_rules::{Action, Error, Exemptions, Format, HostView, Loader, Policy, Protocol, Subject};

fn load(format: Format, file: &[u8], piece: usize, limit: usize) -> Result<Policy, Error> {
    let mut loader = Loader::new(Policy::default(), limit);
    file.chunks(piece)
        .try_for_each(|bytes| loader.feed(format, bytes))?;
    loader.end_file(format)?;
    Ok(loader.finish())
}

fn denied(file: &str) -> Result<Policy, Error> {
    load(
        Format::List(Action::Deny),
        file.as_bytes(),
        usize::MAX,
        usize::MAX,
    )
}

#[test]
fn a_list_reads_the_same_in_pieces_of_any_size() {
    let file = "\u{feff}# Caf\u{e9}\r\n.Example.org\r\n\r\n\tdb-*.example.net:443  # why\rnas.test IN lan\n\
                192.0.2.0/24\n127.0.0.1 localhost localhost.localdomain\nfe80::1%lo0 localhost\n\
                ff02::1 ip6-allnodes\n0.0.0.0 0.0.0.0\n0.0.0.0\ta.test b.test any\n192.0.2.9";
    let expected = ".example.org,db-*.example.net:443,nas.test in lan,192.0.2.0/24,a.test,b.test,any.,192.0.2.9";
    for piece in 1..file.len() {
        let policy = load(
            Format::List(Action::Deny),
            file.as_bytes(),
            piece,
            usize::MAX,
        )
        .unwrap();
        let patterns: Vec<_> = policy
            .rules()
            .map(|rule| rule.pattern.to_string())
            .collect();
        assert_eq!(patterns.join(","), expected, "in pieces of {piece}");
    }
}

#[test]
fn a_bad_line_of_a_list_is_named_with_the_remedy() {
    for (file, message) in [
        (
            "a.test\r\nallow b.test",
            "line 2: expected one target on a line",
        ),
        ("a.test b.test", "line 1: unexpected \"b.test\""),
        (
            "\n\nhttps://a.test/",
            "line 3: \"https://a.test/\" is a URL",
        ),
        ("192.0.2.1 in lan", "line 1: unexpected \"in lan\""),
        (&"a".repeat(70_000), "line 1: the line is longer"),
        (
            &(0..=1000)
                .map(|n| format!("a{n}*.test\n"))
                .collect::<String>(),
            "line 1001: more than 1000",
        ),
    ] {
        let error = denied(file).unwrap_err().to_string();
        assert!(error.starts_with(message), "{error}");
    }
}

#[test]
fn a_star_stays_within_its_label_unless_it_is_the_first() {
    for (pattern, inside, outside) in [
        (".a.test", "a.test b.a.test c.b.a.test", "ba.test test"),
        (
            "d*.a.test",
            "d.a.test db.a.test",
            "a.test d.b.a.test x.db.a.test ad.a.test",
        ),
        (
            "*-x*y.test",
            "-xy.test a-x-xyy.test",
            "a-y.test a.b-xy.test",
        ),
        ("ab*ba.test", "abba.test", "aba.test"),
        ("api.*.test", "api.a.test", "api.test api.a.b.test"),
        (
            "*.s3.*.test",
            "a.s3.b.test a.b.s3.c.test",
            "s3.b.test a.s3.b.c.test",
        ),
    ] {
        let policy = denied(pattern).unwrap();
        for (names, is_allowed) in [(inside, false), (outside, true)] {
            for name in names.split(' ') {
                let verdict = policy.judge_query(&name.parse().unwrap());
                assert_eq!(verdict.is_allowed, is_allowed, "{pattern} and {name}");
            }
        }
    }
}

#[test]
fn rules_are_small_and_stop_at_their_memory_limit() {
    let file: String = (0..20_000)
        .map(|n| format!("host-{n}.example.org\n"))
        .collect();
    let memory = denied(&file).unwrap().memory();
    assert!(memory <= 20_000 * 80, "{memory} bytes");
    let error = load(
        Format::List(Action::Deny),
        file.as_bytes(),
        4096,
        memory / 2,
    )
    .unwrap_err();
    assert!(error.to_string().contains("raise the limit"), "{error}");
}

#[test]
fn no_proxy_is_read_as_programs_read_it() {
    let list = "localhost, .svc,,Example.org:8080 10.0.0.0/8,::1,[::1]:80,0.0.0.0,*.corp,tcp:a.test:22,lan,*";
    let patterns = Exemptions::parse_list(list).unwrap();
    assert_eq!(
        patterns
            .iter()
            .map(ToString::to_string)
            .collect::<Vec<_>>()
            .join(" "),
        ".localhost .svc .example.org:8080 10.0.0.0/8 ::1 [::1]:80 host *.corp tcp:a.test:22 lan any"
    );
    assert_eq!(Exemptions::parse_list(""), Ok(Vec::new()));
    for bad in [
        "dns:any",
        "unix:/run/a",
        "tcp:443",
        "udp:53",
        "10.0.0.256",
        "http://a.test",
    ] {
        assert!(Exemptions::parse_list(bad).is_err(), "{bad}");
    }
}

#[test]
fn an_exemption_is_for_its_ports_wherever_its_name_leads() {
    let exemptions = |list| Exemptions::from_iter(Exemptions::parse_list(list).unwrap());
    let (name, other) = ("a.test".parse().unwrap(), "b.test".parse().unwrap());
    for (list, mentions, may_exempt_other) in
        [("tcp:a.test:22", true, false), ("tcp:any:22", false, true)]
    {
        let exemptions = exemptions(list);
        for (to, expected) in [("10.0.0.1:22", true), ("10.0.0.1:443", false)] {
            let flow = Subject::new(Protocol::Tcp, to.parse::<SocketAddr>().unwrap().into());
            assert_eq!(
                exemptions.matches(&flow.named(&name), &HostView::default()),
                expected
            );
        }
        assert!(exemptions.may_exempt(&name));
        assert_eq!(
            (exemptions.mentions(&name), exemptions.may_exempt(&other)),
            (mentions, may_exempt_other)
        );
    }
}

#[test]
fn a_desktops_list_of_exemptions_is_read() {
    let patterns =
        passt_rules::Exemptions::parse_list("<local>,10.*,192.168.*.*,172.16.1.*,<-loopback>")
            .unwrap();
    let texts: Vec<_> = patterns.iter().map(ToString::to_string).collect();
    assert_eq!(texts, ["10.0.0.0/8", "192.168.0.0/16", "172.16.1.0/24"]);
}
