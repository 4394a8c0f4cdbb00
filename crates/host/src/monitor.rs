//! Following the host's addresses, routes and neighbours.
//!
//! A notification about an address or a route only marks its table as stale, and the table
//! is then read afresh. Lost notifications therefore lose nothing, and a storm of them costs
//! a few readings a second. Each table is read in slices and at its own pace, so a million
//! routes hold up neither traffic nor the news of an address.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;
use std::{io, mem};

use libc::{
    RTM_DELNEIGH, RTM_DELROUTE, RTM_NEWLINK, RTM_NEWNEIGH, RTM_NEWROUTE, RTMGRP_IPV4_IFADDR,
    RTMGRP_IPV4_ROUTE, RTMGRP_IPV6_IFADDR, RTMGRP_IPV6_ROUTE, RTMGRP_LINK, RTMGRP_NEIGH,
};
use netlink_packet_route::link::LinkHeader;
use nix::errno::Errno;
use nix::sys::socket::{AddressFamily, SockFlag, SockProtocol, SockType, socket};
use passt_inany::{Addr, PerFamily, Prefix};
use passt_linux::Context;
use passt_rules::{HostView, Resolver};
use passt_tap::Mac;
use tracing::debug;

use crate::address::{self, Address};
use crate::dump::Dump;
use crate::error::Error;
use crate::neighbours::{self, Neighbours};
use crate::netlink::Netlink;
use crate::route::{Route, local_range};
use crate::routing::{self, RoutingReader, TemplateRoutes};
use crate::survey::Survey;
use crate::{Interface, Nameserver, Overrides, Plan, ResolvConf};

/// Links are included because their IPv4 routes vanish unannounced when they go down.
const GROUPS: i32 = RTMGRP_LINK
    | RTMGRP_NEIGH
    | RTMGRP_IPV4_IFADDR
    | RTMGRP_IPV4_ROUTE
    | RTMGRP_IPV6_IFADDR
    | RTMGRP_IPV6_ROUTE;

/// Notifications taken in one call, so that a storm does not hold up traffic.
const BATCH: usize = 64;

/// Something about the host that has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Change<'a> {
    /// Its addresses, subnets or template interfaces.
    View(&'a HostView),
    /// The Ethernet address of a neighbour on a template interface; `None` if forgotten.
    Neighbour(Addr, Option<Mac>),
    /// [`Monitor::routed`] may have changed.
    Routes,
}

/// Keeps a [`HostView`] current.
///
/// Call [`update`](Self::update) once after start-up, and then whenever the
/// descriptor is readable (level-triggered) or the deadline has come.
#[derive(Debug)]
pub struct Monitor {
    queries: Netlink,
    notifications: Netlink,
    overrides: PerFamily<Option<Overrides>>,
    nameservers: Vec<Nameserver>,
    view: HostView,
    neighbours: Neighbours,
    survey: Survey,
    address_dump: Dump,
    route_dump: Dump,
    neighbour_dump: Dump,
    /// The tables as far as they have been read.
    next_addresses: Vec<Address>,
    next_routing: RoutingReader,
    has_new_routes: bool,
}

impl Monitor {
    /// Surveys the calling thread's network namespace and plans the guest's network.
    ///
    /// An IP version without `overrides` is off.
    pub fn open(mut overrides: PerFamily<Option<Overrides>>) -> Result<(Self, Plan), Error> {
        drop_ipv6_if_absent(&mut overrides.v6)?;
        let what = "cannot read the host's addresses and routes by netlink";
        let mut monitor = Self::subscribe(overrides).context(what)?;
        let named = [&monitor.overrides.v4, &monitor.overrides.v6]
            .into_iter()
            .flatten();
        for name in named.filter_map(|overrides| overrides.interface.as_ref()) {
            let found = Interface::by_name(&mut monitor.queries, name).context(what)?;
            found.ok_or_else(|| Error::NoSuchInterface(name.clone()))?;
        }
        let plan = monitor.plan().context(what)?;
        Ok((monitor, plan))
    }

    /// Subscribes before anything is read, so that no change falls between the two.
    fn subscribe(overrides: PerFamily<Option<Overrides>>) -> io::Result<Self> {
        Ok(Self {
            queries: Netlink::open(SockProtocol::NetlinkRoute)?,
            notifications: Netlink::subscribe(GROUPS as u32)?,
            overrides,
            nameservers: Vec::new(),
            view: HostView::default(),
            neighbours: Neighbours::default(),
            survey: Survey::default(),
            address_dump: Dump::open(address::REQUESTS)?,
            route_dump: Dump::open(routing::REQUESTS)?,
            neighbour_dump: Dump::open(neighbours::REQUESTS)?,
            next_addresses: Vec::new(),
            next_routing: RoutingReader::default(),
            has_new_routes: false,
        })
    }

    fn plan(&mut self) -> io::Result<Plan> {
        let (survey, queries) = (&mut self.survey, &mut self.queries);
        (self.address_dump)
            .read_whole(&mut |_, entry| Address::collect(entry, &mut survey.addresses))?;
        let mut reader = RoutingReader::default();
        (self.route_dump).read_whole(&mut |kind, entry| reader.take(kind, entry, queries))?;
        survey.routing = reader.finish();
        survey.choose_templates(queries, &self.overrides)?;
        self.view = survey.view();
        self.neighbour_dump.is_stale = true;

        let mut routes = TemplateRoutes::new(survey.templates);
        (self.route_dump).read_whole(&mut |kind, entry| routes.take(kind, entry))?;
        Plan::new(queries, survey.clone(), routes, self.overrides.clone())
    }

    /// The host as last seen.
    pub fn view(&self) -> &HostView {
        &self.view
    }

    /// The destinations of the main table's routes, except for default routes and their pieces.
    ///
    /// It may cover too much, never too little: beyond a thousand ranges neighbours are merged,
    /// and a route through a gateway stays until the table is next read for another reason.
    pub fn routed(&self) -> Vec<Prefix> {
        self.survey.routing.routed.to_vec()
    }

    /// Puts the resolvers of `conf` in the [`view`](Self::view).
    pub fn set_resolvers(&mut self, conf: &ResolvConf) {
        self.nameservers.clone_from(&conf.nameservers);
        self.view.resolvers = self.resolvers();
    }

    /// When [`update`](Self::update) has work even without a notification.
    pub fn next_deadline(&self) -> Option<Instant> {
        let dumps = [&self.address_dump, &self.route_dump, &self.neighbour_dump];
        dumps.into_iter().filter_map(Dump::next_deadline).min()
    }

    /// Reports what has changed, within about a millisecond. What the kernel fails to tell is
    /// asked again later.
    pub fn update(&mut self, now: Instant, report: &mut dyn FnMut(Change<'_>)) {
        let is_drained = self.take_notifications(report);
        let outcomes = [
            self.read_view(now, report),
            self.read_neighbours(now, report),
        ];
        for error in outcomes.into_iter().filter_map(Result::err) {
            debug!("cannot read the host's network configuration: {error}");
        }
        if mem::take(&mut self.has_new_routes) {
            report(Change::Routes);
        }
        // After an overflow, the kernel drops in silence until the queue has been emptied.
        if !is_drained {
            self.mark_all_stale();
        }
    }

    fn mark_all_stale(&mut self) {
        self.address_dump.is_stale = true;
        self.route_dump.is_stale = true;
        self.neighbour_dump.is_stale = true;
    }

    /// Says whether none is left.
    fn take_notifications(&mut self, report: &mut dyn FnMut(Change<'_>)) -> bool {
        for _ in 0..BATCH {
            let taken = self
                .notifications
                .notifications(&mut |kind, payload| match kind {
                    RTM_NEWNEIGH | RTM_DELNEIGH => {
                        let report = &mut |addr, mac| report(Change::Neighbour(addr, mac));
                        self.neighbours.take(kind, payload, report);
                    }
                    // Reading a router's whole table again for each of these would never end.
                    _ if !may_change_the_view(kind, payload, &self.view) => {
                        let added = (kind == RTM_NEWROUTE).then(|| Route::parse(payload));
                        if let Some(route) = added.flatten() {
                            self.survey.routing.add_destination(&route);
                            self.next_routing.add_destination(&route);
                            self.has_new_routes = true;
                        }
                    }
                    RTM_NEWROUTE | RTM_DELROUTE => self.route_dump.is_stale = true,
                    // IPv4 routes vanish unannounced with their address or link.
                    _ => {
                        self.address_dump.is_stale = true;
                        self.route_dump.is_stale = true;
                    }
                });
            match taken {
                Ok(()) => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return true,
                // The queue overflowed, most likely.
                Err(_) => self.mark_all_stale(),
            }
        }
        false
    }

    fn read_view(&mut self, now: Instant, report: &mut dyn FnMut(Change<'_>)) -> io::Result<()> {
        let outcomes = [self.read_addresses(now), self.read_routes(now)];
        if outcomes.iter().any(|outcome| matches!(outcome, Ok(true))) {
            let chosen = self
                .survey
                .choose_templates(&mut self.queries, &self.overrides);
            self.address_dump.is_stale |= chosen.is_err();
            self.publish(report);
        }
        outcomes
            .into_iter()
            .try_for_each(|outcome| outcome.map(drop))
    }

    /// Says whether the survey has a new version of them.
    fn read_addresses(&mut self, now: Instant) -> io::Result<bool> {
        let addresses = &mut self.next_addresses;
        if self.address_dump.is_about_to_begin(now) {
            addresses.clear();
        }
        let is_complete =
            (self.address_dump).advance(now, &mut |_, entry| Address::collect(entry, addresses))?;
        if is_complete {
            self.survey.addresses = mem::take(addresses);
        }
        Ok(is_complete)
    }

    /// Says whether the survey has a new version of them.
    fn read_routes(&mut self, now: Instant) -> io::Result<bool> {
        let (reader, queries) = (&mut self.next_routing, &mut self.queries);
        if self.route_dump.is_about_to_begin(now) {
            *reader = RoutingReader::default();
        }
        let is_complete =
            (self.route_dump).advance(now, &mut |kind, entry| reader.take(kind, entry, queries))?;
        if is_complete {
            self.survey.routing = mem::take(reader).finish();
            self.has_new_routes = true;
        }
        Ok(is_complete)
    }

    fn publish(&mut self, report: &mut dyn FnMut(Change<'_>)) {
        let mut view = self.survey.view();
        view.resolvers = self.resolvers();
        self.neighbour_dump.is_stale |= view.interface_index != self.view.interface_index;
        if view != self.view {
            self.view = view;
            report(Change::View(&self.view));
        }
    }

    fn read_neighbours(
        &mut self,
        now: Instant,
        report: &mut dyn FnMut(Change<'_>),
    ) -> io::Result<()> {
        let neighbours = &mut self.neighbours;
        let report = &mut |addr, mac| report(Change::Neighbour(addr, mac));
        if self.neighbour_dump.is_about_to_begin(now) {
            neighbours.begin_reading(self.view.interface_index);
        }
        if (self.neighbour_dump)
            .advance(now, &mut |kind, entry| neighbours.take(kind, entry, report))?
        {
            neighbours.end_reading(report);
        }
        Ok(())
    }

    /// The name servers with their scopes looked up, as interfaces come and go.
    fn resolvers(&mut self) -> Vec<Resolver> {
        let mut index_of = |scope: &String| match Interface::by_name(&mut self.queries, scope) {
            Ok(Some(interface)) => Some(interface.index),
            _ => scope.parse().ok(),
        };
        let resolver = |server: &Nameserver| {
            Resolver::new(
                server.addr,
                server.scope.as_ref().and_then(&mut index_of).unwrap_or(0),
            )
        };
        self.nameservers.iter().map(resolver).collect()
    }
}

impl AsFd for Monitor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.notifications.as_fd()
    }
}

/// Sorts out the chatter of routing daemons and of wireless drivers.
fn may_change_the_view(kind: u16, payload: &[u8], view: &HostView) -> bool {
    match kind {
        RTM_NEWROUTE | RTM_DELROUTE if local_range(payload).is_some() => true,
        RTM_NEWROUTE | RTM_DELROUTE => Route::parse(payload)
            .is_some_and(|route| route.shapes_the_host() || view.primary[route.family()].is_none()),
        RTM_NEWLINK => LinkHeader::parse(payload).is_ok_and(|link| !link.change_mask.is_empty()),
        _ => true,
    }
}

fn drop_ipv6_if_absent(overrides: &mut Option<Overrides>) -> Result<(), Error> {
    let probe = || {
        socket(
            AddressFamily::Inet6,
            SockType::Datagram,
            SockFlag::SOCK_CLOEXEC,
            None,
        )
    };
    let absent = overrides.take_if(|_| matches!(probe(), Err(Errno::EAFNOSUPPORT)));
    let given =
        absent.and_then(|overrides| overrides.address.map(Prefix::addr).or(overrides.gateway));
    given.map_or(Ok(()), |addr| Err(Error::NoIpv6(addr)))
}
