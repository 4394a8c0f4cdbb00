//! What exists once for each queue of the link: flows, their sockets, and whose turn it is.

use std::collections::BTreeMap;
use std::time::Instant;

use passt_flow::{FlowId, Table};
use passt_linux::{Inbox, Interest};
use passt_tcp::Segment;
use passt_wire::{Reassembly, Sink};

use crate::context::{Context, Fate};
use crate::flow::{Flow, Kind};
use crate::hook::RequestId;
use crate::key::{Key, SocketId};
use crate::schedule::{Cause, Next, Schedule, Task};
use crate::shared::{SharedSocket, SharedSockets};
use crate::splice::Pipes;

pub(crate) struct Worker {
    pub(crate) flows: Table<Key, Flow>,
    /// The flows that wait for a verdict.
    pub(crate) undecided: BTreeMap<RequestId, FlowId>,
    pub(crate) sockets: SharedSockets,
    pub(crate) schedule: Schedule,
    pub(crate) pipes: Pipes,
    /// These two are taken out while in use, so that the rest can be borrowed.
    pub(crate) inbox: Option<Inbox>,
    pub(crate) reassembly: Reassembly,
    /// The link has refused a frame, and has had no event since.
    pub(crate) link_full: bool,
    /// With further workers: the connections that have been active since those were last balanced.
    pub(crate) active: Option<Vec<FlowId>>,
    /// Flows that are with another worker, and whose segments were put together from fragments here.
    pub(crate) missed: Vec<FlowId>,
    pub(crate) context: Context,
}

impl Worker {
    pub(crate) fn new(flows: Table<Key, Flow>, context: Context) -> Self {
        Self {
            flows,
            undecided: BTreeMap::new(),
            sockets: SharedSockets::default(),
            schedule: Schedule::default(),
            pipes: Pipes::default(),
            inbox: None,
            reassembly: Reassembly::default(),
            link_full: false,
            active: None,
            missed: Vec::new(),
            context,
        }
    }

    pub(crate) fn has_work(&self) -> bool {
        let is_waiting = !self.context.outbox.is_empty() || self.schedule.blocked() > 0;
        self.schedule.has_work() || (is_waiting && !self.link_full)
    }

    pub(crate) fn next_deadline(&self) -> Option<Instant> {
        let deadlines = [self.flows.next_deadline(), self.schedule.acks_due()];
        deadlines.into_iter().flatten().min()
    }

    /// The table never moves a deadline later, so the first may be one that an acknowledgement
    /// has cancelled. This corrects it, which is cheaper than waking up for nothing.
    pub(crate) fn renew_first_deadline(&mut self) {
        let Some(noted) = self.flows.next_deadline() else {
            return;
        };
        let Some(id) = self.flows.pop_due(noted) else {
            return;
        };
        let fate = match self.flows.get(id).map(|flow| &flow.kind) {
            Some(Kind::Tcp(tcp)) => Some(tcp.fate()),
            _ => None,
        };
        match fate {
            Some(Fate::Keep(None)) => {}
            Some(Fate::Keep(Some(deadline))) => self.flows.wake_by(id, deadline),
            _ => self.flows.wake_by(id, noted),
        }
    }

    #[inline]
    pub(crate) fn note_active(&mut self, id: FlowId) {
        if let Some(active) = &mut self.active {
            active.push(id);
        }
    }

    /// Gives a flow a turn.
    pub(crate) fn wake(&mut self, id: FlowId) {
        if let Some(flow) = self.flows.get_mut(id) {
            self.schedule.wake(Task::Flow(id), &mut flow.queued);
        }
    }

    pub(crate) fn on_socket_ready(&mut self, id: SocketId, ready: Interest) {
        if let Some(shared) = self.sockets.get_mut(id) {
            shared.has_errors |= ready.contains(Interest::ERROR);
            shared.flush(id, &mut self.context);
            self.schedule.wake(Task::Socket(id), &mut shared.queued);
        }
    }

    #[inline]
    pub(crate) fn on_segments<'a, 'b: 'a>(
        &mut self,
        id: FlowId,
        segments: impl Iterator<Item = &'a Segment<'b>>,
    ) {
        let Some(flow) = self.flows.get_mut(id) else {
            return;
        };
        match &mut flow.kind {
            Kind::Tcp(tcp) => tcp.on_segments(id, segments, &mut self.context),
            Kind::Away => self.missed.push(id),
            _ => {}
        }
        self.schedule.wake(Task::Flow(id), &mut flow.queued);
    }

    /// Gives a connection its turn.
    #[inline]
    pub(crate) fn serve_connection(&mut self, id: FlowId, link: &mut dyn Sink) -> (Next, Fate) {
        self.note_active(id);
        let context = &mut self.context;
        let Some(flow) = self.flows.get_mut(id) else {
            return (Next::Event, Fate::Keep(None));
        };
        let (next, fate) = match &mut flow.kind {
            Kind::Tcp(tcp) => (tcp.serve(id, link, context), tcp.fate()),
            Kind::Splice(splice) => (splice.serve(&mut self.pipes, context), splice.fate()),
            _ => (Next::Event, Fate::Keep(None)),
        };
        self.schedule
            .requeue(Task::Flow(id), &mut flow.queued, next, context.now);
        (next, fate)
    }

    /// Gives tasks their turns through `serve`: first those that waited for the link, then
    /// those that just woke, then some of the bulk transfers.
    #[inline]
    pub(crate) fn transmit(
        &mut self,
        link: &mut dyn Sink,
        mut serve: impl FnMut(&mut Self, Task, Cause, &mut dyn Sink) -> Next,
    ) {
        if self
            .schedule
            .acks_due()
            .is_some_and(|due| due <= self.context.now)
        {
            self.hurry_acks();
        }
        let mut is_full = self.link_full || self.context.outbox.drain_into(link).is_err();
        let bulk_share = self.schedule.bulk_share();
        for _ in 0..self.schedule.blocked() {
            let Some(task) = (!is_full).then(|| self.schedule.pop_blocked()).flatten() else {
                break;
            };
            is_full = serve(self, task, Cause::Continued, link) == Next::LinkRoom;
        }
        while let Some(task) = self.schedule.pop_woken() {
            is_full |= serve(self, task, Cause::Woken, link) == Next::LinkRoom;
        }
        for _ in 0..bulk_share {
            let Some(task) = self.schedule.pop_bulk() else {
                break;
            };
            is_full |= serve(self, task, Cause::Continued, link) == Next::LinkRoom;
        }
        self.link_full = is_full || self.context.outbox.drain_into(link).is_err();
        if self.schedule.blocked() > 2 * (self.flows.len() + self.sockets.len()) {
            self.schedule.retain_blocked(|task| match *task {
                Task::Flow(id) => self.flows.get(id).is_some(),
                Task::Socket(id) => self.sockets.get(id).is_some(),
            });
        }
    }

    /// Lets out the acknowledgements that no reply has carried.
    pub(crate) fn hurry_acks(&mut self) {
        while let Some(id) = self.schedule.pop_waiting_ack() {
            if let Some(Flow {
                kind: Kind::Tcp(tcp),
                queued,
                ..
            }) = self.flows.get_mut(id)
                && tcp.connection.hurry_ack()
            {
                self.schedule.wake(Task::Flow(id), queued);
            }
        }
    }

    /// The guest has become reachable, so what waits for a timeout need not.
    pub(crate) fn resend_now(&mut self) {
        for id in self.flows_where(|flow| matches!(flow.kind, Kind::Tcp(_))) {
            if let Some(Flow {
                kind: Kind::Tcp(tcp),
                ..
            }) = self.flows.get_mut(id)
            {
                tcp.connection.on_link_up(self.context.now);
                let deadline = tcp.connection.deadline();
                deadline
                    .into_iter()
                    .for_each(|deadline| self.flows.wake_by(id, deadline));
            }
        }
    }

    pub(crate) fn flows_where(&self, mut is_wanted: impl FnMut(&Flow) -> bool) -> Vec<FlowId> {
        let wanted = self.flows.iter().filter(|(_, flow)| is_wanted(flow));
        wanted.map(|(id, _)| id).collect()
    }

    pub(crate) fn memory_in_use(&self) -> usize {
        self.flows.len() * size_of::<Flow>()
            + self.sockets.len() * size_of::<SharedSocket>()
            + self.context.pool.held()
            + self.context.budget.used()
    }

    pub(crate) fn shrink_to_fit(&mut self) {
        if let Some(inbox) = &mut self.inbox {
            inbox.shrink_to_fit();
        }
        self.context.pool.shrink_to_fit();
        self.context.outbox.shrink_to_fit();
        self.context.events.shrink_to_fit();
        self.context.time_waits.shrink_to_fit(self.context.now);
        self.sockets.shrink_to_fit();
        self.schedule.shrink_to_fit();
    }
}
