//! The sockets of forwarded UDP ports, which `forward` makes and which flows then share.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;

use passt_inany::{Endpoint, Port};
use passt_rules::{Forward, Protocol};

use super::Datagrams;
use super::sockets::{Role, SharedSocket};
use crate::io::{Env, Side, Socket, SocketId};
use crate::policy::{Context, is_discovery_port};

impl Datagrams {
    /// Has datagrams to `socket`, which is bound to `local`, open flows by `rule`.
    pub(crate) fn add_listener(
        &mut self,
        socket: Box<dyn Socket>,
        side: Side,
        local: Endpoint,
        rule: Arc<Forward>,
        env: &mut Env,
    ) -> io::Result<SocketId> {
        let new = SharedSocket::new(
            socket,
            side,
            Protocol::Udp,
            local,
            Role::Listener(rule),
            env.now(),
        );
        let id = self.sockets.add(new, env)?;
        self.groups.invalidate(env.now());
        Ok(id)
    }

    /// The listener stays, under a rule for the same address and interface.
    pub(crate) fn set_listener_rule(&mut self, id: SocketId, rule: Arc<Forward>) {
        if let Some(listener) = self.sockets.get_mut(id) {
            listener.set_rule(rule);
        }
    }

    /// Closes listeners, and ends their flows.
    pub(crate) fn close_listeners(&mut self, ids: &BTreeSet<SocketId>, cx: &mut Context<'_>) {
        if !ids.is_empty() {
            self.close_sockets(ids, cx);
            self.groups.invalidate(cx.env.now());
        }
    }

    /// Takes the ports that listeners need back from the guest's flows, which go on through those.
    pub(crate) fn free_ports(
        &mut self,
        is_needed: impl Fn(Side, Port) -> bool,
        cx: &mut Context<'_>,
    ) {
        let is_in_the_way = |shared: &SharedSocket| {
            matches!(shared.role(), Role::Client(_))
                && is_needed(shared.side(), shared.local().port)
        };
        self.close_sockets(&self.sockets.ids_where(is_in_the_way), cx);
    }

    /// Closes the flows' sockets that the guest may no longer have beside the host's own.
    pub(crate) fn stop_sharing(&mut self, cx: &mut Context<'_>) {
        let must_go = |shared: &SharedSocket| {
            let port = shared.local().port;
            shared.is_host_udp()
                && shared.rule().is_none()
                && is_discovery_port(port)
                && !cx.gate.may_share(port)
        };
        self.close_sockets(&self.sockets.ids_where(must_go), cx);
    }

    /// The ports of all our sockets on `side`.
    pub(crate) fn ports_on(&self, side: Side) -> impl Iterator<Item = (Protocol, Port)> {
        let there = self
            .sockets
            .iter()
            .filter(move |(_, shared)| shared.side() == side);
        there.map(|(_, shared)| (shared.protocol(), shared.local().port))
    }
}
