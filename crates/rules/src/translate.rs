//! Which address a guest means, and which one it is shown.

use passt_inany::{Addr, Endpoint, Family, PerFamily, Port};

use crate::{HostView, Protocol};

/// Ports of the DNS forwarding address that lead to a resolver: DNS, and DNS over TLS.
const DNS_PORTS: [Port; 2] = [Port(53), Port(853)];

/// The addresses with a special meaning on the guest's link, for one IP version.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Aliases {
    /// The guest's own address.
    pub guest: Option<Addr>,
    /// The user chose [`guest`](Self::guest), so it follows neither the guest nor the host.
    pub guest_is_fixed: bool,
    /// Stands for a peer whose address would mean something else to the guest:
    /// the gateway for IPv4, our link-local address for IPv6.
    pub ours: Option<Addr>,
    /// Leads to the host's loopback address.
    pub host_loopback: Option<Addr>,
    /// Leads to the host's own address, which the guest shadows.
    pub host_address: Option<Addr>,
    /// Its DNS ports lead to the host's resolvers.
    pub dns_forward: Option<Addr>,
    /// The one resolver that [`dns_forward`](Self::dns_forward) leads to, instead of the host's.
    pub dns_host: Option<Addr>,
}

/// Where a flow that the guest starts really goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Destination {
    /// To this address.
    Addr(Addr),
    /// To whichever of the host's resolvers answers.
    Resolvers,
    /// To this resolver, which the user chose.
    PinnedResolver(Addr),
    /// Nowhere: the alias stands for an address that the host lacks at present.
    Nowhere,
}

/// Translates addresses between the guest's link and the host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Translation {
    /// The special addresses.
    pub aliases: PerFamily<Aliases>,
}

impl Translation {
    /// Where the guest's flow to `asked` goes.
    pub fn outbound(&self, protocol: Protocol, asked: Endpoint, host: &HostView) -> Destination {
        let family = asked.addr.family();
        let aliases = &self.aliases[family];
        let addr = Some(asked.addr);
        let is_dns = protocol != Protocol::Icmp && DNS_PORTS.contains(&asked.port);
        if is_dns && addr == aliases.dns_forward {
            aliases
                .dns_host
                .map_or(Destination::Resolvers, Destination::PinnedResolver)
        } else if addr == aliases.host_loopback {
            Destination::Addr(Addr::loopback(family))
        } else if addr == aliases.host_address {
            self.shadowed(family, host)
                .map_or(Destination::Nowhere, Destination::Addr)
        } else {
            Destination::Addr(asked.addr)
        }
    }

    /// The address that the guest sees for `peer`, if it can be given one.
    ///
    /// `observed` is the address that the guest really uses, of `peer`'s IP version.
    pub fn inbound(&self, peer: Addr, observed: Option<Addr>, host: &HostView) -> Option<Addr> {
        let family = peer.family();
        let aliases = &self.aliases[family];
        let is_guests = [aliases.guest, observed].contains(&Some(peer));
        if peer == Addr::loopback(family) && aliases.host_loopback.is_some() {
            aliases.host_loopback
        } else if Some(peer) == self.shadowed(family, host) && aliases.host_address.is_some() {
            aliases.host_address
        } else if peer.is_loopback() || peer.is_unspecified() || is_guests {
            aliases.ours
        } else {
            Some(peer)
        }
    }

    /// The address that [`Aliases::host_address`] stands for now.
    fn shadowed(&self, family: Family, host: &HostView) -> Option<Addr> {
        let aliases = &self.aliases[family];
        let host_has = |addr: &Addr| host.addresses.iter().any(|own| own.addr() == *addr);
        let same_as_guest = aliases
            .guest
            .filter(|addr| aliases.guest_is_fixed || host_has(addr));
        same_as_guest.or(host.primary[family])
    }
}
