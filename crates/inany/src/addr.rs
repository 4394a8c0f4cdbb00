//! The address itself.

use core::fmt;
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use core::str::FromStr;

use crate::{Family, ParseError};

/// An IPv4 or IPv6 address. Parses with or without square brackets.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Addr(Ipv6Addr);

impl Addr {
    /// An IPv4 address.
    pub const fn v4(addr: Ipv4Addr) -> Self {
        Self(addr.to_ipv6_mapped())
    }

    /// An IPv6 address, or the IPv4 address that it maps.
    pub const fn v6(addr: Ipv6Addr) -> Self {
        Self(addr)
    }

    /// `0.0.0.0` or `::`.
    pub const fn unspecified(family: Family) -> Self {
        match family {
            Family::V4 => Self::v4(Ipv4Addr::UNSPECIFIED),
            Family::V6 => Self(Ipv6Addr::UNSPECIFIED),
        }
    }

    /// `127.0.0.1` or `::1`.
    pub const fn loopback(family: Family) -> Self {
        match family {
            Family::V4 => Self::v4(Ipv4Addr::LOCALHOST),
            Family::V6 => Self(Ipv6Addr::LOCALHOST),
        }
    }

    /// The IP version.
    #[inline]
    pub const fn family(self) -> Family {
        match self.to_v4() {
            Some(_) => Family::V4,
            None => Family::V6,
        }
    }

    /// The IPv4 address, if this is one.
    #[inline]
    pub const fn to_v4(self) -> Option<Ipv4Addr> {
        self.0.to_ipv4_mapped()
    }

    /// The address as a dual-stack socket takes it: IPv4 is mapped.
    pub const fn to_v6(self) -> Ipv6Addr {
        self.0
    }

    /// The standard library's type.
    #[inline]
    pub const fn to_ip(self) -> IpAddr {
        self.0.to_canonical()
    }

    /// The 16 bytes of [`Addr::to_v6`].
    pub const fn octets(self) -> [u8; 16] {
        self.0.octets()
    }

    /// Whether this is `0.0.0.0` or `::`.
    pub const fn is_unspecified(self) -> bool {
        self.to_ip().is_unspecified()
    }

    /// Whether this is in `127.0.0.0/8`, or is `::1`.
    pub const fn is_loopback(self) -> bool {
        self.to_ip().is_loopback()
    }

    /// Whether this is a multicast group.
    pub const fn is_multicast(self) -> bool {
        self.to_ip().is_multicast()
    }

    /// Whether this is `255.255.255.255`.
    pub const fn is_broadcast(self) -> bool {
        matches!(self.to_v4(), Some(addr) if addr.is_broadcast())
    }

    /// Whether this names one interface: not unspecified, multicast or broadcast.
    pub const fn is_unicast(self) -> bool {
        !(self.is_unspecified() || self.is_multicast() || self.is_broadcast())
    }

    /// Whether this is in `169.254.0.0/16` or `fe80::/10`.
    pub const fn is_link_local(self) -> bool {
        match self.to_ip() {
            IpAddr::V4(addr) => addr.is_link_local(),
            IpAddr::V6(addr) => addr.is_unicast_link_local(),
        }
    }
}

impl From<Ipv4Addr> for Addr {
    fn from(addr: Ipv4Addr) -> Self {
        Self::v4(addr)
    }
}

impl From<Ipv6Addr> for Addr {
    fn from(addr: Ipv6Addr) -> Self {
        Self(addr)
    }
}

impl From<IpAddr> for Addr {
    fn from(addr: IpAddr) -> Self {
        match addr {
            IpAddr::V4(addr) => addr.into(),
            IpAddr::V6(addr) => addr.into(),
        }
    }
}

impl From<[u8; 4]> for Addr {
    fn from(octets: [u8; 4]) -> Self {
        Self::v4(octets.into())
    }
}

impl From<[u8; 16]> for Addr {
    fn from(octets: [u8; 16]) -> Self {
        Self(octets.into())
    }
}

impl From<Addr> for IpAddr {
    fn from(addr: Addr) -> Self {
        addr.to_ip()
    }
}

impl FromStr for Addr {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let unbracketed = text.strip_prefix('[').and_then(|t| t.strip_suffix(']'));
        let ip: Result<IpAddr, _> = unbracketed.unwrap_or(text).parse();
        ip.map(Self::from).map_err(|_| ParseError::Addr)
    }
}

impl fmt::Display for Addr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_ip().fmt(f)
    }
}

impl fmt::Debug for Addr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
