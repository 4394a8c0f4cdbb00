//! The verdict on a name that was read in a stream.

use std::sync::Arc;
use std::time::Instant;

use passt_inany::{Endpoint, Port};
use passt_rules::{HostView, Name, Protocol, Subject};

use super::{Decision, Fence, Route, Topic, spells_an_address};
use crate::Reason;
use crate::inspect::{Claim, Inspector, Mode, Target};
use crate::proxy::{Credentials, Scheme, Server};

impl Fence {
    /// What must read an allowed TCP connection, if anything must.
    ///
    /// With `records_names`, its first name is read even if no rule depends on it.
    pub fn inspector(&self, flow: &Decision, records_names: bool) -> Option<Inspector> {
        match (flow.route, self.proxy_for(flow)) {
            (Route::HttpProxy, Some((_, credentials))) => Some(Inspector::through_proxy(
                flow.mode,
                flow.server(),
                credentials.cloned(),
            )),
            (Route::ProxyItself, Some((scheme, credentials))) => {
                Some(Inspector::to_proxy(scheme, credentials.cloned()))
            }
            _ => (records_names || flow.mode != Mode::Record).then(|| {
                let inspector = Inspector::new(flow.mode, flow.real.port);
                match flow.mode {
                    Mode::Record if flow.audits_names => inspector.reading_every_request(),
                    Mode::BlockList if self.lists_names() => inspector.refusing_ambiguity(),
                    _ => inspector,
                }
            }),
        }
    }

    /// What the proxy that `flow` would take speaks, and what it is told of us.
    pub fn proxy_for<'a>(
        &'a self,
        flow: &'a Decision,
    ) -> Option<(Scheme, Option<&'a Credentials>)> {
        let of_rule = flow.via().map(|url| (url.scheme, url.credentials.as_ref()));
        of_rule.or(self
            .proxy
            .as_ref()
            .map(|proxy| (proxy.scheme, proxy.credentials.as_ref())))
    }

    /// Judges what the inspector of `flow` has read.
    ///
    /// If it is allowed, give [`Inspector::allow`] the result's `mode` and
    /// [`proxy_name`](Decision::proxy_name). Its `name` is the one for the record.
    pub fn judge_claim(
        &self,
        flow: &Decision,
        claim: &Claim,
        host: &HostView,
        now: Instant,
    ) -> Decision {
        let name = claim.name.as_ref();
        let mut decision = match &claim.target {
            None => self.judge_own_name(flow, name, host, now),
            Some(Target {
                server: Server::Name(target),
                port,
            }) => self.judge_named_target(flow, name.unwrap_or(target), *port, host),
            Some(Target {
                server: Server::Addr(addr),
                port,
            }) => {
                let real = Endpoint::new(*addr, *port);
                match name {
                    Some(_) => self.judge_as(Protocol::Tcp, real, name, host),
                    None => self.judge_by_names(Protocol::Tcp, real, false, host, now),
                }
            }
        };
        // A connection cannot change its way, and a rule's proxy may add credentials for that rule alone.
        let is_elsewhere = decision.detour() != flow.detour()
            && (claim.target.is_none()
                || decision.detour().is_some()
                || flow.route == Route::HttpProxy);
        if decision.is_allowed() && is_elsewhere {
            decision = decision.denied(Reason::WrongRoute);
        }
        let mut decision = self.audit(Protocol::Tcp, decision);
        // No rule about a name closes the host's own servers.
        let is_for_host = claim.target.is_none() && !flow.is_synthetic && host.owns(flow.real.addr);
        // Keeping a record must not change what is allowed.
        let is_for_our_proxy = flow.route == Route::HttpProxy && claim.target.is_some();
        if (flow.mode == Mode::Record || is_for_host) && !is_for_our_proxy {
            // The rule for its address will allow a flow that no lookup has led to.
            let is_by_address =
                claim.target.is_none() && flow.name.is_none() && flow.audited.is_some();
            decision.audited = decision
                .audited
                .filter(|_| flow.audits_names && !is_for_host && !is_by_address);
            (decision.verdict, decision.reason) = (flow.verdict, flow.reason);
        }
        decision
    }

    fn judge_own_name(
        &self,
        flow: &Decision,
        name: Option<&Name>,
        host: &HostView,
        now: Instant,
    ) -> Decision {
        // The program may know the server by a short name, to which its resolver added a domain.
        let means = |known: &Name| {
            name.is_some_and(|name| known == name || self.search.completes(name, known))
        };
        let known = self.names(flow.real.addr, now).find(means);
        let name = known.as_ref().or(name);
        // An answer about an address holds for whatever it serves, and one about a name for that name.
        let is_approved =
            flow.is_approved && flow.name.as_deref().is_none_or(|own| Some(own) == name);
        let mut decision = self.judge_with(Protocol::Tcp, flow.real, name, is_approved, host);
        // A `Host` that has not led to this address does not choose where the proxy connects.
        decision.is_by_name &= known.is_some();
        decision
    }

    fn judge_named_target(
        &self,
        flow: &Decision,
        name: &Name,
        port: Port,
        host: &HostView,
    ) -> Decision {
        let nameless = Subject::unresolved(Protocol::Tcp, port);
        let topic = Topic::Name(Protocol::Tcp, name, port);
        let decision = Decision {
            name: Some(Arc::new(*name)),
            mode: self.mode(&nameless, host),
            ..self.decide(&nameless.named(name), topic, false, flow.real, host)
        };
        let is_strict = flow.mode == Mode::AllowList || flow.route == Route::HttpProxy;
        match is_strict && spells_an_address(name) {
            true => decision.denied(Reason::NameIsAddress),
            false => decision,
        }
    }
}
