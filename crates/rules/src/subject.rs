//! What a policy is asked about.

use std::net::{Ipv4Addr, Ipv6Addr};

use passt_inany::{Addr, Endpoint, Port, Prefix};

use crate::{HostView, Name, Protocol};

/// What the internet does not route.
pub(crate) const LOCAL_RANGES: [Prefix; 11] = [
    // Private (RFC 1918), and shared (RFC 6598).
    v4(10, 0, 8),
    v4(172, 16, 12),
    v4(192, 168, 16),
    v4(100, 64, 10),
    // Link-local, multicast and broadcast.
    v4(169, 254, 16),
    v4(224, 0, 4),
    Prefix::single(Addr::v4(Ipv4Addr::BROADCAST)),
    // Unique local, link-local, site-local and multicast.
    v6(0xfc00, 7),
    v6(0xfe80, 10),
    v6(0xfec0, 10),
    v6(0xff00, 8),
];

/// The destination of a flow, as far as it is known.
#[derive(Clone, Copy, Debug)]
pub struct Subject<'a> {
    pub(crate) protocol: Protocol,
    pub(crate) port: Port,
    pub(crate) addr: Option<Addr>,
    pub(crate) name: Option<&'a Name>,
    is_on_internet: bool,
}

impl<'a> Subject<'a> {
    /// A flow to `real`, its destination after translation.
    pub fn new(protocol: Protocol, real: Endpoint) -> Self {
        // The kernel sends to loopback what is addressed to nobody.
        let addr = if real.addr.is_unspecified() {
            Addr::loopback(real.addr.family())
        } else {
            real.addr
        };
        Self {
            addr: Some(addr),
            ..Self::unresolved(protocol, real.port)
        }
    }

    /// A flow whose address only a proxy will learn. It counts as one to the internet.
    pub const fn unresolved(protocol: Protocol, port: Port) -> Self {
        Self {
            protocol,
            port,
            addr: None,
            name: None,
            is_on_internet: false,
        }
    }

    /// The same flow, to a server of that name.
    pub const fn named(self, name: &'a Name) -> Self {
        Self {
            name: Some(name),
            ..self
        }
    }

    /// The same flow, whose address counts as `internet` although it is on-link or in a
    /// local range, as when a tunnel answers every name from `198.18.0.0/15`.
    ///
    /// An address of the host itself stays `host`, and rules for ranges match as before.
    pub const fn on_internet(self) -> Self {
        Self {
            is_on_internet: true,
            ..self
        }
    }

    /// The address, and the IPv4 address that it stands for, if any.
    pub(crate) fn addresses(&self) -> impl Iterator<Item = Addr> + use<> {
        self.addr
            .into_iter()
            .chain(self.addr.and_then(behind_nat64))
    }

    /// Whether the flow goes to the host, or `None` if `host` does not tell.
    pub(crate) fn is_host(&self, host: &HostView) -> Option<bool> {
        self.resolve(self.addresses().any(|addr| host.owns(addr)), host)
    }

    /// Whether the flow goes to a local network, or `None` if `host` does not tell.
    pub(crate) fn is_lan(&self, host: &HostView) -> Option<bool> {
        if self.is_on_internet {
            return Some(false);
        }
        let is_on_link = |addr| host.on_link.iter().any(|subnet| subnet.contains(addr));
        // The loopback interface has a subnet too.
        let mut addresses = self.addresses().filter(|addr| !addr.is_loopback());
        self.resolve(
            addresses.any(|addr| is_local(addr) || is_on_link(addr)),
            host,
        )
    }

    /// Without a view, any address but loopback may be the host's or a neighbour's.
    fn resolve(&self, is_found: bool, host: &HostView) -> Option<bool> {
        let is_certain = is_found || host.is_known() || self.addr.is_none_or(Addr::is_loopback);
        is_certain.then_some(is_found)
    }
}

fn is_local(addr: Addr) -> bool {
    LOCAL_RANGES.iter().any(|range| range.contains(addr))
}

#[expect(clippy::unwrap_used, reason = "it runs when compiling")]
const fn v4(first: u8, second: u8, len: u8) -> Prefix {
    Prefix::new(Addr::v4(Ipv4Addr::new(first, second, 0, 0)), len).unwrap()
}

#[expect(clippy::unwrap_used, reason = "it runs when compiling")]
const fn v6(first: u16, len: u8) -> Prefix {
    Prefix::new(Addr::v6(Ipv6Addr::new(first, 0, 0, 0, 0, 0, 0, 0)), len).unwrap()
}

/// The IPv4 address that `addr` spells in NAT64's well-known prefix (RFC 6052).
fn behind_nat64(addr: Addr) -> Option<Addr> {
    let bits = addr.to_v6().to_bits();
    (bits >> 32 == 0x0064_ff9b << 64).then(|| Ipv4Addr::from_bits(bits as u32).into())
}
