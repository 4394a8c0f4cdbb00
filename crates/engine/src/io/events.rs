//! The events that wait for the caller.

use std::collections::VecDeque;

use crate::api::Event;

/// The most events that wait. Further flow events are only counted.
const LIMIT: usize = 1 << 18;

#[derive(Debug, Default)]
pub(crate) struct Events {
    queue: VecDeque<Event>,
    dropped: u64,
}

impl Events {
    pub(crate) fn push(&mut self, event: Event) {
        self.queue.push_back(event);
    }

    /// Makes and queues an event about a flow, unless too many wait.
    pub(crate) fn push_bounded(&mut self, event: impl FnOnce() -> Event) {
        match self.queue.len() < LIMIT {
            true => self.push(event()),
            false => self.dropped += 1,
        }
    }

    pub(crate) fn pop(&mut self) -> Option<Event> {
        self.queue.pop_front()
    }

    pub(super) fn dropped(&self) -> u64 {
        self.dropped
    }

    pub(super) fn shrink_to_fit(&mut self) {
        self.queue.shrink_to_fit();
    }
}
