//! From the address that a client asked for to the one that it means.

use std::net::Ipv4Addr;

use passt_inany::{Addr, Endpoint, Port};
use passt_rules::{Destination, Protocol};

use super::{Arrival, IsTaken, Origin, Route, Target, Topology};
use crate::io::{LinkKey, Side};
use crate::link::{GuestLink, Presence, is_link_local_v6};

/// How many source ports are tried for a forwarded flow whose own is in use on the link.
const PORT_TRIES: u16 = 64;
/// The ports of DHCP and DHCPv6, servers' and clients'.
const DHCP_PORTS: [Port; 4] = [Port(67), Port(68), Port(546), Port(547)];

/// `None` if there is no way there at present.
pub(super) fn translate(
    origin: &Origin,
    topology: &Topology,
    link: &GuestLink,
    is_taken: IsTaken<'_>,
) -> Option<Route> {
    match origin {
        Origin::Link(key) => from_link(key, topology),
        Origin::Listener(arrival) => from_listener(arrival, topology, link, is_taken),
    }
}

fn from_link(key: &LinkKey, topology: &Topology) -> Option<Route> {
    if key.protocol == Protocol::Udp && topology.is_multipoint(key.peer.addr) {
        return to_many(key.peer, topology);
    }
    match topology.destination(key) {
        Destination::Addr(addr) | Destination::PinnedResolver(addr) => Some(Route::Direct(
            topology.target(Side::Host, Endpoint::new(addr, key.peer.port)),
        )),
        Destination::Resolvers => Some(Route::Resolvers(key.peer.port)),
        _ => None,
    }
}

/// The route for datagrams to a group or a broadcast address.
fn to_many(mut to: Endpoint, topology: &Topology) -> Option<Route> {
    if !to.addr.is_multicast() && !topology.host().is_broadcast(to.addr) {
        // The host does not have the guest's subnet.
        to.addr = Ipv4Addr::BROADCAST.into();
    }
    // The guest must neither take a lease on the LAN nor hand any out.
    (!DHCP_PORTS.contains(&to.port)).then(|| Route::Direct(topology.target(Side::Host, to)))
}

fn from_listener(
    arrival: &Arrival,
    topology: &Topology,
    link: &GuestLink,
    is_taken: IsTaken<'_>,
) -> Option<Route> {
    let is_local = arrival.client.addr.is_loopback();
    let can_bypass =
        topology.settings().splice && topology.reaches_guest() && arrival.target.is_none();
    match arrival.side {
        Side::Guest => loopback_target(arrival)
            .filter(|_| is_local)
            .map(Route::Direct),
        Side::Host if is_local && can_bypass => {
            bypass_target(arrival, topology, link).map(Route::Direct)
        }
        Side::Host => link_key(arrival, topology, link, is_taken).map(Route::Link),
    }
}

/// The route for a flow that goes to `to`, whatever it asked for.
pub(super) fn redirect(
    origin: &Origin,
    to: Endpoint,
    topology: &Topology,
    link: &GuestLink,
    is_taken: IsTaken<'_>,
) -> Option<Route> {
    let Origin::Listener(
        arrival @ Arrival {
            side: Side::Host, ..
        },
    ) = origin
    else {
        return Some(Route::Direct(topology.target(Side::Host, to)));
    };
    if to.addr.is_loopback() || !link.exists() {
        return topology
            .reaches_guest()
            .then(|| Route::Direct(topology.target(Side::Guest, to)));
    }
    link_key(&arrival.redirected(to), topology, link, is_taken).map(Route::Link)
}

fn bypass_target(arrival: &Arrival, topology: &Topology, link: &GuestLink) -> Option<Target> {
    if topology.settings().host_lo_to_ns_lo
        && let Some(target) = loopback_target(arrival)
    {
        return Some(Target {
            from: None,
            ..target
        });
    }
    let addr = link.address_for(Addr::loopback(arrival.family))?;
    let mut target = topology.target(Side::Guest, Endpoint::new(addr, arrival.port));
    if !is_link_local_v6(addr) {
        target.scope = 0;
    }
    Some(target)
}

fn link_key(
    arrival: &Arrival,
    topology: &Topology,
    link: &GuestLink,
    is_taken: IsTaken<'_>,
) -> Option<LinkKey> {
    let (guest, source) = topology.link_ends(arrival, link)?;
    if Origin::Listener(*arrival).optional_family().is_some()
        && link.presence(guest.addr) == Presence::Absent
    {
        return None;
    }
    // Translation can make two clients look alike.
    let ports = (0..PORT_TRIES).map(|step| Port(arrival.client.port.0.wrapping_add(step)));
    let mut keys =
        ports.map(|port| LinkKey::new(arrival.protocol, guest, Endpoint::new(source, port)));
    keys.find(|key| key.peer.port != Port::ANY && !is_taken(key))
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
