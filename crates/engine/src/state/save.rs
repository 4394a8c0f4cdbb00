//! The source's part: flows are frozen and taken out of the table.

use std::collections::BTreeSet;
use std::io;

use passt_inany::{Endpoint, Family};
use passt_rules::{Direction, Protocol};

use super::{
    FlowRecord, GuestRecord, HostRecord, Migration, Owners, SocketState, SuspendedFlow, TcpRepair,
    format, kernel, switch,
};
use crate::io::{Env, Network, Side, Socket};
use crate::tcp::Streams;

impl Migration {
    pub(crate) fn save(
        &mut self,
        owners: &mut Owners<'_>,
        repair: &mut dyn TcpRepair,
        linger: bool,
    ) -> Vec<u8> {
        self.is_source = true;
        let inbound = owners.forwards.rules(Direction::Inbound).to_vec();
        if !inbound.is_empty() {
            owners.set_inbound(&[]);
            self.forwards = inbound;
        }
        let left_behind = self.suspend_flows(owners, repair);
        if !linger {
            let scope = owners.scope();
            self.close_sockets(owners.cx.env.network(), scope);
        }
        let link = &owners.cx.link;
        let record = GuestRecord {
            mac: owners.cx.env.guest_mac(),
            addresses: [
                link.guest_address(Family::V4),
                link.guest_address(Family::V6),
                link.guest_link_local(),
            ],
        };
        let flows = self.flows.iter().map(|flow| &flow.record);
        format::encode(&record, flows.chain(&left_behind))
    }

    /// Suspends the established connections, and returns those that cannot be frozen.
    fn suspend_flows(
        &mut self,
        owners: &mut Owners<'_>,
        repair: &mut dyn TcpRepair,
    ) -> Vec<FlowRecord> {
        let Owners { streams, cx, .. } = owners;
        let snapshots = streams.snapshots(cx.env);
        let socket_of = |id| {
            streams
                .socket(id)
                .filter(|socket| socket.kernel().is_some())
        };
        let is_frozen = switch(
            repair,
            true,
            snapshots.iter().filter_map(|(id, ..)| socket_of(*id)),
        );
        let mut left_behind = Vec::new();
        for (id, origin, key, snapshot) in snapshots {
            let mut record = FlowRecord {
                direction: origin.direction(),
                guest: key.guest,
                far: key.peer,
                snapshot,
                host: None,
            };
            let can_leave = is_frozen
                && streams
                    .socket(id)
                    .is_some_and(|socket| socket.kernel().is_some());
            let Some((allowed, socket, peer)) =
                can_leave.then(|| streams.suspend(id, cx)).flatten()
            else {
                left_behind.push(record);
                continue;
            };
            let warn =
                |error: &io::Error| tracing::warn!("cannot save the connection to {peer}: {error}");
            record.host = dump(&*socket, peer).inspect_err(warn).ok();
            let socket_state = match record.host {
                Some(_) => SocketState::Original(socket),
                None => SocketState::Closed,
            };
            self.flows.push(SuspendedFlow {
                record,
                socket_state,
                allowed: Some(allowed),
            });
        }
        left_behind
    }

    /// Frees the connections' addresses for a target on this host.
    fn close_sockets(&mut self, network: &mut dyn Network, scope: u32) {
        let hosts = self
            .flows
            .iter()
            .filter_map(|flow| flow.record.host.as_ref());
        let locals: BTreeSet<_> = hosts.map(|host| host.local).collect();
        // Without one, a packet that comes before the target is ready ends its connection.
        let silencers = locals
            .into_iter()
            .filter_map(|local| silencer(network, local, scope).ok());
        self.silencers.extend(silencers);
        for flow in &mut self.flows {
            flow.socket_state = SocketState::Closed;
        }
    }

    pub(crate) fn abandon(&mut self, streams: &mut Streams, env: &mut Env) {
        let lingering = self
            .flows
            .drain(..)
            .filter_map(|flow| match flow.socket_state {
                SocketState::Original(socket) => Some(socket),
                SocketState::Restored(_) | SocketState::Closed => None,
            });
        self.silencers.extend(lingering);
        if self.is_source {
            streams.abandon(env);
        }
    }
}

fn dump(socket: &dyn Socket, peer: Endpoint) -> io::Result<HostRecord> {
    let socket = kernel(socket)?;
    socket.set_deaf(peer.addr.family(), true)?;
    let (local, image) = (socket.local()?, socket.dump()?);
    Ok(HostRecord { local, peer, image })
}

/// A deaf listener, which swallows what no connection on its port takes.
fn silencer(network: &mut dyn Network, local: Endpoint, scope: u32) -> io::Result<Box<dyn Socket>> {
    let socket = network.socket(Side::Host, local.addr.family(), Protocol::Tcp)?;
    kernel(&*socket)?.set_deaf(local.addr.family(), true)?;
    socket.set_option(libc::SOL_SOCKET, libc::SO_REUSEADDR, 1)?;
    socket.bind(local, scope)?;
    socket.listen().map(|()| socket)
}
