//! The first thread's role. It opens and closes every flow, and has all that exists once for a
//! guest, so that rules, limits and ports need no lock.

use std::time::{Duration, Instant};

use passt_linux::Interest;
use passt_tap::LinkEvent;
use passt_wire::{Batch, Sink};

use super::threads::{Queue, Threads};
use super::{Role, ingress};
use crate::api::{Event, Table};
use crate::forward::{Accepted, Forwards};
use crate::io::{Cause, EntryId, Env, ListenerId, Next, Owner, Task};
use crate::link::GuestLink;
use crate::policy::{Context, Gatekeeper, Settled};
use crate::resolve::OwnLookups;
use crate::state::Migration;
use crate::tcp::{Drain, End, Streams};
use crate::udp::Datagrams;

/// The connections that a listener takes in one turn, once the first is on its way.
const ACCEPT_BATCH: usize = 16;

/// How long a VMM that has gone may take to come back for its connections.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(30);

/// Whether a VMM is at the other end of the link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Vmm {
    Absent,
    Attached,
    /// It has gone, and its connections are kept until then.
    Awaited(Instant),
}

pub(crate) struct Primary {
    pub(super) gate: Gatekeeper,
    pub(super) link: GuestLink,
    pub(super) datagrams: Datagrams,
    pub(super) forwards: Forwards,
    lookups: OwnLookups,
    pub(super) vmm: Vmm,
    /// Present if the link has further queues.
    pub(super) threads: Option<Threads>,
    /// Present from the saving or loading of the state until the guest runs here.
    pub(super) migration: Option<Migration>,
    pub(super) drain: Option<Drain>,
}

impl Primary {
    pub(crate) fn new(
        gate: Gatekeeper,
        link: GuestLink,
        datagrams: Datagrams,
        forwards: Forwards,
    ) -> Self {
        Self {
            gate,
            link,
            datagrams,
            forwards,
            lookups: OwnLookups::default(),
            vmm: Vmm::Absent,
            threads: None,
            migration: None,
            drain: None,
        }
    }

    /// Brings every connection to the first thread, for work that concerns all of them.
    pub(super) fn recall_all(&mut self, streams: &mut Streams, env: &mut Env) {
        if let Some(threads) = &mut self.threads {
            threads.recall_all(streams, env);
        }
    }

    /// Takes frames of the first queue or, without `batch`, those that other threads have handed over.
    #[inline]
    fn take_frames(&mut self, batch: Option<&Batch<'_>>, streams: &mut Streams, env: &mut Env) {
        let old_mac = env.guest_mac();
        let mut deliver = |batch: &Batch<'_>, streams: &mut Streams, env: &mut Env| {
            ingress::on_batch(
                batch,
                streams,
                &mut self.datagrams,
                &mut Context::new(&mut self.gate, &mut self.link, env),
            );
        };
        match (&mut self.threads, batch) {
            (None, Some(batch)) => deliver(batch, streams, env),
            (Some(threads), Some(batch)) => {
                threads.sort(batch, Queue::FIRST, streams, env, &mut deliver)
            }
            (Some(threads), None) => threads.collect_frames(streams, env, &mut deliver),
            (None, None) => {}
        }
        if env.guest_mac() != old_mac {
            self.recall_all(streams, env);
            if !old_mac.is_unicast() {
                streams.resend_now(env.now());
            }
        }
    }

    /// Takes a listener's clients, and opens a connection for each.
    pub(super) fn accept(
        &mut self,
        id: ListenerId,
        cause: Cause,
        streams: &mut Streams,
        env: &mut Env,
    ) -> Next {
        let cx = &mut Context::new(&mut self.gate, &mut self.link, env);
        for _ in 0..if cause == Cause::Woken {
            1
        } else {
            ACCEPT_BATCH
        } {
            self.datagrams.make_room(cx);
            match self.forwards.tcp().accept(id, cx) {
                Accepted::Client(origin, socket) => streams.on_accepted(origin, socket, cx),
                Accepted::Refused => {}
                Accepted::NoneLeft => return Next::Event,
            }
        }
        Next::Turn
    }

    /// Goes on with flows whose wait is over.
    pub(super) fn settle(
        &mut self,
        settled: impl IntoIterator<Item = Settled>,
        streams: &mut Streams,
        env: &mut Env,
    ) {
        let cx = &mut Context::new(&mut self.gate, &mut self.link, env);
        for Settled {
            flow,
            question,
            verdict,
        } in settled
        {
            match flow.entry() {
                (Table::Streams, id) => {
                    self.datagrams.make_room(cx);
                    streams.on_verdict(id, question, verdict, cx);
                }
                (Table::Datagrams, id) => self.datagrams.on_verdict(id, question, verdict, cx),
            }
        }
    }

    /// When our own lookups have work.
    #[inline]
    fn lookups_due(&self, now: Instant) -> Option<Instant> {
        self.gate
            .has_names_to_resolve()
            .then_some(now)
            .or_else(|| self.lookups.next_deadline())
    }

    /// When the connections of a VMM that has gone are reset. In a migration, they live on elsewhere.
    #[inline]
    fn vmm_due(&self) -> Option<Instant> {
        match self.vmm {
            Vmm::Awaited(until) if self.migration.is_none() => Some(until),
            _ => None,
        }
    }

    /// Closes every flow once the drain is over.
    fn check_drain(&mut self, streams: &mut Streams, env: &mut Env) {
        let cx = &mut Context::new(&mut self.gate, &mut self.link, env);
        if let Some(drain) = self
            .drain
            .take_if(|drain| drain.check(streams, || self.datagrams.has_backlog(), cx))
        {
            let lost = drain.finish(streams, cx);
            self.datagrams.close_all(cx);
            env.events().push(Event::Drained { lost });
        }
    }
}

impl Role for Primary {
    #[inline]
    fn gatekeeper(&mut self) -> Option<&mut Gatekeeper> {
        Some(&mut self.gate)
    }

    #[inline]
    fn on_batch(&mut self, batch: &Batch<'_>, streams: &mut Streams, env: &mut Env) {
        self.take_frames(Some(batch), streams, env);
    }

    fn on_link_event(&mut self, event: LinkEvent, streams: &mut Streams, env: &mut Env) {
        self.recall_all(streams, env);
        match event {
            LinkEvent::Up => {
                self.vmm = Vmm::Attached;
                // What waits was made for another guest's offloads.
                env.outbox().clear();
                self.link.greet(env);
                self.datagrams.on_link_up(env.now());
                streams.resend_now(env.now());
            }
            LinkEvent::Disconnected => {
                // One that connects and goes without ever running prolongs nothing.
                if self.vmm == Vmm::Attached {
                    self.vmm = Vmm::Awaited(env.now() + RECONNECT_TIMEOUT);
                }
                self.link.on_disconnected();
                self.datagrams.on_link_gone(env.now());
            }
            _ => {}
        }
        env.events().push(Event::Link(event));
    }

    fn on_stream_end(&mut self, id: EntryId, end: End, streams: &mut Streams, env: &mut Env) {
        streams.end(
            id,
            end,
            &mut Context::new(&mut self.gate, &mut self.link, env),
        );
    }

    #[inline]
    fn before_turns(&mut self, streams: &mut Streams, env: &mut Env) {
        if self.threads.is_some() && self.takes_frames() {
            self.take_frames(None, streams, env);
        }
        if let Some(threads) = &mut self.threads {
            threads.collect_notices(streams, env);
        }
        if self.link.awaits_greeting() {
            self.link.greet(env);
            self.datagrams.on_link_up(env.now());
        } else if streams.next_deadline().is_some_and(|due| due <= env.now()) {
            // A segment is about to be sent again.
            self.link.greet_if_unknown(env);
        }
        let now = env.now();
        if self.vmm_due().is_some_and(|due| due <= now) {
            self.vmm = Vmm::Absent;
            self.recall_all(streams, env);
            streams.on_guest_lost(env);
        }
        if self.lookups_due(now).is_some_and(|due| due <= now) {
            let settled = self.lookups.run(&mut self.gate, env);
            self.settle(settled, streams, env);
        }
        self.link.run_timers(env);
        self.forwards.tcp().run_timers(env);
        self.datagrams
            .run_timers(&mut Context::new(&mut self.gate, &mut self.link, env));
    }

    #[inline]
    fn after_turns(&mut self, streams: &mut Streams, env: &mut Env) {
        // Tasks of flows that have ended pile up while no guest is there.
        if env.schedule().blocked() > 2 * (streams.len() + self.datagrams.socket_count()) {
            env.schedule().retain_blocked(|task| match *task {
                Task::Stream(id) => streams.contains(id),
                Task::Datagrams(id) => self.datagrams.has_socket(id),
                Task::Listener(_) => true,
            });
        }
        match &mut self.threads {
            Some(threads) if self.drain.is_none() && self.migration.is_none() => {
                threads.balance(streams, env)
            }
            _ => while streams.take_active().is_some() {},
        }
        self.check_drain(streams, env);
    }

    fn on_ready(&mut self, owner: Owner, ready: Interest, env: &mut Env) {
        match owner {
            Owner::Datagrams(id) => self.datagrams.on_ready(id, ready, env),
            Owner::Listener(id) => self.forwards.tcp().on_ready(id, env),
            Owner::Lookup(id) => self.lookups.on_ready(id, env.now()),
            Owner::Stream(..) => {}
        }
    }

    fn serve(
        &mut self,
        task: Task,
        cause: Cause,
        link: &mut dyn Sink,
        streams: &mut Streams,
        env: &mut Env,
    ) -> Next {
        match task {
            Task::Datagrams(id) => self.datagrams.serve(
                id,
                link,
                &mut Context::new(&mut self.gate, &mut self.link, env),
            ),
            Task::Listener(id) => {
                let next = self.accept(id, cause, streams, env);
                self.forwards.tcp().requeue(id, next, env);
                next
            }
            Task::Stream(_) => Next::Event,
        }
    }

    /// Frames for suspended connections would be answered with resets.
    fn takes_frames(&self) -> bool {
        self.migration.is_none()
    }

    fn next_deadline(&self, now: Instant) -> Option<Instant> {
        let deadlines = [
            self.link.awaits_greeting().then_some(now),
            self.link.next_deadline(),
            self.lookups_due(now),
            self.vmm_due(),
            self.datagrams.next_deadline(),
            self.forwards.next_deadline(),
            self.drain.as_ref().map(Drain::deadline),
        ];
        deadlines.into_iter().flatten().min()
    }
}
