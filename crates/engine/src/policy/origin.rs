//! Where a new flow comes from.

use std::fmt;

use passt_inany::{Addr, Endpoint, Family, Port};
use passt_rules::{Direction, Forward, Protocol};

use crate::io::{LinkKey, Side};
use crate::link::{GuestLink, Presence};

/// Where a new flow comes from.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Origin {
    /// From the guest, over the link.
    Link(LinkKey),
    Listener(Arrival),
}

impl Origin {
    pub(crate) fn protocol(&self) -> Protocol {
        match self {
            Self::Link(key) => key.protocol,
            Self::Listener(arrival) => arrival.protocol,
        }
    }

    pub(crate) fn side(&self) -> Side {
        match self {
            Self::Link(_) => Side::Guest,
            Self::Listener(arrival) => arrival.side,
        }
    }

    pub(crate) fn direction(&self) -> Direction {
        self.side().direction()
    }

    /// Who opens the flow.
    pub(crate) fn client(&self) -> Endpoint {
        match self {
            Self::Link(key) => key.guest,
            Self::Listener(arrival) => arrival.client,
        }
    }

    /// What the client sent to.
    pub(crate) fn asked(&self) -> Endpoint {
        match self {
            Self::Link(key) => key.peer,
            Self::Listener(arrival) => arrival.asked,
        }
    }

    /// Whether the guest sends DNS queries on such a flow.
    pub(crate) fn carries_lookups(&self) -> bool {
        let port = match self {
            Self::Link(key) => key.peer.port,
            Self::Listener(arrival) => arrival.port,
        };
        port == Port::DNS && self.side() == Side::Guest && self.protocol() != Protocol::Icmp
    }

    /// The IP version that it is to go on with, if the other would do as well.
    pub(crate) fn optional_family(&self) -> Option<Family> {
        match self {
            Self::Listener(arrival) if arrival.fallback != Fallback::Never => Some(arrival.family),
            _ => None,
        }
    }

    /// Whether the flow should give up on `addr`, if it turns out that the guest lacks that.
    pub(crate) fn doubts_address(&self, addr: Addr, link: &GuestLink) -> bool {
        self.optional_family().is_some() && link.presence(addr) != Presence::Present
    }

    /// The same flow over the other IP version, if that is still to be tried.
    pub(crate) fn fallback(&self) -> Option<Self> {
        match self {
            Self::Listener(arrival) if arrival.fallback == Fallback::Untried => {
                Some(Self::Listener(Arrival {
                    family: arrival.family.other(),
                    fallback: Fallback::Tried,
                    ..*arrival
                }))
            }
            _ => None,
        }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} flow from {} to {}",
            self.protocol(),
            self.client(),
            self.asked()
        )
    }
}

/// Whether a flow that is refused goes on over the other IP version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fallback {
    Never,
    Untried,
    Tried,
}

/// A flow that came to a listener.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Arrival {
    pub(super) side: Side,
    pub(super) protocol: Protocol,
    pub(super) client: Endpoint,
    /// What the client sent to.
    pub(super) asked: Endpoint,
    /// The rule's target address.
    pub(crate) target: Option<Addr>,
    /// The port that the rule maps the one that was asked to.
    pub(super) port: Port,
    /// The IP version to go on with.
    pub(super) family: Family,
    fallback: Fallback,
    /// The embedder has opened it, and not a client of a forwarded port.
    pub(super) is_callers: bool,
}

impl Arrival {
    /// The same, but for exactly `to` in the guest.
    pub(super) fn redirected(&self, to: Endpoint) -> Self {
        Self {
            target: Some(to.addr),
            port: to.port,
            family: to.addr.family(),
            fallback: Fallback::Never,
            ..*self
        }
    }

    /// A connection that the embedder opens to the guest's `port`, which seems to come from `client`.
    pub(crate) fn from_caller(client: Endpoint, port: Port) -> Self {
        let rule = Forward::mapping(Protocol::Tcp, port, port);
        Self {
            is_callers: true,
            ..Self::new(&rule, Side::Host, client, Endpoint::new(client.addr, port))
        }
    }

    pub(crate) fn new(rule: &Forward, side: Side, client: Endpoint, asked: Endpoint) -> Self {
        // `localhost` is either version by chance. A remote client's choice stands.
        let is_either = rule.listen.is_none() && rule.target.is_none() && client.addr.is_loopback();
        Self {
            side,
            protocol: rule.protocol,
            client,
            asked,
            is_callers: false,
            target: rule.target,
            port: rule.map(asked.port),
            family: rule.target.unwrap_or(client.addr).family(),
            fallback: if is_either {
                Fallback::Untried
            } else {
                Fallback::Never
            },
        }
    }
}
