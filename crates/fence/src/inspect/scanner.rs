//! Tells an HTTP/1 request from other text, and finds the end of its head.

use super::request::{is_field, is_token_byte, words};

/// Any token can be a method. After one of these, even an odd line is taken for a request.
const COMMON_METHODS: [&[u8]; 9] = [
    b"GET", b"HEAD", b"POST", b"PUT", b"DELETE", b"CONNECT", b"OPTIONS", b"TRACE", b"PATCH",
];

/// What a stream that does not start like TLS turns out to be.
pub(super) enum Text {
    /// A request head, which ends with the last byte.
    Head,
    Ssh,
    Other,
}

/// Looks at each byte once or twice, however the stream is split.
#[derive(Debug, Default)]
pub(super) struct Scanner {
    scanned: usize,
    line_start: usize,
    has_method: bool,
    has_odd_line: bool,
}

impl Scanner {
    /// `head` is all so far, and has grown by at most one line. Returns `None` if more is needed.
    pub(super) fn read(&mut self, head: &[u8]) -> Option<Text> {
        let new = &head[std::mem::replace(&mut self.scanned, head.len())..];
        if !self.has_method
            && let Some(byte) = new.iter().find(|byte| !is_token_byte(**byte))
        {
            self.has_method = true;
            if !byte.is_ascii_whitespace() && !head.starts_with(b"SSH-") {
                return Some(Text::Other);
            }
        }
        if !new.ends_with(b"\n") {
            return None;
        }
        let is_first = !self.has_request_line();
        match &head[std::mem::replace(&mut self.line_start, head.len())..] {
            line if is_first && is_request_line(line) => {}
            line if is_first && is_ssh_banner(line) => return Some(Text::Ssh),
            _ if is_first => return Some(Text::Other),
            b"\n" | b"\r\n" => return Some(Text::Head),
            [b' ' | b'\t', ..] => {}
            line => self.has_odd_line |= !is_field(line),
        }
        None
    }

    pub(super) const fn has_request_line(&self) -> bool {
        self.line_start > 0
    }

    /// Whether there is a request line, and nothing but fields after it.
    pub(super) const fn is_recognized(&self) -> bool {
        self.has_request_line() && !self.has_odd_line
    }

    /// Whether the unfinished first line in `head` starts as most requests do.
    pub(super) fn is_likely(&self, head: &[u8]) -> bool {
        let agrees = |method: &&[u8]| {
            let start = method.iter().chain(b" ");
            start.zip(head).all(|(a, b)| a == b)
        };
        !self.has_request_line() && COMMON_METHODS.iter().any(agrees)
    }
}

/// Takes in what lenient servers accept, but not a line of a log or a chat that quotes `HTTP/`.
fn is_request_line(line: &[u8]) -> bool {
    let mut words = words(line);
    let (Some(method), Some(target), Some(last)) = (words.next(), words.next(), words.next_back())
    else {
        return false;
    };
    let is_common = COMMON_METHODS
        .iter()
        .any(|known| known.eq_ignore_ascii_case(method));
    let is_target = matches!(target, [b'/', ..] | b"*") || contains(target, b"://");
    let is_version = last
        .get(..5)
        .is_some_and(|name| name.eq_ignore_ascii_case(b"HTTP/"));
    let is_http2_preface = (method, last) == (b"PRI", b"HTTP/2.0");
    is_version && !is_http2_preface && (is_common || (is_target && words.next().is_none()))
}

/// RFC 4253, section 4.2. Its comment must not make it a request line for any server.
fn is_ssh_banner(line: &[u8]) -> bool {
    (line.starts_with(b"SSH-2.0-") || line.starts_with(b"SSH-1.99-")) && !contains(line, b"HTTP/")
}

pub(super) fn contains(text: &[u8], part: &[u8]) -> bool {
    text.windows(part.len())
        .any(|window| window.eq_ignore_ascii_case(part))
}
