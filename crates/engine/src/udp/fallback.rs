//! Trying the other IP version when a `localhost` client's datagrams are refused.

use std::time::Duration;

use passt_flow::FlowId;
use passt_inany::{Endpoint, Family, Port};
use passt_rules::Protocol;
use passt_tap::{Bytes, Packet};

use super::{Datagrams, Way};
use crate::flow::Key;
use crate::icmp;
use crate::routing::Arrival;
use crate::sockets::Side;
use crate::state::State;

/// How long a refusal may take.
const PATIENCE: Duration = Duration::from_secs(1);
/// The most datagrams kept for a flow, and for all; the longest that is kept.
const MAX_PER_FLOW: usize = 8;
const MAX_KEPT: usize = 4096;
const MAX_KEPT_LEN: usize = 4096;

/// A flow's first datagrams, until it is clear that somebody takes them.
#[derive(Debug)]
pub(super) struct Fallback {
    arrival: Arrival,
    kept: Vec<Box<[u8]>>,
    /// The flow is on its second IP version already, so nothing is kept.
    is_spent: bool,
}

impl Fallback {
    pub(super) fn len(&self) -> usize {
        self.kept.len()
    }

    /// The way that the client's datagrams go.
    fn way(&self) -> Way {
        if self.arrival.side == Side::Host {
            Way::ToGuest
        } else {
            Way::FromGuest
        }
    }
}

impl State {
    /// A copy to send again, if the limits allow one more beside the `others` of its flow.
    pub(super) fn keep(&mut self, payload: Bytes<'_>, others: usize) -> Option<Box<[u8]>> {
        let max_kept = MAX_KEPT.min(self.config.max_held / 8 / MAX_KEPT_LEN);
        (others < MAX_PER_FLOW && self.kept_datagrams < max_kept && payload.len() <= MAX_KEPT_LEN)
            .then(|| {
                self.kept_datagrams += 1;
                payload.head(&mut self.scratch).into()
            })
    }

    pub(super) fn prepare_fallback(&mut self, id: FlowId, arrival: &Arrival) {
        if let Some(arrival) = arrival.fallback() {
            self.await_refusal(id, arrival, false);
        }
    }

    fn await_refusal(&mut self, id: FlowId, arrival: Arrival, is_spent: bool) {
        if let Some(flow) = self.datagram_flow(id) {
            let kept = Vec::new();
            flow.fallback = Some(Box::new(Fallback {
                arrival,
                kept,
                is_spent,
            }));
            self.flows.wake_by(id, self.now + PATIENCE);
        }
    }

    pub(super) fn take_fallback(&mut self, id: FlowId) -> Option<Box<Fallback>> {
        let fallback = self.datagram_flow(id)?.fallback.take()?;
        self.kept_datagrams -= fallback.len();
        Some(fallback)
    }

    /// Keeps the client's datagrams. One from the server shows that there is no need.
    pub(super) fn keep_for_fallback(&mut self, id: FlowId, way: Way, datagrams: &Datagrams<'_>) {
        let Some(mut fallback) = self
            .take_fallback(id)
            .filter(|fallback| fallback.way() == way)
        else {
            return;
        };
        self.kept_datagrams += fallback.len();
        let is_spent = fallback.is_spent;
        for payload in datagrams.split().filter(|_| !is_spent) {
            let copy = self.keep(payload, fallback.len());
            fallback.kept.extend(copy);
        }
        if let Some(flow) = self.datagram_flow(id) {
            flow.fallback = Some(fallback);
        }
    }

    /// The server's side has refused: the flow starts again over the other IP version.
    ///
    /// If that refuses too, the flow ends, so that a server that starts late is found on either.
    pub(super) fn try_fallback(&mut self, id: FlowId) {
        let Some(fallback) = self.take_fallback(id) else {
            return;
        };
        let Some(near) = self
            .datagram_flow(id)
            .map(|flow| flow.ends[fallback.way() as usize])
        else {
            return;
        };
        self.remove_flow(id);
        if fallback.is_spent {
            return;
        }
        let Some(id) = self.open_from_listener(near, &fallback.arrival) else {
            return;
        };
        self.await_refusal(id, fallback.arrival, true);
        for payload in &fallback.kept {
            self.relay(
                id,
                fallback.way(),
                Datagrams::one(Bytes::new(&[payload[..].into()])),
                None,
            );
        }
    }

    /// The guest has sent "port unreachable".
    pub(crate) fn on_guest_refusal(&mut self, packet: &Packet<'_>) {
        let (quote, mut buffer) = (packet.payload.skip(icmp::HEADER), [0; 4]);
        // It quotes our own headers, which have no options.
        let ip_header = if packet.from.family() == Family::V4 {
            20
        } else {
            40
        };
        let [a, b, c, d] = *quote.skip(ip_header).head(&mut buffer) else {
            return;
        };
        let peer = Endpoint::new(packet.to, Port(u16::from_be_bytes([a, b])));
        let guest = Endpoint::new(packet.from, Port(u16::from_be_bytes([c, d])));
        if let Some(id) = self.flows.find(&Key::on_link(Protocol::Udp, guest, peer)) {
            self.try_fallback(id);
        }
    }
}
