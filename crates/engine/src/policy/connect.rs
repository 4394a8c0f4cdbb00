//! The one way in: translate, ask the rules and the user, resolve, ask the hook, check the limits.
//!
//! Every new flow passes here, be it the guest's, forwarded, spliced or restored.

use std::io;

use passt_fence::proxy::Handshake;
use passt_fence::{NewFlow, Reason, Route as Via};
use passt_inany::{Endpoint, Port};
use passt_rules::{Detour, Protocol, Resolver};

use super::grant::Subject;
use super::questions::{Authority, Findings, Question};
use super::translate::{redirect, translate};
use super::{Context, Gatekeeper, Grant, IsTaken, Origin, ProxyRequest, Route};
use crate::api::{Request, Verdict};
use crate::io::{Counter, Env, Side};
use crate::link::GuestLink;
use crate::link::icmp::Unreachable;

pub(crate) enum Decision {
    Allow(Grant, Route),
    /// The flow is to wait, with this grant, for a verdict.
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

/// What the rules make of a flow.
struct Judged {
    grant: Grant,
    route: Route,
    denial: Option<Reason>,
    findings: Findings,
}

impl Judged {
    /// Who must be heard before the hook.
    fn awaited(&self) -> Option<Authority> {
        match self.denial {
            Some(Reason::Unanswered) => Some(Authority::User),
            Some(_) => None,
            None => self
                .grant
                .decision()?
                .name_to_resolve()
                .map(|_| Authority::Resolver),
        }
    }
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
        let findings = Findings {
            is_other_protocol,
            ..Findings::default()
        };
        match self.judge(origin, findings, link, is_taken, env) {
            Some(judged) => self.consult(judged, link, is_taken, env),
            None => no_route(origin, env),
        }
    }

    /// Goes on with a flow that has waited. The rules may have changed meanwhile.
    pub(crate) fn resume(
        &mut self,
        waited: &Grant,
        question: Question,
        verdict: Verdict,
        link: &GuestLink,
        is_taken: IsTaken<'_>,
        env: &mut Env,
    ) -> Decision {
        let (origin, findings) = (waited.origin(), question.findings);
        if matches!(verdict, Verdict::Deny) {
            if let Some(denial) = question.into_denial() {
                self.record.denied(denial, env);
            }
            return Decision::Deny(Refusal::Denied);
        }
        let is_unknown = question.authority == Authority::Resolver && findings.resolved.is_none();
        let Some(judged) = self
            .judge(origin, findings, link, is_taken, env)
            .filter(|_| !is_unknown)
        else {
            return no_route(origin, env);
        };
        if question.authority != Authority::Hook
            || judged.awaited().is_some()
            || judged.denial.is_some()
        {
            return self.consult(judged, link, is_taken, env);
        }
        let request = Request {
            id: question.request.id,
            ..self.describe(&judged)
        };
        self.conclude(judged, request, verdict, link, is_taken, env)
    }

    /// Has the flow wait for whoever is next, or else asks the hook.
    fn consult(
        &mut self,
        judged: Judged,
        link: &GuestLink,
        is_taken: IsTaken<'_>,
        env: &mut Env,
    ) -> Decision {
        match judged.awaited() {
            Some(authority) if self.questions.has_room(authority) => {
                let request = self.describe(&judged);
                self.put_off(judged, request, authority, env)
            }
            Some(Authority::Resolver) => {
                env.note(
                    Counter::TableFull,
                    format_args!("refused a flow: too many wait for their names to be resolved"),
                );
                Decision::Deny(Refusal::Full)
            }
            _ => {
                let (request, verdict) = self.ask_hook(&judged, false, env);
                self.conclude(judged, request, verdict, link, is_taken, env)
            }
        }
    }

    fn put_off(
        &mut self,
        judged: Judged,
        request: Request,
        authority: Authority,
        env: &mut Env,
    ) -> Decision {
        let Judged {
            mut grant,
            findings,
            ..
        } = judged;
        if !self.quota.has_room(grant.origin(), env) {
            return Decision::Deny(Refusal::Full);
        }
        grant.set_question(
            request.id,
            env.now() + authority.timeout(self.topology.settings()),
        );
        self.questions.insert(Question {
            request,
            authority,
            findings,
        });
        Decision::Ask(grant)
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
        let judged = self.judge(origin, Findings::default(), link, is_taken, env)?;
        let (request, verdict) = match self.ask_hook(&judged, true, env) {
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
        findings: Findings,
        link: &GuestLink,
        is_taken: IsTaken<'_>,
        env: &Env,
    ) -> Option<Judged> {
        let direct =
            translate(origin, &self.topology, link, is_taken).filter(|_| !self.is_stopped)?;
        let translated = direct.destination();
        let subject = match translated {
            _ if origin.side() == Side::Host => Subject::Inbound,
            Some(real) if !self.topology.is_forwarder(origin) => Subject::Server {
                is_offered_resolver: self.topology.is_offered_resolver(real.addr),
                is_other_protocol: findings.is_other_protocol,
            },
            _ => Subject::Forwarder,
        };
        let mut grant = Grant::new(*origin, subject, translated, env.now());
        let Some(decision) = self.ask_rules(&grant, findings, env) else {
            return Some(Judged {
                grant,
                route: direct,
                denial: (!self.admits_client(origin)).then_some(Reason::NotAllowed),
                findings,
            });
        };
        let (route, denial) = (self.route(origin, direct, &decision), decision.reason);
        self.assign(&mut grant, decision);
        let is_used_up = grant.quota().is_some_and(|quota| quota.left() == 0);
        Some(Judged {
            grant,
            route,
            denial: denial.or(is_used_up.then_some(Reason::Quota)),
            findings,
        })
    }

    /// Whether the flow is the guest's or the embedder's, or its client may reach the forwarded port.
    fn admits_client(&self, origin: &Origin) -> bool {
        match origin {
            Origin::Listener(arrival)
                if arrival.side == Side::Host
                    && !arrival.is_callers
                    && !self.clients.is_empty() =>
            {
                let client = Endpoint::new(arrival.client.addr, arrival.asked.port);
                self.clients
                    .allows(arrival.protocol, client, self.topology.host())
            }
            _ => true,
        }
    }

    /// `None` if nothing about the flow is judged, read or recorded.
    pub(super) fn ask_rules(
        &mut self,
        grant: &Grant,
        findings: Findings,
        env: &Env,
    ) -> Option<passt_fence::Decision> {
        let origin = grant.origin();
        let is_plain = self.policy().is_empty() && !self.reads_lookups();
        let decision = match grant.subject() {
            Subject::Inbound => return None,
            _ if is_plain && !origin.carries_lookups() => return None,
            Subject::Forwarder => self
                .fence
                .judge_forwarder(origin.protocol(), origin.asked()),
            Subject::Server {
                is_offered_resolver,
                is_other_protocol,
            } => {
                let flow = NewFlow {
                    is_offered_resolver,
                    is_other_protocol,
                    asked: origin.asked().addr,
                    is_approved: findings.is_approved,
                    resolved: findings.resolved,
                    ..NewFlow::new(origin.protocol(), grant.translated()?)
                };
                self.fence.judge(flow, self.topology.host(), env.now())
            }
        };
        // Past the link there is no way to the resolvers or the proxy, and nobody reads a spliced stream.
        let is_unreadable = origin.protocol() == Protocol::Tcp
            && origin.carries_lookups()
            && self.fence.filters_queries()
            && !self.audits();
        Some(match origin {
            Origin::Listener(_)
                if decision.is_allowed()
                    && (is_unreadable || !matches!(decision.route, Via::Direct | Via::Service)) =>
            {
                decision.denied(Reason::Unreadable)
            }
            _ => decision,
        })
    }

    /// `direct`, or the way that the fence has chosen in its place.
    fn route(&self, origin: &Origin, direct: Route, decision: &passt_fence::Decision) -> Route {
        let on_host = |to| Route::Direct(self.topology.target(Side::Host, to));
        match decision.route {
            _ if self.answers_for(origin, decision) => Route::Nowhere,
            _ if decision.name_to_resolve().is_some() => Route::Nowhere,
            Via::Direct => decision.resolved().map_or(direct, |addr| {
                on_host(Endpoint::new(addr, decision.destination().port))
            }),
            Via::Service => match decision.detour() {
                Some(Detour::Address(service)) => on_host(*service),
                // A Unix socket is opened only once the hook has agreed.
                _ => Route::Nowhere,
            },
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
        let proxy = self.fence.proxy_for(decision).filter(|_| is_tunnel);
        let handshake =
            proxy.map(|(scheme, credentials)| Handshake::new(scheme, credentials, &server, port));
        ProxyRequest {
            handshake,
            addresses: self.proxy_addresses(decision),
            server,
            port,
        }
    }

    /// The addresses of the flow's proxy, with the one that took the last connection first.
    fn proxy_addresses(&self, decision: &passt_fence::Decision) -> Vec<Endpoint> {
        let mut addresses = match decision.via() {
            Some(url) => {
                let named = self
                    .topology
                    .settings()
                    .proxy_hosts
                    .get(&url.host)
                    .into_iter()
                    .flatten()
                    .copied();
                url.host
                    .parse()
                    .into_iter()
                    .chain(named)
                    .map(|addr| Endpoint::new(addr, url.port))
                    .collect()
            }
            None => self
                .proxy()
                .map_or(Vec::new(), |proxy| proxy.addresses.clone()),
        };
        addresses.sort_by_key(|address| Some(*address) != self.working_proxy);
        addresses
    }

    /// A request for the flow, which says why the rules deny it, if they do.
    fn describe(&mut self, judged: &Judged) -> Request {
        self.explained(judged.denial, &judged.grant)
    }

    /// A request for the flow of `grant`, with `reason` and the rule that would do away with that.
    pub(super) fn explained(&mut self, reason: Option<Reason>, grant: &Grant) -> Request {
        let mut request = Request {
            reason,
            ..self.record.request(grant)
        };
        if reason.is_some_and(Reason::is_up_to_the_rules)
            && let Some(decision) = grant.decision()
        {
            let addr = decision.resolved().unwrap_or(decision.destination().addr);
            request.remedy = self.fence.remedy(
                request.protocol,
                Some(addr),
                request.port,
                request.name.as_deref(),
                self.topology.host(),
            );
        }
        request
    }

    /// The hook is asked only about what the rules allow.
    fn ask_hook(
        &mut self,
        judged: &Judged,
        is_restored: bool,
        env: &mut Env,
    ) -> (Request, Verdict) {
        if let Some(decision) = judged.grant.decision() {
            self.fence.count(decision.verdict);
            if decision.audited.is_some() {
                let request = self.explained(decision.audited, &judged.grant);
                self.record.audited(request, env);
            }
        }
        let request = Request {
            is_restored,
            ..self.describe(judged)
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
        if matches!(verdict, Verdict::Later) {
            return self.put_off(judged, request, Authority::Hook, env);
        }
        let Judged {
            mut grant, route, ..
        } = judged;
        let origin = *grant.origin();
        let route = match verdict {
            Verdict::Deny | Verdict::Later => {
                let reason = request.reason.or(Some(Reason::Hook));
                self.record.denied(Request { reason, ..request }, env);
                return Decision::Deny(Refusal::Denied);
            }
            _ if !self.quota.has_room(&origin, env) => return Decision::Deny(Refusal::Full),
            Verdict::Allow => return self.allow(grant, route, env),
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

    /// Lets a flow take `route`, or the Unix socket that its rule names.
    fn allow(&mut self, grant: Grant, route: Route, env: &mut Env) -> Decision {
        let Some(Detour::Unix(path)) = grant.decision().and_then(passt_fence::Decision::detour)
        else {
            return Decision::Allow(grant, route);
        };
        match (self.unix_connector)(path) {
            Ok(socket) => {
                let target = self.topology.target(Side::Host, grant.origin().asked());
                Decision::Allow(grant, Route::Given(socket, target))
            }
            Err(error) => {
                env.note(
                    Counter::NoRoute,
                    format_args!("cannot connect to {}: {error}", path.display()),
                );
                Decision::Deny(Refusal::NoSocket)
            }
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
