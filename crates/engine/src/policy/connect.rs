//! The one way in: translate, ask the rules, ask the hook, check the limits.
//!
//! Every new flow passes here, be it the guest's, forwarded, spliced or restored.

use std::io;

use passt_fence::proxy::Handshake;
use passt_fence::{NewFlow, Reason, Route as Via};
use passt_inany::{Endpoint, Port};
use passt_rules::{Protocol, Resolver};

use super::grant::Subject;
use super::translate::{redirect, translate};
use super::{Context, Gatekeeper, Grant, IsTaken, Origin, ProxyRequest, Route};
use crate::api::{FlowId, Request, RequestId, Verdict};
use crate::io::{Counter, Env, Side};
use crate::link::GuestLink;
use crate::link::icmp::Unreachable;

pub(crate) enum Decision {
    Allow(Grant, Route),
    /// The flow is to wait, with this grant, for the hook's verdict.
    Ask(Grant),
    Deny(Refusal),
}

/// Why a flow is not opened. It has been counted and logged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    Denied,
    Unreachable(Unreachable),
    /// There is no place for it.
    Full,
    NoSocket,
}

impl Refusal {
    /// Counts a failure to make a socket for `peer`.
    pub(crate) fn of_error(peer: Endpoint, error: &io::Error, env: &mut Env) -> Self {
        let Some(why) = Unreachable::from_error(error) else {
            env.note_no_socket(error);
            return Self::NoSocket;
        };
        env.note(
            Counter::NoRoute,
            format_args!("cannot reach {peer}: {error}"),
        );
        Self::Unreachable(why)
    }

    /// Whether the other IP version might fare better.
    pub(crate) fn allows_fallback(self) -> bool {
        matches!(self, Self::Unreachable(_) | Self::NoSocket)
    }
}

/// A request that the hook has put off.
pub(crate) struct Question(Request);

impl Question {
    pub(super) fn into_request(self) -> Request {
        self.0
    }
}

/// What the rules make of a flow.
struct Judged {
    grant: Grant,
    route: Route,
    denial: Option<Reason>,
}

impl Context<'_> {
    /// [`Gatekeeper::connect`], after asking the guest for an address that it may lack.
    pub(crate) fn connect(
        &mut self,
        origin: &Origin,
        is_other_protocol: bool,
        is_taken: IsTaken<'_>,
    ) -> Decision {
        if let Some(family) = origin.optional_family() {
            self.link.probe(family, self.env);
        }
        self.gate
            .connect(origin, is_other_protocol, self.link, is_taken, self.env)
    }
}

impl Gatekeeper {
    /// Decides about a new flow. `is_other_protocol` says that it is for port 53, but not DNS.
    pub(crate) fn connect(
        &mut self,
        origin: &Origin,
        is_other_protocol: bool,
        link: &GuestLink,
        is_taken: IsTaken<'_>,
        env: &mut Env,
    ) -> Decision {
        let Some(judged) = self.judge(origin, is_other_protocol, link, is_taken, env) else {
            return no_route(origin, env);
        };
        let (request, verdict) = self.ask_hook(&judged, false);
        self.conclude(judged, request, verdict, link, is_taken, env)
    }

    /// The flow that waits for a verdict on `request`, if one still does.
    pub(crate) fn take_question(&mut self, request: RequestId) -> Option<(FlowId, Question)> {
        let (question, flow) = self.questions.remove(&request)?;
        Some((flow?, question))
    }

    /// Goes on with a flow whose `verdict` has come late. The rules may have changed meanwhile.
    pub(crate) fn resume(
        &mut self,
        waited: &Grant,
        question: Question,
        verdict: Verdict,
        link: &GuestLink,
        is_taken: IsTaken<'_>,
        env: &mut Env,
    ) -> Decision {
        let is_other_protocol =
            matches!(waited.subject(), Subject::Server(flow) if flow.is_other_protocol);
        let Some(judged) = self.judge(waited.origin(), is_other_protocol, link, is_taken, env)
        else {
            return no_route(waited.origin(), env);
        };
        let request = Request {
            id: question.0.id,
            reason: judged.denial,
            ..self.record.request(&judged.grant)
        };
        let verdict = if judged.denial.is_some() {
            Verdict::Deny
        } else {
            verdict
        };
        self.conclude(judged, request, verdict, link, is_taken, env)
    }

    /// Decides about a saved connection to `peer`. The state is not trusted, so the flow must be
    /// one that would be opened to that very peer here, and that needs no reading from its start.
    pub(crate) fn restore(
        &mut self,
        origin: &Origin,
        peer: Endpoint,
        link: &GuestLink,
        is_taken: IsTaken<'_>,
        env: &mut Env,
    ) -> Option<Grant> {
        let judged = self.judge(origin, false, link, is_taken, env)?;
        let (request, verdict) = match self.ask_hook(&judged, true) {
            // The guest is stopped, and cannot wait.
            (request, Verdict::Later) => (request, Verdict::Deny),
            answered => answered,
        };
        let Decision::Allow(grant, route) =
            self.conclude(judged, request, verdict, link, is_taken, env)
        else {
            return None;
        };
        let is_resolver = |resolver: &Resolver| resolver.addr == peer.addr;
        let leads_to_peer = match (origin, route) {
            (Origin::Link(_), Route::Direct(target)) => target.to == peer,
            (Origin::Link(_), Route::Resolvers(port)) => {
                port == peer.port && self.topology.host().resolvers.iter().any(is_resolver)
            }
            (Origin::Listener(_), Route::Link(_)) => true,
            _ => false,
        };
        (leads_to_peer && !self.must_read_from_start(&grant)).then_some(grant)
    }

    /// `None` if there is no way there at present.
    fn judge(
        &mut self,
        origin: &Origin,
        is_other_protocol: bool,
        link: &GuestLink,
        is_taken: IsTaken<'_>,
        env: &Env,
    ) -> Option<Judged> {
        let direct =
            translate(origin, &self.topology, link, is_taken).filter(|_| !self.is_stopped)?;
        let translated = direct.destination();
        let subject = match translated {
            _ if origin.side() == Side::Host => Subject::Inbound,
            Some(real) if !self.topology.is_forwarder(origin) => Subject::Server(NewFlow {
                is_offered_resolver: self.topology.is_offered_resolver(real.addr),
                is_other_protocol,
                ..NewFlow::new(origin.protocol(), real)
            }),
            _ => Subject::Forwarder,
        };
        let mut grant = Grant::new(*origin, subject, translated, env.now());
        let Some(decision) = self.ask_rules(&grant, env) else {
            return Some(Judged {
                grant,
                route: direct,
                denial: None,
            });
        };
        let (route, denial) = (self.route(origin, direct, &decision), decision.reason);
        let rule = self.fence.rule(decision.verdict);
        grant.set_decision(decision, rule);
        Some(Judged {
            grant,
            route,
            denial,
        })
    }

    /// `None` if nothing about the flow is judged, read or recorded.
    pub(super) fn ask_rules(&mut self, grant: &Grant, env: &Env) -> Option<passt_fence::Decision> {
        let origin = grant.origin();
        let is_plain = self.policy().is_empty() && self.proxy().is_none() && !self.records_names;
        let decision = match grant.subject() {
            Subject::Inbound => return None,
            _ if is_plain && !origin.carries_lookups() => return None,
            Subject::Forwarder => self
                .fence
                .judge_forwarder(origin.protocol(), origin.asked()),
            Subject::Server(flow) => self.fence.judge(flow, self.topology.host(), env.now()),
        };
        // Past the link there is no way to the resolvers or the proxy, and nobody reads a spliced stream.
        let is_unreadable = origin.protocol() == Protocol::Tcp
            && origin.carries_lookups()
            && self.fence.filters_queries();
        Some(match origin {
            Origin::Listener(_)
                if decision.is_allowed() && (is_unreadable || decision.route != Via::Direct) =>
            {
                decision.denied(Reason::Unreadable)
            }
            _ => decision,
        })
    }

    /// `direct`, or the way that the fence has chosen in its place.
    fn route(&self, origin: &Origin, direct: Route, decision: &passt_fence::Decision) -> Route {
        match decision.route {
            _ if self.answers_for(origin, decision) => Route::Nowhere,
            Via::Direct => direct,
            Via::Resolvers => self.topology.route_to_resolvers(Port::DNS),
            via => Route::Proxy(Box::new(self.proxy_request(decision, via == Via::Tunnel))),
        }
    }

    /// Whether no query of such a flow would ever leave the host.
    pub(super) fn answers_for(&self, origin: &Origin, decision: &passt_fence::Decision) -> bool {
        let is_for_resolver = decision.dns == Some(passt_fence::dns::DnsServer::Resolver);
        matches!(origin, Origin::Link(_)) && is_for_resolver && self.fence.answers_all_queries()
    }

    pub(super) fn proxy_request(
        &self,
        decision: &passt_fence::Decision,
        is_tunnel: bool,
    ) -> ProxyRequest {
        let (server, port) = (decision.server(), decision.destination().port);
        let proxy = self.proxy().filter(|_| is_tunnel);
        let handshake = proxy
            .map(|proxy| Handshake::new(proxy.scheme, proxy.credentials.as_ref(), &server, port));
        ProxyRequest {
            handshake,
            server,
            port,
        }
    }

    /// The hook is asked only about what the rules allow.
    fn ask_hook(&mut self, judged: &Judged, is_restored: bool) -> (Request, Verdict) {
        if let Some(decision) = judged.grant.decision() {
            self.fence.count(decision.verdict);
        }
        let request = Request {
            is_restored,
            reason: judged.denial,
            ..self.record.request(&judged.grant)
        };
        let verdict = match &mut self.hook {
            _ if judged.denial.is_some() => Verdict::Deny,
            Some(hook) => hook.on_request(&request),
            None => Verdict::Allow,
        };
        (request, verdict)
    }

    fn conclude(
        &mut self,
        judged: Judged,
        request: Request,
        verdict: Verdict,
        link: &GuestLink,
        is_taken: IsTaken<'_>,
        env: &mut Env,
    ) -> Decision {
        let Judged {
            mut grant, route, ..
        } = judged;
        let origin = *grant.origin();
        let route = match verdict {
            Verdict::Deny => {
                self.record.denied(request, env);
                return Decision::Deny(Refusal::Denied);
            }
            _ if !self.quota.has_room(&origin, env) => return Decision::Deny(Refusal::Full),
            Verdict::Later => {
                grant.set_question(request.id);
                self.questions.insert(request.id, (Question(request), None));
                return Decision::Ask(grant);
            }
            Verdict::Allow => return Decision::Allow(grant, route),
            Verdict::Redirect(to) => redirect(&origin, to, &self.topology, link, is_taken),
            Verdict::Socket(socket) => {
                let to = request.translated.unwrap_or(request.destination);
                Some(Route::Given(
                    socket,
                    self.topology.target(origin.side().other(), to),
                ))
            }
        };
        // The hook has chosen the way, so nothing in the stream is written for our proxy.
        if let Some(decision) = grant
            .decision()
            .filter(|decision| !matches!(decision.route, Via::Direct | Via::Resolvers))
        {
            let mut direct = decision.clone();
            direct.route = Via::Direct;
            grant.set_decision(direct, grant.rule().cloned());
        }
        match route {
            Some(route) => Decision::Allow(grant, route),
            None => no_route(&origin, env),
        }
    }
}

fn no_route(origin: &Origin, env: &mut Env) -> Decision {
    let (client, asked) = (origin.client(), origin.asked());
    env.note(
        Counter::NoRoute,
        format_args!("no way from {client} to {asked} at present"),
    );
    Decision::Deny(Refusal::Unreachable(Unreachable::Host))
}
