//! Where a new flow goes.

use passt_inany::{Addr, Endpoint, Family, Port};
use passt_rules::{Destination, Forward, Protocol};

use crate::counters::Counter;
use crate::flow::Key;
use crate::guest::is_link_local_v6;
use crate::icmp::Unreachable;
use crate::sockets::{Side, Target};
use crate::state::State;

/// How many source ports are tried for a forwarded flow whose own is in use on the link.
const PORT_TRIES: u16 = 64;

/// Where a flow that the guest starts goes.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Outward {
    To(Target),
    Resolvers,
}

/// Where a flow that came to a listener goes.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Onward {
    Link(Key),
    Socket(Target),
}

/// A flow that came to a listener.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Arrival {
    pub(crate) side: Side,
    pub(crate) protocol: Protocol,
    pub(crate) client: Endpoint,
    /// What the client sent to.
    pub(crate) asked: Endpoint,
    /// The rule's target address, and its port for this one.
    target: Option<Addr>,
    port: Port,
    /// The IP version to go on with.
    family: Family,
    /// If nothing listens there, the other version is worth a try.
    may_fall_back: bool,
}

impl Arrival {
    pub(crate) fn new(rule: &Forward, side: Side, client: Endpoint, asked: Endpoint) -> Self {
        Self {
            side,
            protocol: rule.protocol,
            client,
            asked,
            target: rule.target,
            port: rule.map(asked.port),
            family: rule.target.unwrap_or(client.addr).family(),
            // `localhost` is either version by chance. A remote client's choice stands.
            may_fall_back: rule.listen.is_none()
                && rule.target.is_none()
                && client.addr.is_loopback(),
        }
    }

    /// The same flow over the other IP version, if that is still to be tried.
    pub(crate) fn fallback(&self) -> Option<Self> {
        self.may_fall_back.then_some(Self {
            family: self.family.other(),
            may_fall_back: false,
            ..*self
        })
    }
}

impl State {
    /// Translates and judges the destination of the guest's flow `key`.
    pub(crate) fn route_outward(&mut self, key: &Key) -> Result<Outward, Unreachable> {
        let (protocol, asked, policy) = (key.protocol, key.local, &self.config.policy);
        let to = |addr| Endpoint::new(addr, asked.port);
        let (outward, is_allowed) = match self
            .config
            .translation
            .outbound(protocol, asked, &self.host)
        {
            Destination::Addr(addr) => (
                Outward::To(self.on_host(to(addr))),
                policy.allows(protocol, to(addr), &self.host),
            ),
            Destination::PinnedResolver(addr) => (
                Outward::To(self.on_host(to(addr))),
                policy.allows_dns(protocol, asked),
            ),
            Destination::Resolvers => (Outward::Resolvers, policy.allows_dns(protocol, asked)),
            _ => {
                self.note(
                    Counter::NoRoute,
                    format_args!("the host has no address for {asked} now"),
                );
                return Err(Unreachable::Host);
            }
        };
        if !is_allowed {
            self.deny(protocol, key.remote, asked);
            return Err(Unreachable::Prohibited);
        }
        Ok(outward)
    }

    fn deny(&mut self, protocol: Protocol, from: Endpoint, to: Endpoint) {
        self.note(
            Counter::Denied,
            format_args!("denied {protocol} from {from} to {to}"),
        );
    }

    fn on_host(&self, to: Endpoint) -> Target {
        Target {
            side: Side::Host,
            to,
            scope: self.host.interface_index[to.addr.family()],
            from: None,
        }
    }

    /// `port` of the host's resolver number `index`.
    pub(crate) fn resolver(&self, index: usize, port: Port) -> Option<Target> {
        let resolver = self.host.resolvers.get(index)?;
        let target = self.on_host(Endpoint::new(resolver.addr, port));
        Some(if resolver.scope == 0 {
            target
        } else {
            Target {
                scope: resolver.scope,
                ..target
            }
        })
    }

    /// Where `arrival` goes, unless it is refused.
    pub(crate) fn route_onward(&mut self, arrival: &Arrival) -> Option<Onward> {
        let is_local = arrival.client.addr.is_loopback();
        let can_bypass =
            self.config.splice && self.sockets.reach_guest() && arrival.target.is_none();
        if arrival.side == Side::Guest {
            let target = loopback_target(arrival).filter(|_| is_local)?;
            if !self
                .config
                .policy
                .allows(arrival.protocol, target.to, &self.host)
            {
                self.deny(arrival.protocol, arrival.client, arrival.asked);
                return None;
            }
            return Some(Onward::Socket(target));
        }
        let onward = if is_local && can_bypass {
            self.bypass_target(arrival).map(Onward::Socket)
        } else {
            self.link_key(arrival).map(Onward::Link)
        };
        if onward.is_none() {
            self.note(
                Counter::NoRoute,
                format_args!("no way to the guest for {}", arrival.client),
            );
        }
        onward
    }

    fn bypass_target(&self, arrival: &Arrival) -> Option<Target> {
        if self.config.host_lo_to_ns_lo
            && let Some(target) = loopback_target(arrival)
        {
            return Some(Target {
                from: None,
                ..target
            });
        }
        let addr = self.guest.address_for(Addr::loopback(arrival.family))?;
        let scope = if is_link_local_v6(addr) {
            self.config.guest_interface_index
        } else {
            0
        };
        Some(Target {
            side: Side::Guest,
            to: Endpoint::new(addr, arrival.port),
            scope,
            from: None,
        })
    }

    fn link_key(&self, arrival: &Arrival) -> Option<Key> {
        let (family, client) = (arrival.family, arrival.client);
        self.guest.observed[family].filter(|_| self.has_link)?;
        let source = match client.addr {
            addr if addr.family() == family => self.shown_as(addr),
            addr if addr.is_loopback() => self.shown_as(Addr::loopback(family)),
            _ => self.config.translation.aliases[family].ours,
        }?;
        let group = Some(arrival.asked.addr).filter(|addr| addr.is_multicast());
        let guest = Endpoint::new(
            arrival
                .target
                .or(group)
                .or(self.guest.address_for(source))?,
            arrival.port,
        );

        // Translation can make two clients look alike.
        let ports = (0..PORT_TRIES).map(|step| Port(client.port.0.wrapping_add(step)));
        let mut keys =
            ports.map(|port| Key::on_link(arrival.protocol, guest, Endpoint::new(source, port)));
        keys.find(|key| key.local.port != Port::ANY && self.flows.find(key).is_none())
    }

    /// The address that the guest sees for `peer`.
    pub(crate) fn shown_as(&self, peer: Addr) -> Option<Addr> {
        self.config
            .translation
            .inbound(peer, self.guest.observed[peer.family()], &self.host)
    }
}

/// The same loopback addresses on the other side, as far as the IP version allows.
fn loopback_target(arrival: &Arrival) -> Option<Target> {
    let (asked, usual) = (arrival.asked.addr, Addr::loopback(arrival.family));
    let kept =
        |addr: Addr| Some(addr).filter(|addr| addr.family() == arrival.family && *addr != usual);
    asked.is_loopback().then(|| Target {
        side: arrival.side.other(),
        to: Endpoint::new(kept(asked).unwrap_or(usual), arrival.port),
        scope: 0,
        from: kept(arrival.client.addr),
    })
}
