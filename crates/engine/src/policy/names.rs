//! Questions about names: the guest's lookups, and the SNI or `Host` in its streams.

use std::sync::Arc;

use passt_fence::dns::{DnsServer, PendingQueries};
use passt_fence::inspect::{Inspector, Mode, Next, Target};
use passt_fence::proxy::Server;
use passt_fence::{QueryAction, Reason, Route as Via};
use passt_inany::Endpoint;
use passt_rules::{Pattern, Protocol, Verdict};

use super::{Gatekeeper, Grant, ProxyRequest};
use crate::api::{Request, RequestKind};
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

/// A name in a stream is denied. If there is an `explanation`, the guest gets that and a clean end.
pub(crate) struct NameDenied {
    pub(crate) explanation: Option<Vec<u8>>,
}

impl Gatekeeper {
    /// Whether the guest's DNS messages are read.
    #[inline]
    pub(crate) fn reads_lookups(&self) -> bool {
        self.records_names()
            || self.fence.filters_queries()
            || self.proxy().is_some()
            || self.fence.has_tunnel_addresses(self.topology.host())
    }

    /// For the queries of a flow to port 53, if it is one whose queries count.
    pub(crate) fn pending_queries(&self, grant: &Grant) -> Option<PendingQueries> {
        grant.decision()?.dns.map(PendingQueries::new)
    }

    /// What is to be read of a connection over the link.
    pub(crate) fn inspection(&self, grant: &Grant) -> Option<Inspection> {
        let decision = grant.decision()?;
        let Some(server) = decision.dns else {
            let is_required = decision.mode == Mode::AllowList
                || !matches!(decision.route, Via::Direct | Via::Service);
            let inspector = self.fence.inspector(decision, self.records_names())?;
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
        let (record, hook) = (
            &mut self.record,
            self.hook.as_mut().filter(|_| self.hook_judges_names),
        );
        let lookup = self
            .fence
            .judge_query_if(pending, message, env.now(), |name| {
                hook.is_none_or(|hook| {
                    hook.allows_name(&Request {
                        kind: RequestKind::Lookup,
                        name: Some(Arc::new(*name)),
                        rule: None,
                        ..record.request(grant)
                    })
                })
            });
        self.fence.count(lookup.verdict);
        if lookup.reason.or(lookup.audited).is_none()
            && (lookup.name.is_none() || !self.record.reports_flows())
        {
            return lookup.action;
        }
        let mut request = Request {
            kind: RequestKind::Lookup,
            name: lookup.name.map(Arc::new),
            rule: self.fence.rule(lookup.verdict),
            reason: lookup.reason,
            ..self.record.request(grant)
        };
        if request.name.is_some() {
            self.record.lookup(&request, env);
        }
        request.reason = lookup.reason.or(lookup.audited);
        if request.reason.is_some_and(Reason::is_up_to_the_rules) {
            request.remedy = lookup.name.as_ref().and_then(Pattern::for_name);
        }
        match (lookup.reason, lookup.audited) {
            (Some(_), _) => self.record.denied(request, env),
            (_, Some(_)) => self.record.audited(request, env),
            _ => {}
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
    pub(crate) fn server_name(
        &mut self,
        grant: &mut Grant,
        inspector: &mut Inspector,
        env: &mut Env,
    ) -> Result<(), NameDenied> {
        let (claim, flow) = match (inspector.next(), grant.decision()) {
            (Next::Judge(claim), Some(flow)) => (claim, flow),
            (next, _) => {
                let reason = if let Next::Refuse(reason) = next {
                    reason
                } else {
                    Reason::Unreadable
                };
                let request = Request {
                    kind: RequestKind::ServerName,
                    name: None,
                    reason: Some(reason),
                    ..self.record.request(grant)
                };
                self.deny(request, Verdict::DENIED, env);
                return Err(NameDenied {
                    explanation: inspector.explanation(grant.name().map(|name| &**name), reason),
                });
            }
        };
        let mut decision = self
            .fence
            .judge_claim(flow, claim, self.topology.host(), env.now());
        let target = claim.target.clone();
        if self.hook_judges_names && decision.is_allowed() && decision.name.is_some() {
            let request = self.claim_request(grant, &decision, target.as_ref());
            if self
                .hook
                .as_mut()
                .is_some_and(|hook| !hook.allows_name(&request))
            {
                decision = decision.denied(Reason::Hook);
            }
        }
        if let Some(reason) = decision.reason {
            let request = self.claim_request(grant, &decision, target.as_ref());
            self.deny(request, decision.verdict, env);
            return Err(NameDenied {
                explanation: inspector.explanation(decision.name.as_deref(), reason),
            });
        }
        // The flow's own line has said as much.
        let is_news = flow.audited.is_none() || flow.name != decision.name || target.is_some();
        if decision.audited.is_some() && is_news {
            let request = self.claim_request(grant, &decision, target.as_ref());
            self.record.audited(request, env);
        }
        inspector.allow(decision.mode, decision.proxy_name());
        // Naming a server without a quota does not free a connection from the one that it has.
        if let Some(quota) = self.quota_for(decision.verdict) {
            grant.set_quota(Some(quota));
        }
        grant.set_claim(decision.name, target, self.fence.rule(decision.verdict));
        Ok(())
    }

    /// A request for a name in the stream of `grant`, which is for the peer itself or for a proxy's `target`.
    fn claim_request(
        &mut self,
        grant: &Grant,
        decision: &passt_fence::Decision,
        target: Option<&Target>,
    ) -> Request {
        let mut request = Request {
            kind: RequestKind::ServerName,
            name: decision.name.clone(),
            rule: self.fence.rule(decision.verdict),
            reason: decision.reason.or(decision.audited),
            ..self.record.request(grant)
        };
        let addr = match target {
            Some(Target {
                server: Server::Addr(addr),
                port,
            }) => {
                (request.translated, request.port) = (Some(Endpoint::new(*addr, *port)), *port);
                Some(*addr)
            }
            Some(Target { port, .. }) => {
                request.port = *port;
                None
            }
            None => Some(decision.destination().addr),
        };
        if request.reason.is_some_and(Reason::is_up_to_the_rules) {
            request.remedy = self.fence.remedy(
                Protocol::Tcp,
                addr,
                request.port,
                request.name.as_deref(),
                self.topology.host(),
            );
        }
        request
    }

    /// For a connection to the HTTP proxy whose stream has turned out not to be plain HTTP.
    pub(crate) fn tunnel_request(&self, grant: &Grant) -> Option<ProxyRequest> {
        Some(self.proxy_request(grant.decision()?, true))
    }

    /// Records the denial of an open flow, with the rule behind `verdict` if that has denied it.
    pub(super) fn deny(&mut self, request: Request, verdict: Verdict, env: &mut Env) {
        let verdict = if verdict.is_allowed {
            Verdict::DENIED
        } else {
            verdict
        };
        self.fence.count(verdict);
        let rule = self.fence.rule(verdict);
        self.record.denied(Request { rule, ..request }, env);
    }
}
