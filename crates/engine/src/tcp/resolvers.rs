//! Connecting to whichever of the host's resolvers accepts.

use std::io;
use std::time::Instant;

use passt_fence::dns::{Failover, Health, Step, Transport};
use passt_inany::Port;
use passt_rules::Resolver;

use super::dial::{Dialed, Dialer};
use crate::policy::Gatekeeper;

#[derive(Debug)]
pub(super) struct ResolverDial {
    failover: Failover<Resolver>,
    port: Port,
    /// The resolver that is being connected to.
    current: Option<Resolver>,
    /// A copy to write on, where failures say nothing about the resolvers.
    own_health: Option<Health<Resolver>>,
    deadline: Option<Instant>,
}

impl ResolverDial {
    pub(super) fn new(port: Port, dialer: &mut Dialer<'_>) -> Self {
        let shared = dialer.gate.resolver_health();
        // Few resolvers speak TLS, so silence on that port does not say that one is down.
        let mut own_health = (port != Port::DNS).then(|| shared.clone());
        let failover = Failover::new(
            own_health.as_mut().unwrap_or(shared),
            Transport::Tcp,
            dialer.env.now(),
        );
        Self {
            failover,
            port,
            current: None,
            own_health,
            deadline: None,
        }
    }

    /// When [`Self::next`] is needed even without an error.
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// Connects to the next resolver that does not fail at once, if one is due.
    pub(super) fn next(&mut self, dialer: &mut Dialer<'_>) -> Option<io::Result<Dialed>> {
        let mut result = None;
        loop {
            let health = self
                .own_health
                .as_mut()
                .unwrap_or(dialer.gate.resolver_health());
            self.deadline = match self.failover.step(health, dialer.env.now()) {
                Step::Ask(resolver) => {
                    let dialed = dialer
                        .connect(&dialer.gate.topology().resolver_target(resolver, self.port));
                    match dialed {
                        Ok(_) => self.current = Some(resolver),
                        Err(_) => self.failover.on_error(resolver),
                    }
                    result = Some(dialed);
                    continue;
                }
                Step::Wait(deadline) => Some(deadline),
                Step::DeliverHeld | Step::Unreachable | Step::Done => None,
            };
            return result;
        }
    }

    pub(super) fn on_error(&mut self) {
        if let Some(resolver) = self.current.take() {
            self.failover.on_error(resolver);
        }
    }

    pub(super) fn on_connected(&self, gate: &mut Gatekeeper) {
        if let (Some(resolver), None) = (self.current, &self.own_health) {
            gate.resolver_health().on_reply(resolver);
        }
    }
}
