//! One address type for IPv4 and IPv6, from parsing to `bind`.
//!
//! An [`Addr`] is 16 bytes; IPv4 lives in the IPv4-mapped range
//! (`::ffff:0:0/96`), as it does on a dual-stack socket. Code that handles
//! flows is therefore written once, and every address has one spelling:
//! `::ffff:127.0.0.1` *is* `127.0.0.1`, and is loopback. The two unspecified
//! addresses, `0.0.0.0` and `::`, stay distinct.
//!
//! A parser of IPv6 packets must refuse addresses for which [`Addr::family`]
//! says [`Family::V4`]; they are not valid on the wire.
//!
//! ```
//! use passt_inany::{Addr, Endpoint, Family, Port, Prefix};
//!
//! let addr: Addr = "::ffff:192.0.2.7".parse()?;
//! assert_eq!(addr.family(), Family::V4);
//! assert!("192.0.2.0/24".parse::<Prefix>()?.contains(addr));
//!
//! let socket_addr = std::net::SocketAddr::from(Endpoint::new(addr, Port(80)));
//! assert_eq!(socket_addr.to_string(), "192.0.2.7:80");
//! # Ok::<(), passt_inany::ParseError>(())
//! ```

#![no_std]
#![forbid(unsafe_code)]
#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod addr;
mod endpoint;
mod family;
mod prefix;

pub use addr::Addr;
pub use endpoint::{Endpoint, Port, ScopedEndpoint};
pub use family::{Family, PerFamily};
pub use prefix::Prefix;

/// Why text is not an address, a prefix, a port or an endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ParseError {
    /// Neither an IPv4 nor an IPv6 address.
    #[error("expected an IPv4 or IPv6 address, such as 192.0.2.1 or 2001:db8::1")]
    Addr,
    /// The part after the slash is not a length that fits the address.
    #[error("expected a prefix length from 0 to {max}")]
    PrefixLen {
        /// The number of bits in the address.
        max: u8,
    },
    /// Not a 16-bit number.
    #[error("expected a port number up to 65535")]
    Port,
    /// Not an address with a port.
    #[error("expected an address and a port, such as 192.0.2.1:80 or [2001:db8::1]:80")]
    Endpoint,
    /// A scope, where it would be lost.
    #[error("expected an address without a scope")]
    Scope,
}
