//! Queries and answers, against another implementation's reader and writer.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use passt_fence::dns::{Answer, Query};
use simple_dns::rdata::{CNAME, OPT, RData};
use simple_dns::{CLASS, Name, Packet, PacketFlag, Question, RCODE, ResourceRecord, TYPE};

fn question(name: &str, kind: TYPE) -> Packet<'_> {
    let mut packet = Packet::new_query(0x1234);
    packet.set_flags(PacketFlag::RECURSION_DESIRED);
    let name = Name::new_unchecked(name);
    packet.questions = vec![Question::new(name, kind.into(), CLASS::IN.into(), false)];
    packet
}

fn with_edns(mut packet: Packet<'_>) -> Packet<'_> {
    *packet.opt_mut() = Some(OPT {
        opt_codes: Vec::new(),
        udp_packet_size: 4096,
        version: 0,
    });
    packet
}

fn bytes(packet: &Packet) -> Vec<u8> {
    packet.build_bytes_vec_compressed().unwrap()
}

fn record<'a>(name: &'a str, data: RData<'a>) -> ResourceRecord<'a> {
    ResourceRecord::new(Name::new_unchecked(name), CLASS::IN, 30, data)
}

fn a(last: u8) -> RData<'static> {
    RData::A(Ipv4Addr::new(203, 0, 113, last).into())
}

fn cname(name: &str) -> RData<'_> {
    RData::CNAME(CNAME(Name::new_unchecked(name)))
}

fn name_in(message: &[u8]) -> Option<String> {
    Some(Query::parse(message)?.name()?.to_string())
}

#[test]
fn a_query_of_any_type_shows_its_name() {
    for kind in [TYPE::A, TYPE::TXT, TYPE::Unknown(65280)] {
        let plain = question("Files.PyPI.org", kind);
        assert_eq!(name_in(&bytes(&plain)).unwrap(), "files.pypi.org");
        assert_eq!(
            name_in(&bytes(&with_edns(plain))).unwrap(),
            "files.pypi.org"
        );
    }
    assert_eq!(name_in(&bytes(&question("", TYPE::NS))).unwrap(), ".");
}

#[test]
fn a_query_that_holds_more_is_unreadable_and_refused() {
    let plain = || question("good.test", TYPE::A);
    let mut two = plain();
    two.questions
        .extend(question("bad.test", TYPE::A).questions);
    let mut additional = plain();
    additional.additional_records.push(record("bad.test", a(1)));
    let mut update = bytes(&plain());
    update[2] |= 5 << 3;
    let trailing = |packet| [&bytes(&packet)[..], b"secret"].concat();
    let mut cases = vec![bytes(&two), bytes(&additional), update];
    cases.extend([trailing(plain()), trailing(with_edns(plain()))]);
    cases.extend((12..bytes(&plain()).len()).map(|len| bytes(&plain())[..len].to_vec()));
    for message in cases {
        let query = Query::parse(&message).unwrap();
        assert_eq!(query.name(), None, "{message:?}");
        let refusal = query.refusal();
        let reply = Packet::parse(&refusal).unwrap();
        assert_eq!((reply.id(), reply.rcode()), (0x1234, RCODE::Refused));
    }
    assert!(Query::parse(&bytes(&plain().into_reply())).is_none());
}

#[test]
fn a_refusal_suits_its_client() {
    let plain = question("Bad.test", TYPE::A);
    for (query, rcode) in [
        (plain.clone(), RCODE::NameError),
        (with_edns(plain), RCODE::Refused),
    ] {
        let refusal = Query::parse(&bytes(&query)).unwrap().refusal();
        let reply = Packet::parse(&refusal).unwrap();
        assert_eq!(reply.rcode(), rcode);
        assert_eq!(reply.questions[0].qname.to_string(), "Bad.test");
        assert_eq!(reply.opt().is_some(), query.opt().is_some());
        assert!(reply.has_flags(PacketFlag::RESPONSE | PacketFlag::RECURSION_AVAILABLE));
    }
}

#[test]
fn our_own_answer_has_an_address_only_for_type_a() {
    let address = Ipv4Addr::new(203, 0, 113, 1);
    for (kind, expected) in [(TYPE::A, vec![a(1)]), (TYPE::AAAA, vec![])] {
        let query = bytes(&with_edns(question("good.test", kind)));
        let answer = Query::parse(&query).unwrap().answer(Some(address));
        let reply = Packet::parse(&answer).unwrap();
        assert_eq!(reply.rcode(), RCODE::NoError);
        assert!(
            reply
                .answers
                .into_iter()
                .map(|record| record.rdata)
                .eq(expected)
        );
    }
}

#[test]
fn only_the_addresses_at_the_end_of_the_chain_count() {
    let v6: Ipv6Addr = "2001:db8::1".parse().unwrap();
    let mut reply = question("Files.good.test", TYPE::A).into_reply();
    reply.answers = vec![
        record("edge.cdn.test", a(1)),
        record("0/26.cdn.test", cname("EDGE.cdn.test")),
        record("files.GOOD.test", cname("0/26.cdn.test")),
        record("bad.test", a(2)),
        record("edge.cdn.test", RData::AAAA(v6.into())),
    ];
    reply.additional_records = vec![record("edge.cdn.test", a(3))];
    let answer = Answer::parse(&bytes(&reply)).unwrap();
    assert_eq!(answer.name.as_str(), "files.good.test");
    let ttl = Duration::from_secs(30);
    assert_eq!(
        answer.addresses,
        [([203, 0, 113, 1].into(), ttl), (v6.into(), ttl)]
    );
    *reply.rcode_mut() = RCODE::ServerFailure;
    assert_eq!(Answer::parse(&bytes(&reply)), None);
}

#[test]
fn loops_end() {
    let mut reply = question("a.test", TYPE::A).into_reply();
    let start = bytes(&reply).len();
    reply.answers = vec![
        record("a.test", cname("b.test")),
        record("b.test", cname("a.test")),
    ];
    let mut message = bytes(&reply);
    assert_eq!(Answer::parse(&message).unwrap().addresses, []);
    message[start..start + 2].copy_from_slice(&[0xc0, start as u8]);
    assert_eq!(Answer::parse(&message).unwrap().addresses, []);
}
