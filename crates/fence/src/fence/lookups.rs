//! The verdict on a DNS query, and what its answer opens.

use std::time::Instant;

use passt_inany::{Addr, Family};
use passt_rules::{Denial, Name, Verdict};

use super::{Fence, Topic, spells_an_address};
use crate::Reason;
use crate::dns::{
    Answer, DnsServer, NOERROR, NXDOMAIN, OwnQuery, PendingQueries, Query, refusal, strip_ech,
};
use crate::proxy::Resolution;

/// The most names for which the answer about one CNAME's target counts.
const MAX_ALIASES: usize = 8;
/// The most addresses, and the most targets, that are learnt from one answer.
const MAX_LEARNT: usize = 512;

/// The most zones that are remembered. Past it, all are forgotten, and learnt again from later answers.
const MAX_ZONES: usize = 4096;

/// What becomes of a message to port 53.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Lookup {
    /// Whether it is allowed, and by which rule.
    pub verdict: Verdict,
    /// Why it is denied, if it is.
    pub reason: Option<Reason>,
    /// Why it would be denied, if it is allowed only because the fence audits.
    pub audited: Option<Reason>,
    /// The name in question, if it is a query.
    pub name: Option<Name>,
    /// What to send.
    pub action: QueryAction,
}

/// What to send for a message to port 53.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum QueryAction {
    /// This goes to the server.
    Forward(Vec<u8>),
    /// This goes back to the guest, and nothing leaves the host.
    Reply(Vec<u8>),
    /// Nothing.
    Drop,
}

impl Lookup {
    fn new(verdict: Verdict, name: Option<Name>, action: QueryAction) -> Self {
        Self {
            verdict,
            reason: Reason::of(verdict),
            audited: None,
            name,
            action,
        }
    }

    const fn denied(reason: Reason, name: Option<Name>, action: QueryAction) -> Self {
        Self {
            verdict: Verdict::DENIED,
            reason: Some(reason),
            audited: None,
            name,
            action,
        }
    }
}

impl Fence {
    /// Whether every message to port 53 must pass [`Fence::judge_query`].
    pub fn filters_queries(&self) -> bool {
        let exempts_names = self
            .proxy
            .as_ref()
            .is_some_and(|proxy| proxy.has_name_exemptions());
        self.policy.limits_lookups()
            || self.policy.has_names()
            || self.gives_synthetic
            || self.shows_all_names
            || exempts_names
    }

    /// Whether [`Fence::judge_query`] lets no query leave, so that no resolver is needed.
    pub fn answers_all_queries(&self) -> bool {
        self.proxy
            .as_ref()
            .is_some_and(|proxy| proxy.resolves_all_names())
    }

    /// Judges our own copy of a guest's message, without TCP's length prefix.
    ///
    /// A flow whose [`Decision::dns`](crate::Decision::dns) is set has one [`PendingQueries`].
    /// While the fence [filters queries](Fence::filters_queries), or names are wanted for the
    /// record, each message from the guest comes here, and each from the server goes through
    /// [`Fence::take_answer`]. Under an allow-list, a query leaves with a new id.
    pub fn judge_query(
        &mut self,
        pending: &mut PendingQueries,
        message: Vec<u8>,
        now: Instant,
    ) -> Lookup {
        self.judge_query_if(pending, message, now, |_| true)
    }

    /// [`Fence::judge_query`], where a name that the rules do not deny must be one that the caller `permits`.
    pub fn judge_query_if(
        &mut self,
        pending: &mut PendingQueries,
        message: Vec<u8>,
        now: Instant,
        permits: impl FnOnce(&Name) -> bool,
    ) -> Lookup {
        let Some(query) = Query::parse(&message) else {
            if self.passes_other_messages(pending) {
                return Lookup::new(Verdict::ALLOWED, None, QueryAction::Forward(message));
            }
            let action = refusal(&message).map_or(QueryAction::Drop, QueryAction::Reply);
            return Lookup::denied(Reason::NotAQuery, None, action);
        };
        let reply = QueryAction::Reply;
        let Some(name) = query.name().or_else(|| query.approximate_name()) else {
            return Lookup::denied(Reason::NotAQuery, None, reply(query.denial()));
        };
        if let Some(answer) = self.answer_for_proxy(&query, &name, now) {
            return Lookup::new(Verdict::ALLOWED, Some(name), reply(answer));
        }
        let resolution = self
            .proxy
            .as_ref()
            .map_or(Resolution::Host, |proxy| proxy.resolution(&name));
        let (name, mut verdict) = match resolution {
            Resolution::Proxy => self.judge_original_name(name),
            _ => self.judge_for_resolvers(name, now),
        };
        if !verdict.is_allowed
            && resolution != Resolution::Proxy
            && self.is_for_chain_of_trust(&query)
        {
            verdict = Verdict::ALLOWED;
        }
        let audited = Reason::of(verdict).filter(|_| self.audits);
        // The question comes with the connection, which says what the name is wanted for.
        let is_undecided = verdict.denial == Some(Denial::Ask) && !self.audits;
        verdict.is_allowed |= self.audits || is_undecided;
        if verdict.is_allowed && !permits(&name) {
            return Lookup::denied(Reason::Hook, Some(name), reply(query.denial()));
        }
        let stays_here = resolution == Resolution::Proxy
            || is_undecided
            || self.needs_no_address(&name, verdict);
        let action = if !verdict.is_allowed {
            reply(query.denial())
        } else if let Some(answer) = self.answer_from_hosts(&query, pending) {
            reply(answer)
        } else if !stays_here {
            let new_id = self.rebuilds_queries().then(|| self.secret.random() as u16);
            let has_fallback = resolution == Resolution::HostThenProxy;
            QueryAction::Forward(
                pending
                    .insert(query, new_id, has_fallback, now)
                    .unwrap_or(message),
            )
        } else if spells_an_address(&name) {
            return Lookup::denied(Reason::NameIsAddress, Some(name), reply(query.denial()));
        } else {
            reply(self.synthetic_answer(&query, &name, now))
        };
        Lookup {
            audited,
            ..Lookup::new(verdict, Some(name), action)
        }
    }

    /// A query for [`Decision::name_to_resolve`](crate::Decision::name_to_resolve).
    pub fn own_query(&mut self, name: &Name, family: Family) -> OwnQuery {
        OwnQuery::new(name, family, self.secret.random() as u16)
    }

    /// The address that the host's hosts file gives `name`.
    pub fn listed_address(&self, name: &Name) -> Option<Addr> {
        self.hosts.addresses(name).next()
    }

    /// What the rules say about a lookup, and where they ask, whether the user has allowed the name.
    fn judge_name(&self, name: &Name) -> Verdict {
        let mut verdict = self.policy.judge_query(name);
        if verdict.denial == Some(Denial::Ask) && self.answer_on(Topic::Lookups(name)) == Some(true)
        {
            (verdict.is_allowed, verdict.denial) = (true, None);
        }
        verdict
    }

    /// Whether the rule behind `verdict`, or one for `name` on another port, needs no address for it.
    fn needs_no_address(&self, name: &Name, verdict: Verdict) -> bool {
        let terms = verdict.rule.and_then(|rule| self.policy.terms(rule));
        terms.is_some_and(|terms| terms.needs_no_address())
            || (self.gives_synthetic && self.policy.leads_elsewhere(name))
    }

    /// A name that we answer for ourselves exists below every search domain, as with a proxy.
    fn judge_for_resolvers(&self, name: Name, now: Instant) -> (Name, Verdict) {
        let verdict = self.judge_name_or_alias(&name, now);
        match verdict.denial == Some(Denial::Ask) && !self.audits {
            true => (
                self.search
                    .original(&name)
                    .filter(|original| self.may_be_allowed(original))
                    .unwrap_or(name),
                verdict,
            ),
            false => (name, verdict),
        }
    }

    /// Whether it asks for the keys or the delegation of a zone above an allowed name, without which
    /// a resolver that validates DNSSEC rejects that name. The guest chooses no label of it.
    fn is_for_chain_of_trust(&self, query: &Query) -> bool {
        let is_known = |name: Name| {
            name.as_str().is_empty() || self.zones.contains(&self.secret.hash(name.as_str()))
        };
        query.is_about_zone() && query.name().is_some_and(is_known)
    }

    fn learn_zones(&mut self, name: &Name, answer: &Answer) {
        if self.zones.len() >= MAX_ZONES {
            self.zones.clear();
        }
        let targets = answer
            .targets
            .iter()
            .take(MAX_ALIASES)
            .map(|(target, _)| target);
        let zones = targets.chain([name]).flat_map(Name::parents);
        self.zones.extend(zones.map(|zone| self.secret.hash(zone)));
    }

    fn may_be_allowed(&self, name: &Name) -> bool {
        matches!(self.judge_name(name).denial, None | Some(Denial::Ask))
    }

    /// Learns from a server's message, and returns what the guest gets in its place, if anything.
    ///
    /// Of several resolvers' answers to one query, give it only the one to deliver.
    pub fn take_answer(
        &mut self,
        pending: &mut PendingQueries,
        mut message: Vec<u8>,
        now: Instant,
    ) -> Option<Vec<u8>> {
        let Some(asked) = pending.take_answered(&mut message) else {
            return self.passes_other_messages(pending).then_some(message);
        };
        if let (Some(name), Some(answer)) = (asked.query.name(), Answer::parse(&message)) {
            // The host's resolvers know best which names exist below its search domains.
            let is_absent = answer.rcode == NXDOMAIN && self.search.contains(&name);
            if answer.rcode != NOERROR && asked.has_fallback && !is_absent {
                return Some(self.fallback_answer(&asked.query, now));
            }
            if answer.rcode == NOERROR && pending.server() != DnsServer::AllowedByName {
                self.learn(&name, &answer, now);
            }
        }
        if self.policy.has_names() || self.shows_all_names {
            strip_ech(&mut message);
        }
        Some(message)
    }

    /// Our own reply to a query that the resolvers have left unanswered, if the proxy may know
    /// its name. Call it at [`PendingQueries::deadline`], until it returns `None`.
    pub fn answer_overdue(
        &mut self,
        pending: &mut PendingQueries,
        now: Instant,
    ) -> Option<Vec<u8>> {
        Some(self.fallback_answer(&pending.take_overdue(now)?.query, now))
    }

    /// The same at once, for a `forwarded` query that no resolver can be asked.
    pub fn answer_unreachable(
        &mut self,
        pending: &mut PendingQueries,
        forwarded: &[u8],
        now: Instant,
    ) -> Option<Vec<u8>> {
        Some(self.fallback_answer(&pending.take_failed(forwarded)?.query, now))
    }

    /// Where data may go anywhere, a query keeps its cookies and signatures.
    fn rebuilds_queries(&self) -> bool {
        !self.audits && (self.policy.is_allow_list() || !self.policy.allows_any_query())
    }

    fn passes_other_messages(&self, pending: &PendingQueries) -> bool {
        pending.server() != DnsServer::Resolver
            || !(self.rebuilds_queries() || self.gives_synthetic)
    }

    /// Whether a rule for this very name denies it, which no other spelling may get round.
    fn is_singled_out(&self, name: &Name, verdict: Verdict) -> bool {
        !verdict.is_allowed && verdict.rule.is_some() && self.policy.mentions(name)
    }

    /// Validating resolvers ask for a CNAME's target themselves.
    fn judge_name_or_alias(&self, name: &Name, now: Instant) -> Verdict {
        let own = self.judge_name(name);
        if own.is_allowed || self.is_singled_out(name, own) {
            return own;
        }
        self.allowed_aliases(name, now)
            .next()
            .map_or(own, |(_, verdict)| verdict)
    }

    fn allowed_aliases(
        &self,
        target: &Name,
        now: Instant,
    ) -> impl Iterator<Item = (Name, Verdict)> {
        let aliases = self.aliases.names(self.secret.hash(target), now);
        let judged = aliases.map(|alias| (alias, self.judge_name(&alias)));
        judged.filter(|(_, verdict)| verdict.is_allowed)
    }

    /// Every name exists for us, so a client never gets past its first search domain.
    fn judge_original_name(&self, asked: Name) -> (Name, Verdict) {
        let as_asked = self.judge_name(&asked);
        if let Some(original) = self.search.original(&asked)
            && !self.is_singled_out(&asked, as_asked)
        {
            let verdict = self.judge_name(&original);
            if self.may_be_allowed(&original) || self.is_singled_out(&original, verdict) {
                return (original, verdict);
            }
        }
        (asked, as_asked)
    }

    fn learn(&mut self, name: &Name, answer: &Answer, now: Instant) {
        let aliases = self.allowed_aliases(name, now).map(|(alias, _)| alias);
        let mut names: Vec<_> = aliases.take(MAX_ALIASES).collect();
        names.extend((self.audits || self.judge_name(name).is_allowed).then_some(*name));
        if !names.is_empty() && self.policy.limits_lookups() {
            self.learn_zones(name, answer);
        }
        for name in &names {
            for (addr, ttl) in answer.addresses.iter().take(MAX_LEARNT) {
                self.resolved.insert(*addr, name, *ttl, now);
            }
            for (target, ttl) in answer.targets.iter().take(MAX_LEARNT) {
                self.aliases
                    .insert(self.secret.hash(target), name, *ttl, now);
            }
        }
    }

    /// A command that has inherited `https_proxy` looks up the proxy's own name.
    fn answer_for_proxy(&mut self, query: &Query, name: &Name, now: Instant) -> Option<Vec<u8>> {
        let proxy = self.proxy.as_ref()?;
        let own = proxy
            .name
            .filter(|own| own == name || self.search.original(name) == Some(*own))?;
        Some(match proxy.scheme.resolves_names() {
            // This also works for a proxy on the host's loopback.
            true => self.synthetic_answer(query, &own, now),
            false => query.answer(proxy.addresses.iter().map(|endpoint| endpoint.addr)),
        })
    }

    /// A VM does not share the host's file.
    fn answer_from_hosts(&self, query: &Query, pending: &PendingQueries) -> Option<Vec<u8>> {
        let is_ours = self.filters_queries() && pending.server() == DnsServer::Resolver;
        let name = query
            .name()
            .filter(|_| is_ours && query.family().is_some())?;
        let mut addresses = self.hosts.addresses(&name).peekable();
        addresses.peek()?;
        Some(query.answer(addresses))
    }

    fn fallback_answer(&mut self, query: &Query, now: Instant) -> Vec<u8> {
        let name = query.name().map(|name| self.judge_original_name(name).0);
        match name.filter(|name| !spells_an_address(name)) {
            Some(name) => self.synthetic_answer(query, &name, now),
            None => query.denial(),
        }
    }

    fn synthetic_answer(&mut self, query: &Query, name: &Name, now: Instant) -> Vec<u8> {
        // No proxy could be given a name with other characters.
        let is_wanted = query.family() == Some(Family::V4) && query.name().is_some();
        query.answer(
            is_wanted
                .then(|| self.synthetic.address(name, now))
                .flatten(),
        )
    }
}
