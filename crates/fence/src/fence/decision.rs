//! What the fence has decided about a flow.

use std::sync::Arc;

use passt_inany::Endpoint;
use passt_rules::{Name, Verdict};

use crate::Reason;
use crate::dns::{AddressLease, DnsServer};
use crate::inspect::Mode;
use crate::proxy::Server;

/// What becomes of a flow, or of one request on it.
///
/// While a flow keeps it, the name that opened the flow's address does not expire.
#[derive(Clone, Debug)]
pub struct Decision {
    /// Whether it is allowed, and by which rule.
    pub verdict: Verdict,
    /// Why it is denied, if it is.
    pub reason: Option<Reason>,
    /// The name by which the guest knows the server.
    pub name: Option<Arc<Name>>,
    /// How it is carried.
    pub route: Route,
    /// What depends on the names in its stream.
    pub mode: Mode,
    /// It leads straight to port 53, of such a server.
    pub dns: Option<DnsServer>,
    pub(super) real: Endpoint,
    /// Our proxy is given `name`, and not the address.
    pub(super) is_by_name: bool,
    pub(super) lease: Option<AddressLease>,
}

/// How a flow is carried.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// To its destination.
    Direct,
    /// To the host's resolvers, in place of the DNS server that the guest chose.
    Resolvers,
    /// To the proxy, with a [`Handshake`](crate::proxy::Handshake) for [`Decision::server`]
    /// before the guest's connection is accepted.
    Tunnel,
    /// To the HTTP proxy, with no handshake: the inspector makes each request one for a proxy.
    /// This is for port 80, to which proxies seldom open tunnels.
    HttpProxy,
    /// To the proxy, with no handshake: the guest speaks to it itself, through the inspector.
    ProxyItself,
}

impl Decision {
    /// For a flow to `real` that goes direct, and whose name is not known.
    pub fn new(verdict: Verdict, real: Endpoint) -> Self {
        Self {
            verdict,
            reason: Reason::of(verdict),
            name: None,
            route: Route::Direct,
            mode: Mode::Record,
            dns: None,
            real,
            is_by_name: false,
            lease: None,
        }
    }

    /// Its destination after translation.
    pub const fn destination(&self) -> Endpoint {
        self.real
    }

    /// Whether it is allowed.
    pub const fn is_allowed(&self) -> bool {
        self.verdict.is_allowed
    }

    /// The name to give our proxy, unless it is given the address.
    pub fn proxy_name(&self) -> Option<&Name> {
        self.name.as_deref().filter(|_| self.is_by_name)
    }

    /// Whom our proxy is asked to connect to.
    pub fn server(&self) -> Server {
        self.proxy_name()
            .map_or(Server::Addr(self.real.addr), |name| Server::Name(*name))
    }

    /// The same, denied by the fence itself.
    #[must_use]
    pub fn denied(self, reason: Reason) -> Self {
        Self {
            verdict: Verdict::DENIED,
            reason: Some(reason),
            ..self
        }
    }
}
