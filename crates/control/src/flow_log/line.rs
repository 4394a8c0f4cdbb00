//! The lines of the flow log.

use std::net::IpAddr;
use std::time::SystemTime;

use passt_rules::Policy;
use serde::{Deserialize, Serialize, Serializer};

use crate::{Flow, RuleEdit};

/// The `event` of a line about a change of the rules.
pub(super) const RULES_EVENT: &str = "rules";

/// What happened to a flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum FlowEvent {
    /// It was let through.
    Open,
    /// It ended.
    Close,
    /// It was refused, or a query on it was.
    Deny,
    /// The rules would have denied it, or a query on it, but they are not enforced.
    Audit,
    /// It carried a DNS query.
    Lookup,
}

/// One event, or several alike.
#[derive(Debug, Serialize, Deserialize)]
pub struct FlowRecord {
    /// When the first of them happened. Nothing that reads a line back needs it.
    #[serde(
        serialize_with = "rfc_3339",
        skip_deserializing,
        default = "SystemTime::now"
    )]
    time: SystemTime,
    pub(super) event: FlowEvent,
    /// The rule that decided, if any did.
    pub rule: Option<String>,
    /// Why the flow has ended, or was denied.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// How many events this stands for, if they were folded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    count: Option<u64>,
    #[serde(flatten)]
    pub(super) flow: Flow,
}

impl FlowRecord {
    /// An event that happens now.
    pub fn new(event: FlowEvent, flow: Flow) -> Self {
        Self {
            time: SystemTime::now(),
            event,
            rule: None,
            reason: None,
            count: None,
            flow,
        }
    }

    pub(super) fn events(&self) -> u64 {
        self.count.unwrap_or(1)
    }

    /// Makes this stand for `other` too.
    pub(super) fn absorb(&mut self, other: &Self) {
        self.count = Some(self.events() + other.events());
        let (sum, more) = (&mut self.flow, &other.flow);
        sum.bytes_from_guest = sum.bytes_from_guest.saturating_add(more.bytes_from_guest);
        sum.bytes_to_guest = sum.bytes_to_guest.saturating_add(more.bytes_to_guest);
    }

    pub(super) fn line(&self) -> Line {
        Line::new(self, self.events())
    }
}

/// A line that is ready to be written.
#[derive(Debug)]
pub(super) struct Line {
    pub(super) text: Box<[u8]>,
    /// How many events it stands for.
    pub(super) events: u64,
}

impl Line {
    fn new(value: &impl Serialize, events: u64) -> Self {
        // These types have no way to fail.
        let mut text = serde_json::to_vec(value).unwrap_or_default();
        text.push(b'\n');
        let text = text.as_slice().into();
        Self { text, events }
    }

    /// Says that there are now `total` outbound rules, after `edit` or else all new.
    pub(super) fn rules(total: usize, edit: Option<&RuleEdit>) -> Self {
        #[derive(Serialize)]
        struct Rules {
            #[serde(serialize_with = "rfc_3339")]
            time: SystemTime,
            event: &'static str,
            total: usize,
            replaced: bool,
            added: Vec<String>,
            removed: Vec<String>,
        }

        let texts = |rules: &Policy| rules.rules().map(|rule| rule.to_string()).collect();
        let rules = Rules {
            time: SystemTime::now(),
            event: RULES_EVENT,
            total,
            replaced: edit.is_none(),
            added: edit.map_or_else(Vec::new, |edit| texts(&edit.added)),
            removed: edit.map_or_else(Vec::new, |edit| texts(&edit.removed)),
        };
        Self::new(&rules, 1)
    }

    /// Stands for `count` events of which nothing is known, but perhaps the other end's address.
    pub(super) fn dropped(count: u64, address: Option<IpAddr>) -> Self {
        #[derive(Serialize)]
        struct Dropped {
            #[serde(serialize_with = "rfc_3339")]
            time: SystemTime,
            event: &'static str,
            count: u64,
            #[serde(skip_serializing_if = "Option::is_none")]
            address: Option<IpAddr>,
        }

        let dropped = Dropped {
            time: SystemTime::now(),
            event: "dropped",
            count,
            address,
        };
        Self::new(&dropped, count)
    }
}

fn rfc_3339<S: Serializer>(time: &SystemTime, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&humantime::format_rfc3339_millis(*time))
}
