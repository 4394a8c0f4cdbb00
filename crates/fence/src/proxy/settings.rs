//! A proxy for a guest's connections.

use passt_inany::{Addr, Endpoint, Port};
use passt_rules::{Exemptions, HostView, Name, Pattern, Protocol, Subject};

use crate::proxy::{Credentials, Scheme};

/// A name that is exempt on all of these is taken to be exempt on every port.
const SAMPLE_PORTS: [u16; 4] = [1, 80, 443, u16::MAX];

/// Where the guest's connections go in place of their destination.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Proxy {
    /// What it speaks.
    pub scheme: Scheme,
    /// Where it listens. Each is tried in turn until one takes the connection.
    pub addresses: Vec<Endpoint>,
    /// The name in its URL, if it has one, by which a guest may reach it too.
    pub name: Option<Name>,
    /// What it is told of us.
    pub credentials: Option<Credentials>,
    exemptions: Exemptions,
}

impl Proxy {
    /// A proxy that takes no credentials, and from which only the host is exempt.
    pub fn new(scheme: Scheme, addresses: Vec<Endpoint>) -> Self {
        Self {
            scheme,
            addresses,
            name: None,
            credentials: None,
            exemptions: Exemptions::default(),
        }
    }

    /// Lets the flows that match `pattern` go direct. A name in it is resolved by the host.
    pub fn exempt(&mut self, pattern: Pattern) {
        self.exemptions.push(pattern);
    }

    /// The patterns given to [`Proxy::exempt`].
    pub fn exemptions(&self) -> impl Iterator<Item = Pattern> {
        self.exemptions.patterns()
    }

    /// Whether `subject`, a flow to `addr`, must go through the proxy.
    pub fn takes(&self, addr: Addr, subject: &Subject, host: &HostView) -> bool {
        !host.owns(addr) && !self.exemptions.matches(subject, host)
    }

    pub(crate) const fn has_name_exemptions(&self) -> bool {
        self.exemptions.has_names()
    }

    pub(crate) fn resolves_all_names(&self) -> bool {
        self.scheme.resolves_names() && !self.exemptions.may_exempt_names()
    }

    pub(crate) fn resolution(&self, name: &Name) -> Resolution {
        let is_exempt = |port| {
            let subject = Subject::unresolved(Protocol::Tcp, Port(port)).named(name);
            self.exemptions.matches(&subject, &HostView::default())
        };
        if !self.scheme.resolves_names() {
            Resolution::Host
        } else if !self.exemptions.may_exempt(name) {
            Resolution::Proxy
        } else if SAMPLE_PORTS.into_iter().all(is_exempt) {
            Resolution::Host
        } else {
            Resolution::HostThenProxy
        }
    }
}

/// Who resolves a name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Resolution {
    /// The host's resolvers.
    Host,
    /// The proxy. The guest gets a synthetic address.
    Proxy,
    /// Some of its ports are exempt, and need the real address. If the host's resolvers give
    /// none, a synthetic one still serves the other ports.
    HostThenProxy,
}
