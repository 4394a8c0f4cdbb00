//! What the flow table holds.

use std::hash::{Hash, Hasher};
use std::time::Instant;

use passt_inany::Endpoint;
use passt_rules::{Direction, Protocol};

use crate::ports::PortId;
use crate::splice::SpliceFlow;
use crate::tcp::TcpFlow;
use crate::udp::{DatagramFlow, DnsFlow};

/// Where a flow's packets are seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    /// On the guest's link.
    Link,
    /// On one of our datagram sockets.
    Port(PortId),
    /// Nowhere that is looked up: the flow has sockets of its own, and a serial number.
    Spliced(u32),
}

/// One side of a flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Key {
    pub(crate) place: Place,
    pub(crate) protocol: Protocol,
    /// Whom we talk to there; on the link, the guest.
    pub(crate) remote: Endpoint,
    /// Who we are to them.
    pub(crate) local: Endpoint,
}

impl Key {
    pub(crate) fn on_link(protocol: Protocol, guest: Endpoint, peer: Endpoint) -> Self {
        Self {
            place: Place::Link,
            protocol,
            remote: guest,
            local: peer,
        }
    }
}

/// In one piece, which a keyed hash takes several times faster than field by field.
impl Hash for Key {
    #[inline]
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        let place = match self.place {
            Place::Link => 0,
            Place::Port(PortId(number)) | Place::Spliced(number) => number,
        };
        let mut bytes = [0; 40];
        bytes[..16].copy_from_slice(&self.remote.addr.octets());
        bytes[16..32].copy_from_slice(&self.local.addr.octets());
        bytes[32..34].copy_from_slice(&self.remote.port.0.to_ne_bytes());
        bytes[34..36].copy_from_slice(&self.local.port.0.to_ne_bytes());
        bytes[36..].copy_from_slice(&(place << 2 | self.protocol as u32).to_ne_bytes());
        hasher.write(&bytes);
    }
}

#[derive(Debug)]
pub(crate) struct Flow {
    /// The guest's side.
    pub(crate) key: Key,
    pub(crate) direction: Direction,
    pub(crate) opened: Instant,
    /// It is in one of the scheduler's queues.
    pub(crate) queued: bool,
    pub(crate) kind: Kind,
}

// TCP is the largest and the most common, so boxing it would save nothing.
#[allow(clippy::large_enum_variant)]
#[derive(Debug)]
pub(crate) enum Kind {
    Tcp(TcpFlow),
    Splice(SpliceFlow),
    Datagram(DatagramFlow),
    Dns(DnsFlow),
}
