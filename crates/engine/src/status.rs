//! Describing flows to people.

use std::time::Duration;

use passt_flow::FlowId;
use passt_inany::Endpoint;
use passt_rules::{Direction, Protocol};

use crate::Engine;
use crate::flow::{Flow, Kind, Place};
use crate::state::State;

/// One flow at one moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FlowStatus {
    /// Its identity while it lasts.
    pub id: FlowId,
    /// What it carries.
    pub protocol: Protocol,
    /// Who opened it.
    pub direction: Direction,
    /// It bypasses the link.
    pub spliced: bool,
    /// The guest's end. For ping, the port is the identifier.
    pub guest: Endpoint,
    /// The other end, as the guest sees it.
    pub guest_peer: Endpoint,
    /// Our socket on the host, if there is one now.
    pub host: Option<Endpoint>,
    /// The other end, as it really is.
    pub host_peer: Option<Endpoint>,
    /// A word for its state.
    pub state: &'static str,
    /// How long ago it was opened.
    pub age: Duration,
    /// The payload bytes that the guest has sent.
    pub bytes_from_guest: u64,
    /// The payload bytes that the guest was sent.
    pub bytes_to_guest: u64,
}

impl Engine {
    /// Totals since the start, by name. Names are only ever added.
    pub fn counters(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
        let state = &self.state;
        let kept_elsewhere = [
            ("dropped_link_full", state.outbox.dropped),
            ("dropped_pool_full", state.pool.refusals()),
        ];
        state.counters.iter().chain(kept_elsewhere)
    }

    /// The live flows. To go on after other turns, pass the last one's id as `after`.
    pub fn flows(&self, after: Option<FlowId>) -> impl Iterator<Item = FlowStatus> {
        self.state
            .flows
            .iter_after(after)
            .map(|(id, flow)| self.state.status(id, flow))
    }
}

impl State {
    pub(crate) fn status(&self, id: FlowId, flow: &Flow) -> FlowStatus {
        let mut status = FlowStatus {
            id,
            protocol: flow.key.protocol,
            direction: flow.direction,
            spliced: flow.key.place != Place::Link,
            guest: flow.key.remote,
            guest_peer: flow.key.local,
            host: None,
            host_peer: None,
            state: "",
            age: self.now.duration_since(flow.opened),
            bytes_from_guest: 0,
            bytes_to_guest: 0,
        };
        match &flow.kind {
            Kind::Tcp(tcp) => tcp.describe(&mut status),
            Kind::Splice(splice) => splice.describe(&mut status),
            Kind::Datagram(datagrams) => datagrams.describe(&mut status),
            Kind::Dns(dns) => dns.describe(self, &mut status),
        }
        status
    }
}
