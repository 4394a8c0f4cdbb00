//! Questions about names: the guest's lookups, and the SNI or `Host` in its streams.

use std::sync::Arc;

use passt_fence::dns::{DnsServer, PendingQueries};
use passt_fence::inspect::{Inspector, Mode, Next};
use passt_fence::{QueryAction, Reason, Route as Via};
use passt_rules::{Name, Verdict};

use super::{Gatekeeper, Grant, ProxyRequest};
use crate::api::Request;
use crate::io::Env;

/// What is read of a connection before it is passed on.
#[expect(clippy::large_enum_variant, reason = "it lives only on the stack")]
pub(crate) enum Inspection {
    /// The server names in it. Unless `is_required`, it may go on unread, as after a migration.
    Names {
        inspector: Inspector,
        is_required: bool,
    },
    /// Each DNS message. Without a server, we answer every query.
    Lookups {
        pending: PendingQueries,
        has_server: bool,
    },
}

impl Gatekeeper {
    /// Whether the guest's DNS messages are read.
    #[inline]
    pub(crate) fn reads_lookups(&self) -> bool {
        self.records_names || self.fence.filters_queries() || self.proxy().is_some()
    }

    /// For the queries of a flow to port 53, if it is one whose queries count.
    pub(crate) fn pending_queries(&self, grant: &Grant) -> Option<PendingQueries> {
        grant.decision()?.dns.map(PendingQueries::new)
    }

    /// What is to be read of a connection over the link.
    pub(crate) fn inspection(&self, grant: &Grant) -> Option<Inspection> {
        let decision = grant.decision()?;
        let Some(server) = decision.dns else {
            let is_required = decision.mode == Mode::AllowList || decision.route != Via::Direct;
            let inspector = self.fence.inspector(decision, self.records_names)?;
            return Some(Inspection::Names {
                inspector,
                is_required,
            });
        };
        // Only a resolver surely speaks DNS there. For a mere record, no other stream is held up.
        let is_read =
            self.fence.filters_queries() || (server == DnsServer::Resolver && self.reads_lookups());
        is_read.then(|| Inspection::Lookups {
            pending: PendingQueries::new(server),
            has_server: !self.answers_for(grant.origin(), decision),
        })
    }

    /// Judges our own copy of a message that the guest sends to port 53.
    pub(crate) fn lookup(
        &mut self,
        grant: &Grant,
        pending: &mut PendingQueries,
        message: Vec<u8>,
        env: &mut Env,
    ) -> QueryAction {
        let lookup = self.fence.judge_query(pending, message, env.now());
        self.fence.count(lookup.verdict);
        if lookup.reason.is_some() || (lookup.name.is_some() && self.record.reports_flows()) {
            let request = self.request(
                grant,
                lookup.name.map(Arc::new),
                lookup.verdict,
                lookup.reason,
            );
            if request.name.is_some() {
                self.record.lookup(&request, env);
            }
            if request.reason.is_some() {
                self.record.denied(request, env);
            }
        }
        lookup.action
    }

    /// Learns from a server's message, and returns what the guest gets in its place, if anything.
    pub(crate) fn answer(
        &mut self,
        pending: &mut PendingQueries,
        message: Vec<u8>,
        env: &Env,
    ) -> Option<Vec<u8>> {
        self.fence.take_answer(pending, message, env.now())
    }

    /// Our own answer to a query that the resolvers have left open, if the proxy may know its name.
    pub(crate) fn answer_overdue(
        &mut self,
        pending: &mut PendingQueries,
        env: &Env,
    ) -> Option<Vec<u8>> {
        self.fence.answer_overdue(pending, env.now())
    }

    /// The same at once, for a `query` that no resolver can be asked.
    pub(crate) fn answer_unreachable(
        &mut self,
        pending: &mut PendingQueries,
        query: &[u8],
        env: &Env,
    ) -> Option<Vec<u8>> {
        self.fence.answer_unreachable(pending, query, env.now())
    }

    /// Judges the name that `inspector` has found, or records why it refuses the stream.
    /// Returns whether the connection may go on.
    pub(crate) fn server_name(
        &mut self,
        grant: &mut Grant,
        inspector: &mut Inspector,
        env: &mut Env,
    ) -> bool {
        let judged = match (inspector.next(), grant.decision()) {
            (Next::Judge(claim), Some(flow)) => Ok((
                self.fence
                    .judge_claim(flow, claim, self.topology.host(), env.now()),
                claim.target.clone(),
            )),
            (Next::Refuse(reason), _) => Err(reason),
            _ => Err(Reason::Unreadable),
        };
        match judged {
            Ok((decision, target)) => {
                if let Some(reason) = decision.reason {
                    self.deny(grant, decision.name, decision.verdict, reason, env);
                    return false;
                }
                inspector.allow(decision.mode, decision.proxy_name());
                grant.set_claim(decision.name, target, self.fence.rule(decision.verdict));
                true
            }
            Err(reason) => {
                self.deny(grant, None, Verdict::DENIED, reason, env);
                false
            }
        }
    }

    /// For a connection to the HTTP proxy whose stream has turned out not to be plain HTTP.
    pub(crate) fn tunnel_request(&self, grant: &Grant) -> Option<ProxyRequest> {
        Some(self.proxy_request(grant.decision()?, true))
    }

    pub(super) fn deny(
        &mut self,
        grant: &Grant,
        name: Option<Arc<Name>>,
        verdict: Verdict,
        reason: Reason,
        env: &mut Env,
    ) {
        let verdict = if verdict.is_allowed {
            Verdict::DENIED
        } else {
            verdict
        };
        self.fence.count(verdict);
        let request = self.request(grant, name, verdict, Some(reason));
        self.record.denied(request, env);
    }

    pub(super) fn request(
        &mut self,
        grant: &Grant,
        name: Option<Arc<Name>>,
        verdict: Verdict,
        reason: Option<Reason>,
    ) -> Request {
        Request {
            name,
            rule: self.fence.rule(verdict),
            reason,
            ..self.record.request(grant)
        }
    }
}
