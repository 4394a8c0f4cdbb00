//! What the user has answered where an `ask` rule matched.

use std::collections::{BTreeMap, VecDeque};

use passt_inany::{Addr, Port};
use passt_rules::{Name, Protocol};

use super::Fence;

/// Far more than a person gives. Past it, the oldest is forgotten, and is asked for again.
const MAX_ANSWERS: usize = 8192;

/// What an answer is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Topic<'a> {
    /// Flows to a port of a name.
    Name(Protocol, &'a Name, Port),
    /// Flows to a port of an address that has no name.
    Addr(Protocol, Addr, Port),
    /// Lookups of a name.
    Lookups(&'a Name),
}

impl<'a> Topic<'a> {
    /// Flows to `name` or, without one, to `addr`.
    pub fn flows(protocol: Protocol, name: Option<&'a Name>, addr: Addr, port: Port) -> Self {
        // Ping's port is an identifier that changes with every run.
        let port = if protocol == Protocol::Icmp {
            Port::ANY
        } else {
            port
        };
        name.map_or(Self::Addr(protocol, addr, port), |name| {
            Self::Name(protocol, name, port)
        })
    }
}

/// By a keyed hash of the topic.
#[derive(Debug, Default)]
pub(super) struct Answers {
    by_topic: BTreeMap<u64, bool>,
    oldest_first: VecDeque<u64>,
}

impl Answers {
    fn insert(&mut self, topic: u64, is_allowed: bool) {
        if self.by_topic.insert(topic, is_allowed).is_none() {
            self.oldest_first.push_back(topic);
        }
        if self.oldest_first.len() > MAX_ANSWERS
            && let Some(oldest) = self.oldest_first.pop_front()
        {
            self.by_topic.remove(&oldest);
        }
    }
}

impl Fence {
    /// Keeps an answer, which counts wherever an `ask` rule matches. A name that is allowed may be looked up.
    pub fn remember(&mut self, topic: Topic<'_>, is_allowed: bool) {
        self.answers.insert(self.secret.hash(topic), is_allowed);
        if let (Topic::Name(_, name, _), true) = (topic, is_allowed) {
            self.answers
                .insert(self.secret.hash(Topic::Lookups(name)), true);
        }
    }

    pub(super) fn answer_on(&self, topic: Topic<'_>) -> Option<bool> {
        self.answers.by_topic.get(&self.secret.hash(topic)).copied()
    }
}
