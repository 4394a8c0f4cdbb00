//! Queries and answers.

use passt_fence::QueryAction;
use passt_fence::dns::{DnsServer, PendingQueries, is_query, is_query_stream};
use simple_dns::rdata::{HTTPS, OPT, OPTCode, RData, SVCB};
use simple_dns::{CLASS, Name, Packet, PacketFlag, RCODE, ResourceRecord, TYPE};

use crate::guest::{Guest, ID, address_in, answer, bytes, question, record};

const COOKIE: u16 = 10;
const EXTENDED_ERROR: u16 = 15;

fn with_option<'a>(mut packet: Packet<'a>, code: u16, data: &'a [u8]) -> Packet<'a> {
    let data = data.into();
    *packet.opt_mut() = Some(OPT {
        opt_codes: vec![OPTCode { code, data }],
        udp_packet_size: 1400,
        version: 0,
    });
    packet
}

fn options(packet: &Packet) -> Vec<(u16, Vec<u8>)> {
    let all = packet.opt().unwrap().opt_codes.iter();
    all.map(|option| (option.code, option.data.to_vec()))
        .collect()
}

#[test]
fn a_query_leaves_with_its_question_alone() {
    let mut guest = Guest::new("allow good.test");
    let mut query = with_option(question("GoOd.tesT", TYPE::A), 65001, b"secret");
    query.set_flags(PacketFlag::CHECKING_DISABLED | PacketFlag::AUTHORITATIVE_ANSWER);
    query
        .additional_records
        .push(record("secret.test", "203.0.113.9"));
    let QueryAction::Forward(sent) = guest.send(&[bytes(&query), b"secret".into()].concat()) else {
        panic!("it was not forwarded");
    };
    let mut expected = with_option(question("good.test", TYPE::A), 0, b"");
    expected.set_flags(PacketFlag::CHECKING_DISABLED);
    let edns = expected.opt_mut().as_mut().unwrap();
    (edns.opt_codes, edns.udp_packet_size) = (Vec::new(), 1232);
    assert_eq!(sent[2..], bytes(&expected)[2..]);
    assert_ne!(sent[..2], ID.to_be_bytes());
    assert_eq!(
        guest.forwarded(&query),
        sent,
        "a repeated query keeps its id"
    );

    let reply = guest
        .receive(&answer(&sent, &[("good.test", "203.0.113.1")]))
        .unwrap();
    assert_eq!(address_in(&reply).unwrap(), "203.0.113.1");
    assert_eq!(
        Packet::parse(&reply).unwrap().questions[0]
            .qname
            .to_string(),
        "GoOd.tesT"
    );
    assert_eq!(guest.pending.memory(), 0);
}

#[test]
fn a_block_list_leaves_all_else_as_it_is() {
    let mut guest = Guest::new("deny *.bad.test");
    let query = with_option(
        question("My Printer._ipp._tcp.Good.test", TYPE::TXT),
        COOKIE,
        &[7; 8],
    );
    let mut update = bytes(&question("good.test", TYPE::SOA));
    update[2] |= 5 << 3;
    for message in [bytes(&query), update] {
        assert_eq!(guest.send(&message), QueryAction::Forward(message));
    }
    guest.own_reply(&question("a b.bad.test", TYPE::A));
}

#[test]
fn any_allow_list_filters_lookups() {
    for rules in [
        "deny any",
        "allow 203.0.113.1",
        "allow tcp:203.0.113.1:7000, deny any",
    ] {
        let mut guest = Guest::new(rules);
        assert!(guest.fence.filters_queries());
        guest.own_reply(&question("secret.test", TYPE::A));
    }
    assert!(!Guest::new("deny lan").fence.filters_queries());
    let mut guest = Guest::new("allow dns:any, deny any");
    assert!(guest.resolve("a.test", "203.0.113.1").is_some() && !guest.reaches("203.0.113.1:443"));
}

#[test]
fn only_an_answer_to_our_query_opens_addresses() {
    let mut guest = Guest::new("allow *.good.test");
    let sent = guest.forwarded(&question("a.good.test", TYPE::A));
    let right = answer(&sent, &[("a.good.test", "203.0.113.1")]);
    // The id, the flag of a response, the name and the type.
    for (at, bit) in [(0, 1), (2, 0x80), (13, 2), (26, 2)] {
        let mut wrong = right.clone();
        wrong[at] ^= bit;
        assert!(!guest.pending.expects(&wrong));
        assert_eq!(guest.receive(&wrong), None);
    }
    assert!(!guest.reaches("203.0.113.1:443"));
    assert!(guest.receive(&right).is_some() && guest.reaches("203.0.113.1:443"));
    assert_eq!(guest.receive(&right), None);

    guest.pending = PendingQueries::new(DnsServer::AllowedByName);
    guest.resolve("b.good.test", "203.0.113.2").unwrap();
    assert!(!guest.reaches("203.0.113.2:443"));
}

#[test]
fn pending_queries_are_bounded() {
    let mut guest = Guest::new("allow *.good.test");
    let mut ask = |number| guest.forwarded(&question(&format!("n{number}.good.test"), TYPE::A));
    let sent: Vec<_> = (0..=PendingQueries::MAX_QUERIES).map(&mut ask).collect();
    assert_eq!(
        [0, 1].map(|at| guest.pending.expects(&answer(&sent[at], &[]))),
        [false, true]
    );
    assert!(guest.pending.memory() < 160 << 10);
}

#[test]
fn other_protocols_pass_only_to_a_server_that_the_rules_allow() {
    let mut guest = Guest::new("allow 203.0.113.9:53, allow good.test");
    let wireguard = [vec![1], vec![0; 147]].concat();
    let mut two = question("good.test", TYPE::A);
    two.questions
        .extend(question("bad.test", TYPE::A).questions);
    for message in [wireguard, bytes(&two)] {
        assert!(!is_query(&message));
        guest.pending = PendingQueries::new(DnsServer::Resolver);
        let QueryAction::Reply(reply) = guest.send(&message) else {
            panic!("it was not refused");
        };
        assert_eq!(Packet::parse(&reply).unwrap().rcode(), RCODE::Refused);
        guest.pending = PendingQueries::new(DnsServer::AllowedByAddress);
        assert_eq!(guest.receive(&message).as_ref(), Some(&message));
        assert_eq!(guest.send(&message), QueryAction::Forward(message));
    }
    guest.own_reply(&question("bad.test", TYPE::A));
    let framed = [vec![0, 27], bytes(&question("good.test", TYPE::A))].concat();
    let streams = [&framed[..], &framed[..13], b"S", &[0; 14]];
    assert_eq!(
        streams.map(is_query_stream),
        [Some(true), None, Some(false), Some(false)]
    );
}

#[test]
fn a_denial_lets_the_search_go_on_and_suits_cookies() {
    let mut guest = Guest::new("deny bad.test");
    let plain = question("Bad.test", TYPE::A);
    let blocked = (EXTENDED_ERROR, vec![0, 15]);
    for (query, expected) in [
        (plain.clone(), None),
        (
            with_option(plain.clone(), COOKIE, &[7; 8]),
            Some(vec![blocked.clone()]),
        ),
        (
            with_option(plain, COOKIE, &[7; 24]),
            Some(vec![(COOKIE, vec![7; 24]), blocked]),
        ),
    ] {
        let reply = guest.own_reply(&query);
        let reply = Packet::parse(&reply).unwrap();
        assert_eq!((reply.id(), reply.rcode()), (ID, RCODE::NameError));
        assert_eq!(reply.questions[0].qname.to_string(), "Bad.test");
        assert!(reply.has_flags(PacketFlag::RESPONSE | PacketFlag::RECURSION_AVAILABLE));
        assert_eq!(reply.opt().map(|_| options(&reply)), expected);
    }
}

#[test]
fn only_the_addresses_at_the_end_of_the_chain_count() {
    let mut guest = Guest::new("allow files.good.test");
    let records = [
        ("edge.cdn.test", "203.0.113.1"),
        ("0/26.cdn.test", "EDGE.cdn.test"),
        ("files.GOOD.test", "0/26.cdn.test"),
        ("bad.test", "203.0.113.2"),
        ("edge.cdn.test", "2001:db8::1"),
    ];
    guest.look_up("files.good.test", &records);
    let open = ["203.0.113.1:22", "[2001:db8::1]:22", "203.0.113.2:22"].map(|to| guest.reaches(to));
    assert_eq!(open, [true, true, false]);
    let looped = [("files.good.test", "a.test"), ("a.test", "files.good.test")];
    assert_eq!(guest.look_up("files.good.test", &looped), None);
}

#[test]
fn an_allowed_alias_allows_the_lookup_of_its_target() {
    let mut guest = Guest::new("deny tracker.test, allow tcp:files.good.test:443, deny any");
    assert_eq!(guest.resolve("edge.cdn.test", "203.0.113.1"), None);
    guest.resolve("files.good.test", "middle.cdn.test");
    guest.resolve("middle.cdn.test", "edge.cdn.test");
    guest.resolve("edge.cdn.test", "203.0.113.1").unwrap();
    assert!(guest.reaches("203.0.113.1:443") && !guest.reaches("203.0.113.1:22"));
    guest.resolve("files.good.test", "tracker.test");
    assert_eq!(guest.resolve("tracker.test", "203.0.113.2"), None);
    guest.fence.set_policy(crate::guest::policy("deny any"));
    assert_eq!(guest.resolve("edge.cdn.test", "203.0.113.1"), None);
}

#[test]
fn a_browser_gets_no_key_to_hide_the_name_with() {
    let mut guest = Guest::new("allow good.test");
    let sent = guest.forwarded(&question("good.test", TYPE::HTTPS));
    let mut service = SVCB::new(1, Name::new_unchecked(""));
    service.set_ipv4hint(&[0xcb00_7101]);
    service.set_param(simple_dns::rdata::SVCParam::Unknown(
        5,
        b"\0\x06secret"[..].into(),
    ));
    service.set_ipv6hint(&[0x2001_0db8 << 96 | 1]);
    let mut reply = Packet::parse(&sent).unwrap().into_reply();
    reply.set_flags(PacketFlag::AUTHENTIC_DATA);
    let data = RData::HTTPS(HTTPS(service));
    reply.answers.push(ResourceRecord::new(
        Name::new_unchecked("good.test"),
        CLASS::IN,
        30,
        data,
    ));
    reply.additional_records = vec![
        record("a.cdn.test", "b.cdn.test"),
        record("b.cdn.test", "203.0.113.2"),
    ];

    let given = guest.receive(&bytes(&reply)).unwrap();
    assert!(!given.windows(6).any(|part| part == b"secret"));
    let given = Packet::parse(&given).unwrap();
    let RData::HTTPS(HTTPS(service)) = &given.answers[0].rdata else {
        panic!("{given:?}");
    };
    let keys: Vec<_> = service
        .iter_params()
        .map(|param| param.key_code())
        .collect();
    assert_eq!(keys, [4, 6, 65534]);
    assert_eq!(given.additional_records, reply.additional_records);
    assert!(!given.has_flags(PacketFlag::AUTHENTIC_DATA));
    let open =
        ["203.0.113.1:443", "[2001:db8::1]:443", "203.0.113.2:443"].map(|to| guest.reaches(to));
    assert_eq!(open, [true, true, false]);
}

#[test]
fn damaged_messages_never_panic_or_let_another_name_out() {
    let (mut rng, mut guest) = (fastrand::Rng::with_seed(3), Guest::new("allow good.test"));
    let query = with_option(question("good.test", TYPE::A), COOKIE, &[7; 24]);
    let mut damage = |mut message: Vec<u8>| {
        for _ in 0..rng.usize(1..4) {
            let at = rng.usize(2..message.len());
            message[at] = rng.choice([0, 1, 5, 65, 0xc0, 0xff]).unwrap();
        }
        message.truncate(rng.usize(..4 * message.len()));
        message
    };
    for _ in 0..5000 {
        if let QueryAction::Forward(sent) = guest.send(&damage(bytes(&query))) {
            assert!(sent[12..].starts_with(b"\x04good\x04test\0") && sent.len() <= 38);
        }
        let sent = guest.forwarded(&query);
        guest.receive(&damage(answer(
            &sent,
            &[("good.test", "a.test"), ("a.test", "2001:db8::1")],
        )));
    }
}

#[test]
fn a_validating_resolver_may_ask_about_the_zones_above_an_allowed_name() {
    const DNSKEY: TYPE = TYPE::Unknown(48);
    let mut guest = Guest::new("allow www.good.test");
    let leaves = |guest: &mut Guest, name, kind| {
        matches!(
            guest.send(&bytes(&question(name, kind))),
            QueryAction::Forward(_)
        )
    };
    assert!(leaves(&mut guest, "", DNSKEY) && !leaves(&mut guest, "test", DNSKEY));
    let query = guest.forwarded(&question("www.good.test", TYPE::A));
    let reply = answer(&query, &[("www.good.test", "203.0.113.1")]);
    guest
        .fence
        .take_answer(&mut guest.pending, reply, guest.now)
        .unwrap();
    assert!(leaves(&mut guest, "test", DNSKEY) && leaves(&mut guest, "good.test", TYPE::SOA));
    assert!(
        !leaves(&mut guest, "good.test", TYPE::A)
            && !leaves(&mut guest, "secret.good.test", DNSKEY)
    );
}
