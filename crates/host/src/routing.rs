//! What the host's routing table means for a guest, in bounded memory however large it is.

use std::collections::BTreeMap;

use libc::{RTM_GETROUTE, RTM_NEWROUTE};
use passt_inany::{Family, PerFamily};

use crate::dump::Request;
use crate::interface::Interface;
use crate::netlink::Netlink;
use crate::next_hop::{self, NextHopObjects};
use crate::ranges::Ranges;
use crate::route::{self, Route, local_range};

/// Next-hop objects come first, since routes may name nothing else.
pub(crate) const REQUESTS: &[Request] = &[next_hop::REQUEST, (RTM_GETROUTE, route::HEADER_LEN)];

/// A wider route is a piece of a default route, as VPNs make them, not a subnet.
pub(crate) const WIDEST_SUBNET: u8 = 8;
/// Further interfaces become the template only by a default route.
const MAX_INTERFACES: usize = 4096;
/// The most routes that a container gets copies of, for each IP version.
const MAX_COPIED: usize = 16384;
/// The room beyond those limits for default routes.
const MAX_DEFAULTS: usize = 1024;

/// How good a route makes its interface as the template. The least is the best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    is_specific: bool,
    metric: u32,
    /// The place in the kernel's order.
    position: usize,
}

/// All that is kept of the routing table.
#[derive(Clone, Debug, Default)]
pub(crate) struct Routing {
    /// For each interface, its best route beyond the link.
    ranks: PerFamily<BTreeMap<u32, Rank>>,
    /// What is routed straight onto an Ethernet.
    pub(crate) on_link: Ranges,
    /// What the host delivers to itself.
    pub(crate) local: Ranges,
    /// The destinations of all routes but the default ones.
    pub(crate) routed: Ranges,
}

impl Routing {
    /// Adds the destination of `route`, unless that is a default route or a piece of one.
    pub(crate) fn add_destination(&mut self, route: &Route) {
        if route.destination.prefix_len() >= WIDEST_SUBNET {
            self.routed.insert(route.destination);
        }
    }

    /// The interface with the best route, of those that `will_do`.
    pub(crate) fn best_interface(
        &self,
        family: Family,
        will_do: impl Fn(u32) -> bool,
    ) -> Option<u32> {
        let candidates = self.ranks[family]
            .iter()
            .filter(|(index, _)| will_do(**index));
        candidates
            .min_by_key(|(_, rank)| **rank)
            .map(|(index, _)| *index)
    }
}

/// Makes a [`Routing`] from the answers to [`REQUESTS`].
#[derive(Debug, Default)]
pub(crate) struct RoutingReader {
    routing: Routing,
    objects: NextHopObjects,
    is_ethernet: BTreeMap<u32, bool>,
    position: usize,
}

impl RoutingReader {
    /// `queries` is for looking interfaces up.
    pub(crate) fn take(&mut self, kind: u16, payload: &[u8], queries: &mut Netlink) {
        if kind != RTM_NEWROUTE {
            return self.objects.take(payload);
        }
        if let Some(range) = local_range(payload) {
            return self.routing.local.insert(range);
        }
        let Some(route) = self.objects.parse_route(payload) else {
            return;
        };
        self.routing.add_destination(&route);
        let destination = route.destination;
        if destination.addr().is_link_local() || destination.addr().is_multicast() {
            return;
        }
        for hop in &route.hops {
            self.rank(&route, hop.interface);
            let is_subnet = hop.is_direct && destination.prefix_len() >= WIDEST_SUBNET;
            // On a tunnel, a route without a gateway may lead anywhere.
            if is_subnet && self.is_ethernet(hop.interface, queries) {
                self.routing.on_link.insert(destination);
            }
        }
    }

    /// Takes note of a route that was added while the table is read.
    pub(crate) fn add_destination(&mut self, route: &Route) {
        self.routing.add_destination(route);
    }

    pub(crate) fn finish(self) -> Routing {
        self.routing
    }

    fn rank(&mut self, route: &Route, interface: u32) {
        self.position += 1;
        let rank = Rank {
            is_specific: !route.is_default(),
            metric: route.metric,
            position: self.position,
        };
        let ranks = &mut self.routing.ranks[route.family()];
        if let Some(best) = ranks.get_mut(&interface) {
            *best = rank.min(*best);
        } else if has_room(ranks.len(), MAX_INTERFACES, route) {
            ranks.insert(interface, rank);
        }
    }

    /// In doubt it is one, so that `lan` covers too much rather than too little.
    fn is_ethernet(&mut self, index: u32, queries: &mut Netlink) -> bool {
        if self.is_ethernet.len() >= MAX_INTERFACES && !self.is_ethernet.contains_key(&index) {
            return true;
        }
        *self.is_ethernet.entry(index).or_insert_with(|| {
            let found = Interface::by_index(queries, index);
            found.map_or(true, |found| found.is_some_and(|found| found.mac.is_some()))
        })
    }
}

fn has_room(len: usize, limit: usize, route: &Route) -> bool {
    len < limit || (route.is_default() && len < limit + MAX_DEFAULTS)
}

/// The routes over the template interfaces, as the kernel sent them: parsed, they take
/// several times the memory.
#[derive(Clone, Debug, Default)]
pub(crate) struct TemplateRoutes {
    templates: PerFamily<Option<u32>>,
    objects: NextHopObjects,
    messages: PerFamily<Vec<Box<[u8]>>>,
}

impl TemplateRoutes {
    pub(crate) fn new(templates: PerFamily<Option<u32>>) -> Self {
        Self {
            templates,
            ..Self::default()
        }
    }

    /// Takes an answer to [`REQUESTS`].
    pub(crate) fn take(&mut self, kind: u16, payload: &[u8]) {
        if kind != RTM_NEWROUTE {
            return self.objects.take(payload);
        }
        if let Some(route) = self.parse(payload) {
            let messages = &mut self.messages[route.family()];
            if has_room(messages.len(), MAX_COPIED, &route) {
                messages.push(payload.into());
            }
        }
    }

    /// In the kernel's order, each with only its hops over the template.
    pub(crate) fn iter(&self, family: Family) -> impl Iterator<Item = Route> {
        self.messages[family]
            .iter()
            .filter_map(|payload| self.parse(payload))
    }

    fn parse(&self, payload: &[u8]) -> Option<Route> {
        let mut route = self.objects.parse_route(payload)?;
        let template = self.templates[route.family()]?;
        route.hops.retain(|hop| hop.interface == template);
        (!route.hops.is_empty()).then_some(route)
    }
}
