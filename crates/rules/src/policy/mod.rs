//! Which flows a guest may start, and which names it may look up.

mod allow_list;
mod judge;
mod load;
mod reach;
mod review;
mod rule;
mod text;
mod warning;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use passt_inany::{Addr, Prefix};

pub use self::load::Loader;
pub use self::reach::{Area, Reach};
pub use self::review::Review;
pub use self::rule::{Action, Denial, Rule, Verdict};
pub use self::text::Format;
pub use self::warning::Warning;
use crate::list::{RuleList, RuleRef};
use crate::scope::Service;
use crate::target::Target;
use crate::{Detour, Pattern, Terms};

/// Rules for the flows that a guest starts, and for its lookups.
///
/// The first rule that matches decides. What matches none is denied if the rules are an
/// [allow-list](Policy::is_allow_list), and allowed otherwise. Rules are indexed, so their
/// number does not slow a verdict down, and a clone is cheap.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    own: Arc<RuleList>,
    /// These follow the user's own rules. They are apart, so that either is replaced alone.
    isolation: Arc<RuleList>,
    facts: Facts,
    /// Whether an `allow` is no exception to a later `deny`, as [`Policy::classify`] found.
    classified: Option<bool>,
    /// The same without a view of the host, which counts until then.
    presumed: OnceLock<bool>,
}

/// What is known of the user's own rules without reading them again.
#[derive(Clone, Debug, Default)]
struct Facts {
    has_names: bool,
    has_allows: bool,
    has_denials: bool,
    asks: bool,
    first_name_denial: Option<usize>,
    /// What the first rule that matches every flow does.
    catch_all: Option<Action>,
    /// What the first rule that decides lookups of every name does, or of some if it denies.
    first_lookup_rule: Option<Action>,
    ranges: Arc<Vec<u32>>,
    sockets: Arc<Vec<PathBuf>>,
}

impl Policy {
    /// Adds a rule after the others, but before those of [isolation](Policy::isolate).
    pub fn push(&mut self, action: Action, pattern: Pattern) {
        let place = self.own.len();
        Arc::make_mut(&mut self.own).push(action, &pattern);
        self.forget_class();
        let (rule, facts) = (self.own.at(place), &mut self.facts);
        let is_allow = action == Action::Allow;
        if let Some(path) = pattern.unix_socket() {
            if is_allow && self.own.first_for(&rule.target) == Some(place) {
                Arc::make_mut(&mut facts.sockets).push(path.into());
            }
            return;
        }
        facts.has_allows |= is_allow;
        facts.has_denials |= !is_allow;
        facts.asks |= action == Action::Ask;
        // An answer is about a name, whatever the rule's target.
        let is_by_name = rule.target.is_name() || (action == Action::Ask && rule.decides_lookups());
        if is_by_name && rule.scope.service != Service::Lookups {
            facts.has_names = true;
            facts.first_name_denial = facts.first_name_denial.or((!is_allow).then_some(place));
        }
        if rule.target == Target::Any && rule.scope.is_total() {
            facts.catch_all.get_or_insert(action);
        }
        if rule.decides_lookups() && !(is_allow && rule.target.is_name()) {
            facts.first_lookup_rule.get_or_insert(action);
        }
        if is_allow && matches!(rule.target, Target::Range(_)) {
            Arc::make_mut(&mut facts.ranges).push(place as u32);
        }
    }

    /// Puts `deny host` and `deny lan` after the other rules, which leaves the internet.
    ///
    /// An `allow` of `any`, or of a whole IP version, then opens only the internet.
    pub fn isolate(&mut self) {
        if !self.is_isolating() {
            self.isolate_except([]);
        }
    }

    /// As [`Policy::isolate`], after rules that allow `exceptions`. They replace earlier ones.
    pub fn isolate_except(&mut self, exceptions: impl IntoIterator<Item = Pattern>) {
        let mut isolation = RuleList::default();
        for pattern in exceptions {
            isolation.push(Action::Allow, &pattern);
        }
        for target in [Target::Host, Target::Lan] {
            isolation.push(Action::Deny, &Pattern::all_of(target));
        }
        self.set_isolation(isolation.into());
    }

    fn set_isolation(&mut self, isolation: Arc<RuleList>) {
        if !self.is_isolating() {
            self.forget_class();
        }
        self.isolation = isolation;
    }

    /// `new`, with this policy's isolation unless it has its own. Doing it twice changes nothing.
    #[must_use]
    pub fn replaced_by(&self, mut new: Self) -> Self {
        if self.is_isolating() && !new.is_isolating() {
            new.set_isolation(self.isolation.clone());
        }
        new
    }

    /// The number of rules, with those of isolation.
    pub fn len(&self) -> usize {
        self.own.len() + self.isolation.len()
    }

    /// The number of rules before those of isolation.
    pub fn own_len(&self) -> usize {
        self.own.len()
    }

    /// Whether there is no rule, and no isolation.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// A copy of the rule at `place`, counted from 0.
    pub fn rule(&self, place: usize) -> Option<Rule> {
        (place < self.len()).then(|| self.at(place).into_rule())
    }

    /// Copies of the rules, in order.
    pub fn rules(&self) -> impl ExactSizeIterator<Item = Rule> {
        (0..self.len()).map(|place| self.at(place).into_rule())
    }

    fn at(&self, place: usize) -> RuleRef<'_> {
        match place.checked_sub(self.own.len()) {
            Some(place) => self.isolation.at(place),
            None => self.own.at(place),
        }
    }

    /// Whether [`Policy::isolate`] was called.
    pub fn is_isolating(&self) -> bool {
        self.isolation.len() > 0
    }

    /// Whether some flow or lookup may be denied.
    pub fn restricts(&self) -> bool {
        self.is_isolating() || self.facts.has_denials || self.is_allow_list()
    }

    /// Whether a rule for flows is about a name, so that flows need their names.
    pub fn has_names(&self) -> bool {
        self.facts.has_names
    }

    /// The addresses and ranges that allow rules name.
    pub fn allowed_ranges(&self) -> impl Iterator<Item = Prefix> {
        let own = (self.facts.ranges.iter()).map(|place| self.own.at(*place as usize));
        let rules = own.chain(self.isolation.iter());
        rules.filter_map(|rule| match (rule.action, rule.target) {
            (Action::Allow, Target::Range(range)) => Some(range),
            _ => None,
        })
    }

    /// The Unix sockets that `allow unix:PATH` opens, as written. An abstract name starts with `@`.
    pub fn allowed_sockets(&self) -> impl Iterator<Item = &Path> {
        self.facts.sockets.iter().map(PathBuf::as_path)
    }

    /// Whether there is an `ask` rule.
    pub fn asks(&self) -> bool {
        self.facts.asks
    }

    /// The terms of the rule at `place`, if it has any.
    pub fn terms(&self, place: usize) -> Option<&Arc<Terms>> {
        self.own.terms().get(&place)
    }

    /// Whether the rule at `place` decides the lookups of some names.
    pub fn decides_lookups(&self, place: usize) -> bool {
        place < self.len() && self.at(place).decides_lookups()
    }

    /// The places and terms of the rules that have any.
    pub fn all_terms(&self) -> impl Iterator<Item = (usize, &Terms)> {
        self.own
            .terms()
            .iter()
            .map(|(place, terms)| (*place, &**terms))
    }

    /// The names of the proxies after `via`, which the caller must resolve.
    pub fn proxy_hosts(&self) -> impl Iterator<Item = &str> {
        self.all_terms()
            .filter_map(|(_, terms)| match &terms.detour {
                Some(Detour::Proxy(url)) if url.host.parse::<Addr>().is_err() => {
                    Some(url.host.as_str())
                }
                _ => None,
            })
    }

    /// The paths after `to unix:`. An abstract name starts with `@`.
    pub fn service_sockets(&self) -> impl Iterator<Item = &Path> {
        self.all_terms()
            .filter_map(|(_, terms)| match &terms.detour {
                Some(Detour::Unix(path)) => Some(path.as_path()),
                _ => None,
            })
    }

    /// The bytes that the rules have allocated.
    pub fn memory(&self) -> usize {
        self.own.memory()
            + self.isolation.memory()
            + self.facts.ranges.capacity() * size_of::<u32>()
    }
}

impl PartialEq for Policy {
    fn eq(&self, other: &Self) -> bool {
        // A shared list is not read: `Arc` compares addresses first.
        (&self.own, &self.isolation) == (&other.own, &other.isolation)
            && self.is_allow_list() == other.is_allow_list()
    }
}

impl Eq for Policy {}

/// A line for each rule, as [`Policy::push_lines`] reads them, with credentials only as `{:#}`.
impl fmt::Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.rules()
            .try_for_each(|rule| rule.fmt(f).and_then(|()| writeln!(f)))
    }
}
