//! One limit for all the datagrams and inspected bytes that are held to be sent later.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use passt_wire::{Bytes, Span};

/// What a copy costs beside its bytes, so that empty ones are bounded too.
const OVERHEAD: usize = 256;

/// Lends memory, which comes back when the copy is dropped.
#[derive(Debug)]
pub(crate) struct Budget {
    limit: usize,
    used: Arc<AtomicUsize>,
}

impl Budget {
    pub(crate) fn new(limit: usize) -> Self {
        let used = Arc::default();
        Self { limit, used }
    }

    pub(crate) fn used(&self) -> usize {
        self.used.load(Ordering::Relaxed)
    }

    pub(crate) fn is_half_used(&self) -> bool {
        self.used() >= self.limit / 2
    }

    /// An account for memory that its owner allocates. It starts at nothing.
    pub(crate) fn charge(&self) -> Charge {
        let (limit, used) = (self.limit, self.used.clone());
        Charge {
            bytes: 0,
            limit,
            used,
        }
    }

    /// A copy of `payload`, if the limit allows.
    pub(crate) fn hold(&self, payload: Bytes<'_>) -> Option<HeldDatagram> {
        let cost = payload.len() + OVERHEAD;
        if self.used() + cost > self.limit {
            return None;
        }
        self.used.fetch_add(cost, Ordering::Relaxed);
        let mut bytes = vec![0; payload.len()].into_boxed_slice();
        payload.copy_to(&mut bytes);
        let used = self.used.clone();
        Some(HeldDatagram { bytes, used })
    }
}

#[derive(Debug)]
pub(crate) struct Charge {
    bytes: usize,
    limit: usize,
    used: Arc<AtomicUsize>,
}

impl Charge {
    /// Returns false, and changes nothing, if the budget cannot bear the growth.
    pub(crate) fn resize(&mut self, bytes: usize) -> bool {
        let others = self.used.load(Ordering::Relaxed) - self.bytes;
        if bytes > self.bytes && others + bytes > self.limit {
            return false;
        }
        self.used.fetch_add(bytes, Ordering::Relaxed);
        self.used.fetch_sub(self.bytes, Ordering::Relaxed);
        self.bytes = bytes;
        true
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.resize(0);
    }
}

/// A copy of a datagram, which counts against its budget until it is dropped.
#[derive(Debug)]
pub(crate) struct HeldDatagram {
    bytes: Box<[u8]>,
    used: Arc<AtomicUsize>,
}

impl HeldDatagram {
    pub(crate) fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The bytes, for [`Bytes::new`].
    pub(crate) fn spans(&self) -> [Span<'_>; 1] {
        [self.bytes().into()]
    }

    pub(crate) fn cost(&self) -> usize {
        self.bytes.len() + OVERHEAD
    }
}

impl Drop for HeldDatagram {
    fn drop(&mut self) {
        self.used.fetch_sub(self.cost(), Ordering::Relaxed);
    }
}
