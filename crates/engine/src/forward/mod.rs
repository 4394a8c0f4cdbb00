//! Keeping listeners open for the forwarding rules.

mod accept;
mod auto;
mod error;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;

use nix::sys::resource::{Resource, getrlimit};
use passt_inany::{Addr, Endpoint, Family, Port};
use passt_linux::Socket;
use passt_rules::{Direction, Forward, Protocol};

use self::auto::Services;
pub use self::error::ForwardError;
use crate::ports::{OpenPort, PortId, Role};
use crate::sockets::{BEYOND_LISTENERS, Side, stop_pacing_if_local};
use crate::state::State;

/// Where a listener is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Spot {
    side: Side,
    protocol: Protocol,
    port: Port,
    addr: Option<Addr>,
}

impl Spot {
    /// The port, whatever the address.
    fn number(self) -> Self {
        Self { addr: None, ..self }
    }
}

/// The listeners that there should be.
type Listeners = BTreeMap<Spot, Arc<Forward>>;

#[derive(Debug, Default)]
pub(crate) struct Forwarding {
    /// By [`Direction`].
    rules: [Vec<Forward>; 2],
    services: [Services; 2],
    listeners: BTreeMap<Spot, PortId>,
    spare: Option<Socket>,
    pub(crate) stalled: accept::Stalled,
    /// Where an automatic rule has failed to listen.
    busy: BTreeSet<Spot>,
}

impl Forwarding {
    pub(crate) fn rules(&self, direction: Direction) -> &[Forward] {
        &self.rules[direction as usize]
    }

    /// The listeners on `port`, whatever their address.
    pub(crate) fn listeners_on(
        &self,
        side: Side,
        protocol: Protocol,
        port: Port,
    ) -> impl Iterator<Item = PortId> {
        let first = Spot {
            side,
            protocol,
            port,
            addr: None,
        };
        let on_port = self
            .listeners
            .range(first..)
            .take_while(move |(spot, _)| spot.number() == first);
        on_port.map(|(_, id)| *id)
    }

    fn plan<'a>(
        &self,
        direction: Direction,
        rules: impl Iterator<Item = &'a Forward>,
        plan: &mut Listeners,
    ) {
        for rule in rules.cloned().map(Arc::new) {
            let mut add = |port| {
                let spot = Spot {
                    side: Side::origin(direction),
                    protocol: rule.protocol,
                    port,
                    addr: rule.listen,
                };
                plan.insert(spot, rule.clone());
            };
            if rule.auto {
                let served = self.services[direction as usize].of(rule.protocol);
                served
                    .filter(|port| rule.contains(*port))
                    .for_each(&mut add);
            } else {
                rule.ports().for_each(&mut add);
            }
        }
    }
}

impl State {
    pub(crate) fn set_forwards(
        &mut self,
        inbound: &[Forward],
        outbound: &[Forward],
    ) -> Result<(), ForwardError> {
        let mut plan = Listeners::new();
        self.forwarding
            .plan(Direction::Inbound, inbound.iter(), &mut plan);
        self.forwarding
            .plan(Direction::Outbound, outbound.iter(), &mut plan);
        let needed = plan.len() as u64 + BEYOND_LISTENERS;
        if let Ok((limit, _)) = getrlimit(Resource::RLIMIT_NOFILE)
            && !plan.is_empty()
            && limit < needed
        {
            return Err(ForwardError::Descriptors { needed, limit });
        }
        self.forwarding.busy.clear();
        self.apply(&plan, |_, _| true)?;
        self.forwarding.rules = [inbound.to_vec(), outbound.to_vec()];
        Ok(())
    }

    /// Makes the listeners that are `in_scope` those of `plan`, or on error leaves them as they were.
    fn apply(
        &mut self,
        plan: &Listeners,
        in_scope: impl Fn(&Spot, &Forward) -> bool,
    ) -> Result<(), ForwardError> {
        let mut obsolete = Listeners::new();
        for (spot, id) in &self.forwarding.listeners {
            if let Some(OpenPort {
                role: Role::Listener(rule),
                ..
            }) = self.ports.get(*id)
                && in_scope(spot, rule)
                && plan
                    .get(spot)
                    .is_none_or(|wanted| wanted.interface != rule.interface)
            {
                obsolete.insert(*spot, rule.clone());
            }
        }
        let is_missing = |spot: &Spot| {
            !self.forwarding.listeners.contains_key(spot) || obsolete.contains_key(spot)
        };
        let missing: Vec<_> = plan.iter().filter(|(spot, _)| is_missing(spot)).collect();

        // Old listeners stay until the new ones are there, unless they are in the way.
        let wanted: BTreeSet<_> = missing.iter().map(|(spot, _)| spot.number()).collect();
        let (in_the_way, others): (Listeners, Listeners) = obsolete
            .into_iter()
            .partition(|(spot, _)| wanted.contains(&spot.number()));
        self.close_listeners(in_the_way.keys());
        // A port that stayed busy without our flows is not worth them again.
        let is_promising = |spot: &&Spot| !self.forwarding.busy.contains(spot);
        self.vacate(&wanted.iter().filter(is_promising).copied().collect());
        if let Err(error) = self.open_listeners(plan, &missing) {
            self.close_listeners(missing.iter().map(|(spot, _)| *spot));
            for (spot, rule) in &in_the_way {
                if let Err(error) = self.open_listener(spot, rule) {
                    tracing::warn!("lost port {} of `{rule}`: {error}", spot.port);
                }
            }
            return Err(error);
        }
        self.close_listeners(others.keys());
        for (spot, rule) in plan {
            if let Some(port) = self
                .forwarding
                .listeners
                .get(spot)
                .and_then(|id| self.ports.get_mut(*id))
            {
                port.role = Role::Listener(rule.clone());
            }
        }
        Ok(())
    }

    /// Takes UDP ports back from outbound flows, which go on through the listener.
    fn vacate(&mut self, wanted: &BTreeSet<Spot>) {
        let is_wanted = |port: &OpenPort| {
            let spot = Spot {
                side: port.side,
                protocol: port.protocol,
                port: port.local.port,
                addr: None,
            };
            matches!(port.role, Role::Shared(_)) && wanted.contains(&spot)
        };
        if !wanted.is_empty() {
            let taken = self
                .ports
                .iter()
                .filter(|(_, port)| is_wanted(port))
                .map(|(id, _)| id)
                .collect();
            self.remove_flows_through(&taken);
        }
    }

    fn open_listeners(
        &mut self,
        plan: &Listeners,
        missing: &[(&Spot, &Arc<Forward>)],
    ) -> Result<(), ForwardError> {
        // For each best-effort rule: how many ports failed, and the first failure.
        let mut skipped: Vec<(&Arc<Forward>, usize, ForwardError)> = Vec::new();
        for &(spot, rule) in missing {
            let Err(cause) = self.open_listener(spot, rule) else {
                continue;
            };
            let is_exhausted = matches!(
                cause.raw_os_error(),
                Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM)
            );
            let error = ForwardError::Bind {
                rule: Box::new((**rule).clone()),
                port: spot.port,
                cause,
            };
            match skipped
                .iter_mut()
                .find(|(other, ..)| Arc::ptr_eq(other, rule))
            {
                _ if rule.auto => {
                    self.forwarding.busy.insert(spot.number());
                    tracing::trace!("{error}");
                }
                _ if !rule.best_effort || is_exhausted => return Err(error),
                Some((_, count, _)) => *count += 1,
                None => skipped.push((rule, 1, error)),
            }
        }
        for (rule, count, error) in skipped {
            if count
                == plan
                    .values()
                    .filter(|other| Arc::ptr_eq(other, rule))
                    .count()
            {
                return Err(error);
            }
            tracing::warn!("left out {count} of the ports; the first: {error}");
        }
        Ok(())
    }

    fn open_listener(&mut self, spot: &Spot, rule: &Arc<Forward>) -> io::Result<()> {
        let is_on = |family| self.config.guest.families[family].is_some();
        let is_dual_stack = spot.addr.is_none() && is_on(Family::V4);
        let any = Addr::unspecified(if is_on(Family::V6) {
            Family::V6
        } else {
            Family::V4
        });
        let local = Endpoint::new(spot.addr.unwrap_or(any), spot.port);

        let socket = self
            .sockets
            .open(spot.side, local.addr.family(), spot.protocol)?;
        if rule.auto {
            // How many of these there are is up to the other side.
            self.sockets.listener_headroom.check(&socket)?;
        }
        if socket.family() == Family::V6 {
            socket.set_option(libc::SOL_IPV6, libc::IPV6_V6ONLY, (!is_dual_stack).into())?;
        }
        if let Some(name) = &rule.interface {
            socket.bind_to_device(name)?;
        }
        if self.config.freebind {
            socket.enable(libc::SOL_IP, libc::IP_FREEBIND)?;
        }
        match (spot.protocol, socket.family()) {
            (Protocol::Tcp, _) => socket.enable(libc::SOL_SOCKET, libc::SO_REUSEADDR)?,
            // Replies must come from the address that was asked.
            (_, Family::V4) => socket.enable(libc::SOL_IP, libc::IP_PKTINFO)?,
            (_, Family::V6) => socket.enable(libc::SOL_IPV6, libc::IPV6_RECVPKTINFO)?,
        }
        let scope = if rule.interface.is_some() {
            0
        } else {
            self.host.interface_index.v6
        };
        socket.bind(local, scope)?;
        if spot.protocol == Protocol::Tcp {
            stop_pacing_if_local(&socket, spot.side, local.addr);
            socket.listen()?;
            self.forwarding.spare = self
                .forwarding
                .spare
                .take()
                .or_else(accept::spare_descriptor);
        }
        let id = self.ports.add(
            socket,
            spot.side,
            spot.protocol,
            local,
            Role::Listener(rule.clone()),
        )?;
        self.forwarding.listeners.insert(*spot, id);
        Ok(())
    }

    fn close_listeners<'a>(&mut self, spots: impl Iterator<Item = &'a Spot>) {
        let ids: BTreeSet<_> = spots
            .filter_map(|spot| self.forwarding.listeners.remove(spot))
            .collect();
        self.remove_flows_through(&ids);
        ids.into_iter().for_each(|id| self.ports.close(id));
    }
}
