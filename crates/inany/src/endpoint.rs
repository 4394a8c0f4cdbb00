//! Ports, and addresses with a port.

use core::fmt;
use core::net::{SocketAddr, SocketAddrV6};
use core::str::FromStr;

use crate::{Addr, ParseError};

/// A TCP or UDP port, or an echo identifier, in host byte order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Port(pub u16);

impl Port {
    /// Port 0, which lets the kernel choose.
    pub const ANY: Self = Self(0);
    /// DNS without TLS.
    pub const DNS: Self = Self(53);
}

impl FromStr for Port {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        text.parse().map(Self).map_err(|_| ParseError::Port)
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// An address and a port: one end of a flow.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Endpoint {
    /// The address.
    pub addr: Addr,
    /// The port.
    pub port: Port,
}

impl Endpoint {
    /// Joins an address and a port.
    pub const fn new(addr: Addr, port: Port) -> Self {
        Self { addr, port }
    }
}

/// Refuses a scope; see [`ScopedEndpoint`].
impl FromStr for Endpoint {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        match text.parse()? {
            ScopedEndpoint { endpoint, scope: 0 } => Ok(endpoint),
            _ => Err(ParseError::Scope),
        }
    }
}

/// Drops an IPv6 flow label, and the scope, which a [`ScopedEndpoint`] keeps.
impl From<SocketAddr> for Endpoint {
    fn from(addr: SocketAddr) -> Self {
        Self::new(addr.ip().into(), Port(addr.port()))
    }
}

impl From<Endpoint> for SocketAddr {
    fn from(endpoint: Endpoint) -> Self {
        Self::new(endpoint.addr.to_ip(), endpoint.port.0)
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        SocketAddr::from(*self).fmt(f)
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// An endpoint with the interface that a link-local IPv6 address needs, as in `[fe80::1%2]:80`.
///
/// Packets carry no scope, so an [`Endpoint`] has none, and stays small as a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ScopedEndpoint {
    /// The address and the port.
    pub endpoint: Endpoint,
    /// The interface's index, or 0. It means nothing for IPv4.
    pub scope: u32,
}

impl From<SocketAddr> for ScopedEndpoint {
    fn from(addr: SocketAddr) -> Self {
        let scope = match addr {
            SocketAddr::V4(_) => 0,
            SocketAddr::V6(addr) => addr.scope_id(),
        };
        let endpoint = addr.into();
        Self { endpoint, scope }
    }
}

impl From<ScopedEndpoint> for SocketAddr {
    fn from(ScopedEndpoint { endpoint, scope }: ScopedEndpoint) -> Self {
        match endpoint.into() {
            Self::V6(addr) => SocketAddrV6::new(*addr.ip(), addr.port(), 0, scope).into(),
            v4 => v4,
        }
    }
}

/// The scope must be a number: finding an interface by its name takes a system call.
impl FromStr for ScopedEndpoint {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        (text.parse::<SocketAddr>().map(Self::from)).map_err(|_| ParseError::Endpoint)
    }
}

impl fmt::Display for ScopedEndpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        SocketAddr::from(*self).fmt(f)
    }
}
