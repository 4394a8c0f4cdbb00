//! Rules that are valid, but cannot do what their author meant.

use std::fmt;
use std::ops::Range;

use passt_inany::{Addr, Family, Prefix};

use super::judge::QUIC;
use super::{Action, Policy, Rule};
use crate::list::RuleRef;
use crate::scope::Service;
use crate::target::Target;
use crate::{HostView, Protocol, Translation};

/// A rule of a [`Policy`] that never matches. Displays as a sentence that names the remedy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Warning {
    rule: Rule,
    cause: Cause,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Cause {
    Shadowed(Rule),
    Alias,
    Localhost,
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{}\" can never match, because ", self.rule)?;
        match &self.cause {
            Cause::Shadowed(by) => write!(f, "\"{by}\" comes first: move it up, or remove it"),
            Cause::Alias => f.write_str(
                "that address leads to the host and rules see the real destination: use \"host\"",
            ),
            Cause::Localhost => f.write_str("a name never opens the host: use \"host\""),
        }
    }
}

impl Policy {
    /// The user's rules that never match, for a guest that has `translation`.
    ///
    /// A rule that only repeats what an earlier one does is harmless, and common in lists.
    pub fn warnings(&self, translation: &Translation) -> impl Iterator<Item = Warning> {
        self.warnings_at(0..self.own.len(), translation)
    }

    pub(super) fn warnings_at(
        &self,
        places: Range<usize>,
        translation: &Translation,
    ) -> impl Iterator<Item = Warning> {
        places.filter_map(move |place| {
            let rule = self.own.at(place);
            let cause = self.never_matches(place, &rule, translation)?;
            let rule = rule.into_rule();
            Some(Warning { rule, cause })
        })
    }

    fn never_matches(
        &self,
        place: usize,
        rule: &RuleRef<'_>,
        translation: &Translation,
    ) -> Option<Cause> {
        let is = |alias: Option<Addr>| {
            alias.is_some_and(|addr| rule.target == Target::Range(Prefix::single(addr)))
        };
        for aliases in Family::ALL.map(|family| translation.aliases[family]) {
            // A rule for the forwarding address counts wherever it stands.
            if is(aliases.dns_forward) {
                return None;
            }
            if is(aliases.host_loopback) || is(aliases.host_address) {
                // A denial counts for the address as the guest gives it.
                return (rule.action != Action::Deny).then_some(Cause::Alias);
            }
        }
        let last_label = rule.target.name().and_then(|name| name.rsplit('.').next());
        if rule.action == Action::Allow && last_label == Some("localhost") {
            return Some(Cause::Localhost);
        }
        if !(self.facts.has_allows && self.facts.has_denials) {
            return None;
        }
        let shadows = |at, earlier: &RuleRef<'_>| at < place && self.shadows(earlier, rule);
        let by = self.own.at(self.own.find_around(rule, shadows)?);
        (by.action != rule.action).then(|| Cause::Shadowed(by.into_rule()))
    }

    /// Whether `earlier` matches all that `later` would.
    fn shadows(&self, earlier: &RuleRef<'_>, later: &RuleRef<'_>) -> bool {
        let is_allow = earlier.action == Action::Allow;
        let leaves_quic =
            is_allow && earlier.target.is_name() && earlier.scope.service == Service::All;
        let is_for_quic = later.scope.service == Service::Flows(Protocol::Udp)
            && later.scope.covers(Protocol::Udp, QUIC);
        let wide = match &earlier.target {
            Target::Any if is_allow && self.is_isolating() => &Target::Internet,
            target => target,
        };
        // A name that may lead into the LAN still counts, unless it cannot even be looked up.
        let leaves_lan =
            later.scope.in_lan && *wide == Target::Internet && !earlier.decides_lookups();
        // Without the host's view, nobody knows that a range is all on the internet.
        let is_unsure = *wide == Target::Internet && matches!(later.target, Target::Range(_));
        earlier.scope.includes(later.scope)
            && wide.includes(&later.target, &HostView::default())
            && !((leaves_quic && is_for_quic) || leaves_lan || is_unsure)
    }
}
