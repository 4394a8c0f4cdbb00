//! The addresses that a server's answer gives to a name.

use std::time::Duration;

use passt_inany::Addr;
use passt_rules::Name;
use zerocopy::FromBytes;

use crate::dns::message::{
    CLASS_IN, Header, MAX_LABEL_LEN, MAX_NAME_LEN, Question, RCODE, RESPONSE, RecordHeader, TYPE_A,
    TYPE_AAAA, TYPE_CNAME,
};

/// The records read of one answer.
const MAX_RECORDS: u16 = 512;
/// The longest chain of CNAMEs that is followed.
const MAX_CNAMES: usize = 16;
/// The two high bits that make a label's length a pointer.
const POINTER: u8 = 0xc0;

/// What a server said of a name.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Answer {
    /// The name in question.
    pub name: Name,
    /// The addresses at the end of its chain of CNAMEs, each with its time to live.
    pub addresses: Vec<(Addr, Duration)>,
}

impl Answer {
    /// `None` unless `message` is a successful reply to one question about a readable name.
    ///
    /// Records about other names are ignored, and so is all that follows a broken one.
    pub fn parse(message: &[u8]) -> Option<Self> {
        let (header, body) = Header::read_from_prefix(message).ok()?;
        if header.flags.get() & (RESPONSE | RCODE) != RESPONSE || header.questions != 1 {
            return None;
        }
        let (question, rest) = Question::split_off(body)?;
        let mut reader = Reader {
            message,
            at: message.len() - rest.len(),
        };
        let count = header.answers.get().min(MAX_RECORDS);
        let records: Vec<_> = (0..count).map_while(|_| reader.record()).collect();
        let owner = canonical_name(question.wire_name, &records);
        let owned = records.iter().filter(|record| record.is_about(owner));
        let addresses = owned.filter_map(|record| match record.data {
            Data::Address(addr) => Some((addr, record.ttl)),
            Data::Cname(_) | Data::Other => None,
        });
        Some(Self {
            name: question.name()?,
            addresses: addresses.collect(),
        })
    }
}

fn canonical_name<'a>(mut name: &'a [u8], records: &'a [Record]) -> &'a [u8] {
    for _ in 0..MAX_CNAMES {
        let target = records.iter().find_map(|record| match &record.data {
            Data::Cname(target) if record.is_about(name) => Some(target),
            _ => None,
        });
        match target {
            Some(target) => name = target,
            None => break,
        }
    }
    name
}

struct Record {
    owner: Vec<u8>,
    ttl: Duration,
    data: Data,
}

impl Record {
    fn is_about(&self, wire_name: &[u8]) -> bool {
        // No label's length is the code of a letter, so this folds only the text.
        self.owner.eq_ignore_ascii_case(wire_name)
    }
}

enum Data {
    Address(Addr),
    Cname(Vec<u8>),
    Other,
}

#[derive(Clone, Copy)]
struct Reader<'a> {
    message: &'a [u8],
    at: usize,
}

impl<'a> Reader<'a> {
    fn take(&mut self, len: usize) -> Option<&'a [u8]> {
        let bytes = self.message.get(self.at..self.at + len)?;
        self.at += len;
        Some(bytes)
    }

    fn read<T: FromBytes>(&mut self) -> Option<T> {
        T::read_from_bytes(self.take(size_of::<T>())?).ok()
    }

    fn record(&mut self) -> Option<Record> {
        let owner = self.name()?;
        let header: RecordHeader = self.read()?;
        let mut content = *self;
        let len = self.take(header.len.get().into())?.len();
        let data = match (header.class.get(), header.kind.get(), len) {
            (CLASS_IN, TYPE_A, 4) => Data::Address(content.read::<[u8; 4]>()?.into()),
            (CLASS_IN, TYPE_AAAA, 16) => Data::Address(content.read::<[u8; 16]>()?.into()),
            (CLASS_IN, TYPE_CNAME, _) => Data::Cname(content.name()?),
            _ => Data::Other,
        };
        let ttl = Duration::from_secs(header.ttl.get().into());
        Some(Record { owner, ttl, data })
    }

    /// A name with its pointers followed.
    fn name(&mut self) -> Option<Vec<u8>> {
        let mut name = Vec::new();
        let mut after_pointer = None;
        // Pointers can form a loop, and no real name takes more steps than it has bytes.
        for _ in 0..MAX_NAME_LEN {
            match self.read::<u8>()? {
                0 => {
                    name.push(0);
                    self.at = after_pointer.unwrap_or(self.at);
                    return Some(name);
                }
                len @ 1..=MAX_LABEL_LEN if name.len() + usize::from(len) < MAX_NAME_LEN => {
                    name.push(len);
                    name.extend(self.take(len.into())?);
                }
                high @ POINTER.. => {
                    let target = u16::from_be_bytes([high & !POINTER, self.read()?]);
                    after_pointer.get_or_insert(self.at);
                    self.at = target.into();
                }
                _ => return None,
            }
        }
        None
    }
}
