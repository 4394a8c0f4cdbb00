//! Initial sequence numbers.

use std::hash::{Hash, Hasher};
use std::time::Instant;

use passt_inany::Endpoint;
use siphasher::sip::SipHasher13;

use crate::Seq;

/// Makes initial sequence numbers that cannot be guessed (RFC 6528).
///
/// For one pair of endpoints they grow with time, so that a guest takes a new
/// connection while it still remembers the last.
#[derive(Clone)]
pub struct IsnGenerator {
    hasher: SipHasher13,
    epoch: Instant,
}

impl IsnGenerator {
    /// `secret` must be random.
    pub fn new(secret: [u8; 16], now: Instant) -> Self {
        Self {
            hasher: SipHasher13::new_with_key(&secret),
            epoch: now,
        }
    }

    /// The number for a connection between these endpoints that starts `now`.
    pub fn generate(&self, guest: Endpoint, peer: Endpoint, now: Instant) -> Seq {
        let mut hasher = self.hasher;
        (guest, peer).hash(&mut hasher);
        // Linux's pace: one step in 64 ns.
        let clock = now.duration_since(self.epoch).as_nanos() >> 6;
        Seq((hasher.finish() as u32).wrapping_add(clock as u32))
    }
}
