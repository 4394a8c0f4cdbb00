//! An ordered list of rules, stored compactly and indexed by target and port.
//!
//! A list of any length is a handful of allocations, so dropping it takes no time and gives
//! its memory back. The cost of a search does not depend on the number of rules, except that
//! each glob is tried.

mod blocks;
mod targets;

use std::collections::BTreeMap;
use std::sync::Arc;

use hashbrown::HashTable;
use passt_inany::{Addr, Port};

use self::blocks::Block;
use self::targets::{TargetId, Targets};
use crate::scope::{Scope, Service};
use crate::target::Target;
use crate::{Action, Pattern, Rule, Terms};

/// A rule that borrows its text from a list.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct RuleRef<'a> {
    pub(crate) action: Action,
    pub(crate) scope: Scope,
    pub(crate) target: Target<'a>,
    pub(crate) terms: Option<&'a Arc<Terms>>,
}

impl RuleRef<'_> {
    pub(crate) fn into_rule(self) -> Rule {
        let (target, scope) = (self.target.into_owned(), self.scope);
        Rule {
            action: self.action,
            pattern: Pattern {
                target,
                scope,
                terms: self.terms.cloned(),
            },
        }
    }

    /// Whether it decides the lookups of its target's names. A denial of only one protocol
    /// or some ports does not, as the others need the answer.
    pub(crate) fn decides_lookups(&self) -> bool {
        let has_names =
            self.target.is_name() || matches!(self.target, Target::Any | Target::Internet);
        let is_whole = self.scope.is_total() || self.scope.service == Service::Lookups;
        has_names && (self.action != Action::Deny || is_whole)
    }
}

#[derive(Clone, Copy, Debug)]
struct Entry {
    target: TargetId,
    scope: Scope,
    action: Action,
}

impl Entry {
    /// Whether the two do the same on a port that both have.
    fn is_like(&self, other: &Self) -> bool {
        let without_ports = |scope: Scope| {
            (
                scope.ports.is_some(),
                Scope {
                    ports: None,
                    ..scope
                },
            )
        };
        (self.target, self.action) == (other.target, other.action)
            && without_ports(self.scope) == without_ports(other.scope)
    }
}

/// The places of one target's rules.
#[derive(Clone, Copy, Debug)]
struct Places {
    first: u32,
    /// The first that decides lookups, or `u32::MAX`.
    lookups: u32,
    /// There are more, in `RuleList::by_port`.
    has_more: bool,
    /// One of them [needs no address](Terms::needs_no_address).
    leads_elsewhere: bool,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct RuleList {
    entries: Vec<Entry>,
    targets: Targets,
    /// By target.
    places: Vec<Places>,
    /// A target's further rules, under each block of their ports. Of rules that are alike,
    /// a block holds only the first.
    by_port: HashTable<(Block, u32)>,
    /// By place, for the few rules that have any.
    terms: BTreeMap<usize, Arc<Terms>>,
}

impl RuleList {
    pub(crate) fn push(&mut self, action: Action, pattern: &Pattern) {
        let place = self.entries.len() as u32;
        let entry = Entry {
            target: self.targets.intern(&pattern.target),
            scope: pattern.scope,
            action,
        };
        reserve(&mut self.entries, 1);
        self.entries.push(entry);
        self.terms
            .extend(pattern.terms.clone().map(|terms| (place as usize, terms)));
        let decides_lookups = self.at(place as usize).decides_lookups();
        let lookups = if decides_lookups { place } else { u32::MAX };
        let leads_elsewhere = pattern.terms().is_some_and(Terms::needs_no_address);
        if let Some(places) = self.places.get_mut(entry.target.index()) {
            places.lookups = places.lookups.min(lookups);
            places.has_more = true;
            places.leads_elsewhere |= leads_elsewhere;
            self.index_by_port(&entry, place);
        } else {
            reserve(&mut self.places, 1);
            self.places.push(Places {
                first: place,
                lookups,
                has_more: false,
                leads_elsewhere,
            });
        }
    }

    fn index_by_port(&mut self, entry: &Entry, place: u32) {
        let entry_at = |place: u32| &self.entries[place as usize];
        for block in Block::covering(entry.scope.ports) {
            let is_like = |old: &(Block, u32)| old.0 == block && entry_at(old.1).is_like(entry);
            let rehash = |old: &(Block, u32)| block_hash(entry_at(old.1).target, old.0);
            let slot = self
                .by_port
                .entry(block_hash(entry.target, block), is_like, rehash);
            slot.or_insert((block, place));
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    /// The rule at `place`, which must be in the list.
    pub(crate) fn at(&self, place: usize) -> RuleRef<'_> {
        let entry = self.entries[place];
        RuleRef {
            action: entry.action,
            scope: entry.scope,
            target: self.targets.get(entry.target),
            terms: self.terms.get(&place),
        }
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = RuleRef<'_>> {
        (0..self.len()).map(|place| self.at(place))
    }

    /// The first place whose rule `applies`, among those that can be about `port` on one of
    /// `addresses` or on `name`.
    pub(crate) fn find(
        &self,
        addresses: impl IntoIterator<Item = Addr>,
        name: Option<&str>,
        port: Port,
        mut applies: impl FnMut(usize, &RuleRef<'_>) -> bool,
    ) -> Option<usize> {
        let mut found = None;
        let mut consider = |place: u32| {
            let place = place as usize;
            if found.is_none_or(|found| place < found) && applies(place, &self.at(place)) {
                found = Some(place);
            }
        };
        self.targets.visit_candidates(addresses, name, |target| {
            let places = self.places[target.index()];
            consider(places.first);
            for block in Block::containing(port).take_while(|_| places.has_more) {
                let rules = self.by_port.iter_hash(block_hash(target, block));
                rules.for_each(|(_, place)| consider(*place));
            }
        });
        found
    }

    /// As [`RuleList::find`], among the rules that may include `rule`.
    pub(crate) fn find_around(
        &self,
        rule: &RuleRef<'_>,
        applies: impl FnMut(usize, &RuleRef<'_>) -> bool,
    ) -> Option<usize> {
        let addr = match rule.target {
            Target::Range(range) => Some(range.addr()),
            _ => None,
        };
        let port = rule.scope.ports.map_or(Port(1), |ports| ports.first);
        self.find(addr, rule.target.name(), port, applies)
    }

    /// The first rule that decides the lookups of `name`, among those whose target `counts`.
    pub(crate) fn find_for_lookup(
        &self,
        name: &str,
        counts: impl Fn(&Target<'_>) -> bool,
    ) -> Option<usize> {
        let mut first = u32::MAX;
        self.targets.visit_candidates([], Some(name), |id| {
            let target = self.targets.get(id);
            if (!target.is_name() || target.contains_name(name)) && counts(&target) {
                first = first.min(self.places[id.index()].lookups);
            }
        });
        (first != u32::MAX).then_some(first as usize)
    }

    /// Whether a rule is for `name` itself or a wildcard that covers it, on any port.
    pub(crate) fn mentions(&self, name: &str) -> bool {
        self.has_target_for(name, |_| true)
    }

    /// Whether one of those rules [needs no address](Terms::needs_no_address).
    pub(crate) fn leads_elsewhere(&self, name: &str) -> bool {
        self.has_target_for(name, |places| places.leads_elsewhere)
    }

    fn has_target_for(&self, name: &str, counts: impl Fn(Places) -> bool) -> bool {
        let mut is_found = false;
        self.targets.visit_candidates([], Some(name), |id| {
            is_found |= counts(self.places[id.index()]) && self.targets.get(id).contains_name(name);
        });
        is_found
    }

    /// The first rule for exactly `target`.
    pub(crate) fn first_for(&self, target: &Target<'_>) -> Option<usize> {
        Some(self.places[self.targets.find(target)?.index()].first as usize)
    }

    /// The rules that have terms, by place.
    pub(crate) fn terms(&self) -> &BTreeMap<usize, Arc<Terms>> {
        &self.terms
    }

    pub(crate) fn glob_count(&self) -> usize {
        self.targets.glob_count()
    }

    /// The bytes that it has allocated.
    pub(crate) fn memory(&self) -> usize {
        self.entries.capacity() * size_of::<Entry>()
            + self.places.capacity() * size_of::<Places>()
            + self.by_port.allocation_size()
            + self.targets.memory()
    }

    pub(crate) fn shrink_to_fit(&mut self) {
        self.entries.shrink_to_fit();
        self.places.shrink_to_fit();
        self.targets.shrink_to_fit();
    }
}

impl PartialEq for RuleList {
    fn eq(&self, other: &Self) -> bool {
        self.len() == other.len() && self.iter().eq(other.iter())
    }
}

impl Eq for RuleList {}

/// Fibonacci hashing. Only the user chooses these keys, so nobody aims at collisions.
fn block_hash(target: TargetId, block: Block) -> u64 {
    let key = (target.index() as u64) << 17 | u64::from(block.0);
    let mixed = key.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    mixed ^ mixed >> 32
}

/// Grows by a quarter. Doubling could take a long list far past its memory limit in one step.
fn reserve<T>(items: &mut Vec<T>, more: usize) {
    if items.capacity() - items.len() < more {
        items.reserve_exact(more + items.len() / 4);
    }
}
