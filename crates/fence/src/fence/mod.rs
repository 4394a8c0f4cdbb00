//! The verdicts on one guest's flows and lookups.

mod answers;
mod claims;
mod decision;
mod flows;
mod lookups;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use passt_inany::{Addr, Prefix};
use passt_rules::{Name, Policy, Rule, Terms, Verdict};

use self::answers::Answers;
pub use self::answers::Topic;
pub use self::decision::{Decision, Route};
pub use self::flows::NewFlow;
pub use self::lookups::{Lookup, QueryAction};
use crate::Proxy;
use crate::dns::{Hosts, NameTable, SearchList, Secret, SyntheticAddresses};

/// The most copies of rules that are kept for sharing.
const MAX_SHARED_RULES: usize = 1024;

/// A policy, a proxy, and what one guest has looked up.
#[derive(Debug)]
pub struct Fence {
    policy: Policy,
    /// How often each rule has decided.
    counts: Vec<u64>,
    /// Copies of the rules that have been asked for, to share among flows.
    shared: BTreeMap<usize, Arc<Rule>>,
    proxy: Option<Proxy>,
    /// The names that have led to each address.
    resolved: NameTable<Addr>,
    /// The names that have led to each CNAME's target, by its hash.
    aliases: NameTable<u64>,
    /// The hashes of the names above those that allowed lookups have led to.
    zones: BTreeSet<u64>,
    /// For names that a proxy resolves, that lead to a service, or that are yet to be allowed.
    synthetic: SyntheticAddresses,
    /// The proxy, or some rules so far, have called for such addresses.
    gives_synthetic: bool,
    answers: Answers,
    audits: bool,
    /// The caller judges names too, so each is read and held for that.
    shows_all_names: bool,
    hosts: Hosts,
    search: SearchList,
    secret: Secret,
}

impl Fence {
    /// A limit for the tables of names that holds about 30,000 addresses.
    pub const DEFAULT_TABLE_LIMIT: usize = 8 << 20;

    /// A fence whose guest has looked nothing up.
    ///
    /// `seed` must be random. The tables of names never take more than `table_limit` bytes
    /// together: past it, they forget what was used longest ago.
    pub fn new(policy: Policy, proxy: Option<Proxy>, seed: u128, table_limit: usize) -> Self {
        let resolves_names = proxy
            .as_ref()
            .is_some_and(|proxy| proxy.scheme.resolves_names());
        let for_aliases = table_limit / 16;
        let for_synthetic = table_limit / if resolves_names { 2 } else { 16 };
        Self {
            counts: vec![0; policy.len()],
            shared: BTreeMap::new(),
            gives_synthetic: resolves_names || needs_synthetic(&policy),
            answers: Answers::default(),
            audits: false,
            shows_all_names: false,
            policy,
            proxy,
            resolved: NameTable::new(table_limit - for_aliases - for_synthetic),
            aliases: NameTable::new(for_aliases),
            synthetic: SyntheticAddresses::new(Secret::new(!seed), for_synthetic),
            zones: BTreeSet::new(),
            hosts: Hosts::default(),
            search: SearchList::default(),
            secret: Secret::new(seed),
        }
    }

    /// The rules.
    pub const fn policy(&self) -> &Policy {
        &self.policy
    }

    /// The proxy.
    pub const fn proxy(&self) -> Option<&Proxy> {
        self.proxy.as_ref()
    }

    /// Replaces the rules and clears their counts. What names resolved to is kept.
    pub fn set_policy(&mut self, policy: Policy) {
        self.counts = vec![0; policy.len()];
        self.shared.clear();
        self.gives_synthetic |= needs_synthetic(&policy);
        self.policy = policy;
    }

    /// Has what the rules deny go on, and be marked as [audited](Decision::audited). What must take a proxy still does.
    pub fn set_audit(&mut self, audits: bool) {
        self.audits = audits;
    }

    /// Whether it [audits](Fence::set_audit).
    pub const fn audits(&self) -> bool {
        self.audits
    }

    /// Has every lookup and every server name judged, even if no rule could deny it.
    pub fn show_all_names(&mut self) {
        self.shows_all_names = true;
    }

    /// Replaces the host's hosts file, whose names count as looked up.
    pub fn set_hosts(&mut self, hosts: Hosts) {
        self.hosts = hosts;
    }

    /// Replaces the search list that the guest is thought to use.
    pub fn set_search_list(&mut self, search: SearchList) {
        self.search = search;
    }

    /// Replaces the destinations of the host's routes. No synthetic address is taken from them.
    pub fn set_routes(&mut self, routes: &[Prefix]) {
        self.synthetic.set_routes(routes);
    }

    /// The bytes that the tables of names take, at most.
    pub fn table_memory(&self) -> usize {
        self.resolved.memory() + self.aliases.memory() + self.synthetic.memory()
    }

    /// The rule behind a verdict, in a form that outlasts the policy.
    pub fn rule(&mut self, verdict: Verdict) -> Option<Arc<Rule>> {
        let place = verdict.rule?;
        if let Some(rule) = self.shared.get(&place) {
            return Some(rule.clone());
        }
        if self.shared.len() >= MAX_SHARED_RULES {
            self.shared.clear();
        }
        let rule = Arc::new(self.policy.rule(place)?);
        self.shared.insert(place, rule.clone());
        Some(rule)
    }

    /// How many verdicts [`Fence::count`] was given for each rule.
    pub fn counts(&self) -> &[u64] {
        &self.counts
    }

    /// Credits the rule behind a verdict that was acted on.
    pub fn count(&mut self, verdict: Verdict) {
        if let Some(count) = verdict.rule.and_then(|rule| self.counts.get_mut(rule)) {
            *count += 1;
        }
    }
}

fn needs_synthetic(policy: &Policy) -> bool {
    let has_detour =
        |(place, terms): (usize, &Terms)| terms.detour.is_some() && policy.decides_lookups(place);
    policy.asks() || policy.all_terms().any(has_detour)
}

/// Whether a proxy would take `name` for an address, or for itself.
fn spells_an_address(name: &Name) -> bool {
    name.is_numeric() || name.is_localhost() || name.as_str().is_empty()
}
