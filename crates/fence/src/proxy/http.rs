//! HTTP `CONNECT` (RFC 9110, section 9.3.6), with Basic authentication (RFC 7617).

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use httparse::{EMPTY_HEADER, Response, Status};
use passt_inany::Port;

use crate::proxy::handshake::Step;
use crate::proxy::{Credentials, Failure, Server};

/// The most bytes in all of a proxy's heads together.
const MAX_REPLY_LEN: usize = 16 << 10;
const MAX_HEADERS: usize = 100;
const VERSION_PREFIX: &[u8] = b"HTTP/1.";
const PROXY_AUTHENTICATION_REQUIRED: u16 = 407;

const NONSENSE: Failure = Failure::Nonsense("HTTP");

pub(crate) struct Connect {
    has_credentials: bool,
    received: usize,
}

impl Connect {
    /// Also returns the request.
    pub(crate) fn start(
        credentials: Option<&Credentials>,
        server: &Server,
        port: Port,
    ) -> (Self, Vec<u8>) {
        let authority = server.authority(port);
        let login = credentials.map_or(String::new(), |ours| authorization(ours) + "\r\n");
        let request = format!("CONNECT {authority} HTTP/1.1\r\nHost: {authority}\r\n{login}\r\n");
        let connect = Self {
            has_credentials: credentials.is_some(),
            received: 0,
        };
        (connect, request.into_bytes())
    }

    /// `head` grows by one byte with each call.
    pub(crate) fn read(&mut self, head: &[u8]) -> Result<Step, Failure> {
        self.received += 1;
        let starts_well = head.iter().zip(VERSION_PREFIX).all(|(a, b)| a == b);
        if !starts_well || self.received > MAX_REPLY_LEN {
            return Err(NONSENSE);
        }
        if !(head.ends_with(b"\n\r\n") || head.ends_with(b"\n\n")) {
            return Ok(Step::Incomplete);
        }
        match status(head).ok_or(NONSENSE)? {
            // An interim response is followed by another.
            100 | 102..=199 => Ok(Step::Next(Vec::new())),
            200..=299 => Ok(Step::Done),
            PROXY_AUTHENTICATION_REQUIRED if self.has_credentials => Err(Failure::WrongCredentials),
            PROXY_AUTHENTICATION_REQUIRED => Err(Failure::NeedsCredentials),
            other => Err(Failure::Http(other)),
        }
    }
}

fn status(head: &[u8]) -> Option<u16> {
    let mut headers = [EMPTY_HEADER; MAX_HEADERS];
    let mut response = Response::new(&mut headers);
    let parsed = httparse::ParserConfig::default()
        .ignore_invalid_headers_in_responses(true)
        .parse_response(&mut response, head);
    response
        .code
        .filter(|_| matches!(parsed, Ok(Status::Complete(_))))
}

/// The field for Basic authentication (RFC 7617), without a line end.
pub(crate) fn authorization(credentials: &Credentials) -> String {
    let token = STANDARD.encode([credentials.user(), b":", credentials.password()].concat());
    format!("Proxy-Authorization: Basic {token}")
}
