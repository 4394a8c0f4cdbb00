//! The embedder's say in every new flow.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use passt_fence::Reason;
use passt_inany::Endpoint;
use passt_rules::{Direction, Name, Protocol, Rule};

/// Names a [`Request`], for [`Engine::decide`](crate::Engine::decide).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub(crate) u64);

/// A flow that somebody wants to open.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Request {
    /// No other request to this engine has it.
    pub id: RequestId,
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
    /// A name that resolved to its address. In an event, it may be that in a query, an SNI or a `Host`.
    pub name: Option<Arc<Name>>,
    /// The rule that decided, if any did.
    pub rule: Option<Arc<Rule>>,
    /// In a denial: why. It is `None` if the hook denied it.
    pub reason: Option<Reason>,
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
    /// Hold it until [`Engine::decide`](crate::Engine::decide), or deny it after 30 seconds.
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
}

impl<F: FnMut(&Request) -> Verdict + Send> Hook for F {
    fn on_request(&mut self, request: &Request) -> Verdict {
        self(request)
    }
}
