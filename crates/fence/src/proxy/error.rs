//! What can be wrong with a proxy's replies.

/// Why a proxy did not connect. It reads as the end of a sentence about the proxy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Failure {
    /// The reply is not of the protocol that the URL names.
    #[error("does not speak {0}: check the URL's scheme and port")]
    Nonsense(&'static str),
    /// It wants credentials, and there are none.
    #[error("wants a user and password: give them with --proxy-auth")]
    NeedsCredentials,
    /// It does not accept the credentials.
    #[error("rejected the user and password")]
    WrongCredentials,
    /// A SOCKS5 reply code other than success.
    #[error("replied \"{}\" (SOCKS5 code {})", socks_reason(*.0), .0)]
    Socks(u8),
    /// An HTTP status other than success.
    #[error("replied with HTTP status {0}")]
    Http(u16),
}

/// RFC 1928, section 6.
const fn socks_reason(code: u8) -> &'static str {
    match code {
        2 => "not allowed by ruleset",
        3 => "network unreachable",
        4 => "host unreachable",
        5 => "connection refused",
        6 => "TTL expired",
        7 => "command not supported",
        8 => "address type not supported",
        _ => "general failure",
    }
}
