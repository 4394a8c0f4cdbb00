//! A guest's query, and the copy of it that may leave the host.

use passt_inany::Family;
use passt_rules::Name;
use zerocopy::big_endian::U16;
use zerocopy::{FromBytes, IntoBytes};

use crate::dns::message::{
    AUTHENTIC_DATA, CHECKING_DISABLED, CLASS_IN, Header, OPCODE, Question, RECURSION_DESIRED,
    RESPONSE, RecordHeader, TYPE_A, TYPE_AAAA, TYPE_DNSKEY, TYPE_DS, TYPE_NS, TYPE_OPT, TYPE_SOA,
    labels, to_name,
};
use crate::dns::record::records;

/// Real queries have an EDNS record, a signature and the SOA of a zone transfer at most.
const MAX_RECORDS: usize = 8;
/// In the TTL field of an EDNS record (RFC 3225).
const DNSSEC_OK: u32 = 0x8000;
/// The sizes that we ask for. Any other is rounded down, so that it carries no data.
const UDP_SIZES: [u16; 3] = [4096, 1232, 512];
pub(super) const COOKIE: u16 = 10;
/// The lengths of a client's cookie with a server's (RFC 7873, section 4).
const FULL_COOKIE_LENS: std::ops::RangeInclusive<usize> = 16..=40;

/// What we keep of a standard query with one question.
#[derive(Clone, Debug)]
pub(crate) struct Query {
    pub(super) id: u16,
    pub(super) flags: u16,
    /// In the guest's letter case.
    wire_name: Box<[u8]>,
    kind: u16,
    class: u16,
    pub(super) edns: Option<Edns>,
}

#[derive(Clone, Debug)]
pub(super) struct Edns {
    udp_size: u16,
    wants_dnssec: bool,
    /// Only if it includes a server's cookie, and else empty.
    pub(super) cookie: Box<[u8]>,
}

/// Whether a datagram to port 53 is a DNS query, and not a message of a protocol like WireGuard.
pub fn is_query(datagram: &[u8]) -> bool {
    Query::parse(datagram).is_some()
}

/// Whether a TCP stream that starts with `bytes` may be DNS, or `None` if they are too few to tell.
pub fn is_query_stream(bytes: &[u8]) -> Option<bool> {
    // A query is far shorter than the 8 KiB that two printable characters stand for.
    if *bytes.first()? >= b' ' {
        return Some(false);
    }
    let (header, _) = Header::read_from_prefix(bytes.get(size_of::<u16>()..)?).ok()?;
    Some(is_query_header(&header))
}

fn is_query_header(header: &Header) -> bool {
    let counts = [header.answers, header.authorities, header.additionals];
    let records: usize = counts.iter().map(|count| usize::from(count.get())).sum();
    header.flags.get() & (RESPONSE | OPCODE) == 0 && header.questions == 1 && records <= MAX_RECORDS
}

impl Query {
    /// Whatever follows the question is passed over, except for an EDNS record.
    pub(crate) fn parse(message: &[u8]) -> Option<Self> {
        let (header, body) = Header::read_from_prefix(message).ok()?;
        let (question, rest) = Question::split_off(body).filter(|_| is_query_header(&header))?;
        let mut records = records(message, message.len() - rest.len()).take(MAX_RECORDS);
        let edns = records
            .find(|record| record.header.kind == TYPE_OPT)
            .map(|record| Edns {
                udp_size: record.header.class.get(),
                wants_dnssec: record.header.ttl.get() & DNSSEC_OK != 0,
                cookie: full_cookie(&message[record.data])
                    .unwrap_or_default()
                    .into(),
            });
        Some(Self {
            id: header.id.get(),
            flags: header.flags.get(),
            wire_name: question.wire_name.into(),
            kind: question.kind,
            class: question.class,
            edns,
        })
    }

    pub(super) fn question(&self) -> Question<'_> {
        Question {
            wire_name: &self.wire_name,
            kind: self.kind,
            class: self.class,
        }
    }

    /// `None` if it has characters that no rule can spell, as the names of DNS-SD may.
    pub(crate) fn name(&self) -> Option<Name> {
        to_name(&self.wire_name)
    }

    /// The name with `_` for each such character, so that a rule for a parent still applies.
    pub(crate) fn approximate_name(&self) -> Option<Name> {
        let spell = |byte: &u8| match byte.is_ascii_alphanumeric() || *byte == b'-' {
            true => *byte,
            false => b'_',
        };
        let labels = labels(&self.wire_name).map(|label| label.iter().map(spell).collect());
        Name::from_labels(labels.collect::<Vec<Vec<u8>>>().iter().map(Vec::as_slice))
    }

    /// The kind of address that it asks for, if it asks for one.
    pub(crate) const fn family(&self) -> Option<Family> {
        match (self.class, self.kind) {
            (CLASS_IN, TYPE_A) => Some(Family::V4),
            (CLASS_IN, TYPE_AAAA) => Some(Family::V6),
            _ => None,
        }
    }

    /// Whether it is of a type that a validating resolver asks of each zone above a name.
    pub(crate) fn is_about_zone(&self) -> bool {
        self.class == CLASS_IN && [TYPE_DS, TYPE_DNSKEY, TYPE_SOA, TYPE_NS].contains(&self.kind)
    }

    /// The question alone, in lower case and under our `id`.
    ///
    /// Of the rest, only what changes the answer is kept: RD, AD, CD, DO and the UDP size.
    pub(super) fn rebuilt(&self, id: u16) -> Vec<u8> {
        let header = Header {
            id: id.into(),
            flags: (self.flags & (RECURSION_DESIRED | AUTHENTIC_DATA | CHECKING_DISABLED)).into(),
            questions: 1.into(),
            additionals: u16::from(self.edns.is_some()).into(),
            ..Header::default()
        };
        let mut message = header.as_bytes().to_vec();
        let wire_name = &self.wire_name.to_ascii_lowercase();
        Question {
            wire_name,
            ..self.question()
        }
        .write(&mut message);
        if let Some(edns) = &self.edns {
            let fitting = UDP_SIZES.into_iter().find(|size| *size <= edns.udp_size);
            edns.write(fitting.unwrap_or(UDP_SIZES[2]), &[], &mut message);
        }
        message
    }

    pub(super) fn memory(&self) -> usize {
        self.wire_name.len() + self.edns.as_ref().map_or(0, |edns| edns.cookie.len())
    }
}

impl Edns {
    pub(super) fn write(&self, udp_size: u16, options: &[u8], message: &mut Vec<u8>) {
        let header = RecordHeader {
            kind: TYPE_OPT.into(),
            class: udp_size.into(),
            ttl: if self.wants_dnssec { DNSSEC_OK } else { 0 }.into(),
            len: (options.len() as u16).into(),
        };
        // Its owner is the root.
        message.push(0);
        message.extend(header.as_bytes());
        message.extend(options);
    }
}

fn full_cookie(options: &[u8]) -> Option<&[u8]> {
    let (_, cookie) = key_values(options).find(|(code, _)| *code == COOKIE)?;
    FULL_COOKIE_LENS.contains(&cookie.len()).then_some(cookie)
}

/// EDNS options and SVCB parameters alike: a key, a length, and a value.
pub(super) fn key_values(mut bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let ([key, len], rest) = <[U16; 2]>::read_from_prefix(bytes).ok()?;
        let (value, rest) = rest.split_at_checked(len.get().into())?;
        bytes = rest;
        Some((key.get(), value))
    })
}

pub(super) fn write_key_value(key: u16, value: &[u8], bytes: &mut Vec<u8>) {
    bytes.extend(key.to_be_bytes());
    bytes.extend((value.len() as u16).to_be_bytes());
    bytes.extend(value);
}
