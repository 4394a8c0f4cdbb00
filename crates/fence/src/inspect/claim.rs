//! Whom a stream says it is for.

use passt_inany::{Addr, Port};
use passt_rules::Name;

use crate::proxy::Server;

/// Whom a ClientHello or a request is for. At least one field is set.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Claim {
    /// The SNI or the `Host`.
    pub name: Option<Name>,
    /// Where the peer, as a proxy, is asked to send it. Without one it is for the peer itself.
    pub target: Option<Target>,
}

/// Where a proxy is asked to connect.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    /// The name or address.
    pub server: Server,
    /// The port.
    pub port: Port,
}

/// A name or an address, as a client wrote it.
pub(super) fn parse_server(host: &[u8]) -> Option<Server> {
    let host = str::from_utf8(host).ok()?;
    let addr = host.parse::<Addr>().map(Server::Addr).ok();
    addr.or_else(|| host.parse().map(Server::Name).ok())
}

/// `HOST[:PORT]`. User information is refused, since parsers disagree about where it ends.
pub(super) fn parse_authority(authority: &[u8]) -> Option<(Server, Option<Port>)> {
    let last_other = authority.iter().rposition(|byte| !byte.is_ascii_digit());
    let (host, digits) = match last_other {
        Some(colon) if authority[colon] == b':' => (&authority[..colon], &authority[colon + 1..]),
        _ => (authority, &[][..]),
    };
    let port = match digits {
        [] => None,
        _ => Some(Port(str::from_utf8(digits).ok()?.parse().ok()?)),
    };
    Some((parse_server(host)?, port))
}
