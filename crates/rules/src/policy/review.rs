//! Classifies and checks a policy in slices, so that a long one holds up no traffic.

use super::{Policy, Warning};
use crate::{HostView, Translation};

/// The rules read in one step, which keeps a step near a millisecond.
const RULES_PER_STEP: usize = 1024;

/// The work of [`Policy::classify`] and [`Policy::warnings`], a step at a time.
#[derive(Debug)]
pub struct Review {
    policy: Policy,
    next: usize,
    has_listing_allow: bool,
    warnings: Vec<Warning>,
    unlisted: usize,
}

impl Review {
    /// The most warnings that are spelt out.
    pub const MAX_WARNINGS: usize = 16;

    /// Reviews `policy`, which has its isolation already.
    pub const fn new(policy: Policy) -> Self {
        Self {
            policy,
            next: 0,
            has_listing_allow: false,
            warnings: Vec::new(),
            unlisted: 0,
        }
    }

    /// Reads some more rules, and says whether that was all.
    pub fn step(&mut self, host: &HostView, translation: &Translation) -> bool {
        let len = self.policy.own.len();
        let places = self.next..len.min(self.next + RULES_PER_STEP);
        self.next = places.end;
        self.has_listing_allow =
            self.has_listing_allow || self.policy.has_listing_allow(places.clone(), host);
        let mut warnings = self.policy.warnings_at(places, translation);
        let room = Self::MAX_WARNINGS - self.warnings.len();
        self.warnings.extend(warnings.by_ref().take(room));
        self.unlisted += warnings.count();
        if self.next == len {
            self.policy.classified.get_or_insert(self.has_listing_allow);
        }
        self.next == len
    }

    /// The policy, and the warnings as sentences.
    pub fn finish(self) -> (Policy, Vec<String>) {
        let mut warnings: Vec<_> = self.warnings.iter().map(Warning::to_string).collect();
        if self.unlisted > 0 {
            warnings.push(format!("{} more rules can never match", self.unlisted));
        }
        (self.policy, warnings)
    }
}
