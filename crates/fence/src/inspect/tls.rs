//! The server name in a TLS ClientHello (RFC 8446, section 4.1.2; RFC 6066, section 3).
//!
//! A hello may span records, and one that servers could read in two ways must be refused.
//! Parsers for inspection do neither, so these few fields are read here.

use super::claim::parse_server;
use crate::proxy::Server;

pub(super) const HANDSHAKE: u8 = 22;
const MAJOR_VERSION: u8 = 3;
/// The content types, from `change_cipher_spec` to `heartbeat`.
const CONTENT_TYPES: std::ops::RangeInclusive<u8> = 20..=24;
const RECORD_HEADER_LEN: usize = 5;
const CLIENT_HELLO: u8 = 1;
const SERVER_NAME: [u8; 2] = [0, 0];
const HOST_NAME: [u8; 1] = [0];
/// The legacy version and the random value.
const FIXED_FIELDS_LEN: usize = 2 + 32;

/// What a stream that starts with [`HANDSHAKE`] turns out to be.
#[expect(clippy::large_enum_variant, reason = "it lives only on the stack")]
pub(super) enum Hello {
    /// A ClientHello, with the server that it names.
    Valid(Option<Server>),
    Malformed,
    /// Another protocol. A MongoDB message of 790 bytes starts like a TLS record.
    NotTls,
}

/// Joins the fragments of the first handshake message.
#[derive(Debug, Default)]
pub(super) struct Records {
    /// Where the next record starts in the stream.
    at: usize,
    handshake: Vec<u8>,
}

impl Records {
    /// `stream` is all that the guest has sent. Returns `None` if more is needed.
    pub(super) fn read(&mut self, stream: &[u8]) -> Option<Hello> {
        if *stream.get(1)? != MAJOR_VERSION {
            return Some(Hello::NotTls);
        }
        loop {
            let mut record = Fields(&stream[self.at..]);
            match *record.0.first()? {
                HANDSHAKE => {}
                kind if CONTENT_TYPES.contains(&kind) => return Some(Hello::Malformed),
                _ => return Some(Hello::NotTls),
            }
            record.take(3)?;
            let len = record.length(2)?;
            let kind = self
                .handshake
                .first()
                .or(record.0.first().filter(|_| len > 0));
            if kind.is_some_and(|kind| *kind != CLIENT_HELLO) {
                return Some(Hello::NotTls);
            }
            self.handshake.extend(record.take(len)?);
            self.at = stream.len() - record.0.len();
            if let Some(hello) = self.read_message() {
                return Some(hello);
            }
        }
    }

    /// Whether an unfinished `stream` has shown the type of a ClientHello.
    pub(super) fn is_recognized(stream: &[u8]) -> bool {
        stream.len() > RECORD_HEADER_LEN
    }

    pub(super) const fn memory(&self) -> usize {
        self.handshake.capacity()
    }

    fn read_message(&self) -> Option<Hello> {
        let mut message = Fields(&self.handshake);
        message.take(1)?;
        let mut hello = message.vector(3)?;
        Some(match hello.take(FIXED_FIELDS_LEN) {
            Some(_) => read_hello(hello).unwrap_or(Hello::Malformed),
            None => Hello::NotTls,
        })
    }
}

fn read_hello(mut hello: Fields) -> Option<Hello> {
    let _session_id = hello.vector(1)?;
    let _cipher_suites = hello.vector(2)?;
    let _compression_methods = hello.vector(1)?;
    if hello.0.is_empty() {
        return Some(Hello::Valid(None));
    }
    let mut extensions = hello.last_vector(2)?;
    let mut server = None;
    while !extensions.0.is_empty() {
        let (kind, content) = (extensions.take(2)?, extensions.vector(2)?);
        if kind == SERVER_NAME {
            let named = parse_server(only_host_name(content)?)?;
            if server.replace(named).is_some() {
                return None;
            }
        }
    }
    Some(Hello::Valid(server))
}

fn only_host_name(extension: Fields<'_>) -> Option<&[u8]> {
    let mut list = extension.last_vector(2)?;
    let kind = list.take(1)?;
    (kind == HOST_NAME).then_some(list.last_vector(2)?.0)
}

/// What is left of a structure.
struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    fn take(&mut self, len: usize) -> Option<&'a [u8]> {
        self.0.split_off(..len)
    }

    fn length(&mut self, size: usize) -> Option<usize> {
        let bytes = self.take(size)?.iter();
        Some(bytes.fold(0, |len, byte| len << 8 | usize::from(*byte)))
    }

    /// Bytes after their count, which takes `size` bytes.
    fn vector(&mut self, size: usize) -> Option<Self> {
        let len = self.length(size)?;
        self.take(len).map(Self)
    }

    /// A vector after which nothing may follow.
    fn last_vector(mut self, size: usize) -> Option<Self> {
        self.vector(size).filter(|_| self.0.is_empty())
    }
}
