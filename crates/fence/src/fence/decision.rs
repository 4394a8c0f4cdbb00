//! What the fence has decided about a flow.

use std::sync::Arc;

use passt_inany::{Addr, Endpoint};
use passt_rules::{Detour, Name, Terms, Verdict};

use crate::Reason;
use crate::dns::{AddressLease, DnsServer};
use crate::inspect::Mode;
use crate::proxy::{Server, Url};

/// What becomes of a flow, or of one request on it.
///
/// While a flow keeps it, the name that opened the flow's address does not expire.
#[derive(Clone, Debug)]
pub struct Decision {
    /// Whether it is allowed, and by which rule.
    pub verdict: Verdict,
    /// Why it is denied, if it is.
    pub reason: Option<Reason>,
    /// Why it would be denied, if it is allowed only because the fence [audits](crate::Fence::set_audit).
    pub audited: Option<Reason>,
    /// The name by which the guest knows the server.
    pub name: Option<Arc<Name>>,
    /// How it is carried.
    pub route: Route,
    /// What depends on the names in its stream.
    pub mode: Mode,
    /// It leads straight to port 53, of such a server.
    pub dns: Option<DnsServer>,
    /// The suffixes of its rule.
    pub(super) terms: Option<Arc<Terms>>,
    /// An answer has allowed it.
    pub(super) is_approved: bool,
    /// A name in its stream could be denied, if the fence did not audit.
    pub(super) audits_names: bool,
    /// Its address is one that we made up, and stands for `name`.
    pub(super) is_synthetic: bool,
    /// The address that `name` has really.
    pub(super) resolved: Option<Addr>,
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
    /// To the service that its rule names: see [`Decision::detour`].
    Service,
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
            audited: None,
            terms: None,
            is_approved: false,
            audits_names: false,
            is_synthetic: false,
            resolved: None,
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

    /// Where its rule sends it.
    pub fn detour(&self) -> Option<&Detour> {
        self.terms.as_ref()?.detour.as_ref()
    }

    /// The proxy of its rule, which it takes in place of the fence's own.
    pub fn via(&self) -> Option<&Url> {
        match self.detour()? {
            Detour::Proxy(url) => Some(url),
            _ => None,
        }
    }

    /// The name that the caller must resolve before the flow can go anywhere. It is then judged
    /// again, with [`NewFlow::resolved`](crate::NewFlow::resolved).
    pub fn name_to_resolve(&self) -> Option<&Name> {
        let lacks_address = self.is_synthetic
            && self.resolved.is_none()
            && !self.is_by_name
            && self.route != Route::Service;
        self.name
            .as_deref()
            .filter(|_| lacks_address && self.is_allowed())
    }

    /// The address that was found for [`Decision::name_to_resolve`].
    pub const fn resolved(&self) -> Option<Addr> {
        self.resolved
    }

    /// Whether an answer has allowed it.
    pub const fn is_approved(&self) -> bool {
        self.is_approved
    }

    /// The name to give our proxy, unless it is given the address.
    pub fn proxy_name(&self) -> Option<&Name> {
        self.name.as_deref().filter(|_| self.is_by_name)
    }

    /// Whom our proxy is asked to connect to.
    pub fn server(&self) -> Server {
        self.proxy_name().map_or(
            Server::Addr(self.resolved.unwrap_or(self.real.addr)),
            |name| Server::Name(*name),
        )
    }

    /// The same, denied by the fence itself.
    #[must_use]
    pub fn denied(self, reason: Reason) -> Self {
        Self {
            verdict: Verdict::DENIED,
            reason: Some(reason),
            audited: None,
            ..self
        }
    }
}
