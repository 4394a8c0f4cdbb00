//! The replies that we make ourselves.

use std::net::IpAddr;

use passt_inany::Addr;
use zerocopy::{FromBytes, IntoBytes};

use crate::dns::Query;
use crate::dns::message::{
    CHECKING_DISABLED, CLASS_IN, Header, NOERROR, NXDOMAIN, OPCODE, RECURSION_AVAILABLE,
    RECURSION_DESIRED, REFUSED, RESPONSE, RecordHeader,
};
use crate::dns::query::{COOKIE, write_key_value};

/// A pointer to the question's name.
const QUESTION_NAME: [u8; 2] = [0xc0, size_of::<Header>() as u8];
const UDP_SIZE: u16 = 1232;
/// The EDNS option "Extended DNS Error", and its code "Blocked" (RFC 8914).
const EXTENDED_ERROR: u16 = 15;
const BLOCKED: u16 = 15;
/// Short, so that a client asks again and its name stays in our tables.
const TTL: u32 = 60;
/// So many fit into 512 bytes with any name.
const MAX_ADDRESSES: usize = 6;

impl Query {
    /// The reply to a query that is denied.
    ///
    /// It is `NXDOMAIN`, the only code after which glibc, musl and c-ares all go on with their
    /// search list. It has no SOA, so it is not cached, and a change of rules shows at once.
    pub(crate) fn denial(&self) -> Vec<u8> {
        self.reply(NXDOMAIN, &[])
    }

    /// A reply with those of `addresses` that were asked for, which may be none.
    pub(crate) fn answer(&self, addresses: impl IntoIterator<Item = Addr>) -> Vec<u8> {
        let wanted = addresses
            .into_iter()
            .filter(|addr| Some(addr.family()) == self.family());
        self.reply(NOERROR, &wanted.take(MAX_ADDRESSES).collect::<Vec<_>>())
    }

    fn reply(&self, rcode: u16, addresses: &[Addr]) -> Vec<u8> {
        let echoed = self.flags & (RECURSION_DESIRED | CHECKING_DISABLED);
        let header = Header {
            id: self.id.into(),
            flags: (RESPONSE | RECURSION_AVAILABLE | echoed | rcode).into(),
            questions: 1.into(),
            answers: (addresses.len() as u16).into(),
            authorities: 0.into(),
            additionals: u16::from(self.edns.is_some()).into(),
        };
        let mut reply = header.as_bytes().to_vec();
        self.question().write(&mut reply);
        for addr in addresses {
            let octets = match addr.to_ip() {
                IpAddr::V4(addr) => addr.octets().to_vec(),
                IpAddr::V6(addr) => addr.octets().to_vec(),
            };
            let record = RecordHeader {
                kind: self.question().kind.into(),
                class: CLASS_IN.into(),
                ttl: TTL.into(),
                len: (octets.len() as u16).into(),
            };
            reply.extend([&QUESTION_NAME, record.as_bytes(), &octets].concat());
        }
        if let Some(edns) = &self.edns {
            let mut options = Vec::new();
            // A client that has a server's cookie drops replies without one. A client that has
            // none must not get one from us, or it would drop the server's replies.
            if !edns.cookie.is_empty() {
                write_key_value(COOKIE, &edns.cookie, &mut options);
            }
            if rcode == NXDOMAIN {
                write_key_value(EXTENDED_ERROR, &BLOCKED.to_be_bytes(), &mut options);
            }
            edns.write(UDP_SIZE, &options, &mut reply);
        }
        reply
    }
}

/// `REFUSED`, for a message that is not a [`Query`], unless it is too short or itself a reply.
pub(crate) fn refusal(message: &[u8]) -> Option<Vec<u8>> {
    let (request, _) = Header::read_from_prefix(message).ok()?;
    let flags = request.flags.get();
    let header = Header {
        id: request.id,
        flags: (RESPONSE | (flags & (OPCODE | RECURSION_DESIRED)) | REFUSED).into(),
        ..Header::default()
    };
    (flags & RESPONSE == 0).then(|| header.as_bytes().to_vec())
}
