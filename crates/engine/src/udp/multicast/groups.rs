//! The guest's multicast groups, which the host joins for its forwarded UDP ports.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use passt_autoconf::Querier;
use passt_inany::{Addr, Endpoint, Family, Port};
use passt_rules::HostView;
use passt_wire::Packet;

use super::joins::{Join, Joins};
use crate::io::{Counter, Env};
use crate::policy::{Context, Gatekeeper, is_discovery_port};
use crate::udp::sockets::{SharedSocket, Sockets};

/// The most ports of a [`Scope`], besides the discovery ports, that the rules are asked about.
const MAX_JUDGED_PORTS: usize = 64;

/// Where some listeners would hear a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Scope {
    /// The group that they are bound to, or the unspecified address of an IP version.
    addr: Addr,
    interface: u32,
}

impl Scope {
    fn of(listener: &SharedSocket, family: Family, host: &HostView) -> Option<Self> {
        let rule = listener.rule()?;
        let addr = rule.listen.unwrap_or(Addr::unspecified(family));
        if addr.family() != family || !(addr.is_unspecified() || addr.is_multicast()) {
            return None;
        }
        let interface = match rule.interface {
            Some(_) => listener.bound_interface().ok()?,
            None => host.interface_index[family],
        };
        Some(Self { addr, interface })
    }

    fn covers(&self, group: Addr) -> bool {
        [group, Addr::unspecified(group.family())].contains(&self.addr)
    }
}

#[derive(Debug)]
pub(crate) struct Groups {
    querier: Querier,
    /// Where there are listeners, and on which ports.
    scopes: BTreeMap<Scope, Vec<Port>>,
    joins: Joins,
    /// When the scopes went out of date.
    stale_since: Option<Instant>,
    /// This guest has been asked for the groups that it joined before we listened.
    has_queried: bool,
}

impl Groups {
    pub(crate) fn new(config: &passt_autoconf::Config) -> Self {
        Self {
            querier: Querier::new(config),
            scopes: BTreeMap::new(),
            joins: Joins::default(),
            stale_since: None,
            has_queried: false,
        }
    }

    /// Takes in an IGMP or MLD packet.
    #[cold]
    pub(crate) fn on_message(&mut self, packet: &Packet<'_>, env: &mut Env) {
        let (mut buffer, now) = (vec![0; packet.payload.len()], env.now());
        let message = packet.payload.head(&mut buffer);
        let send = &mut |frame: &[u8]| env.outbox().push(frame);
        let family = packet.from.family();
        if let Err(error) = self.querier.on_message(family, message, now, send) {
            env.note(Counter::GroupsRefused, format_args!("{error}"));
        }
    }

    /// Whether the guest is to get what `source` sends to `group`.
    pub(crate) fn wants(&self, group: Addr, source: Addr) -> bool {
        // Hosts need not report these, so a switch floods them too (RFC 4541, section 2.1.2).
        let is_flooded = group
            .to_v4()
            .is_some_and(|group| group.octets()[..3] == [224, 0, 0]);
        is_flooded || self.querier.wants(group, source)
    }

    /// The listeners, the rules or the host have changed.
    pub(crate) fn invalidate(&mut self, now: Instant) {
        self.stale_since = Some(now);
    }

    pub(crate) fn on_link_up(&mut self, now: Instant) {
        self.has_queried = false;
        self.invalidate(now);
    }

    pub(crate) fn on_link_gone(&mut self, now: Instant) {
        self.querier.clear();
        self.invalidate(now);
    }

    pub(crate) fn next_deadline(&self) -> Option<Instant> {
        self.stale_since.or(self.querier.next_deadline())
    }

    /// Does what is due, and what follows from the latest reports and changes.
    #[inline]
    pub(crate) fn run(&mut self, sockets: &Sockets, cx: &mut Context<'_>) {
        let now = cx.env.now();
        if self.querier.next_deadline().is_some_and(|due| due <= now) {
            self.querier
                .on_timer(now, &mut |frame| cx.env.outbox().push(frame));
        }
        let is_stale = self.stale_since.take().is_some();
        if is_stale {
            self.find_scopes(sockets, cx);
        }
        if self.querier.take_change() || is_stale {
            let wanted = self.wanted_joins(cx.gate);
            self.joins.set(&wanted, cx.env);
        }
    }

    #[cold]
    fn find_scopes(&mut self, sockets: &Sockets, cx: &mut Context<'_>) {
        self.scopes.clear();
        let host = cx.gate.topology().host();
        for listener in sockets
            .listeners()
            .filter(|listener| listener.is_host_udp())
        {
            let port = listener.local().port;
            for scope in Family::ALL
                .into_iter()
                .filter_map(|family| Scope::of(listener, family, host))
            {
                let ports = self.scopes.entry(scope).or_default();
                if ports.len() < MAX_JUDGED_PORTS || is_discovery_port(port) {
                    ports.push(port);
                }
            }
        }
        if cx.link.exists() && !self.scopes.is_empty() && !self.has_queried {
            self.has_queried = true;
            self.querier.query(&mut |frame| cx.env.outbox().push(frame));
        }
    }

    #[cold]
    fn wanted_joins(&self, gate: &Gatekeeper) -> BTreeSet<Join> {
        let mut wanted = BTreeSet::new();
        for member in self.querier.memberships() {
            let is_allowed = |port: &Port| gate.allows_udp(Endpoint::new(member.group, *port));
            for (scope, ports) in &self.scopes {
                if scope.covers(member.group) && ports.iter().any(is_allowed) {
                    let interface = scope.interface;
                    wanted.insert(Join { member, interface });
                }
            }
        }
        wanted
    }
}
