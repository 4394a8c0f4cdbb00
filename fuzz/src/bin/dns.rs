//! DNS queries and answers.
//!
//! Only an allowed name's question leaves the host, every reply has the query's id, and only an
//! answer to our query is passed on or learnt from.

#![no_main]

use std::time::Instant;

use passt_fence::dns::{DnsServer, Hosts, PendingQueries, is_query};
use passt_fence::{Fence, QueryAction};
use passt_fuzz::sealed_target;
use passt_inany::Family;
use passt_rules::Policy;

const HEADER_LEN: usize = 12;
/// The root label with a first label's length, a type and a class, and an empty EDNS record.
const MAX_OVERHEAD: usize = HEADER_LEN + 2 + 4 + 11;
const TABLE_LIMIT: usize = 4096;
const QUERY: &[u8] = b"id\x01\0\0\x01\0\0\0\0\0\0\x01b\x01a\0\0\x01\0\x01";

sealed_target!(check: &[u8]);

fn check(message: &[u8]) {
    let mut policy = Policy::default();
    policy.push_lines(b"allow *.a").unwrap();
    let mut fence = Fence::new(policy, None, 0, TABLE_LIMIT);
    let (mut pending, now) = (PendingQueries::new(DnsServer::Resolver), Instant::now());
    assert_eq!(fence.take_answer(&mut pending, message.into(), now), None);
    assert_eq!(fence.table_memory(), 0);

    let lookup = fence.judge_query(&mut pending, message.into(), now);
    match lookup.action {
        QueryAction::Forward(sent) => {
            let name = lookup.name.unwrap();
            // The root's keys may be asked for.
            assert!((name.as_str().ends_with(".a") || name.as_str().is_empty()) && is_query(&sent));
            assert!(sent.len() <= name.as_str().len() + MAX_OVERHEAD);
        }
        QueryAction::Reply(reply) => assert!(reply[..2] == message[..2] && !is_query(&reply)),
        QueryAction::Drop => assert!(lookup.reason.is_some()),
    }

    // The same bytes as the records of an answer.
    let QueryAction::Forward(mut answer) =
        fence.judge_query(&mut pending, QUERY.into(), now).action
    else {
        panic!("an allowed query was not forwarded");
    };
    (answer[2], answer[7]) = (0x81, u8::MAX);
    answer.extend(message);
    let given = fence
        .take_answer(&mut pending, answer.clone(), now)
        .unwrap();
    assert!(given.starts_with(b"id") && given.len() == answer.len());
    assert!(fence.table_memory() <= TABLE_LIMIT);
    // And as the records of an answer to a query of our own.
    let own = fence.own_query(&"b.a".parse().unwrap(), Family::V4);
    let mut answer = [own.message(), message].concat();
    assert_eq!(own.read_reply(&answer), None);
    (answer[2], answer[7]) = (0x81, u8::MAX);
    assert!(own.read_reply(&answer).is_some());
    let _ = own.read_reply(message);
    fence.set_hosts(Hosts::parse(message));
}
