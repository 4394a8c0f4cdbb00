//! What a flow log keeps of its older half at its size limit.

use serde::Deserialize;

use super::FlowRecord;
use super::destinations::{Destinations, Seen};
use super::line::{Line, RULES_EVENT};
use crate::Retention;

/// Keeps the first line for each destination and the changes of the rules, and counts the others' events.
pub(super) struct FirstLines {
    destinations: Destinations,
    dropped: u64,
}

impl Retention for FirstLines {
    fn new(room: u64) -> Self {
        Self {
            destinations: Destinations::within(room.try_into().unwrap_or(usize::MAX)),
            dropped: 0,
        }
    }

    fn keeps(&mut self, line: &[u8], fits: bool) -> bool {
        #[derive(Deserialize)]
        struct Other {
            event: String,
            count: Option<u64>,
        }

        let events = match serde_json::from_slice::<FlowRecord>(line) {
            Ok(record) => match self.destinations.note(&record) {
                Seen::First(..) if fits => return true,
                _ => record.events(),
            },
            Err(_) => match serde_json::from_slice::<Other>(line) {
                Ok(other) if fits && other.event == RULES_EVENT => return true,
                other => other.ok().and_then(|other| other.count).unwrap_or(1),
            },
        };
        self.dropped = self.dropped.saturating_add(events);
        false
    }

    fn summary(self) -> Vec<u8> {
        Line::dropped(self.dropped, None).text.into()
    }
}
