//! Collects the guest's next message: a ClientHello, a request head, or the start of neither.

use super::MAX_HEAD_LEN;
use super::request::{Request, lines};
use super::scanner::{Scanner, Text};
use super::tls::{self, Hello, Records};
use crate::Reason;
use crate::proxy::Server;

/// A message that has been read as far as is needed.
#[derive(Debug)]
pub(super) enum Message {
    /// A ClientHello, with its SNI.
    Hello(Option<Server>),
    Request(Request),
    Ssh,
    /// Another protocol.
    Other,
    /// TLS or HTTP that cannot be followed, with the request so far.
    Unreadable(Reason, Option<Request>),
}

/// How much an unfinished message looks like TLS or HTTP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Resemblance {
    None,
    Likely,
    Clear,
}

/// The first byte says which of the two parsers is used.
#[derive(Debug, Default)]
pub(super) struct Reader {
    records: Records,
    scanner: Scanner,
}

impl Reader {
    /// Moves some of `bytes` to `held`, which has the message so far, but nothing past a head.
    pub(super) fn read(&mut self, held: &mut Vec<u8>, bytes: &mut &[u8]) -> Option<Message> {
        let fitting = &bytes[..bytes.len().min(MAX_HEAD_LEN - held.len())];
        let is_tls = held.first().or(fitting.first()) == Some(&tls::HANDSHAKE);
        let piece = match is_tls {
            true => fitting,
            false => lines(fitting).next().unwrap_or_default(),
        };
        held.extend(piece);
        *bytes = &bytes[piece.len()..];
        let message = if is_tls {
            self.records.read(held).map(|hello| match hello {
                Hello::Valid(server) => Message::Hello(server),
                Hello::Malformed => Message::Unreadable(Reason::Ambiguous, None),
                Hello::NotTls => Message::Other,
            })
        } else {
            self.scanner.read(held).map(|text| match text {
                Text::Head => Message::Request(Request::parse(held)),
                Text::Ssh => Message::Ssh,
                Text::Other => Message::Other,
            })
        };
        message
            .or_else(|| (held.len() == MAX_HEAD_LEN).then(|| self.cut_short(held, Reason::TooLong)))
    }

    pub(super) fn resemblance(&self, held: &[u8]) -> Resemblance {
        match held {
            [tls::HANDSHAKE, ..] if Records::is_recognized(held) => Resemblance::Clear,
            [tls::HANDSHAKE, ..] => Resemblance::Likely,
            _ if self.scanner.is_recognized() => Resemblance::Clear,
            _ if self.scanner.is_likely(held) => Resemblance::Likely,
            _ => Resemblance::None,
        }
    }

    /// What `held` amounts to, if no more of it will be read.
    pub(super) fn cut_short(&self, held: &[u8], reason: Reason) -> Message {
        // The last line may end in the middle of a name.
        let whole_lines = held
            .iter()
            .rposition(|byte| *byte == b'\n')
            .map_or(0, |at| at + 1);
        let request = self
            .scanner
            .has_request_line()
            .then(|| Request::parse(&held[..whole_lines]));
        let is_unreadable = match self.resemblance(held) {
            Resemblance::Clear => true,
            // A server may yet take the rest of a long URL, and a `Host` after it.
            Resemblance::Likely => reason == Reason::TooLong,
            Resemblance::None => request
                .as_ref()
                .is_some_and(|request| request.has_critical_field),
        };
        match is_unreadable {
            true => Message::Unreadable(reason, request),
            false => Message::Other,
        }
    }

    pub(super) const fn memory(&self) -> usize {
        self.records.memory()
    }
}
