//! Adding and removing single outbound rules, while the others stay.

use passt_rules::{Loader, Policy, Rule};

use crate::Error;

/// The rules copied in one step, which keeps a step near a millisecond.
const RULES_PER_STEP: usize = 1024;

/// The rules that `pesto -A` and `-D` name.
#[derive(Clone, Debug, Default)]
pub struct RuleEdit {
    /// These go before all others, since the first rule that matches decides.
    pub added: Policy,
    /// Each of these must be in force.
    pub removed: Policy,
}

impl RuleEdit {
    /// The most rules that one edit adds, and the most that it removes.
    pub const MAX_RULES: usize = 256;
}

/// Copies the rules in force, a slice at a time, and makes an edit on the way.
#[derive(Debug)]
pub(crate) struct Editor {
    old: Policy,
    next: usize,
    new: Loader,
    added: Vec<Rule>,
    /// Each with whether it has been met.
    removed: Vec<(Rule, bool)>,
}

impl Editor {
    pub(crate) fn new(edit: &RuleEdit, old: &Policy, memory_limit: usize) -> Result<Self, Error> {
        if edit.added.len().max(edit.removed.len()) > RuleEdit::MAX_RULES {
            return Err(Error::LongEdit);
        }
        let mut new = Loader::new(Policy::default(), memory_limit);
        for rule in edit.added.rules() {
            new.push(rule.action, rule.pattern)?;
        }
        Ok(Self {
            old: old.clone(),
            next: 0,
            new,
            added: edit.added.rules().collect(),
            removed: edit.removed.rules().map(|rule| (rule, false)).collect(),
        })
    }

    /// Copies some more rules, and says whether that was all.
    pub(crate) fn step(&mut self) -> Result<bool, Error> {
        let len = self.old.own_len();
        let places = self.next..len.min(self.next + RULES_PER_STEP);
        self.next = places.end;
        for rule in places.filter_map(|place| self.old.rule(place)) {
            let mut is_kept = !self.added.contains(&rule);
            for (_, is_met) in self.removed.iter_mut().filter(|(gone, _)| *gone == rule) {
                (*is_met, is_kept) = (true, false);
            }
            if is_kept {
                self.new.push(rule.action, rule.pattern)?;
            }
        }
        Ok(self.next == len)
    }

    /// The edited rules.
    pub(crate) fn finish(self) -> Result<Policy, Error> {
        match self.removed.into_iter().find(|(_, is_met)| !is_met) {
            Some((rule, _)) => Err(Error::NoSuchRule(rule.to_string())),
            None => Ok(self.new.finish()),
        }
    }
}

/// Whether `edit` takes away a rule for `any`, and so means to change what no rule matches.
pub(crate) fn removes_catch_all(edit: &RuleEdit) -> bool {
    edit.removed.catch_all().is_some()
}
