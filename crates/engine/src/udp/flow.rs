//! One UDP or ping flow: what passes between its two ends, and how long it lasts.

use std::io;
use std::time::{Duration, Instant};

use passt_inany::{Addr, Endpoint};
use passt_linux::IcmpError;
use passt_wire::{Bytes, Sink};

use super::activity::Activity;
use super::ends::{End, LinkEnd, SocketEnd};
use super::lookups::{Lookups, Screened};
use super::resolvers::Output;
use super::sockets::Sockets;
use crate::api::{CloseReason, FlowId, FlowStatus};
use crate::io::{Budget, Counter, EntryId, HeldDatagram, Key, PerSide, Side, SocketId};
use crate::link::icmp::{self, GuestError, Unreachable};
use crate::link::{DatagramBatch, Fragmentation, MAX_TRACED_HOPS, PROBE_TIMEOUT, Presence};
use crate::policy::{Context, Grant, Review, Sent, Topology};

/// How long a refusal may take, after which a flow keeps its IP version.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(1);
/// How long neighbours may answer what was sent to a group or a broadcast address. SSDP
/// lets them take five seconds.
const MULTIPOINT_ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
/// The most datagrams that are held for a flow whose destination is not settled.
const MAX_HELD: usize = 8;

/// What becomes of a flow after an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fate {
    Keep,
    Close(CloseReason),
    /// Its destination has refused it. The other IP version may be left to try.
    FallBack,
}

/// How a datagram for the guest differs from those of the flow that carries it.
#[derive(Clone, Copy, Debug)]
pub(super) enum Readdress {
    /// It is for this group or broadcast address.
    To(Addr),
    /// It is an answer from elsewhere.
    From(Endpoint),
}

/// The start of a flow that waits for a verdict, or may have chosen the wrong IP version.
#[derive(Debug)]
struct Unsettled {
    /// The client's first datagrams, to be sent once the destination is known.
    held: Vec<HeldDatagram>,
    until: Instant,
    /// When the guest should have shown that it has the address that they were sent to.
    probe_due: Option<Instant>,
}

impl Unsettled {
    fn hold(&mut self, batch: &DatagramBatch<'_>, budget: &Budget) {
        let payloads = batch
            .split()
            .take(MAX_HELD - self.held.len())
            .filter(|_| !budget.is_half_used());
        self.held
            .extend(payloads.filter_map(|payload| budget.hold(payload)));
    }
}

#[derive(Debug)]
pub(super) struct Flow {
    grant: Grant,
    ends: PerSide<End>,
    activity: Activity,
    unsettled: Option<Box<Unsettled>>,
    /// Present if the guest sends to port 53.
    lookups: Option<Box<Lookups>>,
    /// The guest has sent datagrams that its own kernel would have fragmented.
    allows_fragments: bool,
}

impl Flow {
    pub(super) fn new(grant: Grant, client: End, server: End, cx: &Context<'_>) -> Self {
        let (origin, now) = (grant.origin(), cx.env.now());
        let until = grant
            .verdict_due()
            .or(origin.optional_family().map(|_| now + REFUSAL_TIMEOUT));
        let is_in_doubt = matches!(&server, End::Link(end) if origin.doubts_address(end.key().guest.addr, cx.link));
        let probe_due = is_in_doubt.then_some(now + PROBE_TIMEOUT);
        Self {
            ends: PerSide::with(origin.side(), client, server),
            activity: Activity::new(now),
            allows_fragments: false,
            unsettled: until.map(|until| {
                Box::new(Unsettled {
                    held: Vec::new(),
                    until,
                    probe_due,
                })
            }),
            lookups: Lookups::for_grant(&grant, cx).map(Box::new),
            grant,
        }
    }

    pub(super) fn grant(&self) -> &Grant {
        &self.grant
    }

    /// The keys of the client's end and of the server's.
    pub(super) fn keys(&self) -> Option<(Key, Option<Key>)> {
        let client = self.grant.origin().side();
        Some((self.ends[client].key()?, self.ends[client.other()].key()))
    }

    /// The sockets that it has retained, each as often as it has.
    pub(super) fn sockets(&self) -> impl Iterator<Item = SocketId> {
        self.ends.host.sockets().chain(self.ends.guest.sockets())
    }

    /// Its ends, if it is between the link and one socket.
    pub(super) fn link_and_socket(&self) -> Option<(&LinkEnd, &SocketEnd)> {
        match (&self.ends.guest, &self.ends.host) {
            (End::Link(link), End::Socket(socket)) => Some((link, socket)),
            _ => None,
        }
    }

    /// Sends what came from one side to the other. Without `link`, frames wait in the outbox.
    #[inline]
    pub(super) fn relay(
        &mut self,
        id: EntryId,
        from: Side,
        batch: DatagramBatch<'_>,
        link: Option<&mut dyn Sink>,
        sockets: &mut Sockets,
        cx: &mut Context<'_>,
    ) {
        match &mut self.unsettled {
            Some(unsettled) if from == self.grant.origin().side() => {
                unsettled.hold(&batch, cx.env.budget());
                if self.grant.is_undecided() {
                    return;
                }
            }
            // A datagram from the server shows that it is there.
            Some(_) => self.unsettled = None,
            None => {}
        }
        if !self.admits(from, &batch, cx) {
            return;
        }
        self.activity.record(from, &batch, cx.env);
        match self
            .lookups
            .as_deref()
            .is_some_and(|lookups| lookups.reads(from, cx.gate))
        {
            true => self.relay_dns(id, from, batch, sockets, cx),
            false => self.send(id, from.other(), batch, link, sockets, cx),
        }
    }

    /// Whether the rate limit and the flow's quota have room for `batch`.
    #[inline]
    fn admits(&self, from: Side, batch: &DatagramBatch<'_>, cx: &mut Context<'_>) -> bool {
        let now = cx.env.now();
        if !cx
            .env
            .limits()
            .admit_datagrams(from, || batch.payload.len(), now)
        {
            cx.env.count(Counter::RateLimited, batch.count() as u64);
            return false;
        }
        let quota = self.grant.quota().filter(|_| from == Side::Guest);
        // An empty datagram can carry a signal too.
        let fits = quota.is_none_or(|quota| quota.take(batch.payload.len().max(1)));
        if !fits {
            cx.gate.on_quota_exceeded(&self.grant, cx.env);
        }
        fits
    }

    /// What goes on is the copy that was judged, because a guest can change its own memory.
    fn relay_dns(
        &mut self,
        id: EntryId,
        from: Side,
        batch: DatagramBatch<'_>,
        sockets: &mut Sockets,
        cx: &mut Context<'_>,
    ) {
        for datagram in batch.split() {
            let Some(lookups) = &mut self.lookups else {
                return;
            };
            match lookups.screen(from, datagram, &self.grant, cx) {
                Screened::Pass(message) => {
                    let spans = [message[..].into()];
                    let one = DatagramBatch {
                        marks: batch.marks,
                        ..DatagramBatch::one(Bytes::new(&spans))
                    };
                    self.send(id, from.other(), one, None, sockets, cx);
                }
                Screened::Reply(answer) => self.reply(id, &answer, sockets, cx),
                Screened::Drop => {}
            }
        }
    }

    #[inline]
    fn send(
        &mut self,
        id: EntryId,
        to: Side,
        mut batch: DatagramBatch<'_>,
        link: Option<&mut dyn Sink>,
        sockets: &mut Sockets,
        cx: &mut Context<'_>,
    ) {
        match &mut self.ends[to] {
            End::Link(end) => end.send(batch, link, cx.env),
            End::Socket(end) => {
                // The numbers of a connected socket's packets pass through zero now and then.
                self.allows_fragments |=
                    batch.marks.fragmentation == Fragmentation::AtSource && to == Side::Host;
                if self.allows_fragments
                    && batch.marks.fragmentation == Fragmentation::Never
                    && batch.marks.hop_limit > Some(MAX_TRACED_HOPS)
                {
                    batch.marks.fragmentation = Fragmentation::AtSource;
                }
                if let Err(error) = end.send(batch, sockets, cx) {
                    let end = *end;
                    self.on_send_failed(&end, &error, batch.payload.take(batch.segment), cx);
                }
            }
            End::Resolvers(resolvers) => {
                batch
                    .split()
                    .for_each(|query| resolvers.on_query(id, query, sockets, cx));
                self.poll_resolvers(id, sockets, cx);
            }
            End::None => {}
        }
    }

    #[cold]
    fn on_send_failed(
        &self,
        end: &SocketEnd,
        error: &io::Error,
        sent: Bytes<'_>,
        cx: &mut Context<'_>,
    ) {
        cx.env.note(
            Counter::SendFailed,
            format_args!("cannot send to {}: {error}", end.key().peer),
        );
        if let Some(why) = Unreachable::from_error(error) {
            self.ends.guest.report_unreachable(why, sent, cx);
        } else if let (End::Link(guest), Some(libc::EMSGSIZE)) =
            (&self.ends.guest, error.raw_os_error())
            && let Some(mtu) = end.path_mtu(cx).filter(|_| !end.is_multipoint())
        {
            cx.link.report_too_big(guest.key(), mtu, sent, cx.env);
        }
    }

    /// One of the resolvers that it may have asked has replied.
    pub(super) fn on_resolver_reply(
        &mut self,
        id: EntryId,
        sender: Endpoint,
        reply: &[u8],
        link: &mut dyn Sink,
        sockets: &mut Sockets,
        cx: &mut Context<'_>,
    ) {
        if let End::Resolvers(resolvers) = &mut self.ends.host
            && resolvers.on_reply(sender, reply, cx)
        {
            self.relay(
                id,
                Side::Host,
                DatagramBatch::one(Bytes::new(&[reply.into()])),
                Some(link),
                sockets,
                cx,
            );
        }
        self.poll_resolvers(id, sockets, cx);
    }

    /// Asks the resolvers whose turn has come, and passes on what that leads to.
    fn poll_resolvers(&mut self, id: EntryId, sockets: &mut Sockets, cx: &mut Context<'_>) {
        while let End::Resolvers(resolvers) = &mut self.ends.host
            && let Some(output) = resolvers.poll(id, sockets, cx)
        {
            match output {
                Output::Reply(reply) => self.relay(
                    id,
                    Side::Host,
                    DatagramBatch::one(Bytes::new(&reply.spans())),
                    None,
                    sockets,
                    cx,
                ),
                Output::Unreachable(query) => match self
                    .lookups
                    .as_mut()
                    .and_then(|lookups| lookups.answer_unreachable(&query, cx))
                {
                    Some(answer) => self.reply(id, &answer, sockets, cx),
                    None => self.ends.guest.report_unreachable(
                        Unreachable::Port,
                        Bytes::new(&[query[..].into()]),
                        cx,
                    ),
                },
            }
        }
    }

    /// Sends the guest an answer of our own.
    fn reply(&mut self, id: EntryId, answer: &[u8], sockets: &mut Sockets, cx: &mut Context<'_>) {
        let spans = [answer.into()];
        let answer = DatagramBatch::one(Bytes::new(&spans));
        self.activity.record(Side::Host, &answer, cx.env);
        self.send(id, Side::Guest, answer, None, sockets, cx);
    }

    /// Sends the guest a datagram over the link, with one address changed.
    /// Returns false if the flow is not on the link.
    pub(super) fn relay_readdressed(
        &mut self,
        readdress: Readdress,
        datagram: DatagramBatch<'_>,
        link: &mut dyn Sink,
        cx: &mut Context<'_>,
    ) -> bool {
        let Some((&guest, &host)) = self.link_and_socket() else {
            return false;
        };
        if !self.admits(Side::Host, &datagram, cx) {
            return true;
        }
        match host.is_multipoint() {
            // Answers must not prolong the time for answers.
            true => self.activity.count(Side::Host, &datagram, cx.env),
            false => self.activity.record(Side::Host, &datagram, cx.env),
        }
        let end = match readdress {
            Readdress::To(addr) => guest.for_many(addr),
            Readdress::From(peer) => guest.with_peer(peer, cx.link),
        };
        end.send(datagram, Some(link), cx.env);
        true
    }

    /// Whether a flow to a group or a broadcast address has sent so lately that answers are due.
    pub(super) fn awaits_answers(&self, now: Instant) -> bool {
        now < self.activity.last() + MULTIPOINT_ANSWER_TIMEOUT
    }

    /// One of the flow's sockets has had an ICMP error.
    pub(super) fn on_icmp_error(
        &mut self,
        id: EntryId,
        error: &IcmpError<'_>,
        sockets: &mut Sockets,
        cx: &mut Context<'_>,
    ) -> Fate {
        let topology = cx.gate.topology();
        match (&mut self.ends.host, &self.ends.guest) {
            (End::Resolvers(resolvers), _) => {
                resolvers.on_error(error.about.from, cx.env.now());
                self.poll_resolvers(id, sockets, cx);
            }
            // RFC 1122, section 3.2.2.
            (_, End::Link(end)) if topology.is_multipoint(end.key().peer.addr) => {}
            (_, End::Link(end)) => {
                let router =
                    Some(error.offender).filter(|offender| *offender != error.about.from.addr);
                let router = router.and_then(|router| topology.shown_as(router, cx.link));
                cx.link.relay_error(end.key(), error, router, cx.env);
            }
            _ if icmp::is_refusal(error.offender.family(), error.kind, error.code) => {
                return self.on_refused();
            }
            _ => {}
        }
        Fate::Keep
    }

    pub(super) fn on_guest_error(&mut self, error: GuestError) -> Fate {
        match (error, &mut self.ends.guest) {
            (GuestError::Refused, _) => return self.on_refused(),
            (GuestError::TooBig { mtu, .. }, End::Link(end)) => end.lower_mtu(mtu),
            (GuestError::TooBig { .. }, _) => {}
        }
        Fate::Keep
    }

    /// If both IP versions refuse, the flow ends, so that a server that starts late is found on either.
    fn on_refused(&self) -> Fate {
        match self.unsettled.is_some() && !self.grant.is_undecided() {
            true => Fate::FallBack,
            false => Fate::Keep,
        }
    }

    /// The grant, the client's end and what the client has sent, to start again.
    pub(super) fn into_start(self) -> (Grant, End, Vec<HeldDatagram>) {
        let (client, _) = self.ends.take(self.grant.origin().side());
        (
            self.grant,
            client,
            self.unsettled
                .map(|unsettled| unsettled.held)
                .unwrap_or_default(),
        )
    }

    pub(super) fn on_timer(
        &mut self,
        id: EntryId,
        sockets: &mut Sockets,
        cx: &mut Context<'_>,
    ) -> Fate {
        let now = cx.env.now();
        if let (Some(unsettled), End::Link(end)) = (&mut self.unsettled, &self.ends.guest)
            && unsettled.probe_due.take_if(|due| *due <= now).is_some()
            && cx.link.on_probe_timeout(end.key().guest.addr, cx.env) == Presence::Absent
        {
            return Fate::FallBack;
        }
        if self
            .unsettled
            .take_if(|unsettled| unsettled.until <= now)
            .is_some()
            && self.grant.is_undecided()
        {
            return Fate::Close(CloseReason::Denied);
        }
        while let Some(answer) = self
            .lookups
            .as_mut()
            .and_then(|lookups| lookups.overdue_answer(cx))
        {
            self.reply(id, &answer, sockets, cx);
        }
        self.poll_resolvers(id, sockets, cx);
        match self.deadline(cx.gate.topology()) <= now {
            true => Fate::Close(CloseReason::Expired),
            false => Fate::Keep,
        }
    }

    #[inline]
    pub(super) fn deadline(&self, topology: &Topology) -> Instant {
        let failover = match &self.ends.host {
            End::Resolvers(resolvers) => resolvers.deadline(),
            _ => None,
        };
        if let Some(deadline) = failover
            .into_iter()
            .chain(self.lookups.as_deref().and_then(Lookups::deadline))
            .min()
        {
            return deadline;
        }
        let is_dns = self.lookups.as_deref().is_some_and(Lookups::is_all_dns);
        let expiry = self
            .activity
            .expiry(self.grant.origin().protocol(), is_dns, topology);
        match &self.unsettled {
            Some(unsettled) if self.grant.is_undecided() => unsettled.until,
            Some(unsettled) => unsettled.probe_due.unwrap_or(unsettled.until).min(expiry),
            None => expiry,
        }
    }

    /// What new rules mean for it.
    pub(super) fn review(&mut self, cx: &mut Context<'_>) -> Review {
        let is_multipoint = cx
            .gate
            .topology()
            .is_multipoint(self.grant.origin().asked().addr);
        match cx.gate.review(&mut self.grant, Sent::Nothing, cx.env) {
            // It was judged for the host or for its sender too. The next datagram opens it again.
            Review::Keep if is_multipoint && !self.grant.is_undecided() => {
                Review::Close(CloseReason::Ended)
            }
            review => review,
        }
    }

    pub(super) fn status(&self, id: EntryId, sockets: &Sockets, now: Instant) -> FlowStatus {
        let mut status = self.grant.status(FlowId::datagrams(id), now);
        if self.grant.is_undecided() {
            return status;
        }
        if let Some(endpoints) = self.ends.guest.endpoints(sockets) {
            (status.guest, status.guest_peer) = endpoints;
        }
        (status.host_peer, status.host) = self.ends.host.endpoints(sockets).unzip();
        status.spliced = matches!(self.ends.guest, End::Socket(_));
        self.activity.describe(&mut status);
        status
    }
}
