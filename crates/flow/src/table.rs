//! The table itself.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::time::Instant;

use hashbrown::HashTable;
use siphasher::sip::SipHasher13;

use crate::FlowId;
use crate::deadlines::Deadlines;
use crate::id::MAX_SLOTS;
use crate::slab::Slab;

/// An index of up to this many keys is not worth shrinking.
const SMALL_INDEX: usize = 1024;

/// Why a flow was not added.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum InsertError {
    /// The table is at its limit.
    #[error("the flow table is full")]
    Full,
    /// Another flow has one of the keys.
    #[error("another flow has the same key")]
    Duplicate,
}

struct Flow<K, S> {
    generation: u32,
    key: K,
    other_key: Option<K>,
    state: S,
}

/// An entry of the index. With the hash at hand, resizing never visits the flows.
#[derive(Clone, Copy, PartialEq)]
struct Pointer {
    hash: u32,
    slot: u32,
}

/// hashbrown takes the bucket from a hash's low bits, and a tag from its high ones.
#[inline]
const fn widen(hash: u32) -> u64 {
    (hash as u64) << 32 | hash as u64
}

/// Flows with state `S`, each found by one or two keys `K`.
pub struct Table<K, S> {
    flows: Slab<Flow<K, S>>,
    index: HashTable<Pointer>,
    deadlines: Deadlines,
    hasher: SipHasher13,
    next_generation: u32,
    len: usize,
    limit: usize,
}

impl<K: Copy + Eq + Hash, S> Table<K, S> {
    /// An empty table for up to `limit` flows, itself at most 2²⁴.
    ///
    /// `hash_key` must be unpredictable to whoever chooses keys.
    pub fn new(limit: usize, hash_key: [u8; 16]) -> Self {
        Self {
            flows: Slab::new(),
            index: HashTable::new(),
            deadlines: Deadlines::default(),
            hasher: SipHasher13::new_with_key(&hash_key),
            next_generation: 0,
            len: 0,
            limit: limit.min(MAX_SLOTS),
        }
    }

    /// The number of flows.
    pub const fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no flows.
    pub const fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The most flows that the table takes.
    pub const fn limit(&self) -> usize {
        self.limit
    }

    /// Adds a flow without a deadline, to be found by `key` and by `other_key`.
    pub fn insert(
        &mut self,
        key: K,
        other_key: Option<K>,
        state: S,
    ) -> Result<FlowId, InsertError> {
        if self.len == self.limit {
            return Err(InsertError::Full);
        }
        let other_key = other_key.filter(|other| *other != key);
        let hashed = [Some(key), other_key].map(|key| key.map(|key| (self.hash(&key), key)));
        if hashed
            .iter()
            .flatten()
            .any(|(hash, key)| self.find_hashed(*hash, key).is_some())
        {
            return Err(InsertError::Duplicate);
        }
        let generation = self.next_generation;
        self.next_generation = generation.wrapping_add(1);
        let slot = self.flows.insert(Flow {
            generation,
            key,
            other_key,
            state,
        });
        for (hash, _) in hashed.into_iter().flatten() {
            self.index
                .insert_unique(widen(hash), Pointer { hash, slot }, |old| widen(old.hash));
        }
        self.len += 1;
        self.deadlines.admit(slot, self.len);
        Ok(FlowId { slot, generation })
    }

    /// Removes a flow, with its keys and its deadline.
    pub fn remove(&mut self, id: FlowId) -> Option<S> {
        self.get(id)?;
        let flow = self.flows.remove(id.slot)?;
        for key in [Some(flow.key), flow.other_key].iter().flatten() {
            self.unindex(key, id.slot);
        }
        self.deadlines.clear(id.slot);
        self.len -= 1;
        self.shrink_if_sparse();
        Some(flow.state)
    }

    /// Replaces a flow's first key, which is then free for another. An `id` that is gone is ignored.
    pub fn rekey(&mut self, id: FlowId, key: K) -> Result<(), InsertError> {
        let hash = self.hash(&key);
        if self.find_hashed(hash, &key).is_some() {
            return Err(InsertError::Duplicate);
        }
        let flow = self.flows.get_mut(id.slot);
        if let Some(flow) = flow.filter(|flow| flow.generation == id.generation) {
            let old = std::mem::replace(&mut flow.key, key);
            self.unindex(&old, id.slot);
            let pointer = Pointer {
                hash,
                slot: id.slot,
            };
            self.index
                .insert_unique(widen(hash), pointer, |old| widen(old.hash));
        }
        Ok(())
    }

    fn unindex(&mut self, key: &K, slot: u32) {
        let pointer = Pointer {
            hash: self.hash(key),
            slot,
        };
        if let Ok(entry) = self
            .index
            .find_entry(widen(pointer.hash), |old| *old == pointer)
        {
            entry.remove();
        }
    }

    /// The flow that has `key`.
    #[inline]
    pub fn find(&self, key: &K) -> Option<FlowId> {
        self.find_hashed(self.hash(key), key)
    }

    /// A flow's state, unless it has been removed.
    #[inline]
    pub fn get(&self, id: FlowId) -> Option<&S> {
        let flow = self.flows.get(id.slot)?;
        (flow.generation == id.generation).then_some(&flow.state)
    }

    /// As [`Table::get`], to change.
    #[inline]
    pub fn get_mut(&mut self, id: FlowId) -> Option<&mut S> {
        let flow = self.flows.get_mut(id.slot)?;
        (flow.generation == id.generation).then_some(&mut flow.state)
    }

    /// Makes a flow due at `deadline`, unless it is due sooner.
    ///
    /// Deadlines never move later, which makes this cheap enough to call for
    /// every packet. The owner of a flow that comes due early asks again.
    #[inline]
    pub fn wake_by(&mut self, id: FlowId, deadline: Instant) {
        if self.get(id).is_some() {
            self.deadlines.advance(id.slot, deadline);
        }
    }

    /// The earliest deadline.
    #[inline]
    pub fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|(deadline, _)| deadline)
    }

    /// The flow with the earliest deadline, if that is not after `now`. It loses the deadline.
    #[inline]
    pub fn pop_due(&mut self, now: Instant) -> Option<FlowId> {
        let (_, slot) = self
            .deadlines
            .first()
            .filter(|(deadline, _)| *deadline <= now)?;
        self.deadlines.clear(slot);
        let generation = self.flows.get(slot)?.generation;
        Some(FlowId { slot, generation })
    }

    /// Every flow, in the order of the ids.
    pub fn iter(&self) -> impl Iterator<Item = (FlowId, &S)> {
        self.iter_after(None)
    }

    /// As [`Table::iter`], to change.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (FlowId, &mut S)> {
        self.flows.iter_mut().map(|(slot, flow)| {
            let generation = flow.generation;
            (FlowId { slot, generation }, &mut flow.state)
        })
    }

    /// Every key, with the flow that it finds, in the order of the ids.
    pub fn keys(&self) -> impl Iterator<Item = (K, FlowId)> {
        self.flows.iter_from(0).flat_map(|(slot, flow)| {
            let generation = flow.generation;
            let keys = [Some(flow.key), flow.other_key].into_iter().flatten();
            keys.map(move |key| (key, FlowId { slot, generation }))
        })
    }

    /// A flow's first key, and its other one unless that is the same.
    pub fn keys_of(&self, id: FlowId) -> Option<(K, Option<K>)> {
        let flow = self.flows.get(id.slot)?;
        (flow.generation == id.generation).then_some((flow.key, flow.other_key))
    }

    /// Resumes a walk after the flow `last`, which need not exist any more.
    ///
    /// However the table changes between the steps of a walk, a flow that lives
    /// through all of it is seen exactly once.
    pub fn iter_after(&self, last: Option<FlowId>) -> impl Iterator<Item = (FlowId, &S)> {
        let flows = self.flows.iter_from(last.map_or(0, |id| id.slot + 1));
        flows.map(|(slot, flow)| {
            (
                FlowId {
                    slot,
                    generation: flow.generation,
                },
                &flow.state,
            )
        })
    }

    #[inline]
    fn hash(&self, key: &K) -> u32 {
        let mut hasher = self.hasher;
        key.hash(&mut hasher);
        hasher.finish() as u32
    }

    #[inline]
    fn find_hashed(&self, hash: u32, key: &K) -> Option<FlowId> {
        let mut candidates = self
            .index
            .iter_hash(widen(hash))
            .filter(|old| old.hash == hash);
        candidates.find_map(|&Pointer { slot, .. }| {
            let flow = self.flows.get(slot)?;
            let has_key = flow.key == *key || flow.other_key.as_ref() == Some(key);
            has_key.then_some(FlowId {
                slot,
                generation: flow.generation,
            })
        })
    }

    /// Gives back the memory of a burst, leaving room so that growth does not undo it at once.
    fn shrink_if_sparse(&mut self) {
        if self.index.capacity() > SMALL_INDEX.max(8 * self.index.len()) {
            self.index
                .shrink_to(2 * self.index.len(), |old| widen(old.hash));
            self.deadlines.shrink_to(2 * self.len);
        }
    }
}

/// Shows neither the flows nor the hash key.
impl<K, S> fmt::Debug for Table<K, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut table = f.debug_struct("Table");
        table
            .field("len", &self.len)
            .field("limit", &self.limit)
            .finish_non_exhaustive()
    }
}
