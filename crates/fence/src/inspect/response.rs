//! What we need to know of the first response on a connection.

use super::MAX_RESPONSE_LEN;
use super::request::{fields, lines, list, split_field, words};
use super::scanner::contains;

const VERSION_PREFIX: &[u8] = b"HTTP/1.";

/// A response head. The default stands for one that could not be read.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Response {
    pub(super) status: Option<u16>,
    /// It announces a body, which a proxy that opens a tunnel does not (RFC 9110, section 9.3.6).
    pub(super) has_framing: bool,
    /// As a proxy, its sender will read the next request too, and not just relay it.
    pub(super) reads_next_request: bool,
}

impl Response {
    /// `bytes` are the first that the server has sent. Returns `None` if more are needed.
    pub(super) fn parse(bytes: &[u8]) -> Option<Self> {
        if !bytes.iter().zip(VERSION_PREFIX).all(|(a, b)| a == b) {
            return Some(Self::default());
        }
        let is_whole = lines(bytes).any(|line| matches!(line, b"\n" | b"\r\n"));
        if !is_whole && bytes.len() < MAX_RESPONSE_LEN {
            return None;
        }
        let status = words(bytes)
            .nth(1)
            .and_then(|code| str::from_utf8(code).ok());
        let mut response = Self {
            status: status.and_then(|code| code.parse().ok()),
            has_framing: false,
            reads_next_request: true,
        };
        for (name, value) in fields(bytes).filter_map(split_field) {
            match &name.to_ascii_lowercase()[..] {
                b"content-length" | b"transfer-encoding" => response.has_framing = true,
                b"connection" | b"proxy-connection" => {
                    let closes = list(value).any(|option| option.eq_ignore_ascii_case(b"close"));
                    response.reads_next_request &= !closes;
                }
                // Tinyproxy relays all that follows the first request, without saying so.
                b"via" => response.reads_next_request &= !contains(value, b"tinyproxy"),
                _ => {}
            }
        }
        Some(response)
    }
}
