//! A new connection's way: the gatekeeper's decision, a socket, and a place in the table.

use std::io;
use std::time::Instant;

use passt_tcp::{Connection, Reset, Segment, max_segment_size};

use super::dial::{Dialed, Dialer, STREAM_INTEREST};
use super::relay::{Relay, send_reset};
use super::splice::Splice;
use super::{Fate, Kind, Stream, Streams};
use crate::api::{CloseReason, FlowId, Verdict};
use crate::io::{Counter, EntryId, Env, Key, LinkKey, Owner, Side, Socket};
use crate::link::{GuestLink, PROBE_TIMEOUT};
use crate::policy::{Context, Decision, Grant, Origin, Question, Refusal, Route};

/// The client's half of a connection that is not open yet.
#[expect(clippy::large_enum_variant, reason = "it is boxed where it is stored")]
#[derive(Debug)]
pub(super) enum Client {
    /// The guest has sent a SYN.
    Guest {
        key: LinkKey,
        connection: Connection,
        traffic_class: u8,
    },
    /// A listener has accepted it. Dropping the socket resets it.
    Accepted(Box<dyn Socket>),
}

impl Client {
    /// Tells the client that its connection is not opened.
    pub(super) fn refuse(self, refusal: Refusal, cx: &mut Context<'_>) {
        let Self::Guest {
            key,
            mut connection,
            ..
        } = self
        else {
            return;
        };
        if let (Refusal::Unreachable(why), Some(syn)) = (refusal, connection.unanswered_syn()) {
            cx.link.report_unreachable_syn(&key, why, syn, cx.env);
        }
        if let Some(reset) = connection.abort() {
            send_reset(&key, cx.link.our_mac(), reset, cx.env);
        }
    }
}

impl Streams {
    /// Takes a SYN of the guest's. The earlier segments of its batch must have been delivered.
    pub(crate) fn on_syn(&mut self, key: &LinkKey, syn: &Segment<'_>, cx: &mut Context<'_>) {
        if self
            .find(key)
            .is_none_or(|old| self.gives_way(old, syn, cx))
        {
            let connection = self.new_connection(key, Some(syn), cx.link, cx.env.now());
            let client = Client::Guest {
                key: *key,
                connection,
                traffic_class: syn.traffic_class,
            };
            self.open(Origin::Link(*key), client, cx);
        }
    }

    /// Answers a segment that belongs to no connection.
    pub(crate) fn reject(key: &LinkKey, segment: &Segment<'_>, link: &GuestLink, env: &mut Env) {
        if let Some(reset) = Reset::answering(segment) {
            send_reset(key, link.mac_of(key.peer.addr), reset, env);
        }
    }

    /// Takes a connection that a listener has accepted.
    pub(crate) fn on_accepted(
        &mut self,
        origin: Origin,
        socket: Box<dyn Socket>,
        cx: &mut Context<'_>,
    ) {
        self.open(origin, Client::Accepted(socket), cx);
    }

    /// Goes on with a connection that has waited for `verdict`.
    pub(crate) fn on_verdict(
        &mut self,
        id: EntryId,
        question: Question,
        verdict: Verdict,
        cx: &mut Context<'_>,
    ) {
        if let Some(Stream {
            grant,
            kind: Kind::Undecided(client),
            ..
        }) = self.remove(id, CloseReason::Ended, cx)
        {
            let decision = cx.gate.resume(
                &grant,
                question,
                verdict,
                cx.link,
                &|key| self.find(key).is_some(),
                cx.env,
            );
            self.carry_out(*grant.origin(), *client, decision, cx);
        }
    }

    /// Whether the connection that has the same endpoints as `syn` gives them up.
    fn gives_way(&mut self, id: EntryId, syn: &Segment<'_>, cx: &mut Context<'_>) -> bool {
        match self.flows.get_mut(id).map(|stream| &mut stream.kind) {
            Some(Kind::Relay(relay)) if relay.is_superseded_by(syn) => {
                relay.on_forgotten();
                self.wake(id, cx.env);
                // Its peer may have data to take yet, but that need not hold up the new one.
                return self.flows.rekey(id, cx.env.unique_key()).is_ok();
            }
            Some(Kind::Undecided(client)) => {
                if matches!(&**client, Client::Guest { connection, .. } if connection.is_superseded_by(syn))
                {
                    self.close(id, CloseReason::Reset, cx);
                }
            }
            _ => self.on_segments(id, [syn].into_iter(), cx.env),
        }
        !self.contains(id)
    }

    pub(super) fn open(&mut self, origin: Origin, client: Client, cx: &mut Context<'_>) {
        let decision = cx.connect(&origin, false, &|key| self.find(key).is_some());
        self.carry_out(origin, client, decision, cx);
    }

    fn carry_out(
        &mut self,
        origin: Origin,
        client: Client,
        decision: Decision,
        cx: &mut Context<'_>,
    ) {
        let (client, refusal) = match decision {
            Decision::Allow(grant, route) => match self.connect(client, &grant, route, cx) {
                Ok(kind) => return self.insert(grant, kind, cx),
                Err((client, error)) => {
                    (*client, Refusal::of_error(origin.asked(), &error, cx.env))
                }
            },
            Decision::Ask(grant) => {
                return self.insert(grant, Kind::Undecided(Box::new(client)), cx);
            }
            Decision::Deny(refusal) => (client, refusal),
        };
        match origin.fallback().filter(|_| refusal.allows_fallback()) {
            Some(other) => self.open(other, client, cx),
            None => client.refuse(refusal, cx),
        }
    }

    /// Joins the client's half of a connection to the other, which `route` describes.
    fn connect(
        &mut self,
        client: Client,
        grant: &Grant,
        route: Route,
        cx: &mut Context<'_>,
    ) -> Result<Kind, (Box<Client>, io::Error)> {
        let origin = grant.origin();
        let (client, route) = match (client, route) {
            (Client::Accepted(socket), Route::Link(key)) => {
                let connection = self.new_connection(&key, None, cx.link, cx.env.now());
                let dialed = Dialed::new(socket, origin.client());
                let mut relay = Relay::new(key, connection, dialed, cx.link);
                if origin.optional_family().is_some() {
                    relay.await_guest(cx.env.now() + PROBE_TIMEOUT);
                }
                return Ok(Kind::Relay(relay));
            }
            other => other,
        };
        let traffic_class = match client {
            Client::Guest { traffic_class, .. } => traffic_class,
            Client::Accepted(_) => 0,
        };
        let mut dialer = Dialer::new(traffic_class, &mut self.resources, cx.gate, cx.env);
        match (dialer.dial(route), client) {
            (
                Ok(dialed),
                Client::Guest {
                    key, connection, ..
                },
            ) => {
                let mut relay = Relay::new(key, connection, dialed, cx.link);
                relay.set_traffic_class(traffic_class);
                relay.start_inspection(grant, cx.gate, cx.env);
                Ok(Kind::Relay(relay))
            }
            (Ok(dialed), Client::Accepted(socket)) => {
                Ok(Kind::Splice(Splice::new(origin, socket, dialed)))
            }
            (Err(error), client) => Err((Box::new(client), error)),
        }
    }

    /// Our end of a new connection on the link, which the guest opens if there is a `syn`.
    fn new_connection(
        &self,
        key: &LinkKey,
        syn: Option<&Segment<'_>>,
        link: &GuestLink,
        now: Instant,
    ) -> Connection {
        let mss = max_segment_size(key.guest.addr.family(), link.mtu());
        let isn = self.isn.generate(key.guest, key.peer, now);
        let connection = match syn {
            Some(syn) => Connection::from_guest(syn, isn, mss, now),
            None => Connection::to_guest(isn, mss, now),
        };
        connection.with_timestamps(self.epoch)
    }

    fn insert(&mut self, grant: Grant, kind: Kind, cx: &mut Context<'_>) {
        let key = match (&kind, grant.origin()) {
            (Kind::Relay(relay), _) => Key::Link(*relay.key()),
            (_, Origin::Link(key)) => Key::Link(*key),
            _ => cx.env.unique_key(),
        };
        self.insert_as(key, grant, kind, cx);
    }

    /// Puts a connection into the table, records it, watches its sockets, and sets its timer.
    pub(super) fn insert_as(
        &mut self,
        key: Key,
        grant: Grant,
        kind: Kind,
        cx: &mut Context<'_>,
    ) -> Option<EntryId> {
        let id = self
            .flows
            .insert(
                key,
                None,
                Stream {
                    grant,
                    queued: false,
                    kind,
                },
            )
            .ok()?;
        let (stream, now) = (self.flows.get(id)?, cx.env.now());
        let verdict_due = cx.gate.on_opened(
            FlowId::stream(id),
            &stream.grant,
            || stream.status(id, now),
            cx.env,
        );
        cx.env.limits().set_quota(id, stream.grant.quota());
        let is_inbound = stream.grant.origin().side() == Side::Host;
        let watched = stream.kind.sockets().try_for_each(|(side, socket)| {
            cx.env
                .watch(socket, Owner::Stream(id, side), STREAM_INTEREST)
        });
        let (fate, must_send_syn) = match &stream.kind {
            Kind::Relay(relay) => {
                cx.env.count(Counter::TcpFlows, 1);
                (relay.fate(), is_inbound)
            }
            Kind::Splice(_) => {
                cx.env.count(Counter::SplicedFlows, 1);
                (Fate::Keep(None), false)
            }
            Kind::Undecided(_) | Kind::Away => (Fate::Keep(verdict_due), false),
        };
        if let Err(error) = watched {
            cx.env.note_no_socket(&error);
            self.close(id, CloseReason::Reset, cx);
            return None;
        }
        self.apply(id, fate);
        if must_send_syn {
            cx.link.greet_if_unknown(cx.env);
            self.wake(id, cx.env);
        }
        Some(id)
    }
}
