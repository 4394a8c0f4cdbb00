//! TCP: the connections that one thread carries.
//!
//! `open` takes a connection from its client's first packet into the table, `dial` makes its
//! socket, `relay` or `splice` carries it, and `close` ends it. A handler looks its flow up once,
//! and returns an [`End`] if the flow is over.

mod close;
mod dial;
mod drain;
mod inspect;
mod migrate;
mod open;
mod proxy;
mod relay;
mod resolvers;
mod socket;
mod splice;
mod time_wait;
mod transfer;
mod upload;

use std::time::Instant;

use passt_flow::Table;
use passt_linux::Interest;
use passt_tcp::{IsnGenerator, Pool, Segment};
use passt_wire::Sink;

pub(crate) use self::dial::{prepare_stream, stop_pacing_if_local};
pub(crate) use self::drain::Drain;
pub(crate) use self::migrate::Suspended;
use self::open::Client;
use self::relay::Relay;
use self::splice::{Pipes, Splice};
use self::time_wait::TimeWaits;
use crate::api::{CloseReason, FlowId, FlowStatus};
use crate::io::{Counter, EntryId, Env, FullLink, Key, LinkKey, Next, PerSide, Side, Socket, Task};
use crate::link::icmp::{GuestError, Unreachable};
use crate::policy::{Gatekeeper, Grant};

/// The size of [`Resources::scratch`].
const SCRATCH: usize = 128 << 10;

/// One thread's connections.
pub(crate) struct Streams {
    flows: Table<Key, Stream>,
    resources: Resources,
    isn: IsnGenerator,
    /// Where the TCP timestamps of all connections start.
    epoch: Instant,
    /// With further threads: the connections that were active since those were last balanced.
    active: Option<Vec<EntryId>>,
    /// Connections that another thread has, and whose segments were reassembled here.
    missed: Vec<EntryId>,
}

/// What a thread's connections share.
struct Resources {
    pool: Pool,
    pipes: Pipes,
    /// For bytes that are read only to be skipped or written at once.
    scratch: Box<[u8]>,
    time_waits: TimeWaits,
    /// While the engine drains: the connections that were reset before their peers had everything.
    lost: Option<usize>,
}

#[derive(Debug)]
struct Stream {
    grant: Grant,
    /// It is in one of the schedule's queues.
    queued: bool,
    kind: Kind,
}

#[expect(
    clippy::large_enum_variant,
    reason = "the largest is also the most common"
)]
#[derive(Debug)]
enum Kind {
    /// Between the link and a socket.
    Relay(Relay),
    /// Between two sockets, past the link.
    Splice(Splice),
    /// Its client waits for a verdict.
    Undecided(Box<Client>),
    /// Another thread carries it for now.
    Away,
}

/// What becomes of a connection after an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fate {
    /// It stays, and needs its timer by then.
    Keep(Option<Instant>),
    End(End),
}

/// Why a connection cannot go on as it is. [`Streams::end`] carries that out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum End {
    Close(CloseReason),
    /// Its socket could not connect, and the guest is told why by ICMP.
    Unreachable(Unreachable),
    /// Its server has refused it. The other IP version may be left to try.
    Refused,
    /// The guest has not answered, and may lack the address.
    Unanswered,
}

impl Fate {
    const fn close(reason: CloseReason) -> Self {
        Self::End(End::Close(reason))
    }
}

impl Streams {
    /// `secrets` are the table's hash key, and the key of initial sequence numbers.
    pub(crate) fn new(
        max_flows: usize,
        max_held: usize,
        secrets: [[u8; 16]; 2],
        now: Instant,
    ) -> Self {
        Self {
            flows: Table::new(max_flows, secrets[0]),
            resources: Resources {
                pool: Pool::new(max_held),
                pipes: Pipes::default(),
                scratch: vec![0; SCRATCH].into(),
                time_waits: TimeWaits::default(),
                lost: None,
            },
            isn: IsnGenerator::new(secrets[1], now),
            epoch: now,
            active: None,
            missed: Vec::new(),
        }
    }

    #[inline]
    pub(crate) fn find(&self, key: &LinkKey) -> Option<EntryId> {
        self.flows.find(&Key::Link(*key))
    }

    pub(crate) fn contains(&self, id: EntryId) -> bool {
        self.flows.get(id).is_some()
    }

    pub(crate) fn len(&self) -> usize {
        self.flows.len()
    }

    /// Takes a connection's segments from one batch of the guest's.
    #[inline]
    pub(crate) fn on_segments<'a, 'b: 'a>(
        &mut self,
        id: EntryId,
        segments: impl Iterator<Item = &'a Segment<'b>>,
        env: &mut Env,
    ) {
        let Some(stream) = self.flows.get_mut(id) else {
            return;
        };
        match &mut stream.kind {
            Kind::Relay(relay) => relay.on_segments(id, segments, &mut self.resources, env),
            Kind::Away => self.missed.push(id),
            Kind::Splice(_) | Kind::Undecided(_) => {}
        }
        env.schedule().wake(Task::Stream(id), &mut stream.queued);
    }

    pub(crate) fn on_guest_error(&mut self, id: EntryId, error: GuestError, env: &mut Env) {
        if let Some(Stream {
            kind: Kind::Relay(relay),
            queued,
            ..
        }) = self.flows.get_mut(id)
        {
            relay.on_guest_error(error);
            env.schedule().wake(Task::Stream(id), queued);
        }
    }

    /// The connection's socket on `side` is ready.
    ///
    /// Here and below, only the first thread has the `gate`. It keeps the connections that need
    /// it: those that are still connecting, and those that are inspected.
    #[inline]
    pub(crate) fn on_ready(
        &mut self,
        id: EntryId,
        side: Side,
        ready: Interest,
        gate: Option<&mut Gatekeeper>,
        env: &mut Env,
    ) -> Option<End> {
        let stream = self.flows.get_mut(id)?;
        env.schedule().wake(Task::Stream(id), &mut stream.queued);
        match (&mut stream.kind, gate) {
            (Kind::Relay(relay), Some(gate)) if relay.is_dialing() => {
                let fate = relay.on_dial_ready(id, ready, &mut self.resources, gate, env);
                return self.apply(id, fate);
            }
            (Kind::Relay(relay), _) => relay.on_ready(id, ready, &mut self.resources, env),
            (Kind::Splice(splice), _) => splice.on_ready(side, ready),
            (Kind::Undecided(_) | Kind::Away, _) => {}
        }
        None
    }

    /// Gives a connection its turn: it sends the guest what is due.
    #[inline]
    pub(crate) fn serve(
        &mut self,
        id: EntryId,
        link: &mut dyn Sink,
        gate: Option<&mut Gatekeeper>,
        env: &mut Env,
    ) -> (Next, Option<End>) {
        self.note_active(id);
        let Some(stream) = self.flows.get_mut(id) else {
            return (Next::Event, None);
        };
        let (next, fate) = match &mut stream.kind {
            Kind::Relay(relay) => {
                relay.serve(id, link, &mut stream.grant, &mut self.resources, gate, env)
            }
            Kind::Splice(splice) => (splice.serve(id, &mut self.resources, env), splice.fate()),
            Kind::Undecided(_) | Kind::Away => (Next::Event, Fate::Keep(None)),
        };
        env.schedule()
            .requeue(Task::Stream(id), &mut stream.queued, next);
        (next, self.apply(id, fate))
    }

    pub(crate) fn next_deadline(&self) -> Option<Instant> {
        self.flows.next_deadline()
    }

    /// A connection whose timer is due, for [`Self::on_timer`].
    #[inline]
    pub(crate) fn pop_due(&mut self, now: Instant) -> Option<EntryId> {
        self.flows.pop_due(now)
    }

    pub(crate) fn on_timer(
        &mut self,
        id: EntryId,
        mut gate: Option<&mut Gatekeeper>,
        env: &mut Env,
    ) -> Option<End> {
        let (stream, resources) = (self.flows.get_mut(id)?, &mut self.resources);
        env.schedule().wake(Task::Stream(id), &mut stream.queued);
        let fate = match &mut stream.kind {
            Kind::Relay(relay) => match relay.on_timer(id, resources, gate.as_deref_mut(), env) {
                Some(end) => Fate::End(end),
                // A connection that waits for the link gets no turn, but its time may be up.
                None => {
                    relay
                        .serve(id, &mut FullLink, &mut stream.grant, resources, gate, env)
                        .1
                }
            },
            Kind::Undecided(_) => Fate::close(CloseReason::Denied),
            Kind::Splice(_) | Kind::Away => Fate::Keep(None),
        };
        self.apply(id, fate)
    }

    #[inline]
    fn apply(&mut self, id: EntryId, fate: Fate) -> Option<End> {
        match fate {
            Fate::Keep(None) => {}
            Fate::Keep(Some(deadline)) => self.flows.wake_by(id, deadline),
            Fate::End(end) => return Some(end),
        }
        None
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
        let fate = match self.flows.get(id).map(|stream| &stream.kind) {
            Some(Kind::Relay(relay)) => Some(relay.fate()),
            _ => None,
        };
        match fate {
            Some(Fate::Keep(None)) => {}
            Some(Fate::Keep(Some(deadline))) => self.flows.wake_by(id, deadline),
            _ => self.flows.wake_by(id, noted),
        }
    }

    /// The guest has become reachable, so what waits for a timeout need not.
    pub(crate) fn resend_now(&mut self, now: Instant) {
        for id in self.ids_where(Stream::is_relay) {
            let deadline = self.relay_mut(id).and_then(|relay| relay.on_link_up(now));
            self.apply(id, Fate::Keep(deadline));
        }
    }

    fn wake(&mut self, id: EntryId, env: &mut Env) {
        if let Some(stream) = self.flows.get_mut(id) {
            env.schedule().wake(Task::Stream(id), &mut stream.queued);
        }
    }

    fn relay_mut(&mut self, id: EntryId) -> Option<&mut Relay> {
        match &mut self.flows.get_mut(id)?.kind {
            Kind::Relay(relay) => Some(relay),
            _ => None,
        }
    }

    fn ids_where(&self, mut is_wanted: impl FnMut(&Stream) -> bool) -> Vec<EntryId> {
        let wanted = self.flows.iter().filter(|(_, stream)| is_wanted(stream));
        wanted.map(|(id, _)| id).collect()
    }

    /// Whether any connection bypasses the link.
    pub(crate) fn has_splices(&self) -> bool {
        self.flows
            .iter()
            .any(|(_, stream)| matches!(stream.kind, Kind::Splice(_)))
    }

    pub(crate) fn ids_after(&self, last: Option<EntryId>) -> impl Iterator<Item = EntryId> {
        self.flows.iter_after(last).map(|(id, _)| id)
    }

    /// The status of connection `id`, which the caller knows as `shown`.
    pub(crate) fn status(&self, id: EntryId, shown: EntryId, now: Instant) -> Option<FlowStatus> {
        Some(self.flows.get(id)?.status(shown, now))
    }

    /// The part of a total that is kept here, and not in the environment.
    pub(crate) fn counter(&self, counter: Counter) -> u64 {
        match counter {
            Counter::PoolFull => self.resources.pool.refusals(),
            _ => 0,
        }
    }

    pub(crate) fn memory_in_use(&self) -> usize {
        self.flows.len() * size_of::<Stream>() + self.resources.pool.held()
    }

    pub(crate) fn shrink_to_fit(&mut self, now: Instant) {
        self.resources.pool.shrink_to_fit();
        self.resources.time_waits.shrink_to_fit(now);
    }
}

impl Stream {
    fn is_relay(&self) -> bool {
        matches!(self.kind, Kind::Relay(_))
    }

    fn status(&self, id: EntryId, now: Instant) -> FlowStatus {
        let mut status = self.grant.status(FlowId::stream(id), now);
        match &self.kind {
            Kind::Relay(relay) => relay.describe(&mut status),
            Kind::Splice(splice) => splice.describe(&mut status),
            Kind::Undecided(_) | Kind::Away => {}
        }
        status
    }
}

impl Kind {
    /// The sockets that are watched for it.
    fn sockets(&self) -> impl Iterator<Item = (Side, &dyn Socket)> {
        let sockets = match self {
            Self::Relay(relay) => PerSide::with(Side::Host, Some(relay.socket()), None),
            Self::Splice(splice) => PerSide::with(
                Side::Host,
                Some(splice.socket(Side::Host)),
                Some(splice.socket(Side::Guest)),
            ),
            Self::Undecided(_) | Self::Away => PerSide::default(),
        };
        Side::BOTH
            .into_iter()
            .filter_map(move |side| Some((side, sockets[side]?)))
    }
}
