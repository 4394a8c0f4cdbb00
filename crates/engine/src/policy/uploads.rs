//! What is left to each rule that ends in `upload SIZE`.

use std::collections::BTreeMap;

use passt_fence::{Decision, Reason};
use passt_rules::{Policy, Rule, Verdict};

use super::{Gatekeeper, Grant};
use crate::api::{QuotaStatus, Request};
use crate::io::{Env, Quota};

/// By the rule's place.
#[derive(Default)]
pub(super) struct Uploads(BTreeMap<usize, (Rule, Quota)>);

impl Uploads {
    /// Those of `policy`. A rule that stays keeps what it has left, so that a reload fills nothing up.
    pub(super) fn for_policy(&self, policy: &Policy) -> Self {
        let old: BTreeMap<_, _> = self
            .0
            .values()
            .rev()
            .map(|(rule, quota)| (rule.to_string(), quota))
            .collect();
        let quotas = policy.all_terms().filter_map(|(place, terms)| {
            let (limit, rule) = (terms.upload?, policy.rule(place)?);
            let quota = old
                .get(&rule.to_string())
                .map_or_else(|| Quota::new(limit), |quota| (*quota).clone());
            Some((place, (rule, quota)))
        });
        Self(quotas.collect())
    }
}

impl Gatekeeper {
    /// What a flow with this verdict counts against. An audit stops nothing, and so counts nothing.
    pub(super) fn quota_for(&self, verdict: Verdict) -> Option<Quota> {
        let (_, quota) = self
            .uploads
            .0
            .get(&verdict.rule?)
            .filter(|_| !self.audits())?;
        Some(quota.clone())
    }

    /// Gives `grant` a decision, with its rule and that rule's quota.
    pub(super) fn assign(&mut self, grant: &mut Grant, decision: Decision) {
        grant.set_quota(self.quota_for(decision.verdict));
        let rule = self.fence.rule(decision.verdict);
        grant.set_decision(decision, rule);
    }

    /// Records that a flow has tried to send more than its quota.
    pub(crate) fn on_quota_exceeded(&mut self, grant: &Grant, env: &mut Env) {
        let request = Request {
            reason: Some(Reason::Quota),
            ..self.record.request(grant)
        };
        self.record.denied(request, env);
    }

    pub(crate) fn quotas(&self) -> impl Iterator<Item = QuotaStatus> {
        self.uploads.0.values().filter_map(|(rule, quota)| {
            Some(QuotaStatus {
                limit: rule.pattern.terms()?.upload?,
                left: quota.left(),
                rule: rule.clone(),
            })
        })
    }
}
