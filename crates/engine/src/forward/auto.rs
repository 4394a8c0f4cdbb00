//! Forwarding the ports that the other side serves.

use std::collections::BTreeSet;
use std::sync::Arc;

use passt_inany::Port;
use passt_rules::{Direction, Forward, PortSet, Protocol};
use tracing::{trace, warn};

use super::{Forwards, ListenerKey, wanted};
use crate::io::Side;
use crate::policy::{Context, is_discovery_port};
use crate::udp::Datagrams;

/// The ports that one direction's destination serves.
#[derive(Debug, Default)]
pub(super) struct Services {
    tcp: BTreeSet<Port>,
    udp: BTreeSet<Port>,
    /// Our own sockets there at the last scan. The next may have been taken before one closed.
    ours: BTreeSet<(Protocol, Port)>,
}

impl Services {
    fn is_empty(&self) -> bool {
        self.tcp.is_empty() && self.udp.is_empty()
    }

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

impl Forwards {
    pub(crate) fn set_listening(
        &mut self,
        direction: Direction,
        tcp: &PortSet,
        udp_ports: &PortSet,
        udp: &mut Datagrams,
        cx: &mut Context<'_>,
    ) {
        let side = Side::opening(direction);
        // Taking our own sockets for services would forward in circles.
        let listeners = self.open.keys().filter(|key| key.side == side.other());
        let listeners = listeners.map(|key| (key.protocol, key.port));
        let ours: BTreeSet<_> = listeners.chain(udp.ports_on(side.other())).collect();
        let services = &mut self.services[side];
        let is_theirs = |protocol, port: &Port| {
            !ours.contains(&(protocol, *port)) && !services.ours.contains(&(protocol, *port))
        };
        let tcp: BTreeSet<_> = tcp
            .iter()
            .filter(|port| is_theirs(Protocol::Tcp, port))
            .collect();
        // A TCP service may open the same UDP port just when it is needed, too late for a scan.
        let udp_ports = udp_ports
            .iter()
            .chain(tcp.iter().copied())
            .filter(|port| is_theirs(Protocol::Udp, port))
            // Our socket in the namespace would be in the way of the guest's own responder.
            .filter(|port| side == Side::Host || !is_discovery_port(*port))
            .collect();
        let before = std::mem::replace(
            services,
            Services {
                tcp,
                udp: udp_ports,
                ours,
            },
        );
        if before.is_empty() && services.is_empty() {
            return;
        }

        let automatic: Vec<_> = self.rules[side]
            .iter()
            .filter(|rule| rule.auto)
            .cloned()
            .collect();
        let wanted = wanted::listeners(side, &automatic, &self.services[side], cx.gate);
        let ports: BTreeSet<_> = wanted.keys().map(|key| key.without_address()).collect();
        self.busy
            .retain(|key| key.side != side || ports.contains(key));
        // Automatic rules never fail: a port that is busy is tried again at the next scan.
        let in_scope = |key: &ListenerKey, rule: &Forward| key.side == side && rule.auto;
        let _ = self.apply(&wanted, in_scope, udp, cx);
    }

    /// Opens what it can of `missing`. The other side decides how many there are, so all
    /// automatic listeners together get at most half of the descriptors.
    pub(super) fn open_automatic(
        &mut self,
        missing: &[(&ListenerKey, &Arc<Forward>)],
        udp: &mut Datagrams,
        cx: &mut Context<'_>,
    ) {
        if missing.is_empty() {
            return;
        }
        let open = self.open.values().filter(|(rule, _)| rule.auto);
        let limit = cx.env.network().descriptor_limit() / 2;
        let mut room = limit.saturating_sub(open.count() as u64);
        for (key, rule) in missing {
            if room == 0 {
                if !std::mem::replace(&mut self.has_warned, true) {
                    warn!(
                        "`auto` forwards no more than {limit} ports, half of the limit on open files"
                    );
                }
            } else if let Err(error) = self.open(key, rule, udp, cx) {
                trace!("cannot listen on port {} for `{rule}`: {error}", key.port);
            } else {
                room -= 1;
                continue;
            }
            self.busy.insert(key.without_address());
        }
    }
}
