//! The distinct targets of a list, packed, and found by hash.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::net::Ipv6Addr;

use hashbrown::HashTable;
use passt_inany::{Addr, Prefix};

use super::reserve;
use crate::target::Target;

/// A target's position in [`Targets`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct TargetId(u32);

impl TargetId {
    pub(super) const fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Any,
    Host,
    Lan,
    Internet,
    Range,
    Name,
    Below,
    Domain,
    Glob,
    Unix,
}

#[derive(Clone, Copy, Debug)]
struct Packed {
    /// Kept so that growing the table reads no name.
    hash: u32,
    /// Where its text, or its address and prefix length, lie in `Targets::bytes`.
    start: u32,
    len: u8,
    kind: Kind,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Targets {
    packed: Vec<Packed>,
    bytes: Vec<u8>,
    by_hash: HashTable<TargetId>,
    hasher: RandomState,
    prefix_lengths: BTreeSet<u8>,
    /// Globs cannot be found by hash, so each is tried.
    globs: Vec<TargetId>,
}

impl Targets {
    /// The ID of `target`, which is added if it is new. IDs count up from 0.
    pub(super) fn intern(&mut self, target: &Target<'_>) -> TargetId {
        if let Some(id) = self.find(target) {
            return id;
        }
        let id = TargetId(self.packed.len() as u32);
        let mut range_bytes = [0; 17];
        let (kind, bytes): (_, &[u8]) = match target {
            Target::Any => (Kind::Any, &[]),
            Target::Host => (Kind::Host, &[]),
            Target::Lan => (Kind::Lan, &[]),
            Target::Internet => (Kind::Internet, &[]),
            Target::Range(range) => {
                self.prefix_lengths.insert(range.prefix_len());
                range_bytes[0] = range.prefix_len();
                range_bytes[1..].copy_from_slice(&range.addr().to_v6().octets());
                (Kind::Range, &range_bytes)
            }
            Target::Name(text) => (Kind::Name, text.as_bytes()),
            Target::Below(text) => (Kind::Below, text.as_bytes()),
            Target::Domain(text) => (Kind::Domain, text.as_bytes()),
            Target::Unix(text) => (Kind::Unix, text.as_bytes()),
            Target::Glob(text) => {
                self.globs.push(id);
                (Kind::Glob, text.as_bytes())
            }
        };
        let hash = self.hash(target);
        reserve(&mut self.packed, 1);
        self.packed.push(Packed {
            hash,
            start: self.bytes.len() as u32,
            len: bytes.len() as u8,
            kind,
        });
        reserve(&mut self.bytes, bytes.len());
        self.bytes.extend_from_slice(bytes);
        let rehash = |id: &TargetId| widen(self.packed[id.index()].hash);
        self.by_hash.insert_unique(widen(hash), id, rehash);
        id
    }

    pub(super) fn get(&self, id: TargetId) -> Target<'_> {
        let packed = self.packed[id.index()];
        let bytes = &self.bytes[packed.start as usize..][..packed.len.into()];
        let text = || str::from_utf8(bytes).unwrap_or_default().into();
        match packed.kind {
            Kind::Any => Target::Any,
            Kind::Host => Target::Host,
            Kind::Lan => Target::Lan,
            Kind::Internet => Target::Internet,
            Kind::Range => {
                let addr = Addr::v6(Ipv6Addr::from(std::array::from_fn::<u8, 16, _>(|at| {
                    bytes[at + 1]
                })));
                Target::Range(Prefix::new(addr, bytes[0]).unwrap_or(Prefix::single(addr)))
            }
            Kind::Name => Target::Name(text()),
            Kind::Below => Target::Below(text()),
            Kind::Domain => Target::Domain(text()),
            Kind::Glob => Target::Glob(text()),
            Kind::Unix => Target::Unix(text()),
        }
    }

    pub(super) fn find(&self, target: &Target<'_>) -> Option<TargetId> {
        let is_it = |id: &TargetId| self.get(*id) == *target;
        self.by_hash.find(widen(self.hash(target)), is_it).copied()
    }

    /// Visits every target that may contain one of `addresses`, or `name`, or names below it.
    pub(super) fn visit_candidates(
        &self,
        addresses: impl IntoIterator<Item = Addr>,
        name: Option<&str>,
        mut visit: impl FnMut(TargetId),
    ) {
        if self.packed.is_empty() {
            return;
        }
        let mut probe = |target: Target<'_>| self.find(&target).into_iter().for_each(&mut visit);
        for class in [Target::Any, Target::Host, Target::Lan, Target::Internet] {
            probe(class);
        }
        for addr in addresses {
            let lengths = self.prefix_lengths.iter();
            for range in lengths.filter_map(|len| Prefix::new(addr, *len)) {
                probe(Target::Range(range.truncated()));
            }
        }
        let Some(name) = name else { return };
        probe(Target::Name(name.into()));
        let parents = name.match_indices('.').map(|(dot, _)| &name[dot + 1..]);
        for domain in [name].into_iter().chain(parents) {
            probe(Target::Below(domain.into()));
            probe(Target::Domain(domain.into()));
        }
        let matches = |id: &TargetId| self.get(*id).contains_name(name);
        self.globs.iter().copied().filter(matches).for_each(visit);
    }

    pub(super) fn glob_count(&self) -> usize {
        self.globs.len()
    }

    pub(super) fn memory(&self) -> usize {
        self.packed.capacity() * size_of::<Packed>()
            + self.bytes.capacity()
            + self.by_hash.allocation_size()
            + self.globs.capacity() * size_of::<TargetId>()
    }

    pub(super) fn shrink_to_fit(&mut self) {
        self.packed.shrink_to_fit();
        self.bytes.shrink_to_fit();
    }

    fn hash(&self, target: &Target<'_>) -> u32 {
        self.hasher.hash_one(target) as u32
    }
}

/// The table takes its bucket from the low bits of a hash, and its tag from the high ones.
fn widen(hash: u32) -> u64 {
    u64::from(hash) << 32 | u64::from(hash)
}
