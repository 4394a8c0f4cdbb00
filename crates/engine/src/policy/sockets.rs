//! Questions that open no flow: where we listen, which ports we share, and who else may answer.

use passt_fence::{NewFlow, Reason, Route as Via};
use passt_inany::{Addr, Endpoint, Family, Port};
use passt_rules::{Protocol, Subject};

use super::{Gatekeeper, Grant, is_discovery_port};
use crate::api::Request;
use crate::io::Env;

impl Gatekeeper {
    /// Whether `real`, which the guest knows as `shown`, may answer in place of a flow's own peer.
    /// It may if the guest could send straight to it.
    pub(crate) fn unsolicited_reply(
        &mut self,
        grant: &Grant,
        real: Endpoint,
        shown: Endpoint,
        env: &mut Env,
    ) -> bool {
        let flow = NewFlow {
            is_other_protocol: true,
            ..NewFlow::new(Protocol::Udp, real)
        };
        let decision = self.fence.judge(flow, self.topology.host(), env.now());
        let is_direct = decision.route == Via::Direct && decision.name_to_resolve().is_none();
        let Some(reason) = decision
            .reason
            .or((!is_direct).then_some(Reason::NotAllowed))
        else {
            return true;
        };
        self.fence.count(decision.verdict);
        let remedy = self.fence.remedy(
            Protocol::Udp,
            Some(real.addr),
            real.port,
            decision.name.as_deref(),
            self.topology.host(),
        );
        let request = Request {
            name: decision.name,
            rule: self.fence.rule(decision.verdict),
            reason: Some(reason),
            remedy: remedy.filter(|_| reason.is_up_to_the_rules()),
            port: real.port,
            ..self.record.request(grant)
        };
        self.record.denied(
            Request {
                destination: shown,
                translated: Some(real),
                ..request
            },
            env,
        );
        false
    }

    /// Whether the rules and the proxy would let the guest send datagrams to `real`, which has no name.
    pub(crate) fn allows_udp(&self, real: Endpoint) -> bool {
        let (subject, host) = (Subject::new(Protocol::Udp, real), self.topology.host());
        (self.audits() || self.policy().judge(&subject, host).is_allowed)
            && !self
                .proxy()
                .is_some_and(|proxy| proxy.takes(real.addr, &subject, host))
    }

    /// Whether the guest may send datagrams to the host's own `port`.
    pub(crate) fn allows_udp_to_host(&self, family: Family, port: Port) -> bool {
        let host = self.topology.host().primary[family].unwrap_or(Addr::loopback(family));
        self.allows_udp(Endpoint::new(host, port))
    }

    /// Whether the guest may cause a socket beside the host's own on `port`, without a rule that names it.
    ///
    /// The later socket gets the unicast datagrams of both, so the host must be open to the guest.
    pub(crate) fn may_share(&self, port: Port) -> bool {
        is_discovery_port(port)
            && Family::ALL
                .into_iter()
                .all(|family| self.allows_udp_to_host(family, port))
    }

    /// The guest's loopback addresses to listen on for the host's TCP port `port`, unless all will do.
    ///
    /// The kernel completes a handshake before we can judge it, so a denied client would be
    /// connected, and then reset. Where we do not listen, it is refused at once.
    pub(crate) fn listen(&self, port: Port) -> Option<Vec<Addr>> {
        let is_allowed = |addr: &Addr| {
            self.audits()
                || self.policy().allows(
                    Protocol::Tcp,
                    Endpoint::new(*addr, port),
                    self.topology.host(),
                )
        };
        let families = Family::ALL
            .into_iter()
            .filter(|family| self.topology.is_on(*family));
        let usual: Vec<_> = families.map(Addr::loopback).collect();
        let allowed: Vec<_> = usual.iter().copied().filter(is_allowed).collect();
        if allowed == usual {
            return None;
        }
        let named = self.policy().allowed_ranges().map(|range| range.addr());
        let mut others = named.filter(|addr| addr.is_loopback() && !usual.contains(addr));
        (!others.any(|addr| is_allowed(&addr))).then_some(allowed)
    }
}
