//! Port specifications and policy rules, as text.
//!
//! A table has no overlaps, a refusal changes nothing, removing undoes adding,
//! ranges mean what they say, and a rule or a file of them reads back from how it is shown.

#![no_main]

use std::ops::RangeInclusive;

use arbitrary::Arbitrary;
use passt_fuzz::frames::address;
use passt_fuzz::{Blob, Size, Steps, pick, sealed_target};
use passt_inany::{Endpoint, Port, Prefix};
use passt_rules::{
    Action, Capabilities, Direction, Exemptions, Format, ForwardTable, HostView, Loader, Pattern,
    Policy, Protocol, Translation, parse_size, redact,
};

const EPHEMERAL: &RangeInclusive<Port> = &(Port(32768)..=Port(60999));
const WORDS: [&str; 28] = [
    ",", ":", "-", "/", "~", "%", "*", "[", "]", " ", "all", "auto", "none", "lo", "any", "host",
    "lan", "tcp:", "udp:", "icmp:", "internet", "*.", "a.test", ".", "allow ", "deny ", "\r\n",
    "#",
];

#[derive(Arbitrary, Debug)]
enum Token {
    Word(u8),
    Number(Size),
    Address(bool, u8),
    Any(Blob<20>),
}

/// Has its length first, so that it tends to be longer than a `Vec`.
#[derive(Arbitrary, Debug)]
struct Text(u8, [Token; 12]);

impl Text {
    fn get(&self) -> String {
        let tokens = self.1.iter().take(usize::from(self.0 % 13));
        let texts = tokens.map(|token| match token {
            Token::Word(index) => pick(&WORDS, *index).into(),
            Token::Number(number) => number.get().to_string(),
            Token::Address(v6, index) => address(*v6, *index).to_string(),
            Token::Any(bytes) => String::from_utf8_lossy(&bytes.0).into(),
        });
        texts.collect()
    }
}

#[derive(Arbitrary, Debug)]
enum Step {
    Add(bool, Text),
    Remove(bool, Text),
    Ranges(Vec<(bool, Size, Size)>),
    Policy(Text, Size),
    File(Vec<Text>),
}

fn protocol(tcp: bool) -> Protocol {
    if tcp { Protocol::Tcp } else { Protocol::Udp }
}

fn add(table: &mut ForwardTable, protocol: Protocol, spec: &str) {
    let before = table.clone();
    if let Err(error) = table.add_spec(protocol, spec, EPHEMERAL) {
        assert!(!error.to_string().is_empty());
        return assert_eq!(*table, before);
    }
    for (index, new) in table.rules().iter().enumerate().skip(before.rules().len()) {
        assert!(
            Port(0) < new.first && new.first <= new.last && new.to <= new.map(new.last),
            "{new}"
        );
        for old in &table.rules()[..index] {
            let shares_address =
                old.listen == new.listen || old.listen.is_none() || new.listen.is_none();
            let shares_port = old.contains(new.first) || new.contains(old.first);
            assert!(
                !(old.protocol == protocol && shares_address && shares_port),
                "{old} and {new}"
            );
        }
    }
    let mut undone = table.clone();
    undone.remove_spec(protocol, spec, EPHEMERAL).unwrap();
    assert_eq!(undone, before);
}

/// Compares ranges, of which some are excluded, with the rules made of them, at every edge.
fn check_ranges(items: &[(bool, Size, Size)]) {
    let items: Vec<_> = items
        .iter()
        .map(|(excluded, first, last)| (*excluded, first.get() as u16..=last.get() as u16))
        .collect();
    let text = |(excluded, range): &(bool, RangeInclusive<u16>)| {
        format!(
            "{}{}-{}",
            if *excluded { "~" } else { "" },
            range.start(),
            range.end()
        )
    };
    let spec = items.iter().map(text).collect::<Vec<_>>().join(",");
    let mut table = ForwardTable::new(Direction::Inbound, Capabilities::all());
    if table.add_spec(Protocol::Tcp, &spec, EPHEMERAL).is_err() {
        return;
    }
    let means_all = items.iter().all(|(excluded, _)| *excluded);
    let edges = items
        .iter()
        .flat_map(|(_, range)| [*range.start(), *range.end()]);
    for port in edges.flat_map(|edge| [edge.wrapping_sub(1), edge, edge.wrapping_add(1)]) {
        let is_in = |kind| {
            items
                .iter()
                .any(|(excluded, range)| *excluded == kind && range.contains(&port))
        };
        let is_named = is_in(false) || (means_all && port > 0 && !EPHEMERAL.contains(&Port(port)));
        let rule = table.rules().iter().find(|rule| rule.contains(Port(port)));
        let expected = (is_named && !is_in(true)).then_some(Port(port));
        assert_eq!(rule.map(|rule| rule.map(Port(port))), expected, "{spec}");
    }
}

fn check_pattern(text: &str, port: Port) {
    assert!(parse_size(text) != Ok(0) && redact(text).len() <= text.len());
    // Suffixes follow only a valid destination, which is seldom found by chance.
    for keyword in ["via", "via http://", "to", "to unix:/", "upload"] {
        let space = if keyword.contains(' ') { "" } else { " " };
        check_rule(&format!("a.test {keyword}{space}{text}"), port);
    }
    check_rule(text, port);
}

fn check_rule(text: &str, port: Port) {
    let Ok(pattern) = text.parse::<Pattern>() else {
        return;
    };
    assert_eq!(
        format!("{pattern:#}").parse().ok(),
        Some(pattern.clone()),
        "{text}"
    );
    let shown: Pattern = pattern.to_string().parse().unwrap();
    assert!(!shown.has_credentials(), "{text}");
    let (mut denying, mut excepting) = (Policy::default(), Policy::default());
    denying.push(Action::Deny, pattern.clone());
    excepting.push(Action::Allow, pattern);
    excepting.push(Action::Deny, "any".parse().unwrap());
    let mut host = HostView::default();
    host.addresses = vec![Prefix::single(address(false, 1).into())];
    for index in 0..16 {
        let to = Endpoint::new(address(index > 7, index).into(), port);
        let allows = |policy: &Policy| policy.allows(Protocol::Tcp, to, &host);
        assert_ne!(allows(&denying), allows(&excepting), "{text} and {to}");
    }
}

/// A list gives the same result however it is cut into pieces.
fn check_list(text: &str) {
    let load = |piece| {
        let (mut loader, format) = (
            Loader::new(Policy::default(), 1 << 20),
            Format::List(Action::Allow),
        );
        (text.as_bytes().chunks(piece)).try_for_each(|bytes| loader.feed(format, bytes))?;
        loader.end_file(format).map(|()| loader.finish())
    };
    assert_eq!(load(3), load(usize::MAX));
    for pattern in Exemptions::parse_list(text).unwrap_or_default() {
        assert_eq!(format!("{pattern:#}").parse().ok(), Some(pattern), "{text}");
    }
}

fn check_file(text: &str) {
    check_list(text);
    let (mut policy, mut again) = (Policy::default(), Policy::default());
    if policy.push_lines(text.as_bytes()).is_err() {
        return assert_eq!(policy, again);
    }
    again.push_lines(format!("{policy:#}").as_bytes()).unwrap();
    assert_eq!(policy, again);
    assert!(policy.warnings(&Translation::default()).count() <= policy.len());
}

sealed_target!(check: (u8, Steps<Step>));

fn check((kind, steps): (u8, Steps<Step>)) {
    let capabilities = Capabilities::from_bits_truncate(!u32::from(kind >> 1));
    let mut table = ForwardTable::new(pick(&Direction::ALL, kind), capabilities);
    for step in steps.0 {
        match step {
            Step::Add(tcp, spec) => add(&mut table, protocol(tcp), &spec.get()),
            Step::Remove(tcp, spec) => {
                let before = table.clone();
                let removed = table.remove_spec(protocol(tcp), &spec.get(), EPHEMERAL);
                assert!(removed.is_ok() || table == before);
            }
            Step::Ranges(items) => check_ranges(&items),
            Step::File(lines) => check_file(&lines.iter().map(Text::get).collect::<String>()),
            Step::Policy(text, port) => check_pattern(&text.get(), Port(port.get() as u16)),
        }
    }
}
