//! Which names led to which addresses.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use passt_inany::Addr;
use passt_rules::Name;

use crate::dns::Answer;

/// Programs keep an address for longer than they should, and a TTL may be 0.
const MIN_LIFETIME: Duration = Duration::from_secs(600);
/// The cap that RFC 8767 recommends.
const MAX_LIFETIME: Duration = Duration::from_secs(7 * 24 * 3600);

/// The names that the guest has looked up, by their addresses.
///
/// A pair lasts for its TTL, but at least ten minutes. When there is no room, the
/// pair that was looked up longest ago goes.
#[derive(Debug, Default)]
pub struct Resolved {
    /// The newest entry of each list is its last.
    by_address: HashMap<Addr, Vec<Entry>>,
    by_age: BTreeMap<Serial, Addr>,
    last: Serial,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Serial(u64);

#[derive(Debug)]
struct Entry {
    name: Arc<Name>,
    expires: Instant,
    serial: Serial,
}

impl Resolved {
    /// The most pairs of a name and an address.
    pub const MAX_PAIRS: usize = 32_768;
    /// The most names of one address, which bounds the work for a new flow.
    pub const MAX_NAMES: usize = 64;

    /// Remembers the addresses of `answer`.
    pub fn insert(&mut self, answer: &Answer, now: Instant) {
        let name = Arc::new(answer.name);
        for (addr, ttl) in &answer.addresses {
            let expires = now + (*ttl).clamp(MIN_LIFETIME, MAX_LIFETIME);
            self.insert_pair(*addr, &name, expires);
        }
        while self.by_age.len() > Self::MAX_PAIRS {
            self.remove_oldest();
        }
    }

    /// The names that lead to `addr`, the one looked up last first.
    pub fn names(&self, addr: Addr, now: Instant) -> impl Iterator<Item = &Arc<Name>> {
        let entries = self.by_address.get(&addr).into_iter().flatten().rev();
        entries.filter_map(move |entry| (now < entry.expires).then_some(&entry.name))
    }

    fn insert_pair(&mut self, addr: Addr, name: &Arc<Name>, mut expires: Instant) {
        let entries = self.by_address.entry(addr).or_default();
        let same = entries.iter().position(|entry| entry.name == *name);
        if let Some(place) = same {
            expires = expires.max(entries[place].expires);
        }
        let is_full = entries.len() >= Self::MAX_NAMES;
        if let Some(place) = same.or_else(|| is_full.then(|| least_needed(entries, name))) {
            self.by_age.remove(&entries.remove(place).serial);
        }
        self.last.0 += 1;
        self.by_age.insert(self.last, addr);
        entries.push(Entry {
            name: name.clone(),
            expires,
            serial: self.last,
        });
    }

    fn remove_oldest(&mut self) {
        if let Some((serial, addr)) = self.by_age.pop_first()
            && let Some(entries) = self.by_address.get_mut(&addr)
        {
            entries.retain(|entry| entry.serial != serial);
            if entries.is_empty() {
                self.by_address.remove(&addr);
            }
        }
    }
}

/// The oldest sibling of `name`, so that one wildcard's names do not push out all others.
fn least_needed(entries: &[Entry], name: &Name) -> usize {
    let parent = name.parents().next();
    let is_sibling = |entry: &Entry| entry.name.parents().next() == parent;
    entries.iter().position(is_sibling).unwrap_or(0)
}
