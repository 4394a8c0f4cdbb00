//! A lookup of our own, for a name whose synthetic address the guest has used.

use passt_inany::{Addr, Family};
use passt_rules::Name;
use zerocopy::{FromBytes, IntoBytes};

use super::Answer;
use super::message::{
    CLASS_IN, Header, NOERROR, NXDOMAIN, Question, RECURSION_DESIRED, RESPONSE, TYPE_A, TYPE_AAAA,
};

/// A query for the addresses of one name, in one IP version.
#[derive(Clone, Debug)]
pub struct OwnQuery {
    message: Vec<u8>,
    family: Family,
}

/// What a resolver has said to an [`OwnQuery`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Found {
    /// The first of the name's addresses.
    Address(Addr),
    /// The name has no such address.
    Nothing,
    /// The resolver has failed, and another may know.
    Failure,
}

impl OwnQuery {
    pub(crate) fn new(name: &Name, family: Family, id: u16) -> Self {
        let header = Header {
            id: id.into(),
            flags: RECURSION_DESIRED.into(),
            questions: 1.into(),
            ..Header::default()
        };
        let labels = name.as_str().split('.').chain([""]);
        let wire_name: Vec<u8> = labels
            .flat_map(|label| [label.len() as u8].into_iter().chain(label.bytes()))
            .collect();
        let kind = match family {
            Family::V4 => TYPE_A,
            Family::V6 => TYPE_AAAA,
        };
        let mut message = header.as_bytes().to_vec();
        Question {
            wire_name: &wire_name,
            kind,
            class: CLASS_IN,
        }
        .write(&mut message);
        Self { message, family }
    }

    /// The datagram to send.
    pub fn message(&self) -> &[u8] {
        &self.message
    }

    /// The IP version that it asks for.
    pub fn family(&self) -> Family {
        self.family
    }

    /// What `reply` says, or `None` if it is no reply to this query.
    pub fn read_reply(&self, reply: &[u8]) -> Option<Found> {
        let ((ours, asked), (theirs, answered)) = (split(&self.message)?, split(reply)?);
        let is_ours =
            theirs.id == ours.id && theirs.flags.get() & RESPONSE != 0 && answered.is_same(&asked);
        let answer = Answer::parse(reply).filter(|_| is_ours)?;
        let mut addresses = answer.addresses.iter().map(|(addr, _)| *addr);
        Some(
            match (
                answer.rcode,
                addresses.find(|addr| addr.family() == self.family),
            ) {
                (NOERROR, Some(addr)) => Found::Address(addr),
                (NOERROR | NXDOMAIN, _) => Found::Nothing,
                _ => Found::Failure,
            },
        )
    }
}

fn split(message: &[u8]) -> Option<(Header, Question<'_>)> {
    let (header, body) = Header::read_from_prefix(message).ok()?;
    Some((header, Question::split_off(body)?.0))
}
