//! Asking an open flow's question again, after the rules have changed.

use passt_fence::inspect::Mode;
use passt_fence::{Reason, Route as Via};
use passt_inany::Port;

use super::{Gatekeeper, Grant};
use crate::api::CloseReason;
use crate::io::Env;

const HTTP: Port = Port(80);
const HTTPS: Port = Port(443);

/// What new rules mean for an open flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Review {
    Keep,
    Close(CloseReason),
}

/// What the guest has sent on a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sent {
    /// Nothing, or only datagrams, which are judged one by one.
    Nothing,
    /// Bytes that are being read, as strictly as the old rules asked.
    Inspected,
    Unread,
}

impl Gatekeeper {
    /// Judges the destination that the flow really has, and then the name in its stream.
    pub(crate) fn review(&mut self, grant: &mut Grant, sent: Sent, env: &mut Env) -> Review {
        // An undecided flow meets the new rules with its verdict.
        if grant.is_undecided() {
            return Review::Keep;
        }
        let (old_route, old_mode, old_dns) = grant
            .decision()
            .map_or((Via::Direct, Mode::Record, None), |old| {
                (old.route, old.mode, old.dns)
            });
        let old_detour = grant.decision().and_then(|old| old.detour().cloned());
        let Some(mut decision) = self.ask_rules(grant, grant.findings(), env) else {
            grant.forget_rule();
            return if old_detour.is_some() {
                Review::Close(CloseReason::Ended)
            } else {
                Review::Keep
            };
        };
        let claim = grant.claim().filter(|_| decision.is_allowed());
        let by_claim = claim.as_ref().map(|claim| {
            self.fence
                .judge_claim(&decision, claim, self.topology.host(), env.now())
        });
        let last = by_claim.as_ref().unwrap_or(&decision);
        let (verdict, mut denial) = (last.verdict, last.reason);

        // There is no telling where its next request or query starts, or whom it has named.
        let port = grant.origin().asked().port;
        let needs_names = decision.mode == Mode::AllowList
            && old_mode != Mode::AllowList
            && (port == HTTP || (port == HTTPS && claim.is_none()));
        let needs_queries = decision.dns.is_some()
            && self.fence.filters_queries()
            && !self.passes_other_protocols(&decision);
        let is_unread = sent == Sent::Unread;
        if (sent != Sent::Nothing && needs_names) || (is_unread && needs_queries) {
            denial = denial.or(Some(Reason::Unreadable));
        }
        if let Some(reason) = denial {
            let request = self.explained(Some(reason), grant);
            self.deny(request, verdict, env);
            return Review::Close(CloseReason::Denied);
        }
        // It is allowed, but must start again to go elsewhere.
        if (decision.route == Via::Resolvers && old_route != Via::Resolvers)
            || decision.detour() != old_detour.as_ref()
            || (old_dns.is_some() && decision.dns != old_dns && !is_unread)
        {
            return Review::Close(CloseReason::Ended);
        }
        decision.route = old_route;
        grant.set_quota(self.quota_for(verdict).or(self.quota_for(decision.verdict)));
        let rule = self.fence.rule(verdict);
        grant.set_decision(decision, rule);
        Review::Keep
    }

    /// Whether a server on port 53 may be sent anything, so that an unread stream does no harm.
    fn passes_other_protocols(&self, decision: &passt_fence::Decision) -> bool {
        decision.dns == Some(passt_fence::dns::DnsServer::AllowedByName)
    }

    /// Whether the flow's safety depends on bytes that a saved connection has sent elsewhere.
    pub(super) fn must_read_from_start(&self, grant: &Grant) -> bool {
        grant.decision().is_some_and(|decision| {
            decision.mode == Mode::AllowList
                || (decision.dns.is_some() && self.fence.filters_queries())
        })
    }
}
