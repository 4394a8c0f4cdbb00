//! Whose turn it is.

use std::collections::VecDeque;

use super::{EntryId, ListenerId, SocketId};

/// The bulk tasks served in a turn, before events are looked at again.
const BULK_PER_TURN: usize = 2;

/// Something with work to do. It may be gone by the time that it is served.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Task {
    Stream(EntryId),
    Datagrams(SocketId),
    Listener(ListenerId),
}

/// What a task that was served needs next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Next {
    Event,
    Turn,
    LinkRoom,
}

/// Why a task has its turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cause {
    /// It has just had an event, and somebody may be waiting.
    Woken,
    /// It has more to do.
    Continued,
}

/// Queues of tasks. A task's `queued` flag keeps it in at most one.
#[derive(Debug, Default)]
pub(crate) struct Schedule {
    /// Woken by an event. All are served in the same turn.
    woken: VecDeque<Task>,
    /// Had more to do than one turn's share.
    bulk: VecDeque<Task>,
    /// Wait for room on the link.
    blocked: VecDeque<Task>,
}

impl Schedule {
    pub(crate) fn wake(&mut self, task: Task, queued: &mut bool) {
        if !std::mem::replace(queued, true) {
            self.woken.push_back(task);
        }
    }

    /// Queues a task that has just been served for what it needs next.
    pub(crate) fn requeue(&mut self, task: Task, queued: &mut bool, next: Next) {
        *queued = matches!(next, Next::Turn | Next::LinkRoom);
        match next {
            Next::Turn => self.bulk.push_back(task),
            Next::LinkRoom => self.blocked.push_back(task),
            Next::Event => {}
        }
    }

    pub(crate) fn has_work(&self) -> bool {
        !self.woken.is_empty() || !self.bulk.is_empty()
    }

    /// How many bulk tasks to serve after the woken ones. Ask before serving those.
    pub(crate) fn bulk_share(&self) -> usize {
        self.bulk.len().min(BULK_PER_TURN.max(self.woken.len()))
    }

    pub(crate) fn pop_woken(&mut self) -> Option<Task> {
        self.woken.pop_front()
    }

    pub(crate) fn pop_bulk(&mut self) -> Option<Task> {
        self.bulk.pop_front()
    }

    pub(crate) fn blocked(&self) -> usize {
        self.blocked.len()
    }

    /// The task that has waited longest for the link.
    pub(crate) fn pop_blocked(&mut self) -> Option<Task> {
        self.blocked.pop_front()
    }

    /// Gives the tasks that wait for the link a turn without it.
    pub(crate) fn wake_blocked(&mut self) {
        self.woken.append(&mut self.blocked);
    }

    /// Forgets blocked tasks that are gone, which pile up while no guest is there.
    pub(crate) fn retain_blocked(&mut self, exists: impl FnMut(&Task) -> bool) {
        self.blocked.retain(exists);
    }

    pub(crate) fn shrink_to_fit(&mut self) {
        for queue in [&mut self.woken, &mut self.bulk, &mut self.blocked] {
            queue.shrink_to_fit();
        }
    }
}
