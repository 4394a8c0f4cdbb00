//! The dispatcher: it passes readiness, frames, timers and turns to the flows that they are for.
//!
//! Every thread runs a [`Worker`], which carries TCP connections. Its [`Role`] does the rest. The
//! first thread's role is [`Primary`], which has all that exists once for a guest. A further
//! thread's role hands that work over to the first.
//!
//! A round has three steps: [`Worker::on_ready`] for each socket, [`Worker::on_batch`] for the
//! guest's frames, and [`Worker::transmit`]. A [`Driver`] runs rounds on epoll and a link.

mod by_flow;
mod control;
mod driver;
mod ingress;
mod primary;
mod threads;

use std::time::Instant;

use passt_linux::Interest;
use passt_tap::LinkEvent;
use passt_wire::{Batch, Sink};

pub(crate) use self::driver::{Driver, Pause};
pub(crate) use self::primary::Primary;
pub use self::threads::QueueWorker;
use crate::api::Event;
use crate::io::{Cause, Counter, EntryId, Env, Next, Owner, Side, Task};
use crate::policy::Gatekeeper;
use crate::tcp::{End, Streams};

/// What a thread does beside carrying the connections that it has.
pub(crate) trait Role {
    fn gatekeeper(&mut self) -> Option<&mut Gatekeeper>;

    /// Takes frames from the thread's queue of the link.
    fn on_batch(&mut self, batch: &Batch<'_>, streams: &mut Streams, env: &mut Env);

    fn on_link_event(&mut self, event: LinkEvent, streams: &mut Streams, env: &mut Env);

    /// A connection cannot go on as it is.
    fn on_stream_end(&mut self, id: EntryId, end: End, streams: &mut Streams, env: &mut Env);

    /// Takes what other threads have handed over, and runs the role's own timers.
    fn before_turns(&mut self, streams: &mut Streams, env: &mut Env);

    fn after_turns(&mut self, _streams: &mut Streams, _env: &mut Env) {}

    /// A socket that belongs to no connection is ready.
    fn on_ready(&mut self, _owner: Owner, _ready: Interest, _env: &mut Env) {}

    /// Gives such a socket its turn.
    fn serve(
        &mut self,
        _task: Task,
        _cause: Cause,
        _link: &mut dyn Sink,
        _streams: &mut Streams,
        _env: &mut Env,
    ) -> Next {
        Next::Event
    }

    /// Whether frames are taken from the link at present.
    fn takes_frames(&self) -> bool {
        true
    }

    fn next_deadline(&self, _now: Instant) -> Option<Instant> {
        None
    }
}

pub(crate) struct Worker<R> {
    role: R,
    streams: Streams,
    env: Env,
    /// The link has refused a frame, and has had no event since.
    link_full: bool,
}

impl<R: Role> Worker<R> {
    pub(crate) fn new(role: R, streams: Streams, env: Env) -> Self {
        Self {
            role,
            streams,
            env,
            link_full: false,
        }
    }

    #[inline]
    pub(crate) fn now(&self) -> Instant {
        self.env.now()
    }

    #[inline]
    pub(crate) fn advance_to(&mut self, now: Instant) {
        self.env.advance_to(now);
    }

    #[inline]
    pub(crate) fn on_ready(&mut self, owner: Owner, ready: Interest) {
        let Owner::Stream(id, side) = owner else {
            return self.role.on_ready(owner, ready, &mut self.env);
        };
        let end = self
            .streams
            .on_ready(id, side, ready, self.role.gatekeeper(), &mut self.env);
        self.end_stream(id, end);
    }

    #[inline]
    pub(crate) fn on_batch(&mut self, batch: &Batch<'_>) {
        if self.role.takes_frames() {
            self.role.on_batch(batch, &mut self.streams, &mut self.env);
        }
    }

    /// The link may take frames again.
    pub(crate) fn on_link_room(&mut self) {
        self.link_full = false;
    }

    fn on_link_event(&mut self, event: LinkEvent) {
        self.link_full = false;
        self.role
            .on_link_event(event, &mut self.streams, &mut self.env);
    }

    /// Runs the timers that are due, and then sends what there is to send.
    pub(crate) fn transmit(&mut self, link: &mut dyn Sink) {
        self.role.before_turns(&mut self.streams, &mut self.env);
        while let Some(id) = self.streams.pop_due(self.env.now()) {
            let end = self
                .streams
                .on_timer(id, self.role.gatekeeper(), &mut self.env);
            self.end_stream(id, end);
        }
        if self
            .env
            .limits_due()
            .is_some_and(|due| due <= self.env.now())
        {
            self.release_limited();
        }
        let is_full = self.give_turns(link);
        self.role.after_turns(&mut self.streams, &mut self.env);
        self.link_full = is_full || self.env.outbox().drain_into(link).is_err();
    }

    /// Tells the connections that the rate limit has held back what their sockets would have.
    #[cold]
    fn release_limited(&mut self) {
        for (from, ready) in [(Side::Guest, Interest::WRITE), (Side::Host, Interest::READ)] {
            let now = self.now();
            for id in self.env.limits().take_waiting(from, now) {
                self.on_ready(Owner::Stream(id, Side::Host), ready);
            }
        }
    }

    /// Serves the tasks that waited for the link, then those that just woke, then some of the
    /// bulk transfers. Returns whether the link is full.
    #[inline]
    fn give_turns(&mut self, link: &mut dyn Sink) -> bool {
        let mut is_full = self.link_full || self.env.outbox().drain_into(link).is_err();
        let bulk_share = self.env.schedule().bulk_share();
        for _ in 0..self.env.schedule().blocked() {
            let Some(task) = (!is_full)
                .then(|| self.env.schedule().pop_blocked())
                .flatten()
            else {
                break;
            };
            is_full = self.serve(task, Cause::Continued, link) == Next::LinkRoom;
        }
        while let Some(task) = self.env.schedule().pop_woken() {
            is_full |= self.serve(task, Cause::Woken, link) == Next::LinkRoom;
        }
        for _ in 0..bulk_share {
            let Some(task) = self.env.schedule().pop_bulk() else {
                break;
            };
            is_full |= self.serve(task, Cause::Continued, link) == Next::LinkRoom;
        }
        is_full
    }

    #[inline]
    fn serve(&mut self, task: Task, cause: Cause, link: &mut dyn Sink) -> Next {
        let Task::Stream(id) = task else {
            return self
                .role
                .serve(task, cause, link, &mut self.streams, &mut self.env);
        };
        let (next, end) = self
            .streams
            .serve(id, link, self.role.gatekeeper(), &mut self.env);
        self.end_stream(id, end);
        next
    }

    #[inline]
    fn end_stream(&mut self, id: EntryId, end: Option<End>) {
        if let Some(end) = end {
            self.role
                .on_stream_end(id, end, &mut self.streams, &mut self.env);
        }
    }

    fn has_work(&self) -> bool {
        self.env.has_runnable_task() || (self.env.waits_for_link() && !self.link_full)
    }

    /// When a round is needed even if no socket becomes ready.
    pub(crate) fn next_deadline(&self) -> Option<Instant> {
        if self.has_work() {
            return Some(self.now());
        }
        let deadlines = [
            self.streams.next_deadline(),
            self.env.limits_due(),
            self.role.next_deadline(self.now()),
        ];
        deadlines.into_iter().flatten().min()
    }

    pub(crate) fn push_event(&mut self, event: Event) {
        self.env.events().push(event);
    }

    pub(crate) fn next_event(&mut self) -> Option<Event> {
        self.env.events().pop()
    }

    /// This thread's part of a total.
    fn own_counter(&self, counter: Counter) -> u64 {
        self.env.counter(counter) + self.streams.counter(counter)
    }

    fn own_memory(&self) -> usize {
        self.streams.memory_in_use() + self.env.budget().used()
    }

    fn shrink_own(&mut self) {
        self.streams.shrink_to_fit(self.env.now());
        self.env.shrink_to_fit();
    }
}
