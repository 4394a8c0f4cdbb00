//! Finds the end of a request's body (RFC 9112, sections 6 and 7.1).

use super::request::{is_clean, is_critical, is_field, split_field};

/// The part of a body that comes next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Body {
    /// So many bytes, and then the next request.
    Length(u64),
    ChunkSize,
    ChunkData(u64),
    ChunkEnd,
    Trailer,
}

/// A line of a chunked body that servers could read in different ways.
pub(super) struct BadLine;

impl Body {
    /// How many bytes need no reading. If none, a line comes next.
    pub(super) const fn data_len(self) -> u64 {
        match self {
            Self::Length(len) | Self::ChunkData(len) => len,
            _ => 0,
        }
    }

    /// What follows `count` bytes of data, or `None` at the body's end.
    pub(super) const fn after_data(self, count: u64) -> Option<Self> {
        match self {
            Self::Length(len) if count < len => Some(Self::Length(len - count)),
            Self::Length(_) => None,
            Self::ChunkData(len) if count < len => Some(Self::ChunkData(len - count)),
            Self::ChunkData(_) => Some(Self::ChunkEnd),
            other => Some(other),
        }
    }

    /// What follows `line`, or `None` at the body's end.
    pub(super) fn after_line(self, line: &[u8]) -> Result<Option<Self>, BadLine> {
        let text = line.strip_suffix(b"\r\n").filter(|_| is_clean(line));
        match (self, text.ok_or(BadLine)?) {
            (Self::ChunkSize, text) => match chunk_size(text).ok_or(BadLine)? {
                0 => Ok(Some(Self::Trailer)),
                len => Ok(Some(Self::ChunkData(len))),
            },
            (Self::ChunkEnd, []) => Ok(Some(Self::ChunkSize)),
            (Self::Trailer, []) => Ok(None),
            (Self::Trailer, field) if is_trailer(field) => Ok(Some(Self::Trailer)),
            _ => Err(BadLine),
        }
    }
}

fn is_trailer(field: &[u8]) -> bool {
    is_field(field) && split_field(field).is_some_and(|(name, _)| !is_critical(name))
}

fn chunk_size(text: &[u8]) -> Option<u64> {
    let digits = text
        .iter()
        .take_while(|byte| byte.is_ascii_hexdigit())
        .count();
    let (size, extensions) = text.split_at(digits);
    // A server may follow an open quotation past the end of the line.
    let quotes = extensions.iter().filter(|byte| **byte == b'"').count();
    let is_closed = quotes % 2 == 0 && !extensions.contains(&b'\\');
    (is_closed && matches!(extensions.trim_ascii_start(), [] | [b';', ..])).then_some(())?;
    u64::from_str_radix(str::from_utf8(size).ok()?, 16).ok()
}
