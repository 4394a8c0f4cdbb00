//! The parts that queries and answers share (RFC 1035, section 4.1).
//!
//! These are read here, not by a general parser, because a fence must pass types that it
//! does not know and must see every byte of a query.

use passt_rules::Name;
use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

pub(crate) const RESPONSE: u16 = 0x8000;
pub(crate) const OPCODE: u16 = 0x7800;
pub(crate) const RECURSION_DESIRED: u16 = 0x0100;
pub(crate) const RECURSION_AVAILABLE: u16 = 0x0080;
pub(crate) const AUTHENTIC_DATA: u16 = 0x0020;
pub(crate) const CHECKING_DISABLED: u16 = 0x0010;
pub(crate) const RCODE: u16 = 0x000f;

pub(crate) const NOERROR: u16 = 0;
pub(crate) const NXDOMAIN: u16 = 3;
pub(crate) const REFUSED: u16 = 5;

pub(crate) const TYPE_A: u16 = 1;
pub(crate) const TYPE_NS: u16 = 2;
pub(crate) const TYPE_CNAME: u16 = 5;
pub(crate) const TYPE_SOA: u16 = 6;
pub(crate) const TYPE_AAAA: u16 = 28;
pub(crate) const TYPE_OPT: u16 = 41;
pub(crate) const TYPE_DS: u16 = 43;
pub(crate) const TYPE_DNSKEY: u16 = 48;
pub(crate) const TYPE_SVCB: u16 = 64;
pub(crate) const TYPE_HTTPS: u16 = 65;
pub(crate) const CLASS_IN: u16 = 1;

pub(crate) const MAX_LABEL_LEN: u8 = 63;
pub(crate) const MAX_NAME_LEN: usize = 255;

#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct Header {
    pub(crate) id: U16,
    pub(crate) flags: U16,
    pub(crate) questions: U16,
    pub(crate) answers: U16,
    pub(crate) authorities: U16,
    pub(crate) additionals: U16,
}

/// What follows a record's name.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct RecordHeader {
    pub(crate) kind: U16,
    pub(crate) class: U16,
    pub(crate) ttl: U32,
    pub(crate) len: U16,
}

/// A message's only question.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Question<'a> {
    /// The name as it was sent, with its final zero.
    pub(crate) wire_name: &'a [u8],
    pub(crate) kind: u16,
    pub(crate) class: u16,
}

impl<'a> Question<'a> {
    /// Splits it off `body`. Nothing comes before it that its name could point to.
    pub(crate) fn split_off(body: &'a [u8]) -> Option<(Self, &'a [u8])> {
        let len = labels(body).map(|label| label.len() + 1).sum::<usize>() + 1;
        let (wire_name, rest) = body.split_at_checked(len)?;
        let ([kind, class], rest) = <[U16; 2]>::read_from_prefix(rest).ok()?;
        let question = Self {
            wire_name,
            kind: kind.get(),
            class: class.get(),
        };
        (len <= MAX_NAME_LEN && wire_name.last() == Some(&0)).then_some((question, rest))
    }

    /// Whether both ask the same, whatever their letter case.
    pub(crate) fn is_same(&self, other: &Question<'_>) -> bool {
        (self.kind, self.class) == (other.kind, other.class)
            && is_same_name(self.wire_name, other.wire_name)
    }

    pub(crate) fn write(&self, message: &mut Vec<u8>) {
        message.extend(self.wire_name);
        message.extend(self.kind.to_be_bytes());
        message.extend(self.class.to_be_bytes());
    }
}

/// No label's length is the code of a letter, so this folds only the text.
pub(crate) fn is_same_name(wire_name: &[u8], other: &[u8]) -> bool {
    wire_name.eq_ignore_ascii_case(other)
}

/// `None` if it has characters that no rule can spell.
pub(crate) fn to_name(wire_name: &[u8]) -> Option<Name> {
    Name::from_labels(labels(wire_name))
}

/// The labels at the start of `rest`, up to the first byte that is not a label's length.
pub(crate) fn labels(mut rest: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (&len @ 1..=MAX_LABEL_LEN, tail) = rest.split_first()? else {
            return None;
        };
        let (label, tail) = tail.split_at_checked(len.into())?;
        rest = tail;
        Some(label)
    })
}
