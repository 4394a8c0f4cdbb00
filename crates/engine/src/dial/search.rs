//! Trying one address after another: the host's resolvers, or those of the proxy.

use std::io;
use std::time::Instant;

use passt_fence::dns::{Failover, Health, Step, Transport};
use passt_inany::Port;
use passt_rules::Resolver;

use super::tunnel::{Tunnel, TunnelError};
use super::{Dialed, Dialer};
use crate::side::Side;

/// What is left to do for a connection whose socket may not be its last.
#[derive(Debug)]
pub(crate) struct Search(Goal);

#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "a search is boxed as a whole")]
enum Goal {
    Resolver(Resolvers),
    Proxy(Tunnel),
}

impl Search {
    pub(super) fn for_resolver(port: Port, dialer: &mut Dialer<'_>) -> Self {
        Self(Goal::Resolver(Resolvers::new(port, dialer)))
    }

    pub(super) const fn for_proxy(tunnel: Tunnel) -> Self {
        Self(Goal::Proxy(tunnel))
    }

    pub(crate) fn tunnel(&mut self) -> Option<&mut Tunnel> {
        match &mut self.0 {
            Goal::Proxy(tunnel) => Some(tunnel),
            Goal::Resolver(_) => None,
        }
    }

    /// When the flow needs its timer even without an error.
    pub(crate) fn deadline(&self) -> Option<Instant> {
        match &self.0 {
            Goal::Resolver(resolvers) => resolvers.deadline,
            Goal::Proxy(tunnel) => Some(tunnel.deadline),
        }
    }

    /// Connects to the next address that does not fail at once, if one is due.
    pub(crate) fn next(&mut self, dialer: &mut Dialer<'_>) -> Option<io::Result<Dialed>> {
        match &mut self.0 {
            Goal::Resolver(resolvers) => resolvers.next(dialer),
            Goal::Proxy(tunnel) => next_proxy(tunnel, dialer),
        }
    }

    pub(crate) fn on_error(&mut self) {
        if let Goal::Resolver(resolvers) = &mut self.0 {
            resolvers.on_error();
        }
    }

    pub(crate) fn on_connected(&self, health: &mut Health<Resolver>) {
        if let Goal::Resolver(resolvers) = &self.0 {
            resolvers.on_connected(health);
        }
    }
}

fn next_proxy(tunnel: &mut Tunnel, dialer: &mut Dialer<'_>) -> Option<io::Result<Dialed>> {
    let view = dialer.view;
    let mut failure = None;
    while let Some(address) = tunnel.next_address(view.config.proxy.as_ref()?) {
        match dialer.connect(&view.target(Side::Host, address)) {
            Ok(dialed) => return Some(Ok(dialed)),
            Err(error) => failure = Some(error),
        }
    }
    let error = failure?;
    tunnel.note_failure(&TunnelError::Unreachable(error.kind()), dialer.context);
    Some(Err(error))
}

/// The search for a resolver that accepts a connection.
#[derive(Debug)]
struct Resolvers {
    failover: Failover<Resolver>,
    port: Port,
    /// The resolver that is being connected to.
    current: Option<Resolver>,
    /// A copy to write on, where failures say nothing about the resolvers.
    own_health: Option<Health<Resolver>>,
    /// When `next` is needed even without an error.
    deadline: Option<Instant>,
}

impl Resolvers {
    fn new(port: Port, dialer: &mut Dialer<'_>) -> Self {
        // Few resolvers speak TLS, so silence on that port does not say that one is down.
        let mut own_health = (port != Port::DNS).then(|| dialer.resolvers.clone());
        let health = own_health.as_mut().unwrap_or(dialer.resolvers);
        Self {
            failover: Failover::new(health, Transport::Tcp, dialer.context.now),
            port,
            current: None,
            own_health,
            deadline: None,
        }
    }

    /// Connects to the next resolver that does not fail at once, if one is due.
    fn next(&mut self, dialer: &mut Dialer<'_>) -> Option<io::Result<Dialed>> {
        let mut result = None;
        loop {
            let health = self.own_health.as_mut().unwrap_or(dialer.resolvers);
            self.deadline = match self.failover.step(health, dialer.context.now) {
                Step::Ask(resolver) => {
                    let dialed = dialer.connect(&dialer.resolver_target(resolver, self.port));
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

    fn on_error(&mut self) {
        if let Some(resolver) = self.current.take() {
            self.failover.on_error(resolver);
        }
    }

    fn on_connected(&self, resolvers: &mut Health<Resolver>) {
        if let (Some(resolver), None) = (self.current, &self.own_health) {
            resolvers.on_reply(resolver);
        }
    }
}
