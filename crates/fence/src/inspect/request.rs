//! The servers that an HTTP/1 request names, and where it ends (RFC 9112).
//!
//! A general parser either accepts a head or gives up. We need the names even in a head that is
//! malformed, and must know whether two servers could read it differently.

use std::ops::Range;

use passt_inany::Port;

use super::body::Body;
use super::claim::{Target, parse_authority};
use super::scanner::contains;
use crate::proxy::Server;

/// The most different `Host` fields that are judged. More than one is ambiguous anyway.
const MAX_HOSTS: usize = 4;
/// The fields that say whom a request is for, and what follows it.
const CRITICAL_FIELDS: [&str; 4] = ["host", "content-length", "transfer-encoding", "upgrade"];

/// What a request head says.
#[derive(Debug, Default)]
pub(super) struct Request {
    pub(super) hosts: Vec<Server>,
    /// From an absolute URL, or from `CONNECT`.
    pub(super) target: Option<Target>,
    /// Where the head spells the target's host and port.
    pub(super) authority: Range<usize>,
    /// The target is a path, so it names no server.
    pub(super) has_plain_target: bool,
    pub(super) is_connect: bool,
    pub(super) has_upgrade: bool,
    pub(super) offers_http2: bool,
    pub(super) body: Option<Body>,
    /// It is malformed, or servers could differ about whom it is for or where it ends.
    pub(super) is_ambiguous: bool,
    /// It has a field that names a server or announces a body.
    pub(super) has_critical_field: bool,
}

impl Request {
    /// `head` starts with a request line. It may be cut short.
    pub(super) fn parse(head: &[u8]) -> Self {
        let mut request = Self::default();
        let line = lines(head).next().unwrap_or_default();
        let is_http11 = request.read_request_line(line);
        request.is_ambiguous |= is_http11.is_none();
        let mut has_framing = false;
        for field in fields(head) {
            let is_clear = request.read_field(field, &mut has_framing).is_some();
            request.is_ambiguous |= !is_clear;
        }
        // Scripts end lines with a bare LF. A server that does not see those as line ends would
        // find other fields than we do, so they must not be mixed with CRLF or announce a body.
        let has_crlf = line.ends_with(b"\r\n");
        let is_uniform = |line: &[u8]| line.ends_with(b"\r\n") == has_crlf && is_clean(line);
        let may_have_body = match request.body {
            None => true,
            Some(Body::Length(_)) => has_crlf && !request.is_connect,
            Some(_) => has_crlf && !request.is_connect && is_http11 == Some(true),
        };
        request.is_ambiguous |=
            !lines(head).all(is_uniform) || !may_have_body || request.hosts.len() > 1;
        request
    }

    /// Returns whether the version is 1.1, or `None` if the line is malformed.
    fn read_request_line(&mut self, line: &[u8]) -> Option<bool> {
        let mut words = words(line);
        let (method, target, version) = (words.next()?, words.next()?, words.next()?);
        self.is_connect = method.eq_ignore_ascii_case(b"CONNECT");
        self.has_plain_target = !self.is_connect && matches!(target, [b'/', ..] | b"*");
        if !self.has_plain_target {
            self.read_target(target, method.len() + 1)?;
        }
        let is_plain = [method, target, version].join(&b' ') == without_line_end(line);
        match version {
            b"HTTP/1.1" if is_plain => Some(true),
            b"HTTP/1.0" if is_plain => Some(false),
            _ => None,
        }
    }

    fn read_target(&mut self, target: &[u8], offset: usize) -> Option<()> {
        let (start, authority, default_port) = if self.is_connect {
            (0, target, None)
        } else {
            let colon = target.iter().position(|byte| *byte == b':')?;
            let rest = target[colon..].strip_prefix(b"://")?;
            let port = match &target[..colon].to_ascii_lowercase()[..] {
                b"http" | b"ws" => 80,
                b"https" | b"wss" => 443,
                b"ftp" => 21,
                _ => return None,
            };
            let authority = rest.split(|byte| b"/?".contains(byte)).next()?;
            (target.len() - rest.len(), authority, Some(Port(port)))
        };
        let (server, port) = parse_authority(authority)?;
        let port = port.or(default_port)?;
        self.target = Some(Target { server, port });
        self.authority = offset + start..offset + start + authority.len();
        Some(())
    }

    /// Returns `None` if the field makes the request ambiguous.
    fn read_field(&mut self, field: &[u8], has_framing: &mut bool) -> Option<()> {
        let (name, value) = split_field(field)?;
        let is_critical = is_critical(name);
        self.has_critical_field |= is_critical;
        match &name.trim_ascii().to_ascii_lowercase()[..] {
            b"host" if value.is_empty() => {}
            b"host" => {
                let (server, _) = parse_authority(value)?;
                if !self.hosts.contains(&server) && self.hosts.len() < MAX_HOSTS {
                    self.hosts.push(server);
                }
            }
            b"content-length" => {
                value.iter().all(u8::is_ascii_digit).then_some(())?;
                let len = str::from_utf8(value).ok()?.parse().ok()?;
                self.set_body((len > 0).then_some(Body::Length(len)), has_framing)?;
            }
            b"transfer-encoding" => {
                let mut codings = list(value);
                let is_chunked = |coding: &[u8]| coding.eq_ignore_ascii_case(b"chunked");
                let is_last = codings.next_back().is_some_and(is_chunked);
                (is_last && !codings.any(is_chunked) && self.body.is_none()).then_some(())?;
                self.set_body(Some(Body::ChunkSize), has_framing)?;
            }
            b"upgrade" => {
                self.has_upgrade = true;
                self.offers_http2 |= contains(value, b"h2") || contains(value, b"HTTP/2");
            }
            // A proxy removes the fields that are listed here.
            b"connection" => {
                let is_needed =
                    |name: &[u8]| self::is_critical(name) && !name.eq_ignore_ascii_case(b"upgrade");
                (!list(value).any(is_needed)).then_some(())?;
            }
            _ if is_critical => return None,
            _ => {}
        }
        // Some servers take a continuation line for a field of its own.
        let is_harmless = |line: &[u8]| {
            !is_critical && split_field(line).is_none_or(|(name, _)| !self::is_critical(name))
        };
        (is_field(field) && lines(field).skip(1).all(is_harmless)).then_some(())
    }

    fn set_body(&mut self, body: Option<Body>, has_framing: &mut bool) -> Option<()> {
        let agrees = !std::mem::replace(has_framing, true) || self.body == body;
        self.body = body;
        agrees.then_some(())
    }
}

/// Gateways that follow CGI read `_` as `-`.
pub(super) fn is_critical(name: &[u8]) -> bool {
    let name = name.trim_ascii().iter().map(|byte| match byte {
        b'_' => b'-',
        _ => byte.to_ascii_lowercase(),
    });
    CRITICAL_FIELDS
        .iter()
        .any(|known| known.bytes().eq(name.clone()))
}

/// RFC 9110, section 5.6.2.
pub(super) fn is_token_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte)
}

/// Whether `line` starts with a token and a colon.
pub(super) fn is_field(line: &[u8]) -> bool {
    let end = line.iter().position(|byte| !is_token_byte(*byte));
    end.is_some_and(|end| end > 0 && line[end] == b':')
}

/// Whether `line` is free of the bytes that some servers take for its end.
pub(super) fn is_clean(line: &[u8]) -> bool {
    !without_line_end(line)
        .iter()
        .any(|byte| b"\0\r".contains(byte))
}

fn without_line_end(line: &[u8]) -> &[u8] {
    let bare = line.strip_suffix(b"\r\n").or(line.strip_suffix(b"\n"));
    bare.unwrap_or(line)
}

pub(super) fn words(line: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    line.split(u8::is_ascii_whitespace)
        .filter(|word| !word.is_empty())
}

/// The members of a comma-separated value.
pub(super) fn list(value: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    value.split(|byte| *byte == b',').map(<[u8]>::trim_ascii)
}

/// The lines of `text`, with their ends.
pub(super) fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split_inclusive(|byte| *byte == b'\n')
}

/// The fields after the first line of `head`, each with its continuation lines and line ends.
pub(super) fn fields(head: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut rest = &head[lines(head).next().map_or(0, <[u8]>::len)..];
    std::iter::from_fn(move || {
        let mut lines = lines(rest);
        let first = lines
            .next()
            .filter(|line| !without_line_end(line).is_empty())?;
        let continued = lines.take_while(|line| matches!(line, [b' ' | b'\t', ..]));
        rest.split_off(..first.len() + continued.map(<[u8]>::len).sum::<usize>())
    })
}

/// A field's name as it was written, and its value without surrounding space.
pub(super) fn split_field(field: &[u8]) -> Option<(&[u8], &[u8])> {
    let colon = field.iter().position(|byte| *byte == b':')?;
    Some((&field[..colon], field[colon + 1..].trim_ascii()))
}
