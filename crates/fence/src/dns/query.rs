//! A guest's query, and the replies that we make ourselves.

use std::net::Ipv4Addr;

use passt_rules::Name;
use zerocopy::{FromBytes, IntoBytes};

use crate::dns::message::{
    CLASS_IN, Header, OPCODE, Question, RECURSION_AVAILABLE, RECURSION_DESIRED, RESPONSE,
    RecordHeader, TYPE_A, TYPE_OPT,
};

const NOERROR: u16 = 0;
const NXDOMAIN: u16 = 3;
const REFUSED: u16 = 5;

/// A pointer to the question's name.
const QUESTION_NAME: [u8; 2] = [0xc0, size_of::<Header>() as u8];
const ROOT: [u8; 1] = [0];
const UDP_PAYLOAD_SIZE: u16 = 1232;
/// The EDNS option "Extended DNS Error: Blocked" (RFC 8914).
const BLOCKED: [u8; 6] = [0, 15, 0, 2, 0, 15];
/// Short, so that a client asks again and keeps its stand-in address from being reused.
const STAND_IN_TTL: u32 = 60;

/// A message that asks for a reply.
#[derive(Clone, Copy, Debug)]
pub struct Query<'a> {
    header: Header,
    /// `None` unless the message is one question and at most an EDNS record.
    question: Option<Question<'a>>,
}

impl<'a> Query<'a> {
    /// `None` if `message` is too short to reply to, or is itself a reply.
    pub fn parse(message: &'a [u8]) -> Option<Self> {
        let (header, body) = Header::read_from_prefix(message).ok()?;
        let question = only_question(&header, body);
        (header.flags.get() & RESPONSE == 0).then_some(Self { header, question })
    }

    /// The name in question, unless the query is malformed or holds anything more.
    pub fn name(&self) -> Option<Name> {
        self.question?.name()
    }

    /// Whether it asks for an IPv4 address.
    pub fn asks_for_ipv4(&self) -> bool {
        self.question
            .is_some_and(|question| (question.kind, question.class) == (TYPE_A, CLASS_IN))
    }

    /// The reply to a query that is denied.
    ///
    /// That is `REFUSED`, except to a plain query without EDNS, which gets `NXDOMAIN`: musl
    /// takes no notice of `REFUSED`, waits five seconds and then drops its search list.
    pub fn refusal(&self) -> Vec<u8> {
        let is_plain = self.question.is_some() && !self.has_edns();
        let rcode = if is_plain { NXDOMAIN } else { REFUSED };
        self.reply(rcode, None, &BLOCKED)
    }

    /// A reply that gives `address`, or says that the name has no record of that type.
    pub fn answer(&self, address: Option<Ipv4Addr>) -> Vec<u8> {
        self.reply(NOERROR, address.filter(|_| self.asks_for_ipv4()), &[])
    }

    fn has_edns(&self) -> bool {
        self.question.is_some() && self.header.additionals == 1
    }

    fn reply(&self, rcode: u16, address: Option<Ipv4Addr>, edns_options: &[u8]) -> Vec<u8> {
        let echoed = self.header.flags.get() & (OPCODE | RECURSION_DESIRED);
        let header = Header {
            id: self.header.id,
            flags: (RESPONSE | RECURSION_AVAILABLE | echoed | rcode).into(),
            questions: u16::from(self.question.is_some()).into(),
            answers: u16::from(address.is_some()).into(),
            authorities: 0.into(),
            additionals: u16::from(self.has_edns()).into(),
        };
        let mut reply = header.as_bytes().to_vec();
        if let Some(question) = self.question {
            reply.extend(question.wire_name);
            reply.extend(question.kind.to_be_bytes());
            reply.extend(question.class.to_be_bytes());
        }
        if let Some(address) = address {
            reply.extend(QUESTION_NAME);
            append_record(
                &mut reply,
                TYPE_A,
                CLASS_IN,
                STAND_IN_TTL,
                &address.octets(),
            );
        }
        if self.has_edns() {
            reply.extend(ROOT);
            append_record(&mut reply, TYPE_OPT, UDP_PAYLOAD_SIZE, 0, edns_options);
        }
        reply
    }
}

fn only_question<'a>(header: &Header, body: &'a [u8]) -> Option<Question<'a>> {
    let (question, rest) = Question::split_off(body)?;
    let is_rest_expected = match header.additionals.get() {
        0 => rest.is_empty(),
        1 => is_edns_record(rest),
        _ => false,
    };
    let counts = [header.questions, header.answers, header.authorities].map(|count| count.get());
    let is_standard = header.flags.get() & OPCODE == 0;
    (is_standard && counts == [1, 0, 0] && is_rest_expected).then_some(question)
}

fn is_edns_record(record: &[u8]) -> bool {
    let fields = record.strip_prefix(&ROOT).unwrap_or_default();
    RecordHeader::read_from_prefix(fields).is_ok_and(|(header, options)| {
        header.kind == TYPE_OPT && usize::from(header.len.get()) == options.len()
    })
}

fn append_record(message: &mut Vec<u8>, kind: u16, class: u16, ttl: u32, data: &[u8]) {
    let header = RecordHeader {
        kind: kind.into(),
        class: class.into(),
        ttl: ttl.into(),
        len: (data.len() as u16).into(),
    };
    message.extend(header.as_bytes());
    message.extend(data);
}
