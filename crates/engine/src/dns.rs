//! Queries over UDP to the DNS forwarding address, for whichever of the host's resolvers answers.

use std::io;
use std::time::Instant;

use passt_fence::dns::{Failover, Handling, Reply, Step, Transport};
use passt_flow::FlowId;
use passt_inany::{Endpoint, Port};
use passt_linux::{Envelope, IcmpError};
use passt_rules::{Protocol, Resolver};
use passt_wire::{Bytes, Sink};

use crate::activity::{AFTER_LAST_ANSWER, Activity};
use crate::context::Fate;
use crate::counters::Counter;
use crate::datagrams::Datagrams;
use crate::dial::Dialer;
use crate::icmp::{self, Unreachable};
use crate::kept::Kept;
use crate::key::SocketId;
use crate::leg::LinkLeg;
use crate::plan::Target;
use crate::shared::{Role, SharedSockets};
use crate::side::Side;
use crate::status::{CloseReason, FlowStatus};
use crate::view::View;

/// The most queries of one flow that are followed. Further ones go to one resolver only.
const MAX_QUERIES: usize = 64;
/// The most resolvers that one flow hears, as the host's change.
const MAX_RESOLVERS: usize = 32;

/// A query that a resolver may still reply to.
#[derive(Debug)]
struct Query {
    message: Kept,
    failover: Failover<Resolver>,
    /// The best reply so far, while a better one may come.
    held: Option<Kept>,
    is_asked: bool,
    deadline: Instant,
}

impl Query {
    /// Whether `message` has this query's id.
    fn matches(&self, message: &[u8]) -> bool {
        self.message.bytes().get(..2) == message.get(..2)
    }
}

/// The resolvers that a flow has asked, the latest last, and through which socket.
///
/// Sockets are on ports of the kernel's random choice: for each IP version, one for the
/// network and one for loopback.
#[derive(Debug, Default)]
struct Asked(Vec<(Resolver, SocketId)>);

impl Asked {
    fn socket_for(
        &mut self,
        id: FlowId,
        resolver: Resolver,
        target: &Target,
        io: &mut Dialer<'_>,
    ) -> io::Result<SocketId> {
        if let Some(place) = self.0.iter().position(|(known, _)| *known == resolver) {
            let entry = self.0.remove(place);
            self.0.push(entry);
            return Ok(entry.1);
        }
        let reach = |resolver: &Resolver| (resolver.addr.family(), resolver.addr.is_loopback());
        let socket = match self
            .0
            .iter()
            .find(|(known, _)| reach(known) == reach(&resolver))
        {
            Some((_, socket)) => *socket,
            None => io.open_datagram_socket(Protocol::Udp, target, Port::ANY, Role::Dns(id))?,
        };
        io.sockets.retain(socket);
        self.0.push((resolver, socket));
        if self.0.len() > MAX_RESOLVERS {
            io.sockets.release(self.0.remove(0).1);
        }
        Ok(socket)
    }

    fn send(
        &mut self,
        id: FlowId,
        resolver: Resolver,
        port: Port,
        message: Bytes<'_>,
        io: &mut Dialer<'_>,
    ) -> io::Result<()> {
        let target = io.resolver_target(resolver, port);
        let socket = self
            .socket_for(id, resolver, &target, io)
            .inspect_err(|error| {
                io.note_failure(Protocol::Udp, target.to, error);
            })?;
        let shared = io
            .sockets
            .get_mut(socket)
            .ok_or(io::ErrorKind::NotConnected)?;
        let envelope = Envelope::new(target.to, target.scope);
        let sent = shared.send(socket, envelope, Datagrams::one(message), io.context);
        sent.inspect_err(|error| {
            io.context.note(
                Counter::SendFailed,
                format_args!("cannot ask {}: {error}", target.to),
            )
        })
    }
}

#[derive(Debug)]
pub(crate) struct DnsFlow {
    pub(crate) leg: LinkLeg,
    asked: Asked,
    queries: Vec<Query>,
    pub(crate) activity: Activity,
}

impl DnsFlow {
    pub(crate) fn new(leg: LinkLeg, now: Instant) -> Self {
        Self {
            leg,
            asked: Asked::default(),
            queries: Vec::new(),
            activity: Activity::new(now),
        }
    }

    /// Each has been retained once for each time that it appears.
    pub(crate) fn sockets(&self) -> impl Iterator<Item = SocketId> {
        self.asked.0.iter().map(|(_, socket)| *socket)
    }

    pub(crate) fn on_query(&mut self, id: FlowId, message: Bytes<'_>, io: &mut Dialer<'_>) {
        let now = io.context.now;
        self.activity
            .record(Side::Guest, &Datagrams::one(message), io.context);
        let mut failover = Failover::new(io.resolvers, Transport::Udp, now);
        let Some(message) = io
            .context
            .budget
            .keep(message)
            .filter(|_| self.queries.len() < MAX_QUERIES)
        else {
            if let Step::Ask(resolver) = failover.step(io.resolvers, now) {
                // The failure is counted, and the client will ask again.
                let _ = self
                    .asked
                    .send(id, resolver, self.leg.key.peer.port, message, io);
            }
            return;
        };
        // The client has asked again.
        self.queries
            .retain(|query| query.message.bytes() != message.bytes());
        self.queries.push(Query {
            message,
            failover,
            held: None,
            is_asked: false,
            deadline: now,
        });
        self.advance(id, io);
    }

    /// Without `link`, the reply waits in the outbox.
    pub(crate) fn deliver(
        &mut self,
        reply: Datagrams<'_>,
        link: Option<&mut dyn Sink>,
        io: &mut Dialer<'_>,
    ) {
        self.activity.record(Side::Host, &reply, io.context);
        self.leg.send(reply, link, io.context);
    }

    /// The resolver that `sender` is, if the flow has asked it.
    fn resolver_at(&self, sender: Endpoint) -> Option<Resolver> {
        let mut asked = self.asked.0.iter().map(|(resolver, _)| *resolver);
        asked.find(|resolver| Endpoint::new(resolver.addr, self.leg.key.peer.port) == sender)
    }

    pub(crate) fn on_reply(
        &mut self,
        id: FlowId,
        sender: Endpoint,
        reply: &[u8],
        link: &mut dyn Sink,
        io: &mut Dialer<'_>,
    ) {
        let Some(resolver) = self.resolver_at(sender) else {
            return io.context.note(
                Counter::NoFlow,
                format_args!("dropped an answer from {sender}: no resolver"),
            );
        };
        if io.view.follows_lookups() {
            io.fence.learn(reply, io.context.now);
        }
        let spans = [reply.into()];
        let is_due = match self.queries.iter_mut().rfind(|query| query.matches(reply)) {
            Some(query) => {
                query.deadline = io.context.now;
                match query
                    .failover
                    .on_reply(io.resolvers, resolver, Reply::of(reply))
                {
                    Handling::Deliver => true,
                    Handling::Discard => false,
                    Handling::Hold => {
                        query.held = io.context.budget.keep(Bytes::new(&spans));
                        query.held.is_none()
                    }
                }
            }
            // It is very late, or its query was not followed.
            None => {
                io.resolvers.on_reply(resolver);
                true
            }
        };
        if is_due {
            self.deliver(Datagrams::one(Bytes::new(&spans)), Some(link), io);
        }
        self.advance(id, io);
    }

    pub(crate) fn on_icmp_error(&mut self, id: FlowId, error: &IcmpError<'_>, io: &mut Dialer<'_>) {
        let Some(resolver) = self.resolver_at(error.about.from) else {
            return;
        };
        for query in &mut self.queries {
            query.failover.on_error(resolver);
            query.deadline = io.context.now;
        }
        self.advance(id, io);
    }

    pub(crate) fn on_timer(&mut self, id: FlowId, io: &mut Dialer<'_>) -> Fate {
        self.advance(id, io);
        match self.deadline(io.view) {
            deadline if deadline <= io.context.now => Fate::Close(CloseReason::Expired),
            deadline => Fate::Keep(Some(deadline)),
        }
    }

    pub(crate) fn deadline(&self, view: &View) -> Instant {
        let next_query = self.queries.iter().map(|query| query.deadline).min();
        next_query.unwrap_or_else(|| match self.activity.is_all_answered() {
            true => self.activity.last + AFTER_LAST_ANSWER,
            false => self.activity.last + view.config.udp_timeout,
        })
    }

    /// Does what is due for each query, and forgets those that are over.
    fn advance(&mut self, id: FlowId, io: &mut Dialer<'_>) {
        let mut queries = std::mem::take(&mut self.queries);
        queries.retain_mut(|query| query.deadline > io.context.now || self.pursue(id, query, io));
        self.queries = queries;
    }

    /// Returns whether the query goes on.
    fn pursue(&mut self, id: FlowId, query: &mut Query, io: &mut Dialer<'_>) -> bool {
        let (key, spans) = (self.leg.key, query.message.spans());
        loop {
            match query.failover.step(io.resolvers, io.context.now) {
                Step::Ask(resolver) => {
                    if std::mem::replace(&mut query.is_asked, true) {
                        io.context.note(
                            Counter::DnsFailovers,
                            format_args!("asking {} as well", resolver.addr),
                        );
                    }
                    if self
                        .asked
                        .send(id, resolver, key.peer.port, Bytes::new(&spans), io)
                        .is_err()
                    {
                        query.failover.on_error(resolver);
                    }
                }
                Step::DeliverHeld => {
                    if let Some(reply) = query.held.take() {
                        self.deliver(Datagrams::one(Bytes::new(&reply.spans())), None, io);
                    }
                }
                Step::Unreachable => icmp::report_unreachable(
                    &key,
                    Unreachable::Port,
                    Bytes::new(&spans),
                    io.view,
                    io.context,
                ),
                Step::Wait(deadline) => {
                    query.deadline = deadline;
                    return true;
                }
                Step::Done => return false,
            }
        }
    }

    pub(crate) fn describe(&self, sockets: &SharedSockets, status: &mut FlowStatus) {
        if let Some((resolver, socket)) = self.asked.0.last() {
            status.host = sockets.get(*socket).map(|shared| shared.local);
            status.host_peer = Some(Endpoint::new(resolver.addr, self.leg.key.peer.port));
        }
        self.activity.describe(status);
    }
}
