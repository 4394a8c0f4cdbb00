//! Names by address or by alias, within a limit of bytes.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, Instant};

use passt_rules::Name;

/// Programs keep an address for longer than they should, and a TTL may be 0.
const MIN_LIFETIME: Duration = Duration::from_secs(600);
/// The cap that RFC 8767 recommends.
const MAX_LIFETIME: Duration = Duration::from_secs(7 * 24 * 3600);
/// The most names of one key, which bounds the work for a new flow.
pub(crate) const MAX_NAMES: usize = 64;
/// What an entry takes besides its text: its share of two trees whose nodes are half full, and
/// the head of its allocation.
const ENTRY_COST: usize = 224;
/// How many entries in use are passed over before one goes anyway.
const MAX_SPARED: usize = 64;

/// Keeps a name and its address from expiring, for as long as a flow holds it.
#[derive(Clone, Debug)]
pub struct AddressLease(#[expect(dead_code, reason = "only its count is read")] Arc<str>);

/// An entry lasts for its TTL, but at least ten minutes from its last use. When there is no
/// room, the one that was used longest ago goes.
///
/// Trees grow a node at a time, where a hash table would briefly need three times its size.
#[derive(Debug)]
pub(crate) struct NameTable<K> {
    entries: BTreeMap<(K, Serial), Entry>,
    by_age: BTreeMap<Serial, K>,
    last: Serial,
    bytes: usize,
    limit: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Serial(u64);

#[derive(Debug)]
struct Entry {
    name: Arc<str>,
    expires: Instant,
}

impl Entry {
    fn is_in_use(&self) -> bool {
        Arc::strong_count(&self.name) > 1
    }
}

impl<K: Copy + Ord> NameTable<K> {
    pub(crate) const fn new(limit: usize) -> Self {
        Self {
            entries: BTreeMap::new(),
            by_age: BTreeMap::new(),
            last: Serial(0),
            bytes: 0,
            limit,
        }
    }

    pub(crate) const fn memory(&self) -> usize {
        self.bytes
    }

    /// The names of `key` that have not expired, the one used last first.
    pub(crate) fn names(&self, key: K, now: Instant) -> impl Iterator<Item = Name> {
        let entries = self
            .entries
            .range(all_of(key))
            .rev()
            .map(|(_, entry)| entry);
        let live = entries.filter(move |entry| now < entry.expires || entry.is_in_use());
        live.filter_map(|entry| entry.name.parse().ok())
    }

    /// The name of `key` that was used last, even if it has expired.
    pub(crate) fn latest(&self, key: K) -> Option<Name> {
        self.entries
            .range(all_of(key))
            .next_back()?
            .1
            .name
            .parse()
            .ok()
    }

    /// Adds an entry or renews it.
    pub(crate) fn insert(&mut self, key: K, name: &Name, ttl: Duration, now: Instant) {
        let expires = now + ttl.clamp(MIN_LIFETIME, MAX_LIFETIME);
        if self.renew(key, name, expires).is_some() {
            return;
        }
        if self.entries.range(all_of(key)).count() >= MAX_NAMES
            && let Some(serial) = self.least_needed(key, name)
        {
            self.remove(key, serial);
        }
        let name = name.as_str().into();
        self.add(key, Entry { name, expires });
        self.make_room();
    }

    /// Notes that an entry is being used, if it is there.
    pub(crate) fn lease(&mut self, key: K, name: &Name, now: Instant) -> Option<AddressLease> {
        self.renew(key, name, now + MIN_LIFETIME)
    }

    fn renew(&mut self, key: K, name: &Name, expires: Instant) -> Option<AddressLease> {
        let mut entries = self.entries.range(all_of(key));
        let (&(_, serial), _) = entries.find(|(_, entry)| *entry.name == *name.as_str())?;
        let mut entry = self.remove(key, serial)?;
        entry.expires = entry.expires.max(expires);
        let lease = AddressLease(entry.name.clone());
        self.add(key, entry);
        Some(lease)
    }

    /// The oldest sibling of `name`, so that one wildcard's names do not push out all others.
    fn least_needed(&self, key: K, name: &Name) -> Option<Serial> {
        let parent = name.parents().next();
        let need = |entry: &Entry| {
            let is_sibling = entry.name.split_once('.').map(|(_, parent)| parent) == parent;
            (entry.is_in_use(), !is_sibling)
        };
        let least = self
            .entries
            .range(all_of(key))
            .min_by_key(|(_, entry)| need(entry));
        least.map(|((_, serial), _)| *serial)
    }

    fn make_room(&mut self) {
        let mut spared = 0;
        while self.bytes > self.limit
            && let Some((&serial, &key)) = self.by_age.first_key_value()
        {
            let oldest = self.remove(key, serial);
            if let Some(entry) = oldest.filter(|entry| entry.is_in_use() && spared < MAX_SPARED) {
                spared += 1;
                self.add(key, entry);
            }
        }
    }

    fn add(&mut self, key: K, entry: Entry) {
        self.last.0 += 1;
        self.bytes += ENTRY_COST + entry.name.len();
        self.by_age.insert(self.last, key);
        self.entries.insert((key, self.last), entry);
    }

    fn remove(&mut self, key: K, serial: Serial) -> Option<Entry> {
        self.by_age.remove(&serial);
        let entry = self.entries.remove(&(key, serial))?;
        self.bytes -= ENTRY_COST + entry.name.len();
        Some(entry)
    }
}

const fn all_of<K: Copy>(key: K) -> RangeInclusive<(K, Serial)> {
    (key, Serial(0))..=(key, Serial(u64::MAX))
}
