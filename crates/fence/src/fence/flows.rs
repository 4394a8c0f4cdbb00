//! The verdict on a new flow, by its address and the names that led to it.

use std::sync::Arc;
use std::time::Instant;

use passt_inany::{Addr, Endpoint, Port};
use passt_rules::{HostView, Name, Protocol, Subject, Verdict};

use super::{Decision, Fence, Route};
use crate::Reason;
use crate::dns::{DnsServer, is_benchmarking};
use crate::inspect::Mode;
use crate::proxy::Scheme;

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
}

impl NewFlow {
    /// One with neither flag set.
    pub const fn new(protocol: Protocol, real: Endpoint) -> Self {
        Self {
            protocol,
            real,
            is_offered_resolver: false,
            is_other_protocol: false,
        }
    }
}

impl Fence {
    /// Judges a flow to the DNS forwarding address.
    pub fn judge_forwarder(&self, protocol: Protocol, asked: Endpoint) -> Decision {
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
        let mut decision = self.judge_by_names(protocol, real, host, now);
        if protocol != Protocol::Icmp && real.port == Port::DNS && real.addr.is_unicast() {
            decision = self.judge_dns_server(flow, decision, host);
        }
        if decision.is_allowed() {
            self.renew(&mut decision, now);
        }
        decision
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
        let synthetic = self
            .synthetic
            .as_mut()
            .and_then(|table| table.lease(addr, name, now));
        decision.lease = synthetic.or_else(|| self.resolved.lease(addr, name, now));
    }

    /// Whether `name` leads to `addr`, by a lookup that still counts or by the hosts file.
    pub fn has_resolved(&self, name: &Name, addr: Addr, now: Instant) -> bool {
        self.names(addr, now).any(|known| known == *name)
    }

    /// The names of `addr`, the likeliest first.
    pub(super) fn names(&self, addr: Addr, now: Instant) -> impl Iterator<Item = Name> {
        let synthetic = self.synthetic.as_ref().and_then(|table| table.name(addr));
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
        host: &HostView,
        now: Instant,
    ) -> Decision {
        let names = self.names(real.addr, now);
        let mut decisions = names.map(|name| self.judge_as(protocol, real, Some(&name), host));
        match decisions.next() {
            Some(likeliest) if likeliest.is_allowed() => likeliest,
            Some(likeliest) => decisions.find(Decision::is_allowed).unwrap_or(likeliest),
            None if self.is_in_synthetic_range(real.addr) => {
                Decision::new(Verdict::DENIED, real).denied(Reason::UnknownAddress)
            }
            None => self.judge_as(protocol, real, None, host),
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
        let is_synthetic = self
            .synthetic
            .as_ref()
            .is_some_and(|table| table.name(real.addr).is_some());
        let nameless = match is_synthetic {
            true => Subject::unresolved(protocol, real.port),
            // Some tunnels on the host answer every name from this range, which is then on-link.
            false if name.is_some() && is_benchmarking(real.addr) => {
                Subject::new(protocol, real).on_internet()
            }
            false => Subject::new(protocol, real),
        };
        let subject = name.map_or(nameless, |name| nameless.named(name));
        let proxy = (self.proxy.as_ref())
            .filter(|proxy| is_synthetic || proxy.takes(real.addr, &subject, host));
        let is_read = protocol == Protocol::Tcp && (is_synthetic || !host.owns(real.addr));
        // The proxy does not know the host's hosts file.
        let is_looked_up = |name| self.hosts.addresses(name).all(|addr| addr != real.addr);
        let decision = Decision {
            name: name.copied().map(Arc::new),
            route: match proxy {
                Some(proxy) if proxy.scheme == Scheme::Http && real.port == HTTP => {
                    Route::HttpProxy
                }
                Some(_) => Route::Tunnel,
                None => Route::Direct,
            },
            mode: if is_read {
                self.mode(&nameless, host)
            } else {
                Mode::Record
            },
            is_by_name: proxy.is_some_and(|proxy| proxy.scheme.resolves_names())
                && name.is_some_and(is_looked_up),
            ..Decision::new(self.policy.judge(&subject, host), real)
        };
        match decision.is_allowed() && proxy.is_some() && protocol != Protocol::Tcp {
            true => decision.denied(Reason::NotTcp),
            false => decision,
        }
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
            _ => Mode::Record,
        }
    }

    /// Answers open addresses, so a server of the guest's own choice must be allowed by its
    /// address. The host's resolvers answer in place of any other, which keeps a guest with
    /// a fixed `resolv.conf` working.
    fn judge_dns_server(&self, flow: NewFlow, ordinary: Decision, host: &HostView) -> Decision {
        let by_address = self.judge_as(flow.protocol, flow.real, None, host);
        let is_open = by_address.is_allowed() && by_address.route == Route::Direct;
        let as_resolver = |route| Decision {
            route,
            ..self.judge_forwarder(flow.protocol, flow.real)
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
        let name = self
            .synthetic
            .as_ref()
            .and_then(|table| table.name(real.addr));
        self.proxy.as_ref().is_some_and(|proxy| {
            let is_its_name = name.is_some() && name == proxy.name;
            let is_its =
                |own: &Endpoint| own.port == real.port && (is_its_name || own.addr == real.addr);
            proxy.addresses.iter().any(is_its)
        })
    }

    fn is_in_synthetic_range(&self, addr: Addr) -> bool {
        self.synthetic
            .as_ref()
            .is_some_and(|table| table.covers(addr))
    }
}
