//! Reading datagram sockets.

use std::io;

use passt_flow::FlowId;
use passt_inany::{Addr, Endpoint, Port, Prefix};
use passt_linux::{IcmpError, Inbox, Received};
use passt_rules::Protocol;
use passt_tap::{Bytes, Link, Span};

use super::open::key_on;
use super::{Datagrams, End, Train, Way};
use crate::counters::Counter;
use crate::flow::{Key, Place};
use crate::icmp;
use crate::ports::{OpenPort, PortId, Role};
use crate::routing::Arrival;
use crate::schedule::Next;
use crate::sockets::Side;
use crate::state::State;

/// The most errors read in a turn.
const ERROR_BATCH: usize = 32;

impl State {
    pub(crate) fn serve_datagram_port(&mut self, id: PortId, link: &mut dyn Link) -> Next {
        // What the link has no room for is better left in the socket.
        if self.outbox.drain_into(link).is_err() {
            return Next::LinkRoom;
        }
        let has_more_errors = self.read_errors(id);
        let mut inbox = self.inbox.take().unwrap_or_default();
        let has_more = match self
            .ports
            .get(id)
            .map(|port| port.socket.receive(&mut inbox))
        {
            Some(Ok(messages)) => {
                let is_full = messages.len() == Inbox::CAPACITY;
                self.on_messages(id, messages, link);
                is_full
            }
            // An ICMP error fails one call; its details are in the error queue.
            Some(Err(error)) => {
                error.kind() != io::ErrorKind::WouldBlock
                    && error.kind() != io::ErrorKind::OutOfMemory
            }
            None => false,
        };
        self.inbox = Some(inbox);
        if has_more || has_more_errors {
            Next::Turn
        } else {
            Next::Event
        }
    }

    fn on_messages<'a>(
        &mut self,
        id: PortId,
        messages: impl Iterator<Item = Received<'a>>,
        link: &mut dyn Link,
    ) {
        let Some(port) = self.ports.get(id) else {
            return;
        };
        let way = if port.side == Side::Host {
            Way::ToGuest
        } else {
            Way::FromGuest
        };
        if let Role::Dns(flow) = port.role {
            return messages.for_each(|message| self.on_answer(flow, &message, link));
        }
        if port.protocol == Protocol::Icmp {
            return messages.for_each(|message| self.on_echo_reply(id, &message, link));
        }
        let (mut train, mut sender, mut flow) = (Train::new(), None, None);
        for message in messages {
            if sender.replace((message.from, message.to)) != Some((message.from, message.to)) {
                train.finish(|full| {
                    flow.into_iter()
                        .for_each(|flow| self.relay(flow, way, full, Some(link)))
                });
                flow = self
                    .find_on_port(id, &message)
                    .or_else(|| self.on_stranger(id, &message));
            }
            let Some(flow) = flow else { continue };
            let empty = message.payload.is_empty().then_some(message.payload);
            for payload in message.payload.chunks(message.segment.max(1)).chain(empty) {
                train.add([Span::from(payload)].into_iter(), None, |full| {
                    self.relay(flow, way, full, Some(link))
                });
            }
        }
        train.finish(|rest| {
            flow.into_iter()
                .for_each(|flow| self.relay(flow, way, rest, Some(link)))
        });
    }

    fn on_echo_reply(&mut self, id: PortId, message: &Received<'_>, link: &mut dyn Link) {
        let is_reply = message.payload.len() >= icmp::HEADER
            && message.payload[0] == icmp::echo_types(message.from.addr.family()).1;
        match self.find_on_port(id, message).filter(|_| is_reply) {
            Some(flow) => self.relay(
                flow,
                Way::ToGuest,
                Datagrams::one(Bytes::new(&[message.payload.into()])),
                Some(link),
            ),
            None => self.counters.add(Counter::NoFlow, 1),
        }
    }

    /// The flow that a client opened at this address, or else one that we opened.
    fn find_on_port(&self, id: PortId, message: &Received<'_>) -> Option<FlowId> {
        let port = self.ports.get(id)?;
        let peer_port = if port.protocol == Protocol::Icmp {
            Port::ANY
        } else {
            message.from.port
        };
        let ours = key_on(id, port, Endpoint::new(message.from.addr, peer_port));
        let theirs = message.to.map(|to| Key {
            local: Endpoint::new(to, port.local.port),
            ..ours
        });
        theirs
            .and_then(|key| self.flows.find(&key))
            .or_else(|| self.flows.find(&ours))
    }

    /// A datagram of no flow opens one, if it came to a listener.
    fn on_stranger(&mut self, id: PortId, message: &Received<'_>) -> Option<FlowId> {
        let (
            Some(
                port @ OpenPort {
                    role: Role::Listener(rule),
                    ..
                },
            ),
            Some(to),
            Port(1..),
        ) = (self.ports.get(id), message.to, message.from.port)
        else {
            self.note(
                Counter::NoFlow,
                format_args!("dropped a datagram from {}: no flow", message.from),
            );
            return None;
        };
        let asked = Endpoint::new(to, port.local.port);
        let arrival = Arrival::new(rule, port.side, message.from, asked);
        // A broadcast or group address cannot be a source.
        let is_ours = self.host.owns(to) || (to.is_unicast() && !self.is_broadcast(to));
        let key = Key {
            local: asked,
            ..key_on(id, port, message.from)
        };
        self.open_from_listener(
            End {
                key,
                source: is_ours.then_some(to),
                scope: message.scope,
            },
            &arrival,
        )
    }

    /// Whether `addr` is the last of one of the host's IPv4 subnets.
    fn is_broadcast(&self, addr: Addr) -> bool {
        let host_bits = addr
            .to_v4()
            .map_or(0, |addr| addr.to_bits().trailing_ones());
        let ends_with = |subnet: &Prefix| {
            subnet.contains(addr)
                && (2..=host_bits).contains(&(32 - u32::from(subnet.prefix_len())))
        };
        host_bits > 0 && self.host.addresses.iter().any(ends_with)
    }

    /// Returns whether there may be more.
    fn read_errors(&mut self, id: PortId) -> bool {
        for _ in 0..ERROR_BATCH {
            let Some(port) = self.ports.get_mut(id).filter(|port| port.has_errors) else {
                return false;
            };
            let mut quote = [0; icmp::MAX_QUOTE];
            match port.socket.receive_error(&mut quote) {
                Ok(Some(error)) => self.on_icmp_error(id, &error),
                Ok(None) => {}
                Err(_) => port.has_errors = false,
            }
        }
        true
    }

    fn on_icmp_error(&mut self, id: PortId, error: &IcmpError<'_>) {
        if let Some(&OpenPort {
            role: Role::Dns(flow),
            ..
        }) = self.ports.get(id)
        {
            return self.on_resolver_error(flow, error);
        }
        let Some(flow_id) = self.find_on_port(id, &error.about) else {
            return;
        };
        let Some(ends) = self.datagram_flow(flow_id).map(|flow| flow.ends) else {
            return;
        };
        if ends[0].key.place == Place::Link {
            self.relay_icmp_error(&ends[0].key, error.about.from.addr, error);
        } else if icmp::is_refusal(error.offender.family(), error.kind, error.code) {
            self.try_fallback(flow_id);
        }
    }
}
