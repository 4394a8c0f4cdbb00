//! HTTPS and SVCB records (RFC 9460).

use std::ops::Range;

use passt_inany::Addr;
use zerocopy::FromBytes;

use crate::dns::message::{AUTHENTIC_DATA, Header, Question, TYPE_HTTPS, TYPE_SVCB};
use crate::dns::query::{key_values, write_key_value};
use crate::dns::record::{Record, name_at, records};

const IPV4_HINT: u16 = 4;
const ECH: u16 = 5;
const IPV6_HINT: u16 = 6;
/// The last key for private use. Clients pass over keys that they do not know.
const PADDING: u16 = 65534;
const KEY_AND_LENGTH_LEN: usize = 4;

/// The data of one such record.
pub(super) struct Service {
    pub(super) target: Vec<u8>,
    /// Where its parameters lie in the message.
    parameters: Range<usize>,
}

impl Service {
    pub(super) fn parse(record: &Record, message: &[u8]) -> Option<Self> {
        let after_priority = record.data.start + size_of::<u16>();
        let (target, start) = name_at(message, after_priority)?;
        let parameters = start..record.data.end;
        (start <= record.data.end).then_some(Self { target, parameters })
    }

    /// The addresses to which a client may connect without a further lookup.
    pub(super) fn hints(&self, message: &[u8]) -> Vec<Addr> {
        let mut hints = Vec::new();
        for (key, value) in key_values(&message[self.parameters.clone()]) {
            match key {
                IPV4_HINT => hints.extend(addresses::<4>(value)),
                IPV6_HINT => hints.extend(addresses::<16>(value)),
                _ => {}
            }
        }
        hints
    }
}

fn addresses<const N: usize>(value: &[u8]) -> impl Iterator<Item = Addr>
where
    Addr: From<[u8; N]>,
{
    let chunks = value.chunks_exact(N);
    chunks.filter_map(|chunk| <[u8; N]>::try_from(chunk).ok().map(Addr::from))
}

/// Removes the keys for Encrypted ClientHello, with which a client would hide the name from us.
///
/// Padding takes their place, so that the compression pointers of later records stay right.
pub(crate) fn strip_ech(message: &mut [u8]) -> Option<()> {
    let (_, rest) = Question::split_off(message.get(size_of::<Header>()..)?)?;
    let all = records(message, message.len() - rest.len());
    let services = all.filter(|record| matches!(record.header.kind.get(), TYPE_SVCB | TYPE_HTTPS));
    let services: Vec<_> = services
        .filter_map(|record| Service::parse(&record, message))
        .collect();
    for service in services {
        let parameters = &mut message[service.parameters];
        if key_values(parameters).all(|(key, _)| key != ECH) {
            continue;
        }
        let mut kept = Vec::new();
        for (key, value) in key_values(parameters).filter(|(key, _)| *key != ECH && *key < PADDING)
        {
            write_key_value(key, value, &mut kept);
        }
        let padding = vec![0; parameters.len() - kept.len() - KEY_AND_LENGTH_LEN];
        write_key_value(PADDING, &padding, &mut kept);
        parameters.copy_from_slice(&kept);
        // This is no longer what the resolver has validated.
        Header::mut_from_prefix(message).ok()?.0.flags &= !AUTHENTIC_DATA;
    }
    Some(())
}
