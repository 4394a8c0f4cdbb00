//! The two networks: what an address means on the other side, and how our sockets reach it.

use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use passt_inany::{Addr, Endpoint, Family, Port};
use passt_rules::{Capabilities, Destination, HostView, Protocol, Resolver, Translation};

use super::{Arrival, Origin, Route, Target};
use crate::api::{Config, Outbound};
use crate::io::{Env, LinkKey, Side, Socket};
use crate::link::{GuestLink, is_link_local_v6};

/// The most resolvers of the host's earlier networks whose addresses we answer for.
const MAX_FORMER_RESOLVERS: usize = 16;

pub(crate) struct Topology {
    /// Without the policy and the proxy, which the fence has.
    config: Config,
    host: HostView,
    /// Sockets can be made in the guest's namespace.
    reaches_guest: bool,
    /// Resolvers that the guest was told of, and that the host no longer uses. A lease lasts for
    /// ever, so the guest goes on asking them.
    former_resolvers: VecDeque<Addr>,
}

impl Topology {
    pub(super) fn new(config: Config, reaches_guest: bool) -> Self {
        Self {
            config,
            host: HostView::default(),
            reaches_guest,
            former_resolvers: VecDeque::new(),
        }
    }

    /// The settings, but for the policy and the proxy.
    pub(crate) fn settings(&self) -> &Config {
        &self.config
    }

    #[inline]
    pub(crate) fn host(&self) -> &HostView {
        &self.host
    }

    pub(crate) fn translation(&self) -> &Translation {
        &self.config.translation
    }

    pub(crate) fn is_on(&self, family: Family) -> bool {
        self.config.guest.families[family].is_some()
    }

    pub(crate) fn freebind(&self) -> bool {
        self.config.freebind
    }

    /// What can be forwarded.
    pub(crate) fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::all();
        capabilities.set(Capabilities::IPV4, self.is_on(Family::V4));
        capabilities.set(Capabilities::IPV6, self.is_on(Family::V6));
        capabilities.set(Capabilities::TCP, self.config.tcp);
        capabilities.set(Capabilities::UDP, self.config.udp);
        capabilities
    }

    /// How long a quiet UDP flow lasts.
    #[inline]
    pub(crate) fn udp_timeout(&self, is_stream: bool) -> Duration {
        match is_stream {
            true => self.config.udp_stream_timeout,
            false => self.config.udp_timeout,
        }
    }

    pub(super) fn reaches_guest(&self) -> bool {
        self.reaches_guest
    }

    pub(super) fn set_host(&mut self, host: HostView) {
        self.host = host;
    }

    /// A neighbour of the host has `addr`, or no longer has it.
    pub(crate) fn on_neighbour(&mut self, addr: Addr, exists: bool) {
        let aliases = &mut self.config.translation.aliases[addr.family()];
        if aliases.guest == Some(addr) {
            aliases.guest_is_vacant = !exists;
        }
    }

    /// Whether `addr` means something else on the link than on the host's network.
    pub(crate) fn is_alias(&self, addr: Addr) -> bool {
        let aliases = &self.config.translation.aliases[addr.family()];
        [aliases.host_loopback, aliases.host_address, aliases.guest].contains(&Some(addr))
    }
}

/// Resolvers.
impl Topology {
    pub(crate) fn set_dns(&mut self, servers: &[Addr], search: &[String]) {
        self.config.guest.search = search.to_vec();
        let old = std::mem::replace(&mut self.config.guest.dns, servers.to_vec());
        self.former_resolvers.retain(|addr| !old.contains(addr));
        self.former_resolvers.extend(old);
        self.former_resolvers.retain(|addr| !servers.contains(addr));
        let excess = self
            .former_resolvers
            .len()
            .saturating_sub(MAX_FORMER_RESOLVERS);
        self.former_resolvers.drain(..excess);
    }

    pub(crate) fn set_dns_forward(&mut self, family: Family, addr: Option<Addr>) {
        self.config.translation.aliases[family].dns_forward = addr;
    }

    pub(super) fn is_offered_resolver(&self, addr: Addr) -> bool {
        self.config.guest.dns.contains(&addr)
    }

    /// Whether a flow is for an address that stands for the host's resolvers.
    pub(super) fn is_forwarder(&self, origin: &Origin) -> bool {
        matches!(origin, Origin::Link(key) if !matches!(self.destination(key), Destination::Addr(_)))
    }

    /// To the resolver that the user has pinned, or else to the host's.
    pub(super) fn route_to_resolvers(&self, port: Port) -> Route {
        let aliases = &self.config.translation.aliases;
        let pinned = Family::ALL
            .into_iter()
            .find_map(|family| aliases[family].dns_host);
        pinned.map_or(Route::Resolvers(port), |addr| {
            Route::Direct(self.target(Side::Host, Endpoint::new(addr, port)))
        })
    }

    /// The resolvers that the user has pinned, or else the host's.
    pub(crate) fn resolvers(&self) -> Vec<Target> {
        let pinned = Family::ALL
            .into_iter()
            .filter_map(|family| self.config.translation.aliases[family].dns_host);
        let mut resolvers: Vec<_> = pinned.map(|addr| Resolver::new(addr, 0)).collect();
        resolvers.dedup();
        let resolvers = if resolvers.is_empty() {
            &self.host.resolvers
        } else {
            &resolvers
        };
        resolvers
            .iter()
            .map(|resolver| self.resolver_target(*resolver, Port::DNS))
            .collect()
    }

    pub(crate) fn set_proxy_host(&mut self, name: String, addresses: Vec<Addr>) {
        self.config.proxy_hosts.insert(name, addresses);
    }

    pub(crate) fn resolver_target(&self, resolver: Resolver, port: Port) -> Target {
        let target = self.target(Side::Host, Endpoint::new(resolver.addr, port));
        let scope = if resolver.scope == 0 {
            target.scope
        } else {
            resolver.scope
        };
        Target { scope, ..target }
    }
}

/// From one side to the other.
impl Topology {
    /// Where the guest means a flow to go.
    pub(super) fn destination(&self, key: &LinkKey) -> Destination {
        let is_lookup = key.protocol != Protocol::Icmp && key.peer.port == Port::DNS;
        match self
            .config
            .translation
            .outbound(key.protocol, key.peer, &self.host)
        {
            Destination::Addr(_)
                if is_lookup
                    && self.former_resolvers.contains(&key.peer.addr)
                    && !self.host.resolvers.is_empty() =>
            {
                Destination::Resolvers
            }
            destination => destination,
        }
    }

    /// The address that the guest sees for `peer`.
    pub(crate) fn shown_as(&self, peer: Addr, link: &GuestLink) -> Option<Addr> {
        let guests = Some(peer).filter(|peer| link.guest_has(*peer));
        self.config.translation.inbound(peer, guests, &self.host)
    }

    /// Where on the link a forwarded flow goes, and the address that it comes from there.
    pub(crate) fn link_ends(
        &self,
        arrival: &Arrival,
        link: &GuestLink,
    ) -> Option<(Endpoint, Addr)> {
        let (family, translation) = (arrival.family, &self.config.translation);
        let usual = link.guest_address(family).filter(|_| link.exists())?;
        let client = arrival.client.addr;
        let shown = match client {
            addr if addr.family() == family => self.shown_as(addr, link),
            addr if addr.is_loopback() => self.shown_as(Addr::loopback(family), link),
            _ => translation.aliases[family].ours,
        }?;
        // The guest may route the flow on. A link-local source stays only where it leads back.
        let leads_back = shown == client
            || (client.is_loopback() && Some(shown) == translation.aliases[family].host_loopback);
        let source = match arrival.target {
            None if leads_back || is_link_local_v6(usual) => shown,
            Some(target) if is_link_local_v6(target) => shown,
            _ => translation.routable(shown),
        };
        let addr = arrival.target.or(link.address_for(source))?;
        Some((Endpoint::new(addr, arrival.port), source))
    }

    /// The broadcast address of the subnet that the guest was given.
    pub(crate) fn guest_broadcast(&self) -> Option<Addr> {
        self.config.guest.families.v4?.address.broadcast()
    }

    /// Whether the guest means a group or a broadcast address by `addr`.
    pub(crate) fn is_multipoint(&self, addr: Addr) -> bool {
        addr.is_multicast() || self.guest_broadcast() == Some(addr) || self.host.is_broadcast(addr)
    }
}

/// Our own sockets.
impl Topology {
    /// `to`, as a socket on `side` reaches it.
    pub(crate) fn target(&self, side: Side, to: Endpoint) -> Target {
        let scope = match side {
            Side::Host => self.host.interface_index[to.addr.family()],
            Side::Guest => self.config.guest_interface_index,
        };
        Target {
            side,
            to,
            scope,
            from: None,
        }
    }

    /// An unbound socket that leaves by the right interface for `target`.
    pub(crate) fn socket_for(
        &self,
        target: &Target,
        protocol: Protocol,
        env: &mut Env,
    ) -> io::Result<Box<dyn Socket>> {
        let socket = env.socket(target.side, target.to.addr.family(), protocol)?;
        if let Some(name) = self.interface_for(target) {
            socket.bind_to_device(name)?;
        }
        Ok(socket)
    }

    /// The address that a socket for `target` must be bound to.
    pub(crate) fn source_for(&self, target: &Target) -> Option<Addr> {
        target.from.or_else(|| self.outbound(target)?.address)
    }

    /// The interface that a socket for `target` must leave by.
    pub(crate) fn interface_for(&self, target: &Target) -> Option<&str> {
        self.outbound(target)?.interface.as_deref()
    }

    /// The user's choice of address and interface, if it applies to `target`.
    fn outbound(&self, target: &Target) -> Option<&Outbound> {
        let applies = target.side == Side::Host && !target.to.addr.is_loopback();
        applies.then(|| &self.config.outbound[target.to.addr.family()])
    }
}
