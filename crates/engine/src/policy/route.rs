//! Which way an allowed flow goes.

use std::fmt;
use std::os::fd::OwnedFd;

use passt_fence::proxy::{Handshake, Server};
use passt_inany::{Addr, Endpoint, Port};

use crate::io::{LinkKey, Side};

/// Where a socket of ours is to send to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Target {
    pub(crate) side: Side,
    pub(crate) to: Endpoint,
    /// The interface of a link-local address.
    pub(crate) scope: u32,
    /// A loopback source address to keep.
    pub(crate) from: Option<Addr>,
}

#[derive(Debug)]
pub(crate) enum Route {
    /// To the guest, over the link.
    Link(LinkKey),
    /// Through a socket of ours.
    Direct(Target),
    /// To this port of whichever of the host's resolvers answers.
    Resolvers(Port),
    Proxy(Box<ProxyRequest>),
    /// We answer each DNS query ourselves.
    Nowhere,
    /// Through the embedder's socket.
    Given(OwnedFd, Target),
}

impl Route {
    /// Where it really goes, if that is one place and no proxy is in between.
    pub(super) fn destination(&self) -> Option<Endpoint> {
        match self {
            Self::Link(key) => Some(key.guest),
            Self::Direct(target) | Self::Given(_, target) => Some(target.to),
            Self::Resolvers(_) | Self::Proxy(_) | Self::Nowhere => None,
        }
    }
}

/// What the proxy is asked for.
pub(crate) struct ProxyRequest {
    /// Absent if the stream itself is addressed to a proxy.
    pub(crate) handshake: Option<Handshake>,
    /// The proxy's, in the order in which to try them.
    pub(crate) addresses: Vec<Endpoint>,
    pub(super) server: Server,
    pub(super) port: Port,
}

/// Only whom it is for: the handshake holds the password.
impl fmt::Debug for ProxyRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.server.authority(self.port))
    }
}
