//! The verdicts on one guest's flows and lookups.

use std::sync::Arc;
use std::time::Instant;

use crate::dns::{Answer, Query, Resolved, StandIns};
use passt_inany::{Addr, Endpoint, Port};
use passt_rules::{HostView, Name, Policy, Protocol, Rule, Subject, Verdict};

use crate::{Proxy, Reading};

/// Nearly all that these carry has a name, so that a guest cannot simply leave it out.
const WEB_PORTS: [Port; 2] = [Port(80), Port(443)];

/// A policy, a proxy, and what one guest has looked up.
#[derive(Debug, Default)]
pub struct Fence {
    policy: Policy,
    /// How often each rule has decided.
    counts: Vec<u64>,
    /// Copies of the rules that have been asked for, to share among flows.
    shared: Vec<Option<Arc<Rule>>>,
    proxy: Option<Proxy>,
    resolved: Resolved,
    stand_ins: StandIns,
}

/// What becomes of a new flow.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Ruling {
    /// Whether it may open. A denial without a rule is the fence's own.
    pub verdict: Verdict,
    /// The name by which the guest knows its address.
    pub name: Option<Arc<Name>>,
    /// How it is carried.
    pub route: Route,
    /// Its [`Opening`](crate::Opening) must pass [`Fence::judge_opening`] before it is sent on.
    pub reads_opening: bool,
}

/// How a flow is carried.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// To its destination.
    Direct,
    /// To the host's resolvers, in place of the DNS server that the guest chose.
    Resolvers,
    /// Through the proxy, which is given the address.
    Proxy,
    /// Through the proxy, which is given the name.
    ProxyByName,
}

/// What becomes of a DNS query.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Lookup {
    /// Whether the name may be looked up. A denial without a rule is the fence's own.
    pub verdict: Verdict,
    /// The name, if it is readable.
    pub name: Option<Name>,
    /// Our own reply. The query leaves the host only if it is allowed and there is none.
    pub reply: Option<Vec<u8>>,
}

impl Fence {
    /// A fence whose guest has looked nothing up.
    pub fn new(policy: Policy, proxy: Option<Proxy>) -> Self {
        let mut fence = Self {
            proxy,
            ..Self::default()
        };
        fence.set_policy(policy);
        fence
    }

    /// Replaces the rules and clears their counts. What names resolved to is kept.
    pub fn set_policy(&mut self, policy: Policy) {
        self.counts = vec![0; policy.len()];
        self.shared = vec![None; policy.len()];
        self.policy = policy;
    }

    /// The rule behind a verdict, in a form that outlasts the policy.
    pub fn rule(&mut self, verdict: Verdict) -> Option<Arc<Rule>> {
        let rule = self.policy.rule(verdict.rule?)?;
        let shared = self.shared.get_mut(verdict.rule?)?;
        Some(shared.get_or_insert_with(|| Arc::new(rule)).clone())
    }

    /// How many verdicts [`Fence::count`] was given for each rule.
    pub fn counts(&self) -> &[u64] {
        &self.counts
    }

    /// Credits the rule behind a verdict that was acted on.
    pub fn count(&mut self, verdict: Verdict) {
        if let Some(count) = verdict.rule.and_then(|rule| self.counts.get_mut(rule)) {
            *count += 1;
        }
    }

    /// Whether every message to port 53 must pass [`Fence::judge_query`].
    pub fn filters_queries(&self) -> bool {
        self.policy.has_names() || self.has_stand_ins()
    }

    /// Whether [`Fence::judge_query`] lets no query leave, so that no resolver is needed.
    pub fn answers_all_queries(&self) -> bool {
        let exempts_names = self.proxy.as_ref().is_some_and(Proxy::exempts_names);
        self.has_stand_ins() && !exempts_names
    }

    fn has_stand_ins(&self) -> bool {
        let proxy = self.proxy.as_ref();
        proxy.is_some_and(|proxy| proxy.scheme.resolves_names())
    }

    /// Judges a flow to the DNS forwarding address.
    pub fn judge_forwarder(&self, protocol: Protocol, asked: Endpoint) -> Verdict {
        // The names in DNS over TLS cannot be read.
        if asked.port != Port::DNS && self.filters_queries() {
            return Verdict::DENIED;
        }
        self.policy.judge_forwarder(protocol, asked)
    }

    /// Judges a new flow to `real`, its destination after translation.
    ///
    /// `offered` are the DNS servers that the guest was told to use.
    pub fn judge(
        &self,
        protocol: Protocol,
        real: Endpoint,
        host: &HostView,
        offered: &[Addr],
        now: Instant,
    ) -> Ruling {
        let is_dns = protocol != Protocol::Icmp && real.port == Port::DNS && real.addr.is_unicast();
        if is_dns && (self.policy.has_names() || self.proxy.is_some()) {
            return self.judge_dns_server(protocol, real, host, offered);
        }
        if self.is_stand_in(real.addr) {
            return match self.stand_ins.name(real.addr) {
                Some(name) => self.judge_as(protocol, real, Some(name), host),
                None => Verdict::DENIED.into(),
            };
        }
        // Any of an address's names may be the one that the guest means.
        let names = self.resolved.names(real.addr, now);
        let mut rulings = names.map(|name| self.judge_as(protocol, real, Some(name), host));
        match rulings.next() {
            Some(latest) if latest.verdict.is_allowed => latest,
            Some(latest) => rulings
                .find(|ruling| ruling.verdict.is_allowed)
                .unwrap_or(latest),
            None => self.judge_as(protocol, real, None, host),
        }
    }

    /// Whether a lookup of `name` has led to `addr`, and still counts.
    pub fn has_resolved(&self, name: &Name, addr: Addr, now: Instant) -> bool {
        self.resolved.names(addr, now).any(|known| **known == *name)
    }

    /// Judges a flow whose name is settled, such as an open one after the rules have changed.
    pub fn judge_as(
        &self,
        protocol: Protocol,
        real: Endpoint,
        name: Option<&Arc<Name>>,
        host: &HostView,
    ) -> Ruling {
        let nameless = self.subject(protocol, real);
        let subject = name.map_or(nameless, |name| nameless.named(name));
        let mut verdict = self.policy.judge(&subject, host);
        let route = match &self.proxy {
            Some(_) if self.is_stand_in(real.addr) => Route::ProxyByName,
            Some(proxy) if proxy.takes(real.addr, &subject, host) => Route::Proxy,
            _ => Route::Direct,
        };
        if verdict.is_allowed && route != Route::Direct && protocol != Protocol::Tcp {
            verdict = Verdict::DENIED;
        }
        let reads_opening = protocol == Protocol::Tcp
            && self.policy.has_names()
            && !host.owns(real.addr)
            && self
                .policy
                .may_deny_by_name(self.policy.judge(&nameless, host));
        Ruling {
            verdict,
            name: name.cloned(),
            route,
            reads_opening,
        }
    }

    /// Answers open addresses, so a server of the guest's own choice must be allowed by its
    /// address. The host's resolvers answer in place of any other, which keeps a guest with
    /// a fixed `resolv.conf` working.
    fn judge_dns_server(
        &self,
        protocol: Protocol,
        real: Endpoint,
        host: &HostView,
        offered: &[Addr],
    ) -> Ruling {
        let ordinary = self.judge_as(protocol, real, None, host);
        if ordinary.verdict.is_allowed && ordinary.route == Route::Direct {
            return ordinary.verdict.into();
        }
        let route = if offered.contains(&real.addr) {
            Route::Direct
        } else {
            Route::Resolvers
        };
        Ruling::new(self.policy.judge_forwarder(protocol, real), route)
    }

    /// Judges the final reading of the opening of an allowed connection to `real`.
    ///
    /// Returns `None` if it has no bearing, so that the connection's own verdict stands.
    pub fn judge_opening(
        &self,
        real: Endpoint,
        reading: &Reading,
        host: &HostView,
    ) -> Option<Verdict> {
        let subject = self.subject(Protocol::Tcp, real);
        match reading {
            Reading::Named(name) => Some(self.policy.judge(&subject.named(name), host)),
            Reading::Incomplete | Reading::Unreadable => Some(Verdict::DENIED),
            Reading::Undecided | Reading::Nameless => {
                let is_web = WEB_PORTS.contains(&real.port);
                is_web.then(|| self.policy.judge(&subject, host))
            }
        }
    }

    fn is_stand_in(&self, addr: Addr) -> bool {
        self.has_stand_ins() && StandIns::covers(addr)
    }

    fn subject(&self, protocol: Protocol, real: Endpoint) -> Subject<'static> {
        if self.is_stand_in(real.addr) {
            Subject::unresolved(protocol, real.port)
        } else {
            Subject::new(protocol, real)
        }
    }

    /// Judges a message to port 53. Unless the fence [filters](Fence::filters_queries), all pass.
    pub fn judge_query(&mut self, message: &[u8]) -> Lookup {
        let query = Query::parse(message);
        let name = query.as_ref().and_then(Query::name);
        let verdict = self.judge_name(name.as_ref());
        let reply = query.and_then(|query| match name {
            _ if !verdict.is_allowed => Some(query.refusal()),
            Some(name) if self.is_left_to_proxy(&name) => {
                let is_wanted = query.asks_for_ipv4();
                Some(query.answer(is_wanted.then(|| self.stand_ins.address(&name))))
            }
            _ => None,
        });
        Lookup {
            verdict,
            name,
            reply,
        }
    }

    fn judge_name(&self, name: Option<&Name>) -> Verdict {
        match name {
            _ if !self.filters_queries() => Verdict::ALLOWED,
            None => Verdict::DENIED,
            // The proxy would take it for an address, which the rules have not seen.
            Some(name) if self.is_left_to_proxy(name) && spells_an_address(name) => Verdict::DENIED,
            Some(name) if self.policy.has_names() => self.policy.judge_query(name),
            Some(_) => Verdict::ALLOWED,
        }
    }

    fn is_left_to_proxy(&self, name: &Name) -> bool {
        let proxy = self.proxy.as_ref();
        proxy.is_some_and(|proxy| proxy.scheme.resolves_names() && !proxy.exempts_name(name))
    }

    /// Remembers the addresses in a server's `message`, before the guest gets it.
    pub fn learn(&mut self, message: &[u8], now: Instant) {
        if let Some(answer) = Answer::parse(message)
            && self.judge_name(Some(&answer.name)).is_allowed
        {
            self.resolved.insert(&answer, now);
        }
    }
}

/// For a flow that goes direct, and whose name is not known.
impl From<Verdict> for Ruling {
    fn from(verdict: Verdict) -> Self {
        Self::new(verdict, Route::Direct)
    }
}

impl Ruling {
    const fn new(verdict: Verdict, route: Route) -> Self {
        Self {
            verdict,
            name: None,
            route,
            reads_opening: false,
        }
    }
}

fn spells_an_address(name: &Name) -> bool {
    name.is_numeric() || name.is_localhost() || name.as_str().is_empty()
}
