//! Adding and removing one rule, while all that the rule is not about fares as before.

use super::{Action, Loader, Policy, Rule};
use crate::{Error, HostView, Pattern};

impl Policy {
    /// These rules, after a new one. It comes first, so that it takes effect.
    ///
    /// An `allow` does not make an allow-list of rules that were none: `allow any` is then appended.
    pub fn with_rule(
        &self,
        action: Action,
        pattern: Pattern,
        host: &HostView,
    ) -> Result<Self, Error> {
        let new = Rule { action, pattern };
        let others = self.own_rules().filter(|old| !is_same(old, &new));
        self.rebuilt([new.clone()].into_iter().chain(others), &new, host)
    }

    /// These rules, but for one. Credentials in it need not be repeated.
    ///
    /// An allow-list stays one without its last `allow`: `deny any` is then appended.
    pub fn without_rule(
        &self,
        action: Action,
        pattern: &Pattern,
        host: &HostView,
    ) -> Result<Self, Error> {
        let gone = Rule {
            action,
            pattern: pattern.clone(),
        };
        if !self.own_rules().any(|old| is_same(&old, &gone)) {
            return Err(Error::NoSuchRule(gone.to_string()));
        }
        self.rebuilt(
            self.own_rules().filter(|old| !is_same(old, &gone)),
            &gone,
            host,
        )
    }

    fn own_rules(&self) -> impl Iterator<Item = Rule> {
        self.rules().take(self.own.len())
    }

    fn rebuilt(
        &self,
        rules: impl IntoIterator<Item = Rule>,
        changed: &Rule,
        host: &HostView,
    ) -> Result<Self, Error> {
        let mut loader = Loader::new(self.replaced_by(Self::default()), usize::MAX);
        for rule in rules {
            loader.push(rule.action, rule.pattern)?;
        }
        let (mut old, mut new) = (self.clone(), loader.finish());
        old.classify(host);
        new.classify(host);
        let is_about_the_rest =
            changed.pattern.target == Pattern::ANY.target && changed.pattern.scope.is_total();
        if old.is_allow_list() != new.is_allow_list() && !is_about_the_rest {
            let action = if old.is_allow_list() {
                Action::Deny
            } else {
                Action::Allow
            };
            new.push(action, Pattern::ANY);
        }
        Ok(new)
    }
}

/// Whether the two read the same, which they do without their credentials.
fn is_same(a: &Rule, b: &Rule) -> bool {
    a.pattern.target == b.pattern.target && a.to_string() == b.to_string()
}
