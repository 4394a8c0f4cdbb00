//! The part of a pattern that says what: a protocol, ports, and the rule's suffixes.

use passt_inany::Port;

use crate::Protocol;
use crate::ports::PortRange;

/// What a pattern's prefix selects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Service {
    /// No prefix: flows of every protocol, and lookups.
    All,
    Flows(Protocol),
    /// `dns:`.
    Lookups,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Scope {
    pub(crate) service: Service,
    pub(crate) ports: Option<PortRange>,
    /// The suffix ` in lan`.
    pub(crate) in_lan: bool,
}

impl Scope {
    pub(crate) const ALL: Self = Self {
        service: Service::All,
        ports: None,
        in_lan: false,
    };

    /// Whether it is about every protocol and port of its target.
    pub(crate) fn is_total(self) -> bool {
        self.service == Service::All && self.has_every_port()
    }

    pub(crate) fn has_every_port(self) -> bool {
        self.ports.is_none_or(|ports| ports == PortRange::ALL)
    }

    pub(crate) fn covers(self, protocol: Protocol, port: Port) -> bool {
        let has_port = |ports: PortRange| protocol != Protocol::Icmp && ports.contains(port);
        (self.service == Service::All || self.service == Service::Flows(protocol))
            && self.ports.is_none_or(has_port)
    }

    /// Whether it has every protocol and port of `narrow`.
    pub(crate) fn includes(self, narrow: Self) -> bool {
        let has_ports = |wide: PortRange| {
            let is_inside =
                |ports: PortRange| wide.contains(ports.first) && wide.contains(ports.last);
            narrow.ports.is_some_and(is_inside)
        };
        (self.service == Service::All || self.service == narrow.service)
            && self.ports.is_none_or(has_ports)
    }
}
