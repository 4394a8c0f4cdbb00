//! Whether what no rule allows is denied.

use std::ops::Range;

use super::{Action, Policy};
use crate::HostView;
use crate::list::RuleRef;
use crate::target::Target;

impl Policy {
    /// Whether what no rule allows is denied.
    ///
    /// That is so with `deny any`, and with an `allow` that is no exception: one that lies
    /// wholly within no later `deny`, nor within what isolation closes. `allow any` undoes it,
    /// and `unix:` rules do not count.
    pub fn is_allow_list(&self) -> bool {
        let presume = || self.has_listing_allow(0..self.own.len(), &HostView::default());
        match self.facts.catch_all {
            Some(action) => action != Action::Allow,
            None => (self.classified).unwrap_or_else(|| *self.presumed.get_or_init(presume)),
        }
    }

    /// What the first `allow any`, `deny any` or `ask any` does, if there is one.
    pub const fn catch_all(&self) -> Option<Action> {
        self.facts.catch_all
    }

    /// Decides, once, which `allow` rules are exceptions on this host.
    ///
    /// Only the host tells that an address with no private prefix is its own or a neighbour's.
    /// Until then, allowing one is no exception to `deny lan`, and makes an allow-list. The
    /// result stays when the host changes, so that no network can turn an allow-list into
    /// rules that leave the rest open. Adding a rule or isolation undoes it.
    pub fn classify(&mut self, host: &HostView) {
        if self.classified.is_none() && host.is_known() {
            self.classified = Some(self.has_listing_allow(0..self.own.len(), host));
        }
    }

    pub(super) fn forget_class(&mut self) {
        self.classified = None;
        self.presumed.take();
    }

    /// Whether one of the rules at `places` is an `allow` that is no exception.
    pub(super) fn has_listing_allow(&self, mut places: Range<usize>, host: &HostView) -> bool {
        let is_in_question = self.facts.has_allows && self.facts.catch_all.is_none();
        is_in_question
            && places.any(|place| {
                let rule = self.own.at(place);
                rule.action == Action::Allow
                    && !matches!(rule.target, Target::Unix(_))
                    && !self.is_exception(place, &rule, host)
            })
    }

    fn is_exception(&self, place: usize, allow: &RuleRef<'_>, host: &HostView) -> bool {
        let includes = |rule: &RuleRef<'_>| {
            let is_lan_name = allow.scope.in_lan && rule.target == Target::Lan;
            rule.action == Action::Deny
                && rule.scope.includes(allow.scope)
                && (is_lan_name || rule.target.includes(&allow.target, host))
        };
        let isolation = self.isolation.find_around(allow, |_, rule| includes(rule));
        let later = || (self.own).find_around(allow, |at, rule| at > place && includes(rule));
        isolation.or_else(later).is_some()
    }
}
