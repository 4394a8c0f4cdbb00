//! The verdict on a new flow, by its address and the names that led to it.

use std::sync::Arc;
use std::time::Instant;

use passt_inany::{Addr, Endpoint, Port};
use passt_rules::{Denial, Detour, HostView, Name, Pattern, Protocol, Subject, Verdict};

use super::{Decision, Fence, Route, Topic};
use crate::dns::{DnsServer, is_benchmarking};
use crate::inspect::Mode;
use crate::proxy::Scheme;
use crate::{Proxy, Reason};

const HTTP: Port = Port(80);

/// A flow that the guest opens.
#[derive(Clone, Copy, Debug)]
pub struct NewFlow {
    /// Its protocol.
    pub protocol: Protocol,
    /// Its destination after translation.
    pub real: Endpoint,
    /// The guest was told to use this address as its DNS server.
    pub is_offered_resolver: bool,
    /// Its first datagram is for port 53, but is no [query](crate::dns::is_query).
    pub is_other_protocol: bool,
    /// The address that the guest gave for `real`.
    pub asked: Addr,
    /// The user has allowed this very flow, so an `ask` rule does.
    pub is_approved: bool,
    /// The address that was found for [`Decision::name_to_resolve`].
    pub resolved: Option<Addr>,
}

impl NewFlow {
    /// One that the guest addresses to `real` itself, with no flag set.
    pub const fn new(protocol: Protocol, real: Endpoint) -> Self {
        Self {
            protocol,
            real,
            is_offered_resolver: false,
            is_other_protocol: false,
            asked: real.addr,
            is_approved: false,
            resolved: None,
        }
    }
}

impl Fence {
    /// Judges a flow to the DNS forwarding address.
    pub fn judge_forwarder(&self, protocol: Protocol, asked: Endpoint) -> Decision {
        self.audit(protocol, self.judge_resolver(protocol, asked))
    }

    fn judge_resolver(&self, protocol: Protocol, asked: Endpoint) -> Decision {
        let decision = Decision::new(self.policy.judge_forwarder(protocol, asked), asked);
        match asked.port {
            Port::DNS => Decision {
                dns: Some(DnsServer::Resolver),
                ..decision
            },
            _ if self.filters_queries() => decision.denied(Reason::EncryptedDns),
            _ => decision,
        }
    }

    /// Judges a flow. After a change of rules, ask again before dropping the old decision.
    pub fn judge(&mut self, flow: NewFlow, host: &HostView, now: Instant) -> Decision {
        let NewFlow { protocol, real, .. } = flow;
        if protocol == Protocol::Tcp && self.is_proxy(real) {
            // It leads nowhere by itself: each target is judged.
            return Decision {
                route: Route::ProxyItself,
                mode: Mode::AllowList,
                ..Decision::new(Verdict::ALLOWED, real)
            };
        }
        let mut decision = self.judge_by_names(protocol, real, flow.is_approved, host, now);
        if protocol != Protocol::Icmp && real.port == Port::DNS && real.addr.is_unicast() {
            decision = self.judge_dns_server(flow, decision, host);
        }
        if flow.asked != real.addr && decision.is_allowed() {
            decision.verdict = self.policy.judge_alias(
                protocol,
                Endpoint::new(flow.asked, real.port),
                decision.verdict,
            );
            decision.reason = Reason::of(decision.verdict);
        }
        let mut decision = self.audit(protocol, decision);
        if let Some(addr) = flow
            .resolved
            .filter(|_| decision.name_to_resolve().is_some())
        {
            let there = self.judge_resolved(protocol, &decision, addr, host);
            if !there.is_allowed() || there.audited.is_some() {
                (decision.verdict, decision.reason, decision.audited) =
                    (there.verdict, there.reason, there.audited);
            }
            decision.resolved = Some(addr);
        }
        if decision.is_allowed() {
            self.renew(&mut decision, now);
        }
        decision
    }

    /// Judges the `addr` that was found for the name of `flow`. Whoever runs its zone has chosen that.
    fn judge_resolved(
        &self,
        protocol: Protocol,
        flow: &Decision,
        addr: Addr,
        host: &HostView,
    ) -> Decision {
        let (found, name) = (Endpoint::new(addr, flow.real.port), flow.name.as_deref());
        let is_new_question = name.is_some_and(|name| {
            self.policy
                .asks_about_address(&self.nameless(protocol, found, true).named(name), host)
        });
        let is_approved = flow.is_approved && !is_new_question;
        let mut there = self.judge_with(protocol, found, name, is_approved, host);
        if is_new_question && there.reason == Some(Reason::Unanswered) {
            there = there.denied(match host.owns(addr) {
                true => Reason::NameLedToHost,
                false => Reason::NameLedIntoLan,
            });
        }
        self.audit(protocol, there)
    }

    /// Whether a tunnel on the host may answer names with on-link addresses. Only their lookups
    /// tell those from the LAN.
    pub fn has_tunnel_addresses(&self, host: &HostView) -> bool {
        self.policy.restricts()
            && host
                .on_link
                .iter()
                .any(|subnet| is_benchmarking(subnet.addr()))
    }

    /// `decision`, or what becomes of it while the fence audits.
    pub(super) fn audit(&self, protocol: Protocol, mut decision: Decision) -> Decision {
        if !self.audits {
            return decision;
        }
        let mode = std::mem::replace(&mut decision.mode, Mode::Record);
        // The rule that would allow a denied flow may be about a name.
        decision.audits_names = mode != Mode::Record || decision.reason.is_some();
        let is_waived =
            |reason: &mut Reason| reason.is_up_to_the_rules() || *reason == Reason::EncryptedDns;
        decision.audited = decision.reason.take_if(is_waived);
        decision.verdict.is_allowed = decision.reason.is_none();
        carried(protocol, decision)
    }

    /// The narrowest pattern that would allow a flow to `real`, or without an address to `port` of `name`.
    pub fn remedy(
        &self,
        protocol: Protocol,
        addr: Option<Addr>,
        port: Port,
        name: Option<&Name>,
        host: &HostView,
    ) -> Option<Pattern> {
        let nameless = match addr {
            Some(addr) => self.nameless(protocol, Endpoint::new(addr, port), name.is_some()),
            None => Subject::unresolved(protocol, port),
        };
        Pattern::for_flow(&name.map_or(nameless, |name| nameless.named(name)), host)
    }

    /// The flow has ended. Its address stays open for ten minutes, for a client that has kept it.
    pub fn release(&mut self, mut decision: Decision, now: Instant) {
        if decision.lease.is_some() {
            self.renew(&mut decision, now);
        }
    }

    fn renew(&mut self, decision: &mut Decision, now: Instant) {
        let (addr, Some(name)) = (decision.real.addr, &decision.name) else {
            return;
        };
        let synthetic = self.synthetic.lease(addr, name, now);
        decision.lease = synthetic.or_else(|| self.resolved.lease(addr, name, now));
    }

    /// Whether `name` leads to `addr`, by a lookup that still counts or by the hosts file.
    pub fn has_resolved(&self, name: &Name, addr: Addr, now: Instant) -> bool {
        self.names(addr, now).any(|known| known == *name)
    }

    /// The names of `addr`, the likeliest first.
    pub(super) fn names(&self, addr: Addr, now: Instant) -> impl Iterator<Item = Name> {
        let synthetic = self.synthetic.name(addr);
        let real = self.resolved.names(addr, now).chain(self.hosts.names(addr));
        synthetic
            .into_iter()
            .chain(real.filter(move |_| synthetic.is_none()))
    }

    /// Any of an address's names may be the one that the guest means.
    pub(super) fn judge_by_names(
        &self,
        protocol: Protocol,
        real: Endpoint,
        is_approved: bool,
        host: &HostView,
        now: Instant,
    ) -> Decision {
        let names = self.names(real.addr, now);
        let mut decisions =
            names.map(|name| self.judge_with(protocol, real, Some(&name), false, host));
        let exempts_names = self.proxy.as_ref().is_some_and(Proxy::has_name_exemptions);
        // A hosts file lists one server's aliases, but looked-up names may be different sites.
        let needs_proxy = |other: &Decision| {
            let is_looked_up = |name| self.hosts.addresses(name).next().is_none();
            other.is_allowed()
                && other.route != Route::Direct
                && other.detour().is_none()
                && other.name.as_deref().is_some_and(is_looked_up)
        };
        match decisions.next() {
            Some(likeliest) if likeliest.is_allowed() => match likeliest.route {
                Route::Direct if exempts_names => decisions.find(needs_proxy).unwrap_or(likeliest),
                _ => likeliest,
            },
            Some(likeliest) => match decisions.find(Decision::is_allowed) {
                Some(allowed) => allowed,
                // The question was about the likeliest name.
                None if is_approved => {
                    self.judge_with(protocol, real, likeliest.name.as_deref(), true, host)
                }
                None => likeliest,
            },
            None if self.is_in_synthetic_range(real.addr) => {
                Decision::new(Verdict::DENIED, real).denied(Reason::UnknownAddress)
            }
            None => self.judge_with(protocol, real, None, is_approved, host),
        }
    }

    /// Judges a flow whose name is settled.
    pub fn judge_as(
        &self,
        protocol: Protocol,
        real: Endpoint,
        name: Option<&Name>,
        host: &HostView,
    ) -> Decision {
        self.judge_with(protocol, real, name, false, host)
    }

    /// The same, for a flow that the user may have allowed once.
    pub(super) fn judge_with(
        &self,
        protocol: Protocol,
        real: Endpoint,
        name: Option<&Name>,
        is_approved: bool,
        host: &HostView,
    ) -> Decision {
        let is_synthetic = self.synthetic.name(real.addr).is_some();
        let nameless = self.nameless(protocol, real, name.is_some());
        let name = name.filter(|name| !self.policy.asks_about_address(&nameless.named(name), host));
        let subject = name.map_or(nameless, |name| nameless.named(name));
        let topic = Topic::flows(protocol, name, real.addr, real.port);
        let mut decision = self.decide(&subject, topic, is_approved, real, host);
        // Only the question has kept an approved name from being resolved.
        let lacks_address = is_synthetic && !decision.is_approved;
        let scheme = match decision.detour() {
            Some(Detour::Proxy(url)) => Some(url.scheme),
            Some(_) => None,
            None => (self.proxy.as_ref())
                .filter(|proxy| lacks_address || proxy.takes(real.addr, &subject, host))
                .map(|proxy| proxy.scheme),
        };
        decision.route = match scheme {
            Some(Scheme::Http) if real.port == HTTP => Route::HttpProxy,
            Some(_) => Route::Tunnel,
            None if decision.detour().is_some() => Route::Service,
            None => Route::Direct,
        };
        decision.mode = match self.mode(&nameless, host) {
            _ if protocol != Protocol::Tcp => Mode::Record,
            _ if !is_synthetic && host.owns(real.addr) => self.least_mode(),
            // The answer has opened the address itself.
            Mode::AllowList if decision.is_approved && name.is_none() => Mode::BlockList,
            mode => mode,
        };
        // The proxy does not know the host's hosts file.
        let is_looked_up = |name| self.hosts.addresses(name).all(|addr| addr != real.addr);
        decision.is_by_name =
            scheme.is_some_and(Scheme::resolves_names) && name.is_some_and(is_looked_up);
        decision.name = name.copied().map(Arc::new);
        decision.is_synthetic = is_synthetic;
        carried(protocol, decision)
    }

    fn nameless<'a>(&self, protocol: Protocol, real: Endpoint, has_name: bool) -> Subject<'a> {
        match self.synthetic.name(real.addr) {
            Some(_) => Subject::unresolved(protocol, real.port),
            // Some tunnels on the host answer every name from this range, which is then on-link.
            None if has_name && is_benchmarking(real.addr) => {
                Subject::new(protocol, real).on_internet()
            }
            None => Subject::new(protocol, real),
        }
    }

    /// What the rules say, and where they ask, what the user has answered.
    pub(super) fn decide(
        &self,
        subject: &Subject,
        topic: Topic<'_>,
        is_approved: bool,
        real: Endpoint,
        host: &HostView,
    ) -> Decision {
        let verdict = self.policy.judge(subject, host);
        let asks = verdict.denial == Some(Denial::Ask);
        let answer = asks.then(|| is_approved.then_some(true).or(self.answer_on(topic)));
        let mut decision = match answer.flatten() {
            Some(true) => Decision {
                is_approved: true,
                ..Decision::new(self.policy.judge_approved(verdict, subject, host), real)
            },
            Some(false) => Decision {
                reason: Some(Reason::Declined),
                ..Decision::new(verdict, real)
            },
            None => Decision::new(verdict, real),
        };
        decision.terms = verdict
            .rule
            .and_then(|rule| self.policy.terms(rule))
            .cloned();
        decision
    }

    /// What depends on the names in a stream to `nameless`.
    pub(super) fn mode(&self, nameless: &Subject, host: &HostView) -> Mode {
        match self
            .policy
            .has_names()
            .then(|| self.policy.judge(nameless, host))
        {
            Some(verdict) if !verdict.is_allowed => Mode::AllowList,
            Some(verdict) if self.policy.may_deny_by_name(verdict) => Mode::BlockList,
            _ => self.least_mode(),
        }
    }

    /// Whether the rules are an allow-list of names. As a proxy, a server that is allowed by
    /// address could lead round it.
    pub(super) fn lists_names(&self) -> bool {
        self.policy.has_names() && self.policy.is_allow_list()
    }

    /// For a server that is allowed whatever its name.
    fn least_mode(&self) -> Mode {
        match self.shows_all_names || self.lists_names() {
            true => Mode::BlockList,
            false => Mode::Record,
        }
    }

    /// Answers open addresses, so a server of the guest's own choice must be allowed by its
    /// address. The host's resolvers answer in place of any other, which keeps a guest with
    /// a fixed `resolv.conf` working.
    fn judge_dns_server(&self, flow: NewFlow, ordinary: Decision, host: &HostView) -> Decision {
        // Its rule says where it goes, and the address may be one that no server has.
        if ordinary.is_allowed() && (ordinary.is_synthetic || ordinary.route == Route::Service) {
            return ordinary;
        }
        let by_address = self.judge_as(flow.protocol, flow.real, None, host);
        let is_open = by_address.is_allowed() && by_address.route == Route::Direct;
        let as_resolver = |route| Decision {
            route,
            ..self.judge_resolver(flow.protocol, flow.real)
        };
        let with_server = |server, decision| Decision {
            dns: Some(server),
            ..decision
        };
        // We cannot tell what a connection will carry, so a name that opens it has its way.
        let is_by_name = ordinary.is_allowed() && !by_address.is_allowed();
        let is_other = flow.is_other_protocol || (flow.protocol == Protocol::Tcp && is_by_name);
        match (is_open, flow.is_offered_resolver) {
            (true, true) => with_server(DnsServer::Resolver, by_address),
            (true, false) => with_server(DnsServer::AllowedByAddress, by_address),
            (false, true) => as_resolver(Route::Direct),
            _ if is_other && ordinary.route == Route::Direct => {
                with_server(DnsServer::AllowedByName, ordinary)
            }
            _ if !is_other && (self.filters_queries() || self.proxy.is_some()) => {
                as_resolver(Route::Resolvers)
            }
            _ => ordinary,
        }
    }

    fn is_proxy(&self, real: Endpoint) -> bool {
        let name = self.synthetic.name(real.addr);
        self.proxy.as_ref().is_some_and(|proxy| {
            let is_its_name = name.is_some() && name == proxy.name;
            let is_its =
                |own: &Endpoint| own.port == real.port && (is_its_name || own.addr == real.addr);
            proxy.addresses.iter().any(is_its)
        })
    }

    fn is_in_synthetic_range(&self, addr: Addr) -> bool {
        self.gives_synthetic && self.synthetic.covers(addr)
    }
}

/// `decision`, unless its route cannot carry `protocol`.
fn carried(protocol: Protocol, decision: Decision) -> Decision {
    let can_carry = match decision.route {
        Route::Direct | Route::Resolvers => true,
        Route::Service if protocol == Protocol::Udp => {
            matches!(decision.detour(), Some(Detour::Address(_)))
        }
        _ => protocol == Protocol::Tcp,
    };
    match decision.is_allowed() && !can_carry {
        true => decision.denied(Reason::NotTcp),
        false => decision,
    }
}
