//! Reading datagram sockets, and finding the flow for what they hold.

use arrayvec::ArrayVec;
use passt_inany::{Endpoint, Port};
use passt_linux::{Inbox, Received};
use passt_rules::Protocol;
use passt_wire::{Bytes, Sink, Span};

use super::Datagrams;
use super::ends::{End, SocketEnd};
use super::flow::Fate;
use super::sockets::Role;
use crate::io::{Counter, EntryId, Key, Next, Side, SocketId, SocketKey, Task};
use crate::link::{Coalescer, DatagramBatch, Marks, icmp};
use crate::policy::{Arrival, Context, Origin, is_discovery_port};

/// The most errors read in a turn.
const ERROR_BATCH: usize = 32;

impl Datagrams {
    /// Gives a socket its turn.
    pub(crate) fn serve(
        &mut self,
        id: SocketId,
        link: &mut dyn Sink,
        cx: &mut Context<'_>,
    ) -> Next {
        // What the link has no room for is better left in the socket.
        let next = match cx.env.outbox().drain_into(link) {
            Ok(()) if self.read_errors(id, cx) | self.read(id, link, cx) => Next::Turn,
            Ok(()) => Next::Event,
            Err(_) => Next::LinkRoom,
        };
        let Some(shared) = self.sockets.get_mut(id) else {
            return Next::Event;
        };
        cx.env
            .schedule()
            .requeue(Task::Datagrams(id), shared.queued(), next);
        next
    }

    /// Returns whether there may be more.
    fn read(&mut self, id: SocketId, link: &mut dyn Sink, cx: &mut Context<'_>) -> bool {
        let Some(shared) = self.sockets.get(id) else {
            return false;
        };
        let mut inbox = self.inbox.take().unwrap_or_default();
        let mut messages = ArrayVec::<_, { Inbox::CAPACITY }>::new();
        let has_more = shared.receive(&mut inbox, &mut messages);
        let side = shared.side();
        match (shared.role(), shared.protocol()) {
            (&Role::Resolvers(flow), _) => self.on_resolver_replies(flow, &messages, link, cx),
            (_, Protocol::Icmp) => messages
                .iter()
                .for_each(|message| self.on_echo_reply(id, message, link, cx)),
            _ => {
                let senders = messages.chunk_by(|a, b| (a.from, a.to) == (b.from, b.to));
                senders.for_each(|messages| self.on_udp(id, side, messages, link, cx));
            }
        }
        drop(messages);
        self.inbox = Some(inbox);
        has_more
    }

    /// Relays `messages`, which have one sender and one destination.
    #[inline]
    fn on_udp(
        &mut self,
        id: SocketId,
        side: Side,
        messages: &[Received<'_>],
        link: &mut dyn Sink,
        cx: &mut Context<'_>,
    ) {
        let first = &messages[0];
        if let Some(to) = first
            .to
            .filter(|to| first.is_broadcast || to.is_multicast())
        {
            return messages
                .iter()
                .for_each(|message| self.on_multipoint(id, message, to, link, cx));
        }
        if !is_discovery_port(first.from.port) {
            return self.on_unicast(id, side, messages, link, cx);
        }
        for message in messages {
            if !self.is_unicast_echo(message, cx) {
                self.on_unicast(id, side, std::slice::from_ref(message), link, cx);
            }
        }
    }

    #[inline]
    fn on_unicast(
        &mut self,
        id: SocketId,
        side: Side,
        messages: &[Received<'_>],
        link: &mut dyn Sink,
        cx: &mut Context<'_>,
    ) {
        let Some(flow) = self
            .flow_for(id, &messages[0], cx)
            .or_else(|| self.on_unknown_sender(id, messages, link, cx))
        else {
            return;
        };
        let mut send = |joined: DatagramBatch<'_>| self.relay(flow, side, joined, Some(link), cx);
        let mut coalescer = Coalescer::new();
        for message in messages {
            let marks = Marks::with_class(message.traffic_class);
            for payload in split(message) {
                coalescer.add([Span::from(payload)].into_iter(), marks, &mut send);
            }
        }
        coalescer.finish(send);
    }

    fn on_resolver_replies(
        &mut self,
        id: EntryId,
        messages: &[Received<'_>],
        link: &mut dyn Sink,
        cx: &mut Context<'_>,
    ) {
        self.handle(id, cx, |flow, sockets, cx| {
            for message in messages {
                split(message).for_each(|reply| {
                    flow.on_resolver_reply(id, message.from, reply, link, sockets, cx)
                });
            }
            Fate::Keep
        });
    }

    fn on_echo_reply(
        &mut self,
        id: SocketId,
        message: &Received<'_>,
        link: &mut dyn Sink,
        cx: &mut Context<'_>,
    ) {
        let is_reply = message.payload.len() >= icmp::HEADER
            && message.payload[0] == icmp::echo_types(message.from.addr.family()).1;
        let Some(flow) = self.flow_for(id, message, cx).filter(|_| is_reply) else {
            return cx.env.count(Counter::NoFlow, 1);
        };
        let spans = [message.payload.into()];
        self.relay(
            flow,
            Side::Host,
            DatagramBatch::one(Bytes::new(&spans)),
            Some(link),
            cx,
        );
    }

    /// The flow that a client opened at this address, or else one that we opened.
    #[inline]
    fn flow_for(
        &mut self,
        id: SocketId,
        message: &Received<'_>,
        cx: &Context<'_>,
    ) -> Option<EntryId> {
        let shared = self.sockets.get_mut(id)?;
        let mut ours = SocketKey {
            socket: id,
            local: shared.local(),
            peer: message.from,
        };
        if shared.protocol() == Protocol::Icmp {
            ours.peer.port = Port::ANY;
        }
        let theirs = message.to.map(|to| SocketKey {
            local: Endpoint::new(to, ours.local.port),
            ..ours
        });
        let find = |key| self.flows.find(&Key::Socket(key));
        let flow = theirs.and_then(find).or_else(|| find(ours))?;
        shared.note_active(cx.env.now());
        Some(flow)
    }

    /// Datagrams of no flow open one if they came to a listener. Elsewhere they may be answers.
    fn on_unknown_sender(
        &mut self,
        id: SocketId,
        messages: &[Received<'_>],
        link: &mut dyn Sink,
        cx: &mut Context<'_>,
    ) -> Option<EntryId> {
        let (shared, first) = (self.sockets.get(id)?, &messages[0]);
        let (Some(rule), Some(to), Port(1..)) = (shared.rule(), first.to, first.from.port) else {
            for message in messages {
                split(message)
                    .for_each(|payload| self.on_unsolicited(id, message, payload, link, cx));
            }
            return None;
        };
        let key = SocketKey {
            socket: id,
            local: Endpoint::new(to, shared.local().port),
            peer: first.from,
        };
        let arrival = Arrival::new(rule, shared.side(), key.peer, key.local);
        self.open_forwarded(arrival, SocketEnd::new(key, Some(to), first.scope), cx)
    }

    pub(super) fn open_forwarded(
        &mut self,
        arrival: Arrival,
        client: SocketEnd,
        cx: &mut Context<'_>,
    ) -> Option<EntryId> {
        self.open(
            Origin::Listener(arrival),
            End::Socket(client),
            Bytes::default(),
            cx,
        )
    }

    /// Returns whether there may be more.
    fn read_errors(&mut self, id: SocketId, cx: &mut Context<'_>) -> bool {
        for _ in 0..ERROR_BATCH {
            let Some(shared) = self
                .sockets
                .get_mut(id)
                .filter(|shared| shared.has_errors())
            else {
                return false;
            };
            let mut quote = [0; icmp::MAX_QUOTE];
            let Some(error) = shared.receive_error(&mut quote) else {
                continue;
            };
            let flow = match *shared.role() {
                Role::Resolvers(flow) => Some(flow),
                _ => self.flow_for(id, &error.about, cx),
            };
            if let Some(id) = flow {
                self.handle(id, cx, |flow, sockets, cx| {
                    flow.on_icmp_error(id, &error, sockets, cx)
                });
            }
        }
        true
    }
}

/// The datagrams of `message`, which the kernel may have joined.
#[inline]
pub(super) fn split<'a>(message: &Received<'a>) -> impl Iterator<Item = &'a [u8]> + use<'a> {
    let empty = message.payload.is_empty().then_some(message.payload);
    message.payload.chunks(message.segment.max(1)).chain(empty)
}
