//! DNS queries and answers.
//!
//! A name is read only from a query that holds nothing else, every reply of ours reads back
//! as a reply to that question, and only an allowed name's query leaves the host.

#![no_main]

use std::net::Ipv4Addr;
use std::time::Instant;

use passt_fence::Fence;
use passt_fence::dns::{Answer, Query};
use passt_fuzz::sealed_target;
use passt_rules::Policy;

const HEADER_LEN: usize = 12;

sealed_target!(check: &[u8]);

fn check(message: &[u8]) {
    let mut policy = Policy::default();
    policy.push_lines(b"allow *.a\ndeny any").unwrap();
    let mut fence = Fence::new(policy, None);
    fence.learn(message, Instant::now());
    let lookup = fence.judge_query(message);
    if lookup.verdict.is_allowed {
        assert!(lookup.name.unwrap().as_str().ends_with(".a"));
    }
    let Some(query) = Query::parse(message) else {
        return assert!(!lookup.verdict.is_allowed && lookup.reply.is_none());
    };
    assert_eq!(Answer::parse(message), None);
    let refusal = query.refusal();
    assert!(refusal[..2] == message[..2] && Query::parse(&refusal).is_none());
    assert_eq!(Answer::parse(&refusal), None);
    if let Some(name) = query.name() {
        let answer = Answer::parse(&query.answer(Some(Ipv4Addr::LOCALHOST))).unwrap();
        assert_eq!(answer.name, name);
        assert_eq!(answer.addresses.len(), usize::from(query.asks_for_ipv4()));
        let empty = query.answer(None);
        let has_edns = message[HEADER_LEN - 1] == 1;
        assert!(has_edns || empty[HEADER_LEN..] == message[HEADER_LEN..]);
    }
}
