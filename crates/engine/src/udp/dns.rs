//! Queries to the DNS forwarding address, for whichever of the host's resolvers answers.

use std::io;
use std::time::Instant;

use passt_flow::FlowId;
use passt_inany::{Endpoint, PerFamily, Port};
use passt_linux::{Envelope, IcmpError, Received};
use passt_rules::{Direction, Protocol};
use passt_tap::{Bytes, Link};

use super::{Activity, Datagrams, Way};
use crate::FlowStatus;
use crate::counters::Counter;
use crate::flow::{Flow, Key, Kind};
use crate::icmp::Unreachable;
use crate::ports::{PortId, Role};
use crate::resolvers::PATIENCE;
use crate::state::State;

/// The response code of a server that will not serve us (RFC 1035).
const REFUSED: u8 = 5;

/// A query that has had no answer.
#[derive(Debug)]
struct Query {
    message: Box<[u8]>,
    /// The resolver that was asked last, how many have not been, and when the next is.
    resolver: usize,
    untried: usize,
    until: Instant,
}

impl Query {
    /// Whether `message` has this query's id.
    fn matches(&self, message: &[u8]) -> bool {
        self.message.get(..2) == message.get(..2)
    }
}

/// A flow's sockets so far, on ports of the kernel's random choice: for the network, and for loopback.
type Sockets = PerFamily<[Option<PortId>; 2]>;

fn slot(sockets: &mut Sockets, resolver: Endpoint) -> &mut Option<PortId> {
    &mut sockets[resolver.addr.family()][usize::from(resolver.addr.is_loopback())]
}

#[derive(Debug)]
pub(crate) struct DnsFlow {
    ports: Sockets,
    pending: Vec<Query>,
    /// The resolver that was last asked with none to follow it. Only its failure
    /// is passed on, and it is heard even if the host has since dropped it.
    last_resort: Option<Endpoint>,
    /// A resolver that was silent may only be slow, so others' failures are not final.
    may_hear_late: bool,
    activity: Activity,
}

impl DnsFlow {
    pub(crate) fn describe(&self, state: &State, status: &mut FlowStatus) {
        status.host_peer = state
            .resolver(state.preference.first(), status.guest_peer.port)
            .map(|target| target.to);
        let port = status
            .host_peer
            .and_then(|peer| *slot(&mut { self.ports }, peer));
        status.host = port
            .and_then(|port| state.ports.get(port))
            .map(|port| port.local);
        self.activity.describe(status);
    }
}

impl State {
    fn dns_flow(&mut self, id: FlowId) -> Option<(Key, &mut DnsFlow)> {
        match self.flows.get_mut(id)? {
            Flow {
                key,
                kind: Kind::Dns(flow),
                ..
            } => Some((*key, flow)),
            _ => None,
        }
    }

    pub(super) fn open_dns_flow(&mut self, key: &Key) -> Option<FlowId> {
        let flow = DnsFlow {
            ports: PerFamily::default(),
            pending: Vec::new(),
            last_resort: None,
            may_hear_late: false,
            activity: Activity::new(self.now),
        };
        let id = self.add_flow(*key, None, Direction::Outbound, Kind::Dns(flow))?;
        self.flows.wake_by(id, self.now + self.config.udp_timeout);
        Some(id)
    }

    pub(crate) fn release_dns_flow(&mut self, flow: &DnsFlow) {
        flow.ports
            .v4
            .into_iter()
            .chain(flow.ports.v6)
            .flatten()
            .for_each(|port| self.ports.close(port));
        self.kept_datagrams -= flow.pending.len();
    }

    pub(super) fn on_query(&mut self, id: FlowId, message: Bytes<'_>) {
        let (now, datagram) = (self.now, Datagrams::one(message));
        self.count_datagrams(Way::FromGuest, &datagram);
        let Some((_, flow)) = self.dns_flow(id) else {
            return;
        };
        flow.activity.record(Way::FromGuest, &datagram, now);
        for index in self.preference.rechecks(now) {
            // These have failed before, so another failure is no news.
            let _ = self.send_query(id, index, message);
        }
        self.ask(
            id,
            message,
            self.preference.first(),
            self.host.resolvers.len(),
        );
    }

    /// Sends to the first of `count` resolvers, from number `first` on, that does not fail at once.
    fn ask(&mut self, id: FlowId, message: Bytes<'_>, first: usize, count: usize) {
        let resolvers = self.host.resolvers.len();
        let count = count.min(resolvers);
        for step in 0..count {
            let index = (first + step) % resolvers;
            match self.send_query(id, index, message) {
                Ok(to) => return self.await_answer(id, message, (index, to), count - step - 1),
                Err(error) => self.note(
                    Counter::SendFailed,
                    format_args!("cannot ask resolver {index}: {error}"),
                ),
            }
        }
        self.give_up(id, message);
    }

    fn give_up(&mut self, id: FlowId, message: Bytes<'_>) {
        if let Some((key, _)) = self.dns_flow(id).filter(|(_, flow)| !flow.may_hear_late) {
            self.report_unreachable(&key, Unreachable::Port, message);
        }
    }

    fn send_query(&mut self, id: FlowId, index: usize, message: Bytes<'_>) -> io::Result<Endpoint> {
        let gone = || io::Error::from(io::ErrorKind::NotFound);
        let (key, mut ports) = self
            .dns_flow(id)
            .map(|(key, flow)| (key, flow.ports))
            .ok_or_else(gone)?;
        let target = self.resolver(index, key.local.port).ok_or_else(gone)?;
        let port = match *slot(&mut ports, target.to) {
            Some(port) => port,
            None => self.open_port(Protocol::Udp, &target, Port::ANY, Role::Dns(id))?,
        };
        *slot(&mut self.dns_flow(id).ok_or_else(gone)?.1.ports, target.to) = Some(port);
        let socket = &self.ports.get(port).ok_or_else(gone)?.socket;
        Datagrams::one(message).send(socket, Envelope::new(target.to, target.scope))?;
        Ok(target.to)
    }

    /// Keeps the query if another resolver could be asked.
    fn await_answer(
        &mut self,
        id: FlowId,
        message: Bytes<'_>,
        (resolver, asked): (usize, Endpoint),
        untried: usize,
    ) {
        let others = self.dns_flow(id).map(|(_, flow)| flow.pending.len());
        let kept = others
            .filter(|_| untried > 0)
            .and_then(|others| self.keep(message, others));
        let until = self.now + PATIENCE;
        match (self.dns_flow(id), kept) {
            (Some((_, flow)), Some(message)) => {
                flow.pending.push(Query {
                    message,
                    resolver,
                    untried,
                    until,
                });
                self.flows.wake_by(id, until);
            }
            (Some((_, flow)), None) => flow.last_resort = Some(asked),
            (None, _) => {}
        }
    }

    fn take_query(&mut self, id: FlowId, matches: impl Fn(&Query) -> bool) -> Option<Query> {
        let (_, flow) = self.dns_flow(id)?;
        let query = flow.pending.remove(flow.pending.iter().position(matches)?);
        self.kept_datagrams -= 1;
        Some(query)
    }

    /// Takes the queries that `has_failed` to the next resolver. Returns whether there were any.
    fn fail_over(&mut self, id: FlowId, has_failed: impl Fn(&Query) -> bool) -> bool {
        let failed: Vec<_> = std::iter::from_fn(|| self.take_query(id, &has_failed)).collect();
        for query in &failed {
            self.preference
                .on_failure(query.resolver, self.host.resolvers.len(), self.now);
            self.note(
                Counter::DnsFailovers,
                format_args!("no answer from resolver {}", query.resolver),
            );
            self.ask(
                id,
                Bytes::new(&[query.message[..].into()]),
                query.resolver + 1,
                query.untried,
            );
        }
        !failed.is_empty()
    }

    fn resolver_index(&self, sender: Endpoint, port: Port) -> Option<usize> {
        self.host
            .resolvers
            .iter()
            .position(|resolver| Endpoint::new(resolver.addr, port) == sender)
    }

    pub(super) fn on_answer(&mut self, id: FlowId, answers: &Received<'_>, link: &mut dyn Link) {
        let Some((key, flow)) = self.dns_flow(id) else {
            return;
        };
        let is_last_resort = flow.last_resort == Some(answers.from);
        let has_last_word = is_last_resort && !flow.may_hear_late;
        let index = self.resolver_index(answers.from, key.local.port);
        if index.is_none() && !is_last_resort {
            return self.note(
                Counter::NoFlow,
                format_args!("dropped an answer from {}: no resolver", answers.from),
            );
        }
        for answer in answers.payload.chunks(answers.segment.max(1)) {
            if answer.get(3).is_some_and(|flags| flags & 0xf == REFUSED) {
                let is_refused =
                    |query: &Query| Some(query.resolver) == index && query.matches(answer);
                if self.fail_over(id, is_refused) || !has_last_word {
                    continue;
                }
            } else if let Some(index) = index {
                self.preference.on_answer(index);
                self.take_query(id, |query| query.matches(answer));
            }
            let (spans, now) = ([answer.into()], self.now);
            let datagram = Datagrams::one(Bytes::new(&spans));
            if let Some((_, flow)) = self.dns_flow(id) {
                flow.activity.record(Way::ToGuest, &datagram, now);
                flow.may_hear_late = false;
            }
            self.count_datagrams(Way::ToGuest, &datagram);
            self.send_on_link(
                &key,
                self.guest.mac_of(key.local.addr),
                &datagram,
                Some(link),
            );
        }
    }

    pub(super) fn on_resolver_error(&mut self, id: FlowId, error: &IcmpError<'_>) {
        let Some((key, flow)) = self.dns_flow(id) else {
            return;
        };
        let is_last_resort = flow.last_resort == Some(error.about.from);
        let index = self.resolver_index(error.about.from, key.local.port);
        if !self.fail_over(id, |query| Some(query.resolver) == index) && is_last_resort {
            self.give_up(id, Bytes::new(&[error.about.payload.into()]));
        }
    }

    pub(crate) fn on_dns_timer(&mut self, id: FlowId) {
        let now = self.now;
        if let Some((_, flow)) = self.dns_flow(id) {
            flow.may_hear_late |= flow.pending.iter().any(|query| query.until <= now);
        }
        self.fail_over(id, |query| query.until <= now);
        if let Some(Flow {
            kind: Kind::Dns(flow),
            ..
        }) = self.flows.get(id)
        {
            let next_query = flow.pending.iter().map(|query| query.until).min();
            self.expire_at(
                id,
                next_query.unwrap_or(flow.activity.expiry(Protocol::Udp, &self.config)),
            );
        }
    }
}
