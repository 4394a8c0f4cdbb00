//! One forwarding rule.

use std::fmt;
use std::ops::RangeInclusive;

use passt_inany::{Addr, Port};

use crate::Protocol;
use crate::ports::PortRange;

/// Which way forwarded flows are opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Direction {
    /// From the host's ports to the guest's.
    Inbound,
    /// From a namespace's loopback ports to the host's.
    Outbound,
}

impl Direction {
    /// Both directions.
    pub const ALL: [Self; 2] = [Self::Inbound, Self::Outbound];
}

impl fmt::Display for Direction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Inbound => "inbound",
            Self::Outbound => "outbound",
        })
    }
}

/// Forwards a range of ports to a range of the same length.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Forward {
    /// TCP or UDP.
    pub protocol: Protocol,
    /// The address to listen on. `None` is every address of both IP versions.
    pub listen: Option<Addr>,
    /// The only interface to listen on. Outbound rules have `lo`.
    pub interface: Option<String>,
    /// The first port to listen on.
    pub first: Port,
    /// The last port to listen on.
    pub last: Port,
    /// The address to forward to, of either IP version. `None` is the guest's own.
    pub target: Option<Addr>,
    /// The port that [`first`](Self::first) is forwarded to.
    pub to: Port,
    /// Ports that cannot be bound are skipped.
    pub best_effort: bool,
    /// A port is bound only while the destination side has a service on that number.
    pub auto: bool,
}

impl Forward {
    /// Forwards the one port `from`, on every address, to the port `to` of the other side.
    ///
    /// If `from` is [`Port::ANY`], the engine picks a free port of the host.
    pub const fn mapping(protocol: Protocol, from: Port, to: Port) -> Self {
        let mut rule = Self::same_ports(protocol, RangeInclusive::new(from, from));
        rule.to = to;
        rule
    }

    /// Forwards each of `ports`, on every address, to the same port of the other side.
    pub const fn same_ports(protocol: Protocol, ports: RangeInclusive<Port>) -> Self {
        let (first, last) = (*ports.start(), *ports.end());
        Self {
            protocol,
            listen: None,
            interface: None,
            first,
            last,
            target: None,
            to: first,
            best_effort: false,
            auto: false,
        }
    }

    /// Whether its port is yet to be picked.
    pub fn wants_free_port(&self) -> bool {
        (self.first, self.last) == (Port::ANY, Port::ANY)
    }

    /// The ports to listen on.
    pub fn ports(&self) -> impl Iterator<Item = Port> + use<> {
        (self.first.0..=self.last.0).map(Port)
    }

    /// Whether `port` is one of [`Forward::ports`].
    pub fn contains(&self, port: Port) -> bool {
        self.range().contains(port)
    }

    /// Where `port`, one of [`Forward::ports`], is forwarded to.
    pub fn map(&self, port: Port) -> Port {
        Port(self.to.0.wrapping_add(port.0.wrapping_sub(self.first.0)))
    }

    /// Whether a client may arrive over another IP version than the target's.
    pub fn crosses_families(&self) -> bool {
        let listen = self.listen.map(Addr::family);
        self.target
            .is_some_and(|target| listen != Some(target.family()))
    }

    pub(crate) fn range(&self) -> PortRange {
        PortRange::new(self.first, self.last)
    }

    pub(crate) fn mapped_range(&self) -> PortRange {
        PortRange::new(self.to, self.map(self.last))
    }

    /// Whether both rules claim some port of some address, whatever the interface.
    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        let share_address = self.listen.zip(other.listen).is_none_or(|(a, b)| {
            a.family() == b.family() && (a == b || a.is_unspecified() || b.is_unspecified())
        });
        let share_port = self.first <= other.last && other.first <= self.last;
        self.protocol == other.protocol && !self.wants_free_port() && share_port && share_address
    }
}

/// As pesto lists it: `TCP [*]:2222  =>  22`.
impl fmt::Display for Forward {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.listen {
            Some(addr) => write!(f, "{} [{addr}]", self.protocol)?,
            None => write!(f, "{} [*]", self.protocol)?,
        }
        if let Some(interface) = &self.interface {
            write!(f, "%{}", interface.escape_debug())?;
        }
        write!(f, ":{}  =>  ", self.range())?;
        if let Some(target) = self.target {
            write!(f, "[{target}]:")?;
        }
        write!(f, "{}", self.mapped_range())?;
        if self.best_effort {
            f.write_str(" (best effort)")?;
        }
        if self.auto {
            f.write_str(" (auto)")?;
        }
        Ok(())
    }
}
