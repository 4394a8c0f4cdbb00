//! What a flow log keeps of its older half at its size limit.

use serde::Deserialize;

use super::FlowRecord;
use super::destinations::{Destinations, Seen};
use super::line::Line;
use crate::Retention;

/// Keeps the first line for each destination, and counts the others' events.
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
        struct Counted {
            count: u64,
        }

        let events = match serde_json::from_slice::<FlowRecord>(line) {
            Ok(record) => match self.destinations.note(&record) {
                Seen::First(..) if fits => return true,
                _ => record.events(),
            },
            Err(_) => serde_json::from_slice(line).map_or(1, |Counted { count }| count),
        };
        self.dropped = self.dropped.saturating_add(events);
        false
    }

    fn summary(self) -> Vec<u8> {
        Line::dropped(self.dropped, None).text.into()
    }
}
