//! The end of a flow whose queries go to whichever of the host's resolvers answers.

use std::io;
use std::time::Instant;

use passt_fence::dns::{Failover, Handling, Reply, Step, Transport};
use passt_inany::{Endpoint, Port};
use passt_linux::Envelope;
use passt_rules::{Protocol, Resolver};
use passt_wire::Bytes;

use super::sockets::{Role, Sockets};
use crate::io::{Counter, EntryId, HeldDatagram, SocketId};
use crate::link::DatagramBatch;
use crate::policy::{Context, Refusal, Target};

/// The most queries of one flow that are followed. Further ones go to one resolver only.
const MAX_QUERIES: usize = 64;
/// The most resolvers that one flow hears, as the host's change.
const MAX_RESOLVERS: usize = 32;

/// What the guest is to be told.
pub(super) enum Output {
    /// The best reply that a query will get.
    Reply(HeldDatagram),
    /// No resolver can be reached for this query.
    Unreachable(Vec<u8>),
}

/// A query that a resolver may still reply to.
#[derive(Debug)]
struct Query {
    message: HeldDatagram,
    failover: Failover<Resolver>,
    /// The best reply so far, while a better one may come.
    best: Option<HeldDatagram>,
    was_sent: bool,
    deadline: Instant,
}

#[derive(Debug)]
pub(super) struct Resolvers {
    asked: Asked,
    queries: Vec<Query>,
}

impl From<Port> for Resolvers {
    fn from(port: Port) -> Self {
        Self {
            asked: Asked {
                port,
                resolvers: Vec::new(),
            },
            queries: Vec::new(),
        }
    }
}

impl Resolvers {
    /// Each has been retained once for each time that it appears.
    pub(super) fn sockets(&self) -> impl Iterator<Item = SocketId> {
        self.asked.resolvers.iter().map(|(_, socket)| *socket)
    }

    /// The resolver that was asked last, and our socket for it.
    pub(super) fn endpoints(&self, sockets: &Sockets) -> Option<(Endpoint, Endpoint)> {
        let (resolver, socket) = self.asked.resolvers.last()?;
        Some((
            Endpoint::new(resolver.addr, self.asked.port),
            sockets.get(*socket)?.local(),
        ))
    }

    /// When [`Self::poll`] next has work, if a query is open.
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.queries.iter().map(|query| query.deadline).min()
    }

    /// Takes a query of flow `id`. [`Self::poll`] sends it.
    pub(super) fn on_query(
        &mut self,
        id: EntryId,
        message: Bytes<'_>,
        sockets: &mut Sockets,
        cx: &mut Context<'_>,
    ) {
        let now = cx.env.now();
        let mut failover = Failover::new(cx.gate.resolver_health(), Transport::Udp, now);
        let Some(message) = cx
            .env
            .budget()
            .hold(message)
            .filter(|_| self.queries.len() < MAX_QUERIES)
        else {
            if let Step::Ask(resolver) = failover.step(cx.gate.resolver_health(), now) {
                // The failure is counted, and the client will ask again.
                let _ = self.asked.send(id, resolver, message, sockets, cx);
            }
            return;
        };
        // The client has asked again.
        self.queries
            .retain(|query| query.message.bytes() != message.bytes());
        self.queries.push(Query {
            message,
            failover,
            best: None,
            was_sent: false,
            deadline: now,
        });
    }

    /// Returns whether the guest is to have `reply` now.
    pub(super) fn on_reply(
        &mut self,
        sender: Endpoint,
        reply: &[u8],
        cx: &mut Context<'_>,
    ) -> bool {
        let Some(resolver) = self.asked.resolver_at(sender) else {
            cx.env.note(
                Counter::NoFlow,
                format_args!("dropped an answer from {sender}: no resolver"),
            );
            return false;
        };
        let has_its_id = |query: &&mut Query| query.message.bytes().get(..2) == reply.get(..2);
        let Some(query) = self.queries.iter_mut().rfind(has_its_id) else {
            // It is very late, or its query was not followed.
            cx.gate.resolver_health().on_reply(resolver);
            return true;
        };
        query.deadline = cx.env.now();
        match query
            .failover
            .on_reply(cx.gate.resolver_health(), resolver, Reply::of(reply))
        {
            Handling::Deliver => true,
            Handling::Discard => false,
            Handling::Hold => {
                query.best = cx.env.budget().hold(Bytes::new(&[reply.into()]));
                query.best.is_none()
            }
        }
    }

    /// What was sent to `server` has met an ICMP error.
    pub(super) fn on_error(&mut self, server: Endpoint, now: Instant) {
        let Some(resolver) = self.asked.resolver_at(server) else {
            return;
        };
        for query in &mut self.queries {
            query.failover.on_error(resolver);
            query.deadline = now;
        }
    }

    /// Does what is due for each query, and forgets those that are over. Call it until it returns `None`.
    pub(super) fn poll(
        &mut self,
        id: EntryId,
        sockets: &mut Sockets,
        cx: &mut Context<'_>,
    ) -> Option<Output> {
        let now = cx.env.now();
        while let Some(place) = self.queries.iter().position(|query| query.deadline <= now) {
            let query = &mut self.queries[place];
            match query.failover.step(cx.gate.resolver_health(), now) {
                Step::Ask(resolver) => {
                    if std::mem::replace(&mut query.was_sent, true) {
                        cx.env.note(
                            Counter::DnsFailovers,
                            format_args!("asking {} as well", resolver.addr),
                        );
                    }
                    if self
                        .asked
                        .send(
                            id,
                            resolver,
                            Bytes::new(&query.message.spans()),
                            sockets,
                            cx,
                        )
                        .is_err()
                    {
                        query.failover.on_error(resolver);
                    }
                }
                Step::DeliverHeld => {
                    if let Some(reply) = query.best.take() {
                        return Some(Output::Reply(reply));
                    }
                }
                Step::Unreachable => {
                    return Some(Output::Unreachable(query.message.bytes().to_vec()));
                }
                Step::Wait(deadline) if deadline > now => query.deadline = deadline,
                Step::Wait(_) | Step::Done => drop(self.queries.remove(place)),
            }
        }
        None
    }
}

/// The resolvers that a flow has asked, the latest last, and through which socket.
///
/// Sockets are on ports of the kernel's random choice: for each IP version, one for the
/// network and one for loopback.
#[derive(Debug)]
struct Asked {
    port: Port,
    resolvers: Vec<(Resolver, SocketId)>,
}

impl Asked {
    fn resolver_at(&self, sender: Endpoint) -> Option<Resolver> {
        let mut asked = self.resolvers.iter().map(|(resolver, _)| *resolver);
        asked.find(|resolver| Endpoint::new(resolver.addr, self.port) == sender)
    }

    fn send(
        &mut self,
        id: EntryId,
        resolver: Resolver,
        message: Bytes<'_>,
        sockets: &mut Sockets,
        cx: &mut Context<'_>,
    ) -> io::Result<()> {
        let target = cx.gate.topology().resolver_target(resolver, self.port);
        let socket = self.socket_for(id, resolver, &target, sockets, cx);
        let socket = socket.inspect_err(|error| _ = Refusal::of_error(target.to, error, cx.env))?;
        let shared = sockets.get_mut(socket).ok_or(io::ErrorKind::NotConnected)?;
        let sent = shared.send(
            socket,
            Envelope::new(target.to, target.scope),
            DatagramBatch::one(message),
            cx.env,
        );
        sent.inspect_err(|error| {
            cx.env.note(
                Counter::SendFailed,
                format_args!("cannot ask {}: {error}", target.to),
            )
        })
    }

    fn socket_for(
        &mut self,
        id: EntryId,
        resolver: Resolver,
        target: &Target,
        sockets: &mut Sockets,
        cx: &mut Context<'_>,
    ) -> io::Result<SocketId> {
        if let Some(place) = self
            .resolvers
            .iter()
            .position(|(known, _)| *known == resolver)
        {
            let entry = self.resolvers.remove(place);
            self.resolvers.push(entry);
            return Ok(entry.1);
        }
        let reach = |resolver: &Resolver| (resolver.addr.family(), resolver.addr.is_loopback());
        let socket = match self
            .resolvers
            .iter()
            .find(|(known, _)| reach(known) == reach(&resolver))
        {
            Some((_, socket)) => *socket,
            None => sockets.open(Protocol::Udp, target, Port::ANY, Role::Resolvers(id), cx)?,
        };
        sockets.retain(socket);
        self.resolvers.push((resolver, socket));
        if self.resolvers.len() > MAX_RESOLVERS {
            sockets.release(self.resolvers.remove(0).1);
        }
        Ok(socket)
    }
}
