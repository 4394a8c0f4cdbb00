//! Forwarding the ports that the other side serves.

use std::collections::BTreeSet;

use passt_inany::Port;
use passt_rules::{Direction, PortSet, Protocol};

use super::Listeners;
use crate::sockets::Side;
use crate::state::State;

/// The ports that one direction's destination serves.
#[derive(Debug, Default)]
pub(super) struct Services {
    tcp: BTreeSet<Port>,
    udp: BTreeSet<Port>,
    /// Our own sockets there at the last scan. The next may have been taken before one closed.
    ours: BTreeSet<(Protocol, Port)>,
}

impl Services {
    pub(super) fn of(&self, protocol: Protocol) -> impl Iterator<Item = Port> {
        if protocol == Protocol::Tcp {
            &self.tcp
        } else {
            &self.udp
        }
        .iter()
        .copied()
    }
}

impl State {
    pub(crate) fn set_listening(&mut self, direction: Direction, tcp: &PortSet, udp: &PortSet) {
        let origin = Side::origin(direction);
        // Taking our own sockets for services would forward in circles.
        let there = self
            .ports
            .iter()
            .filter(|(_, port)| port.side == origin.other());
        let ours: BTreeSet<_> = there
            .map(|(_, port)| (port.protocol, port.local.port))
            .collect();
        let services = &mut self.forwarding.services[direction as usize];
        let is_theirs = |protocol, port: &Port| {
            !ours.contains(&(protocol, *port)) && !services.ours.contains(&(protocol, *port))
        };
        let tcp: BTreeSet<_> = tcp
            .iter()
            .filter(|port| is_theirs(Protocol::Tcp, port))
            .collect();
        // A TCP service may open the same UDP port just when it is needed, too late for a scan.
        let udp = udp
            .iter()
            .chain(tcp.iter().copied())
            .filter(|port| is_theirs(Protocol::Udp, port))
            .collect();
        *services = Services { tcp, udp, ours };

        let mut plan = Listeners::new();
        let rules = self
            .forwarding
            .rules(direction)
            .iter()
            .filter(|rule| rule.auto);
        self.forwarding.plan(direction, rules, &mut plan);
        let planned: BTreeSet<_> = plan.keys().map(|spot| spot.number()).collect();
        let busy = &mut self.forwarding.busy;
        busy.retain(|spot| spot.side != origin || planned.contains(spot));
        // Automatic rules never fail: a port that is busy is tried again at the next scan.
        let _ = self.apply(&plan, |spot, rule| spot.side == origin && rule.auto);
    }
}
