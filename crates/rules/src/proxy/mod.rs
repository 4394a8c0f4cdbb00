//! Where a proxy is, and what it is told of us.

mod credentials;
mod url;

pub use credentials::Credentials;
pub use url::{Scheme, Url};

/// Why a URL or credentials are refused. It quotes nothing, as any part may be a password.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ParseError {
    /// The URL's scheme is missing or unknown.
    #[error("the URL must begin with socks5://, socks5h:// or http://")]
    Scheme,
    /// The URL has no valid host, or has a path.
    #[error("the URL must end with HOST:PORT, with an IPv6 address in brackets")]
    Host,
    /// The URL's port is not one.
    #[error("the URL's port must be from 1 to 65535")]
    Port,
    /// The credentials are not a user and a password.
    #[error("expected one line, USER:PASSWORD, with at most 255 bytes in each part")]
    Credentials,
}
