//! Rules about names, rules files, and warnings.

use std::net::SocketAddr;

use passt_rules::Protocol::{Icmp, Tcp, Udp};
use passt_rules::{Area, Denial, HostView, Name, Policy, Protocol, Subject, Translation};

/// Rules separated by commas, of which the last may be `isolate`.
fn policy(rules: &str) -> Policy {
    let own = rules.strip_suffix("isolate");
    let mut policy = Policy::default();
    let lines = own.unwrap_or(rules).replace(',', "\n");
    policy.push_lines(lines.as_bytes()).unwrap();
    if own.is_some() {
        policy.isolate();
    }
    policy
}

fn host() -> HostView {
    let mut host = HostView::default();
    host.addresses = vec!["192.0.2.2/24".parse().unwrap()];
    host.on_link = host.addresses.clone();
    host
}

fn subject(protocol: Protocol, to: &str) -> Subject<'static> {
    Subject::new(protocol, to.parse::<SocketAddr>().unwrap().into())
}

fn allows(policy: &Policy, protocol: Protocol, name: &str, to: &str) -> bool {
    let name = name.parse().unwrap();
    let verdict = policy.judge(&subject(protocol, to).named(&name), &host());
    verdict.is_allowed
}

#[test]
fn a_wildcard_covers_what_is_below_and_nothing_else() {
    let policy = policy("deny gist.source.test, allow *.source.test, allow files.test, deny any");
    for (name, expected) in [
        ("api.source.test", true),
        ("A.B.SourCe.test.", true),
        ("files.test", true),
        ("source.test", false),
        ("gist.source.test", false),
        ("notsource.test", false),
        ("api.source.test.example", false),
        ("files.files.test", false),
    ] {
        assert_eq!(
            allows(&policy, Tcp, name, "203.0.113.1:22"),
            expected,
            "{name}"
        );
        let verdict = policy.judge_query(&name.parse().unwrap());
        assert_eq!(verdict.is_allowed, expected, "{name}");
    }
}

#[test]
fn a_label_cannot_pose_as_two() {
    assert_eq!(Name::from_labels([&b"evil.source"[..], b"test"]), None);
    assert_eq!(Name::from_labels([&b"a\r\nb"[..], b"com"]), None);
    let label = [b'a'; 63];
    let longest = Name::from_labels([&label[..], &label, &label, &label[..61]]);
    assert_eq!(longest.unwrap().as_str().len(), 253);
    assert_eq!(
        Name::from_labels([&label[..], &label, &label, &label[..62]]),
        None
    );
}

#[test]
fn a_name_never_opens_the_host_and_the_lan_only_if_its_rule_says_so() {
    let [open, isolated] = ["allow a.test in lan", "allow a.test"].map(policy);
    for to in [
        "127.0.0.1:80",
        "0.0.0.0:80",
        "[::]:80",
        "192.0.2.2:80",
        "[64:ff9b::192.0.2.2]:80",
        "224.0.0.1:80",
        "192.0.2.255:80",
    ] {
        assert!(!allows(&open, Udp, "a.test", to), "{to}");
    }
    for to in ["10.0.0.1:80", "192.0.2.1:80", "169.254.0.9:80"] {
        assert!(allows(&open, Tcp, "a.test", to), "{to}");
        assert!(!allows(&isolated, Tcp, "a.test", to), "{to}");
    }
    let name = "a.test".parse().unwrap();
    let far = subject(Tcp, "203.0.113.1:80").named(&name);
    assert!(isolated.judge(&far, &host()).is_allowed);
    assert!(!isolated.judge(&far, &HostView::default()).is_allowed);
    let denial = |flow: Subject| isolated.judge(&flow.named(&name), &host()).denial;
    let [near, own] = ["10.0.0.1:80", "192.0.2.2:80"].map(|to| subject(Tcp, to));
    assert_eq!(denial(near), Some(Denial::NameLedIntoLan));
    assert_eq!(denial(near.on_internet()), None);
    assert_eq!(denial(own.on_internet()), Some(Denial::NameLedToHost));
}

#[test]
fn an_allow_that_is_no_exception_makes_an_allow_list() {
    // The rules, whether they are an allow-list, and whether they limit lookups.
    for (rules, expected) in [
        ("", (false, false)),
        ("allow a.test", (true, true)),
        ("allow a.test, isolate", (true, true)),
        ("allow a.test, deny lan", (true, true)),
        ("allow a.test, deny tcp:any:25", (true, true)),
        ("allow tcp:a.test:25, deny tcp:any:25", (false, false)),
        (
            "allow b.a.test, allow c*.a.test, deny *.a.test",
            (false, true),
        ),
        ("allow .a.test, deny *.a.test", (true, true)),
        ("allow a.test in lan, isolate", (false, false)),
        ("allow tcp:192.0.2.1:80, deny lan", (false, false)),
        (
            "allow 192.0.2.2, allow 127.0.0.1, deny host",
            (false, false),
        ),
        ("allow 203.0.113.1, deny lan", (true, true)),
        ("deny lan, allow 10.0.0.1", (true, true)),
        ("allow 10.0.0.0/7, isolate", (true, true)),
        ("allow tcp:internet:443", (true, false)),
        ("allow a.test, allow any", (false, false)),
        ("deny any", (true, true)),
        ("deny internet", (false, true)),
        ("allow dns:any, deny any", (true, false)),
        ("allow dns:a.test", (true, true)),
        ("deny dns:any", (false, true)),
        ("allow unix:/run/a", (false, false)),
    ] {
        let mut policy = policy(rules);
        policy.classify(&host());
        assert_eq!(
            (policy.is_allow_list(), policy.limits_lookups()),
            expected,
            "{rules}"
        );
    }
}

#[test]
fn no_network_turns_an_allow_list_into_exceptions() {
    let mut policy = policy("allow 203.0.113.1, deny lan");
    policy.classify(&host());
    let mut wide = host();
    wide.on_link.push("203.0.113.0/24".parse().unwrap());
    policy.classify(&wide);
    let verdict = policy.judge(&subject(Tcp, "198.51.100.1:80"), &wide);
    assert_eq!(verdict.denial, Some(Denial::NotListed));
}

#[test]
fn dns_and_unix_rules_open_no_flow() {
    let policy = policy("allow dns:a.test, deny unix:@a, allow unix:@a, allow unix:/run/B");
    assert!(policy.judge_query(&"a.test".parse().unwrap()).is_allowed);
    assert!(!allows(&policy, Tcp, "a.test", "203.0.113.1:53") && !policy.has_names());
    assert!(policy.allowed_sockets().eq(["/run/B"]));
}

#[test]
fn quic_needs_a_rule_that_says_udp() {
    let policy = policy("allow a.test, allow b.test:443, allow udp:c.test, deny any");
    for (protocol, name, port, expected) in [
        (Udp, "a.test", 443, false),
        (Udp, "b.test", 443, false),
        (Udp, "c.test", 443, true),
        (Udp, "a.test", 123, true),
        (Icmp, "a.test", 443, true),
    ] {
        let to = format!("203.0.113.1:{port}");
        assert_eq!(
            allows(&policy, protocol, name, &to),
            expected,
            "{name} {port}"
        );
    }
}

#[test]
fn a_query_passes_over_partial_denials_and_addresses() {
    let name = "a.test".parse().unwrap();
    for (rules, is_allowed, rule) in [
        (
            "deny a.test:22, deny udp:any, deny lan, deny 0.0.0.0/0, allow a.test:80",
            true,
            Some(4),
        ),
        (
            "allow b.test, allow tcp:internet:443, deny any",
            true,
            Some(1),
        ),
        ("deny internet, allow a.test", false, Some(0)),
        ("allow b.test, allow host, deny any", false, Some(2)),
        ("deny b.test", true, None),
    ] {
        let verdict = policy(rules).judge_query(&name);
        assert_eq!(
            (verdict.is_allowed, verdict.rule),
            (is_allowed, rule),
            "{rules}"
        );
    }
}

#[test]
fn new_rules_keep_the_isolation() {
    let replaced = policy("allow lan, isolate").replaced_by(policy("allow a.test"));
    assert_eq!(replaced, policy("allow a.test, isolate"));
    assert_eq!(policy("isolate").replaced_by(replaced.clone()), replaced);
    assert_eq!(
        policy("deny any").replaced_by(policy("deny lan")),
        policy("deny lan")
    );
}

/// The index must give the verdict that trying each rule alone, in order, would.
#[test]
fn the_index_finds_the_first_match() {
    let seeds = std::env::var("SEEDS").map_or(300, |count| count.parse().unwrap());
    let targets = "any host lan internet 203.0.113.9/24 203.0.113.1 203.0.0.0/9 0.0.0.0/0 [::/0] \
                   [64:ff9b::/96] a.test *.a.test b.a.test *.test *.b.a.test .a.test b*.a.test";
    let targets: Vec<_> = targets.split(' ').collect();
    let addresses = [
        "203.0.113.1",
        "203.0.113.2",
        "10.0.0.1",
        "[::1]",
        "[64:ff9b::203.0.113.1]",
    ];
    for seed in 0..seeds {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut pick = |words: &[&'static str]| *rng.choice(words).unwrap();
        let rules: Vec<_> = (0..16)
            .map(|_| {
                let verb = pick(&["allow ", "deny ", "deny tcp:", "allow udp:"]);
                [
                    verb,
                    pick(&targets),
                    pick(&[
                        "",
                        ":80",
                        ":443",
                        ":1-443",
                        ":443-444",
                        ":444-65535",
                        ":1-65535",
                    ]),
                ]
                .concat()
            })
            .collect();
        let name = pick(&["a.test", "b.a.test", "c.b.a.test", "x.org"])
            .parse()
            .unwrap();
        let to = format!("{}:443", pick(&addresses));
        let flow = subject(Tcp, &to).named(&name);
        let matches = |rule: &String| policy(rule).judge(&flow, &host()).rule.is_some();
        let verdict = policy(&rules.join(",")).judge(&flow, &host());
        assert_eq!(verdict.rule, rules.iter().position(matches), "seed {seed}");
    }
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    for file in [
        &b"allow files.test\ndeny any\n"[..],
        b"\xef\xbb\xbfALLOW\tFiLEs.test.\r\n\r\n  Deny  any  ",
        b"# caf\xe9\rallow\xc2\xa0files.test # wheels\rdeny any#the rest",
    ] {
        let mut read = Policy::default();
        read.push_lines(file).unwrap();
        assert_eq!(read.to_string(), "allow files.test\ndeny any\n");
    }
}

#[test]
fn a_bad_line_is_named_and_adds_nothing() {
    for (file, message) in [
        (
            &b"# a\r\n\r\ndeny lan\r\nfiles.test"[..],
            "line 4: expected \"allow RULE\"",
        ),
        (b"allow a.test b.test", "line 1: unexpected"),
        (b"deny lan\nallow", "line 2: expected"),
        (b"deny lan\nallow a.test:0", "line 2: \"0\" is not a port"),
        (b"\xff\xfed\0e\0n\0y\0", "line 1: this is not plain text"),
    ] {
        let mut read = Policy::default();
        let error = read.push_lines(file).unwrap_err().to_string();
        assert!(error.starts_with(message), "{error}");
        assert_eq!(read, Policy::default());
    }
    let flood = "deny any\n".repeat(Policy::MAX_RULES + 1);
    let error = Policy::default().push_lines(flood.as_bytes()).unwrap_err();
    assert!(error.to_string().starts_with("line 200001: more than"));
}

#[test]
fn the_reach_is_what_the_rules_leave() {
    let loopback = Area::HostAddress([127, 0, 0, 1].into());
    for (rules, expected) in [
        ("", "[All, All, All, All] true"),
        ("isolate", "[Nothing, Nothing, Nothing, All] true"),
        (
            "allow tcp:any:443, deny any, isolate",
            "[Nothing, Nothing, Nothing, Part] true",
        ),
        (
            "allow a.test in lan",
            "[Nothing, Nothing, Part, Part] false",
        ),
        (
            "allow a.test, deny any, isolate",
            "[Nothing, Nothing, Nothing, Part] false",
        ),
        (
            "allow 10.0.0.1, deny any",
            "[Nothing, Nothing, Part, Nothing] false",
        ),
        (
            "allow 127.0.0.1:80, deny any",
            "[Part, Part, Nothing, Nothing] false",
        ),
        (
            "deny 127.0.0.0/8, deny a.test",
            "[Nothing, Part, Part, Part] true",
        ),
    ] {
        let policy = policy(rules);
        let reach = [loopback, Area::Host, Area::Lan, Area::Internet]
            .map(|area| policy.reach(area, &host()));
        assert_eq!(
            format!("{reach:?} {}", policy.allows_any_query()),
            expected,
            "{rules}"
        );
    }
}

fn warnings(rules: &str) -> Vec<String> {
    let mut translation = Translation::default();
    translation.aliases.v4.host_loopback = "192.0.2.1".parse().ok();
    translation.aliases.v4.dns_forward = "169.254.1.1".parse().ok();
    let policy = policy(rules);
    let warnings = policy.warnings(&translation);
    warnings.map(|warning| warning.to_string()).collect()
}

#[test]
fn likely_mistakes_are_warned_of() {
    for (rules, part) in [
        (
            "deny any, allow a.test",
            "\"allow a.test\" can never match, because \"deny any\"",
        ),
        ("allow *.a.test, deny b.a.test", "never match"),
        ("deny *.a.test, allow *.a.test:80", "never match"),
        ("deny *.test, allow *.a.test", "never match"),
        (
            "deny 10.0.0.0/8:1-99, allow tcp:10.1.0.0/16:22",
            "never match",
        ),
        ("deny lan, allow 192.168.1.0/24", "never match"),
        ("deny host, allow tcp:127.0.0.1:80", "never match"),
        ("allow 192.0.2.1", "leads to the host"),
        ("allow localhost., deny any", "never opens the host"),
    ] {
        let warnings = warnings(rules);
        assert!(
            warnings.len() == 1 && warnings[0].contains(part),
            "{rules}: {warnings:?}"
        );
    }
}

#[test]
fn sound_rules_are_not_warned_of() {
    for rules in [
        "",
        "allow a.test",
        "allow *.a.test, allow b.a.test, deny any",
        "allow any, deny 10.0.0.1, isolate",
        "allow host:80, isolate",
        "allow tcp:internet:443, deny any, isolate",
        "allow *.a.test, allow a.test, allow udp:a.test:443, deny any",
        "deny b.a.test, allow *.a.test, deny any",
        "deny any:80, deny icmp:any, deny tcp:lan, allow lan",
        "deny lan, allow 172.0.0.0/8, allow 192.168.0.0/15",
        "deny any, deny 169.254.1.1",
    ] {
        assert_eq!(warnings(rules), [""; 0], "{rules}");
    }
}
