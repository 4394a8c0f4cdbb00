//! The host's `/etc/hosts`.

use std::net::IpAddr;

use passt_inany::Addr;
use passt_rules::Name;

use crate::dns::table::MAX_NAMES;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// The names that a hosts file gives to other machines.
///
/// A guest that shares the file connects to these without a lookup.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Hosts {
    /// Sorted by address, and in the file's order within one.
    entries: Vec<(Addr, Box<str>)>,
    /// Places in `entries`, sorted by name.
    by_name: Vec<u32>,
}

impl Hosts {
    /// The most pairs of a name and an address that are read.
    pub const MAX_ENTRIES: usize = 16_384;

    /// Reads a hosts file. As the C library does, it passes over what it does not understand.
    ///
    /// Loopback and unspecified addresses are left out: no name opens them, and lists that
    /// block advertisements have very many.
    pub fn parse(file: &[u8]) -> Self {
        let file = file.strip_prefix(BYTE_ORDER_MARK).unwrap_or(file);
        let lines = file.split(|byte| b"\r\n".contains(byte));
        let entries = lines.filter_map(read_line).flatten();
        let mut entries: Vec<_> = entries.take(Self::MAX_ENTRIES).collect();
        entries.sort_by_key(|(addr, _)| *addr);
        let mut by_name: Vec<_> = (0..entries.len() as u32).collect();
        by_name.sort_by_key(|at| &entries[*at as usize].1);
        Self { entries, by_name }
    }

    /// The names of `addr`.
    pub fn names(&self, addr: Addr) -> impl Iterator<Item = Name> {
        let start = self.entries.partition_point(|(known, _)| *known < addr);
        let own = self.entries[start..]
            .iter()
            .take_while(move |(known, _)| *known == addr);
        own.take(MAX_NAMES)
            .filter_map(|(_, name)| name.parse().ok())
    }

    /// The addresses of `name`.
    pub fn addresses(&self, name: &Name) -> impl Iterator<Item = Addr> {
        let entry = |at: &u32| &self.entries[*at as usize];
        let start = self
            .by_name
            .partition_point(|at| *entry(at).1 < *name.as_str());
        let rest = self.by_name[start..].iter().map(entry);
        rest.map_while(|(addr, known)| (**known == *name.as_str()).then_some(*addr))
    }
}

fn read_line(line: &[u8]) -> Option<impl Iterator<Item = (Addr, Box<str>)>> {
    let before_comment = line.split(|byte| *byte == b'#').next()?;
    let words = before_comment
        .split(u8::is_ascii_whitespace)
        .filter(|word| !word.is_empty());
    let mut words = words.map(|word| str::from_utf8(word).unwrap_or_default());
    let addr = Addr::from(words.next()?.parse::<IpAddr>().ok()?);
    let names = words.filter_map(|word| word.parse::<Name>().ok());
    let is_other_machine = addr.is_unicast() && !addr.is_loopback() && !addr.is_unspecified();
    is_other_machine.then(|| names.map(move |name| (addr, name.as_str().into())))
}
