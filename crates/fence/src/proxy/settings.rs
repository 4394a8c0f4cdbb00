//! A proxy for a guest's connections.

use crate::proxy::{Credentials, Scheme};
use passt_inany::{Addr, Endpoint};
use passt_rules::{Exemptions, HostView, Name, Pattern, Subject};

/// Where the guest's connections go in place of their destination.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Proxy {
    /// What it speaks.
    pub scheme: Scheme,
    /// Where it listens. Each is tried in turn until one takes the connection.
    pub addresses: Vec<Endpoint>,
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

    pub(crate) fn exempts_names(&self) -> bool {
        self.exemptions.has_names()
    }

    pub(crate) fn exempts_name(&self, name: &Name) -> bool {
        self.exemptions.mentions(name)
    }
}
