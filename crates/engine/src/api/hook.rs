//! The embedder's say in every new flow.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use passt_fence::Reason;
use passt_inany::{Endpoint, Port};
use passt_rules::{Direction, Name, Pattern, Protocol, Rule};

/// Names a [`Request`], for [`Engine::decide`](crate::Engine::decide).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub(crate) u64);

impl RequestId {
    /// The id as a number, to be kept outside of the process.
    pub const fn to_bits(self) -> u64 {
        self.0
    }

    /// The reverse of [`RequestId::to_bits`].
    pub const fn from_bits(bits: u64) -> Self {
        Self(bits)
    }
}

/// What a [`Request`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RequestKind {
    /// Opening a flow, or going on with one.
    Flow,
    /// A DNS query on a flow.
    Lookup,
    /// The SNI, `Host` or `CONNECT` target in a connection.
    ServerName,
}

/// What the user says to an [`Event::Asked`](crate::Event::Asked).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    /// Allow it, and every later flow to that name and port.
    Allow,
    /// Allow this flow alone.
    Once,
    /// Deny it, and every later flow to that name and port.
    Deny,
}

/// A flow that somebody wants to open, or a name that the guest uses on one.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Request {
    /// No other request to this engine has it.
    pub id: RequestId,
    /// What it is about.
    pub kind: RequestKind,
    /// What the flow would carry.
    pub protocol: Protocol,
    /// Whether the guest asks, or a client of a forwarded port.
    pub direction: Direction,
    /// Who asks. For ping, the port is the identifier.
    pub source: Endpoint,
    /// What was asked for.
    pub destination: Endpoint,
    /// Where that leads. `None` stands for the host's resolvers.
    pub translated: Option<Endpoint>,
    /// The port that the rules judged. For a request to a proxy, it is the target's.
    pub port: Port,
    /// A name that resolved to its address. In an event, it may be that in a query, an SNI or a `Host`.
    pub name: Option<Arc<Name>>,
    /// The rule that decided, if any did.
    pub rule: Option<Arc<Rule>>,
    /// Why it is denied, or would be.
    pub reason: Option<Reason>,
    /// With a `reason`: the narrowest pattern that allows it, if a rule can.
    pub remedy: Option<Pattern>,
    /// It comes with a migrated guest, and only a verdict that leads to its old peer keeps it.
    pub is_restored: bool,
}

/// What a [`Hook`] decides.
#[derive(Debug)]
#[non_exhaustive]
pub enum Verdict {
    /// Open the flow as translated.
    Allow,
    /// Refuse it, as a rule would.
    Deny,
    /// Open it to this endpoint instead: on the host for an outbound flow, in the guest for an
    /// inbound one. The rules are not asked again, and whoever opened it sees no difference.
    Redirect(Endpoint),
    /// Carry it through this socket: a stream socket for TCP, else a datagram socket.
    ///
    /// One end of a Unix socket pair leads to a service in your process, which cannot be shown
    /// a reset. An IP socket may be of another namespace; unless it is connected, it is pointed
    /// at [`Request::translated`].
    Socket(OwnedFd),
    /// Hold it until [`Engine::decide`](crate::Engine::decide), or deny it after
    /// [`Config::verdict_timeout`](crate::Config::verdict_timeout), or at [`Engine::stop`](crate::Engine::stop).
    /// Its first eight datagrams are kept.
    Later,
}

/// Is asked about each flow that the rules allow. It must not block.
///
/// Only the rules judge which groups the host joins for forwarded ports, and datagrams that answer
/// an allowed flow from another port, or from a neighbour after a query to a group.
pub trait Hook: Send {
    /// A forwarded flow that falls back to the other IP version is asked about again.
    fn on_request(&mut self, request: &Request) -> Verdict;

    /// Whether to call [`Hook::allows_name`]. It is asked once. The engine then reads each lookup, and
    /// each connection as under a `deny` rule for a name.
    fn judges_names(&self) -> bool {
        false
    }

    /// Whether the guest may look up, or speak to, [`Request::name`], which the rules do not deny.
    fn allows_name(&mut self, _request: &Request) -> bool {
        true
    }
}

impl<F: FnMut(&Request) -> Verdict + Send> Hook for F {
    fn on_request(&mut self, request: &Request) -> Verdict {
        self(request)
    }
}
