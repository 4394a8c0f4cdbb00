//! Changes a request head on its way to a proxy or a server.

use super::request::{Request, fields, lines, split_field};
use crate::proxy::Credentials;
use crate::proxy::http::authorization;

/// What to change in a head that is not ambiguous. The default changes nothing.
#[derive(Default)]
pub(super) struct Rewrite<'a> {
    /// Replaces the authority of the target, or makes an absolute URL of a path.
    pub(super) authority: Option<String>,
    pub(super) credentials: Option<&'a Credentials>,
    pub(super) drops_credentials: bool,
    pub(super) drops_upgrade: bool,
}

impl Rewrite<'_> {
    pub(super) fn write(&self, head: &[u8], request: &Request, output: &mut Vec<u8>) {
        let line = lines(head).next().unwrap_or_default();
        self.write_request_line(line, request, output);
        let mut len = line.len();
        for field in fields(head) {
            len += field.len();
            let name = split_field(field).map_or(field, |(name, _)| name);
            let is_dropped = (self.drops_upgrade && name.eq_ignore_ascii_case(b"upgrade"))
                || (self.drops_credentials && name.eq_ignore_ascii_case(b"proxy-authorization"));
            if !is_dropped {
                output.extend(field);
            }
        }
        let line_end = &head[len..];
        // The response to TRACE quotes the request, which would show the guest our password.
        let is_trace = line
            .get(..6)
            .is_some_and(|start| start.eq_ignore_ascii_case(b"TRACE "));
        if let Some(credentials) = self.credentials.filter(|_| !is_trace) {
            output.extend(authorization(credentials).bytes());
            output.extend(line_end);
        }
        output.extend(line_end);
    }

    fn write_request_line(&self, line: &[u8], request: &Request, output: &mut Vec<u8>) {
        let Some(authority) = &self.authority else {
            return output.extend(line);
        };
        let (scheme, replaced) = if request.target.is_some() {
            ("", request.authority.clone())
        } else {
            let start = line.iter().take_while(|byte| **byte != b' ').count() + 1;
            // `OPTIONS *` becomes a URL without a path (RFC 9112, section 3.2.4).
            ("http://", start..start + usize::from(line[start] == b'*'))
        };
        output.extend(&line[..replaced.start]);
        output.extend(scheme.bytes().chain(authority.bytes()));
        output.extend(&line[replaced.end..]);
    }
}
