//! The resource records of a message (RFC 1035, sections 4.1.3 and 4.1.4).

use std::ops::Range;

use zerocopy::FromBytes;

use crate::dns::message::{MAX_LABEL_LEN, MAX_NAME_LEN, RecordHeader};

/// The records read of one message.
const MAX_RECORDS: usize = 512;
/// The two high bits that make a label's length a pointer.
const POINTER: u8 = 0xc0;

pub(crate) struct Record {
    pub(crate) owner: Vec<u8>,
    pub(crate) header: RecordHeader,
    /// Where its data lies in the message.
    pub(crate) data: Range<usize>,
}

/// The records from offset `at`, of whichever section, up to the first that is broken.
pub(crate) fn records(message: &[u8], at: usize) -> impl Iterator<Item = Record> {
    let mut reader = Reader { message, at };
    (0..MAX_RECORDS).map_while(move |_| reader.record())
}

/// The name at offset `at`, with its pointers followed, and the offset after it.
pub(crate) fn name_at(message: &[u8], at: usize) -> Option<(Vec<u8>, usize)> {
    let mut reader = Reader { message, at };
    Some((reader.name()?, reader.at))
}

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
        let start = self.at;
        self.take(header.len.get().into())?;
        Some(Record {
            owner,
            header,
            data: start..self.at,
        })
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
