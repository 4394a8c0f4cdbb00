//! Whom the guest has asked through one socket, so that answers from elsewhere can be let in.

use passt_inany::{Addr, Endpoint};

/// The most addresses, and the most groups and broadcast addresses. The oldest makes room.
const MAX_UNICAST: usize = 64;
const MAX_MULTIPOINT: usize = 16;

/// The destinations of a socket's latest flows, some of which may have ended.
#[derive(Debug, Default)]
pub(super) struct Asked(Vec<Entry>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Entry {
    to: Endpoint,
    is_multipoint: bool,
}

impl Asked {
    pub(super) fn add(&mut self, to: Endpoint, is_multipoint: bool) {
        let limit = if is_multipoint {
            MAX_MULTIPOINT
        } else {
            MAX_UNICAST
        };
        let is_alike = |entry: &Entry| entry.is_multipoint == is_multipoint;
        self.0.retain(|entry| entry.to != to);
        if self.0.iter().filter(|entry| is_alike(entry)).count() == limit
            && let Some(oldest) = self.0.iter().position(is_alike)
        {
            self.0.remove(oldest);
        }
        // Most sockets only ever have one.
        self.0.reserve_exact(1);
        self.0.push(Entry { to, is_multipoint });
    }

    /// The destinations for which `sender` might be answering, the latest first.
    pub(super) fn answerable_by(&self, sender: Addr) -> impl Iterator<Item = Endpoint> {
        let entries = self.0.iter().rev();
        entries
            .filter(move |entry| entry.is_multipoint || entry.to.addr == sender)
            .map(|entry| entry.to)
    }
}
