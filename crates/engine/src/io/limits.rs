//! How many bytes may pass now: the limit on the rate, and the quotas of single connections.
//!
//! A connection that is held back here looks to its sender like one with a slow peer. It is told
//! of room at the next tick, so nothing is lost and nothing spins.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU64;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::{EntryId, PerSide, Side};

/// The time between two ticks is enough for a segment of this size, within the bounds below.
const SEGMENT: u64 = 1460;
const MIN_TICK: Duration = Duration::from_millis(10);
const MAX_TICK: Duration = Duration::from_secs(1);
/// How much time's worth of bytes may be saved up, unless a tick is longer.
const BURST: Duration = Duration::from_millis(100);

/// The bytes that some flows may still send. Clones share them.
#[derive(Clone, Debug)]
pub(crate) struct Quota(Arc<AtomicU64>);

impl Quota {
    pub(crate) fn new(bytes: u64) -> Self {
        Self(Arc::new(bytes.into()))
    }

    pub(crate) fn left(&self) -> u64 {
        self.0.load(Relaxed)
    }

    /// Takes `bytes`, or returns false and takes none.
    pub(crate) fn take(&self, bytes: usize) -> bool {
        // Only the first thread has flows with a quota.
        let left = self.left().checked_sub(bytes as u64);
        left.inspect(|left| self.0.store(*left, Relaxed)).is_some()
    }
}

/// A token bucket for one direction.
#[derive(Debug)]
struct Bucket {
    rate: u64,
    tick: Duration,
    /// Below zero after datagrams, which cannot wait.
    bytes: i64,
    filled: Instant,
    /// The connections that wait for the next tick.
    waiting: BTreeSet<EntryId>,
    /// The one that was first at the last tick, so that each gets its turn.
    favoured: Option<EntryId>,
}

impl Bucket {
    fn new(rate: NonZeroU64, now: Instant) -> Self {
        let tick = Duration::from_micros(SEGMENT * 1_000_000 / rate).clamp(MIN_TICK, MAX_TICK);
        let mut bucket = Self {
            rate: rate.get(),
            tick,
            bytes: 0,
            filled: now,
            waiting: BTreeSet::new(),
            favoured: None,
        };
        bucket.bytes = bucket.capacity();
        bucket
    }

    fn bytes_in(&self, time: Duration) -> i64 {
        let bytes = u128::from(self.rate).saturating_mul(time.as_micros()) / 1_000_000;
        bytes.min(i64::MAX as u128 / 4) as i64
    }

    fn capacity(&self) -> i64 {
        self.bytes_in(self.tick.max(BURST))
    }

    fn next_tick(&self) -> Instant {
        self.filled + self.tick
    }

    fn fill(&mut self, now: Instant) {
        self.bytes = self
            .capacity()
            .min(self.bytes + self.bytes_in(now - self.filled));
        self.filled = now;
    }

    /// While connections wait, only their tick fills it, so that no other gets in before them.
    fn available(&mut self, now: Instant) -> i64 {
        if self.waiting.is_empty() && now >= self.next_tick() {
            self.fill(now);
        }
        self.bytes
    }

    fn take_waiting(&mut self, now: Instant) -> Vec<EntryId> {
        if self.waiting.is_empty() || now < self.next_tick() {
            return Vec::new();
        }
        self.fill(now);
        let mut ids = Vec::from_iter(std::mem::take(&mut self.waiting));
        let served = ids.partition_point(|id| Some(*id) <= self.favoured);
        ids.rotate_left(served);
        self.favoured = ids.first().copied();
        ids
    }
}

/// A connection's quota.
#[derive(Debug)]
struct Share {
    quota: Quota,
    /// It has tried to send more.
    is_exceeded: bool,
}

#[derive(Debug)]
pub(crate) struct Limits {
    /// By the side that the bytes come from.
    buckets: Option<Box<PerSide<Bucket>>>,
    shares: BTreeMap<EntryId, Share>,
}

impl Limits {
    pub(super) fn new(rate: Option<NonZeroU64>, now: Instant) -> Self {
        let buckets = rate.map(|rate| {
            Box::new(PerSide {
                host: Bucket::new(rate, now),
                guest: Bucket::new(rate, now),
            })
        });
        Self {
            buckets,
            shares: BTreeMap::new(),
        }
    }

    #[inline]
    pub(crate) fn limits_rate(&self) -> bool {
        self.buckets.is_some()
    }

    /// Whether connection `id` is limited, and so must stay with this thread.
    #[inline]
    pub(crate) fn applies_to(&self, id: EntryId) -> bool {
        self.limits_rate() || self.shares.contains_key(&id)
    }

    /// Has what the guest sends on connection `id` count against `quota`.
    pub(crate) fn set_quota(&mut self, id: EntryId, quota: Option<&Quota>) {
        match quota.cloned() {
            Some(quota) => {
                let is_exceeded = self.forget(id);
                self.shares.insert(id, Share { quota, is_exceeded });
            }
            None => _ = self.shares.remove(&id),
        }
    }

    /// Connection `id` has ended. Returns whether it had tried to exceed its quota.
    pub(crate) fn forget(&mut self, id: EntryId) -> bool {
        self.shares
            .remove(&id)
            .is_some_and(|share| share.is_exceeded)
    }

    /// The bytes that the rate lets connections take from `from` now.
    pub(crate) fn room(&mut self, from: Side, now: Instant) -> usize {
        let bytes = self
            .buckets
            .as_mut()
            .map(|buckets| buckets[from].available(now).max(0));
        bytes
            .and_then(|bytes| bytes.try_into().ok())
            .unwrap_or(usize::MAX)
    }

    /// The same for connection `id`, which has more. `None` if its quota is used up, and it must end.
    pub(crate) fn allowance(&mut self, id: EntryId, from: Side, now: Instant) -> Option<usize> {
        let room = self.room(from, now);
        let Some(share) = self.shares.get_mut(&id).filter(|_| from == Side::Guest) else {
            return Some(room);
        };
        let left = share.quota.left().try_into().unwrap_or(usize::MAX);
        share.is_exceeded = left == 0;
        (left > 0).then_some(room.min(left))
    }

    /// Connection `id` has taken `bytes` of its allowance.
    pub(crate) fn charge(&mut self, id: EntryId, from: Side, bytes: usize) {
        if let Some(buckets) = &mut self.buckets {
            buckets[from].bytes -= bytes as i64;
        }
        if let Some(share) = self.shares.get(&id).filter(|_| from == Side::Guest) {
            // A pipe may have held more when the quota came into force.
            share
                .quota
                .take(bytes.min(share.quota.left().try_into().unwrap_or(usize::MAX)));
        }
    }

    /// Has connection `id` wait for the next tick, if the rate leaves nothing. Returns whether it does.
    pub(crate) fn wait(&mut self, id: EntryId, from: Side) -> bool {
        let empty = self
            .buckets
            .as_mut()
            .map(|buckets| &mut buckets[from])
            .filter(|bucket| bucket.bytes <= 0);
        empty.map(|bucket| bucket.waiting.insert(id)).is_some()
    }

    /// Whether datagrams of `bytes` may pass. They may take what connections would get next, so
    /// that a download does not keep lookups out.
    #[inline]
    pub(crate) fn admit_datagrams(
        &mut self,
        from: Side,
        bytes: impl FnOnce() -> usize,
        now: Instant,
    ) -> bool {
        let Some(buckets) = &mut self.buckets else {
            return true;
        };
        let bucket = &mut buckets[from];
        let is_admitted = bucket.available(now) > -bucket.capacity();
        if is_admitted {
            bucket.bytes -= bytes() as i64;
        }
        is_admitted
    }

    #[inline]
    pub(crate) fn next_tick(&self) -> Option<Instant> {
        let buckets = self.buckets.as_ref()?;
        let awaited = [&buckets.host, &buckets.guest]
            .into_iter()
            .filter(|bucket| !bucket.waiting.is_empty());
        awaited.map(Bucket::next_tick).min()
    }

    /// The connections that may take from `from` again, in the order in which to tell them.
    pub(crate) fn take_waiting(&mut self, from: Side, now: Instant) -> Vec<EntryId> {
        self.buckets
            .as_mut()
            .map_or(Vec::new(), |buckets| buckets[from].take_waiting(now))
    }
}
