//! What a client is told in place of the server's reply, when its first message is denied.

use passt_rules::Name;

use crate::Reason;

/// A TLS record with the fatal alert `access_denied` (RFC 8446, section 6).
const ACCESS_DENIED: [u8; 7] = [21, 3, 3, 0, 2, 2, 49];

/// The protocol in which a connection has opened.
#[derive(Clone, Copy, Debug)]
pub(super) enum Opening {
    Tls,
    Http,
}

impl Opening {
    /// A [`Name`] has no character that needs quoting.
    pub(super) fn refusal(self, name: Option<&Name>, reason: Reason) -> Vec<u8> {
        let Self::Http = self else {
            return ACCESS_DENIED.into();
        };
        let server = name.map_or("this server", Name::as_str);
        let body = format!("The sandbox denies access to {server}: {reason}.\n");
        let fields = "Content-Type: text/plain\r\nCache-Control: no-store\r\nConnection: close";
        format!(
            "HTTP/1.1 403 Forbidden\r\n{fields}\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        )
        .into()
    }
}
