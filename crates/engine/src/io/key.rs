//! What flows and sockets are found by.

use std::hash::{Hash, Hasher};

use passt_inany::Endpoint;
use passt_rules::Protocol;

/// A flow's place in the table of streams or of datagram flows.
pub(crate) use passt_flow::FlowId as EntryId;

/// Names a TCP listener.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ListenerId(pub(crate) u32);

/// Names a UDP or ping socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SocketId(pub(crate) u32);

/// A flow as it appears on the guest's link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LinkKey {
    pub(crate) protocol: Protocol,
    /// For ping, the port is the identifier.
    pub(crate) guest: Endpoint,
    /// The other end, as the guest sees it.
    pub(crate) peer: Endpoint,
}

impl LinkKey {
    #[inline]
    pub(crate) fn new(protocol: Protocol, guest: Endpoint, peer: Endpoint) -> Self {
        Self {
            protocol,
            guest,
            peer,
        }
    }
}

/// A flow as it appears on one of our datagram sockets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SocketKey {
    pub(crate) socket: SocketId,
    /// Our end. The address is unspecified if the kernel may choose it.
    pub(crate) local: Endpoint,
    pub(crate) peer: Endpoint,
}

/// A key of a flow table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Key {
    Link(LinkKey),
    Socket(SocketKey),
    /// A serial number, for a flow that only its own sockets' events lead to.
    Serial(u32),
}

/// In one piece, which a keyed hash takes several times faster than field by field.
impl Hash for Key {
    #[inline]
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        let (first, second, number) = match *self {
            Self::Link(key) => (key.guest, key.peer, !(key.protocol as u32)),
            Self::Socket(key) => (key.local, key.peer, key.socket.0),
            Self::Serial(serial) => return hasher.write_u32(serial),
        };
        let mut bytes = [0; 40];
        bytes[..16].copy_from_slice(&first.addr.octets());
        bytes[16..32].copy_from_slice(&second.addr.octets());
        bytes[32..34].copy_from_slice(&first.port.0.to_ne_bytes());
        bytes[34..36].copy_from_slice(&second.port.0.to_ne_bytes());
        bytes[36..].copy_from_slice(&number.to_ne_bytes());
        hasher.write(&bytes);
    }
}
