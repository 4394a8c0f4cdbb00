//! Hashes and random numbers that neither a guest nor a server can predict.

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};

/// SipHash, with a seed before each input.
#[derive(Clone)]
pub(crate) struct Secret {
    seed: u128,
    draws: u64,
}

impl Secret {
    pub(crate) const fn new(seed: u128) -> Self {
        Self { seed, draws: 0 }
    }

    pub(crate) fn hash(&self, value: impl Hash) -> u64 {
        let mut hasher = DefaultHasher::new();
        (self.seed, value).hash(&mut hasher);
        hasher.finish()
    }

    pub(crate) fn random(&mut self) -> u64 {
        self.draws += 1;
        self.hash(self.draws)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Secret").finish_non_exhaustive()
    }
}
