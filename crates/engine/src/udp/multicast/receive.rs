//! Datagrams that are not simply between the two ends of a flow: those to a group or a
//! broadcast address, and answers from elsewhere than was asked.
//!
//! Each still travels on a flow that was allowed, with one address changed on the link.

use std::net::Ipv4Addr;

use passt_inany::{Addr, Endpoint, Port};
use passt_linux::Received;
use passt_rules::{Forward, Protocol};
use passt_wire::{Bytes, Sink, Span};

use crate::io::{Counter, EntryId, Key, LinkKey, Side, SocketId, SocketKey};
use crate::link::{DatagramBatch, Marks};
use crate::policy::{Arrival, Context};
use crate::udp::Datagrams;
use crate::udp::ends::SocketEnd;
use crate::udp::flow::{Flow, Readdress};
use crate::udp::receive::split;

/// The guest takes its lease from us, so the LAN's offers to these ports stay out.
const DHCP_CLIENT_PORTS: [Port; 2] = [Port(68), Port(546)];

impl Datagrams {
    /// `message` was sent to `to`, which is a group or a broadcast address.
    pub(in crate::udp) fn on_multipoint(
        &mut self,
        id: SocketId,
        message: &Received<'_>,
        to: Addr,
        link: &mut dyn Sink,
        cx: &mut Context<'_>,
    ) {
        let Some(shared) = self
            .sockets
            .get(id)
            .filter(|shared| shared.side() == Side::Host)
        else {
            return;
        };
        let (to, is_listener) = (
            Endpoint::new(to, shared.local().port),
            shared.rule().is_some(),
        );
        let is_wanted = match shared.rule() {
            Some(rule) => self.guest_wants(message, to, rule, cx),
            // Some devices answer a search by broadcast.
            None => message.is_broadcast,
        };
        if !is_wanted {
            return cx.env.count(Counter::NoFlow, 1);
        }
        for payload in split(message).filter(|_| message.from.port != Port::ANY) {
            if self.is_echo(message.from, to, payload, cx) {
                continue;
            }
            if !is_listener {
                self.on_unsolicited(id, message, payload, link, cx);
            } else if let Some((flow, readdress)) = self.flow_for_multipoint(id, message, to, cx) {
                self.relay_as(flow, readdress, message, payload, link, cx);
            }
        }
    }

    fn guest_wants(
        &self,
        message: &Received<'_>,
        to: Endpoint,
        rule: &Forward,
        cx: &Context<'_>,
    ) -> bool {
        // The host may be in the group on several interfaces, and so get several copies.
        let template = cx.gate.topology().host().interface_index[to.addr.family()];
        let is_from_our_link =
            rule.interface.is_some() || [0, message.interface].contains(&template);
        let is_member = || rule.target.is_some() || self.groups.wants(to.addr, message.from.addr);
        (message.is_broadcast || (is_from_our_link && is_member()))
            && !DHCP_CLIENT_PORTS.contains(&rule.map(to.port))
            && cx.gate.allows_udp(to)
            // Nobody has addressed the guest, so this must not open a way that the rules deny.
            && cx.gate.allows_udp(message.from)
    }

    fn is_echo(&mut self, from: Endpoint, to: Endpoint, payload: &[u8], cx: &Context<'_>) -> bool {
        let host = cx.gate.topology().host();
        (host.owns(from.addr) || !host.is_known())
            && self
                .sockets
                .echoes()
                .take(from.port, to, payload, cx.env.now())
    }

    /// What we send to the host's responder may come to our own socket on that port instead.
    pub(in crate::udp) fn is_unicast_echo(
        &mut self,
        message: &Received<'_>,
        cx: &Context<'_>,
    ) -> bool {
        let Some(to) = message
            .to
            .map(|addr| Endpoint::new(addr, message.from.port))
        else {
            return false;
        };
        split(message)
            .filter(|payload| self.is_echo(message.from, to, payload, cx))
            .count()
            > 0
    }

    /// The flow on which the guest would answer the sender, which is opened if need be.
    fn flow_for_multipoint(
        &mut self,
        id: SocketId,
        message: &Received<'_>,
        to: Endpoint,
        cx: &mut Context<'_>,
    ) -> Option<(EntryId, Option<Readdress>)> {
        let (shared, topology) = (self.sockets.get(id)?, cx.gate.topology());
        let arrival = Arrival::new(shared.rule()?, Side::Host, message.from, to);
        let readdress = match to.addr {
            _ if arrival.target.is_some() => None,
            addr if addr.is_multicast() || Some(addr) == topology.guest_broadcast() => {
                Some(Readdress::To(addr))
            }
            _ => Some(Readdress::To(Ipv4Addr::BROADCAST.into())),
        };
        let on_socket = SocketKey {
            socket: id,
            local: shared.local(),
            peer: message.from,
        };
        // Senders that look alike to the guest share a flow, since mDNS and its kind need the real port.
        let on_link = || {
            let (guest, source) = topology.link_ends(&arrival, cx.link)?;
            self.find(&LinkKey::new(
                Protocol::Udp,
                guest,
                Endpoint::new(source, message.from.port),
            ))
        };
        let known = self.flows.find(&Key::Socket(on_socket)).or_else(on_link);
        let client = SocketEnd::new(on_socket, None, message.scope);
        Some((
            known.or_else(|| self.open_forwarded(arrival, client, cx))?,
            readdress,
        ))
    }

    /// Lets a datagram of no flow in, if it answers one that the guest sent through this socket.
    ///
    /// It opens no flow. If the guest replies, that does.
    pub(in crate::udp) fn on_unsolicited(
        &mut self,
        id: SocketId,
        message: &Received<'_>,
        payload: &[u8],
        link: &mut dyn Sink,
        cx: &mut Context<'_>,
    ) {
        let from = message.from;
        let Some((flow_id, flow, shown)) = self.find_question(id, message, cx) else {
            return cx.env.note(
                Counter::NoFlow,
                format_args!("dropped a datagram from {from}: no flow"),
            );
        };
        let shown = Endpoint::new(shown, from.port);
        if cx.gate.unsolicited_reply(flow.grant(), from, shown, cx.env) {
            self.relay_as(
                flow_id,
                Some(Readdress::From(shown)),
                message,
                payload,
                link,
                cx,
            );
        }
    }

    /// The flow that `message` answers, and the address by which the guest knows its sender.
    fn find_question(
        &self,
        id: SocketId,
        message: &Received<'_>,
        cx: &Context<'_>,
    ) -> Option<(EntryId, &Flow, Addr)> {
        let shared = self.sockets.get(id)?;
        shared.answerable_by(message.from.addr).find_map(|peer| {
            let id = self.flows.find(&Key::Socket(SocketKey {
                socket: id,
                local: shared.local(),
                peer,
            }))?;
            let flow = self.flows.get(id)?;
            Some((id, flow, shown_as_answering(flow, message, cx)?))
        })
    }

    fn relay_as(
        &mut self,
        id: EntryId,
        readdress: Option<Readdress>,
        message: &Received<'_>,
        payload: &[u8],
        link: &mut dyn Sink,
        cx: &mut Context<'_>,
    ) {
        let spans = [Span::from(payload)];
        let mut datagram = DatagramBatch::one(Bytes::new(&spans));
        datagram.marks = Marks::with_class(message.traffic_class);
        let readdressed = readdress.zip(self.flows.get_mut(id));
        if !readdressed
            .is_some_and(|(readdress, flow)| flow.relay_readdressed(readdress, datagram, link, cx))
        {
            self.relay(id, Side::Host, datagram, Some(link), cx);
        }
    }
}

fn shown_as_answering(flow: &Flow, message: &Received<'_>, cx: &Context<'_>) -> Option<Addr> {
    let (guest, ours) = flow
        .link_and_socket()
        .filter(|_| message.from.port != Port::ANY)?;
    if !ours.is_multipoint() {
        return Some(guest.key().peer.addr);
    }
    let (topology, sender) = (cx.gate.topology(), message.from.addr);
    let is_on_link = sender.is_link_local()
        || topology
            .host()
            .on_link
            .iter()
            .any(|net| net.contains(sender));
    let is_on_that_link = is_on_link && [0, message.interface].contains(&ours.interface());
    let may_answer =
        flow.awaits_answers(cx.env.now()) && (is_on_that_link || topology.host().owns(sender));
    topology.shown_as(sender, cx.link).filter(|_| may_answer)
}
