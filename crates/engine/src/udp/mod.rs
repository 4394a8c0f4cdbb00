//! UDP and ping: flows that relay datagrams between the link and sockets.
//!
//! Sockets are unconnected, and one serves all flows of a client's port. Its peers
//! thus see one source port, which hole punching needs, and yet the port is bound
//! exclusively, so that no other process can get the replies. What arrives from
//! anyone whom no flow talks to is dropped.

mod dns;
mod fallback;
mod open;
mod receive;
mod train;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use passt_flow::FlowId;
use passt_inany::Addr;
use passt_linux::Envelope;
use passt_rules::{Direction, Protocol};
use passt_tap::{ETHERNET_HEADER, Link, MAX_FRAME, Mac, Offloads, Transport, UDP_HEADER};

pub(crate) use self::dns::DnsFlow;
use self::fallback::Fallback;
pub(crate) use self::train::Datagrams;
use self::train::Train;
use crate::counters::Counter;
use crate::flow::{Flow, Key, Kind, Place};
use crate::icmp::{self, Unreachable};
use crate::outbox::Spill;
use crate::ports::PortId;
use crate::state::State;
use crate::{Config, FlowStatus};

/// How long a ping flow outlives its last message.
const PING_TIMEOUT: Duration = Duration::from_secs(60);
/// The MTU of a guest that was told none.
const ETHERNET_MTU: u16 = 1500;

/// One side of a flow.
#[derive(Clone, Copy, Debug)]
struct End {
    key: Key,
    /// On a socket: the address to send from, and the interface of a link-local peer.
    source: Option<Addr>,
    scope: u32,
}

impl End {
    fn on_link(key: Key) -> Self {
        Self {
            key,
            source: None,
            scope: 0,
        }
    }

    fn port(&self) -> Option<PortId> {
        match self.key.place {
            Place::Port(id) => Some(id),
            _ => None,
        }
    }
}

/// Which way datagrams go; also the index of the end that they come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Way {
    FromGuest,
    ToGuest,
}

/// What a flow has carried.
#[derive(Debug)]
struct Activity {
    /// By [`Way`].
    datagrams: [u64; 2],
    bytes: [u64; 2],
    last: Instant,
}

impl Activity {
    fn new(now: Instant) -> Self {
        Self {
            datagrams: [0; 2],
            bytes: [0; 2],
            last: now,
        }
    }

    fn record(&mut self, way: Way, datagrams: &Datagrams<'_>, now: Instant) {
        self.datagrams[way as usize] += datagrams.count() as u64;
        self.bytes[way as usize] += datagrams.payload.len() as u64;
        self.last = now;
    }

    fn is_answered(&self) -> bool {
        !self.datagrams.contains(&0)
    }

    fn expiry(&self, protocol: Protocol, config: &Config) -> Instant {
        let is_stream = self.is_answered() && self.datagrams.iter().any(|&count| count > 1);
        self.last
            + match protocol {
                Protocol::Icmp => PING_TIMEOUT,
                _ if is_stream => config.udp_stream_timeout,
                _ => config.udp_timeout,
            }
    }

    fn describe(&self, status: &mut FlowStatus) {
        status.state = if self.is_answered() {
            "answered"
        } else {
            "unanswered"
        };
        [status.bytes_from_guest, status.bytes_to_guest] = self.bytes;
    }
}

#[derive(Debug)]
pub(crate) struct DatagramFlow {
    /// The guest's side and the host's.
    ends: [End; 2],
    peer_mac: Mac,
    activity: Activity,
    fallback: Option<Box<Fallback>>,
}

impl DatagramFlow {
    pub(crate) fn describe(&self, status: &mut FlowStatus) {
        let host = &self.ends[Way::ToGuest as usize].key;
        (status.host, status.host_peer) = (Some(host.local), Some(host.remote));
        self.activity.describe(status);
    }
}

impl State {
    fn datagram_flow(&mut self, id: FlowId) -> Option<&mut DatagramFlow> {
        match &mut self.flows.get_mut(id)?.kind {
            Kind::Datagram(flow) => Some(flow),
            _ => None,
        }
    }

    /// Adds a flow whose ports are open.
    fn add_datagram_flow(&mut self, ends: [End; 2], direction: Direction) -> Option<FlowId> {
        let [guest, host] = ends.map(|end| end.key);
        let (peer_mac, activity) = (self.guest.mac_of(guest.local.addr), Activity::new(self.now));
        let expiry = activity.expiry(guest.protocol, &self.config);
        let flow = DatagramFlow {
            ends,
            peer_mac,
            activity,
            fallback: None,
        };
        let ports = || ends.iter().filter_map(End::port);
        ports().for_each(|port| self.ports.retain(port));
        let id = self.add_flow(guest, Some(host), direction, Kind::Datagram(flow));
        match id {
            Some(id) => self.flows.wake_by(id, expiry),
            None => ports().for_each(|port| self.ports.release(port)),
        }
        id
    }

    pub(crate) fn release_datagram_flow(&mut self, flow: &DatagramFlow) {
        flow.ends
            .iter()
            .filter_map(End::port)
            .for_each(|port| self.ports.release(port));
        self.kept_datagrams -= flow.fallback.as_ref().map_or(0, |fallback| fallback.len());
    }

    /// Ends the flows that use any of `ports`.
    pub(crate) fn remove_flows_through(&mut self, ports: &BTreeSet<PortId>) {
        if ports
            .iter()
            .all(|id| self.ports.get(*id).is_none_or(|port| port.users == 0))
        {
            return;
        }
        let is_affected = |flow: &Flow| match &flow.kind {
            Kind::Datagram(flow) => flow
                .ends
                .iter()
                .filter_map(End::port)
                .any(|port| ports.contains(&port)),
            _ => false,
        };
        let affected: Vec<_> = self
            .flows
            .iter()
            .filter(|(_, flow)| is_affected(flow))
            .map(|(id, _)| id)
            .collect();
        affected.into_iter().for_each(|id| self.remove_flow(id));
    }

    pub(crate) fn on_datagram_timer(&mut self, id: FlowId) {
        self.take_fallback(id);
        if let Some(Flow {
            key,
            kind: Kind::Datagram(flow),
            ..
        }) = self.flows.get(id)
        {
            self.expire_at(id, flow.activity.expiry(key.protocol, &self.config));
        }
    }

    fn expire_at(&mut self, id: FlowId, expiry: Instant) {
        if expiry <= self.now {
            self.remove_flow(id)
        } else {
            self.flows.wake_by(id, expiry)
        }
    }

    /// Relays all that one batch holds for a flow.
    pub(crate) fn on_guest_datagrams<'a, 'b: 'a>(
        &mut self,
        id: FlowId,
        all: impl Iterator<Item = &'a Datagrams<'b>>,
    ) {
        let Some(flow) = self.flows.get(id) else {
            return;
        };
        let (is_dns, is_ping) = (
            matches!(flow.kind, Kind::Dns(_)),
            flow.key.protocol == Protocol::Icmp,
        );
        let mut train = Train::new();
        for datagrams in all {
            for payload in datagrams.split() {
                match (is_dns, is_ping) {
                    (true, _) => self.on_query(id, payload),
                    (_, true) => self.relay(id, Way::FromGuest, *datagrams, None),
                    _ => train.add(payload.spans(), datagrams.hop_limit, |full| {
                        self.relay(id, Way::FromGuest, full, None)
                    }),
                }
            }
        }
        train.finish(|rest| self.relay(id, Way::FromGuest, rest, None));
    }

    /// Sends `datagrams` to the flow's other end. Without `link`, frames go to the outbox.
    fn relay(
        &mut self,
        id: FlowId,
        way: Way,
        datagrams: Datagrams<'_>,
        link: Option<&mut dyn Link>,
    ) {
        let now = self.now;
        let Some(flow) = self.datagram_flow(id) else {
            return;
        };
        flow.activity.record(way, &datagrams, now);
        let (from, to, peer_mac) = (
            flow.ends[way as usize],
            flow.ends[1 - way as usize],
            flow.peer_mac,
        );
        if flow.fallback.is_some() {
            self.keep_for_fallback(id, way, &datagrams);
        }
        self.count_datagrams(way, &datagrams);
        let Some(port) = to.port().and_then(|port| self.ports.get(port)) else {
            return self.send_on_link(&to.key, peer_mac, &datagrams, link);
        };
        let mut envelope = Envelope::new(to.key.remote, to.scope);
        envelope.from = to.source;
        if let Err(error) = datagrams.send(&port.socket, envelope) {
            self.note(
                Counter::SendFailed,
                format_args!("cannot send to {}: {error}", to.key.remote),
            );
            if let (Place::Link, Some(why)) = (from.key.place, Unreachable::from_error(&error)) {
                self.report_unreachable(&from.key, why, datagrams.payload.take(datagrams.segment));
            }
        }
    }

    fn count_datagrams(&mut self, way: Way, datagrams: &Datagrams<'_>) {
        let counter = if way == Way::FromGuest {
            Counter::BytesFromGuest
        } else {
            Counter::BytesToGuest
        };
        self.counters.add(counter, datagrams.payload.len() as u64);
    }

    /// Sends the guest UDP payloads, or a whole echo reply.
    fn send_on_link(
        &mut self,
        key: &Key,
        peer_mac: Mac,
        datagrams: &Datagrams<'_>,
        link: Option<&mut dyn Link>,
    ) {
        let route = self.guest.route(key, peer_mac);
        let mtu = usize::from(self.config.guest.mtu.unwrap_or(ETHERNET_MTU))
            .min(MAX_FRAME - ETHERNET_HEADER);
        let room = (mtu + ETHERNET_HEADER).saturating_sub(route.header_len() + UDP_HEADER);
        let link = &mut Spill {
            link: link.map(|link| link as &mut dyn Link),
            outbox: &mut self.outbox,
        };

        let (mut header, mut transport) = (
            [0; UDP_HEADER],
            Transport::Udp {
                segment: datagrams.segment as u16,
            },
        );
        let mut datagrams = *datagrams;
        if key.protocol == Protocol::Icmp {
            // The ping socket has put its own identifier there.
            datagrams.payload.copy_to(&mut header);
            header[4..6].copy_from_slice(&key.remote.port.0.to_be_bytes());
            (datagrams, transport) = (
                Datagrams::one(datagrams.payload.skip(icmp::HEADER)),
                Transport::Icmp,
            );
        }
        // The outbox counts what it drops.
        if datagrams.segment <= room && link.offloads().contains(Offloads::CHECKSUM | Offloads::USO)
        {
            let _ = route.send(link, transport, &header, datagrams.payload);
            return;
        }
        for payload in datagrams.split() {
            let _ = match payload.len() <= room {
                true => route.send(link, transport, &header, payload),
                false => {
                    route.send_fragments(link, transport, header, payload, mtu, self.serial.next())
                }
            };
        }
    }
}
