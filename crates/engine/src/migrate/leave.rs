//! The source's part: flows are frozen and taken out of the table.

use std::collections::BTreeSet;
use std::io;

use passt_flow::FlowId;
use passt_inany::Endpoint;
use passt_linux::{Socket, SocketKind};
use passt_rules::{Direction, Forward};

use super::{FlowRecord, GuestRecord, HostRecord, Parked, Parking, TcpRepair, switch};
use crate::flow::{Flow, Kind};
use crate::state::State;
use crate::tcp::TcpFlow;

impl Parked {
    pub(super) fn close_forwards(&mut self, state: &mut State) {
        let inbound = state.forwarding.rules(Direction::Inbound).to_vec();
        if !inbound.is_empty() {
            state.set_inbound(&[]);
            self.forwards = inbound;
        }
    }

    /// Parks the established connections. If they cannot be frozen, returns them instead.
    pub(super) fn take_flows(
        &mut self,
        state: &mut State,
        repair: &mut dyn TcpRepair,
    ) -> Vec<FlowRecord> {
        let ids = state.tcp_ids().into_iter();
        let flows: Vec<_> = ids
            .filter_map(|id| Some((id, state.flow_record(id)?)))
            .collect();
        let sockets = flows
            .iter()
            .filter_map(|(id, _)| match &state.flows.get(*id)?.kind {
                Kind::Tcp(tcp) => Some(&tcp.socket.socket),
                _ => None,
            });
        if !switch(repair, true, sockets) {
            return flows.into_iter().map(|(_, record)| record).collect();
        }
        for (id, mut record) in flows {
            let Some((socket, peer)) = state.take_socket(id) else {
                continue;
            };
            let warn =
                |error: &io::Error| tracing::warn!("cannot save the connection to {peer}: {error}");
            record.host = dump(&socket, peer).inspect_err(warn).ok();
            let parking = match record.host {
                Some(_) => Parking::Original(socket),
                None => Parking::Closed,
            };
            self.flows.push((record, parking));
        }
        Vec::new()
    }

    /// Frees the connections' addresses for a target on this host.
    pub(super) fn close_sockets(&mut self, state: &State) {
        let hosts = self
            .flows
            .iter()
            .filter_map(|(record, _)| record.host.as_ref());
        let locals: BTreeSet<_> = hosts.map(|host| host.local).collect();
        let scope = state.host.interface_index.v6;
        // Without one, a packet that comes before the target is ready ends its connection.
        self.silencers.extend(
            locals
                .into_iter()
                .filter_map(|local| silencer(local, scope).ok()),
        );
        for (_, parking) in &mut self.flows {
            *parking = Parking::Closed;
        }
    }

    pub(super) fn abandon(&mut self, state: &mut State) {
        let flows = self.flows.drain(..);
        let lingering = flows.filter_map(|(_, parking)| match parking {
            Parking::Original(socket) => Some(socket),
            Parking::Restored(_) | Parking::Closed => None,
        });
        self.silencers.extend(lingering);
        if self.is_source {
            state
                .tcp_ids()
                .into_iter()
                .for_each(|id| state.abort_tcp(id));
        }
    }
}

fn dump(socket: &Socket, peer: Endpoint) -> io::Result<HostRecord> {
    socket.set_deaf(peer.addr.family(), true)?;
    let (local, image) = (socket.local()?, socket.dump()?);
    Ok(HostRecord { local, peer, image })
}

/// A deaf listener, which swallows what no connection on its port takes.
fn silencer(local: Endpoint, scope: u32) -> io::Result<Socket> {
    let socket = Socket::new(local.addr.family(), SocketKind::Stream)?;
    socket.set_deaf(local.addr.family(), true)?;
    socket.enable(libc::SOL_SOCKET, libc::SO_REUSEADDR)?;
    socket.bind(local, scope)?;
    socket.listen().map(|()| socket)
}

impl State {
    pub(super) fn guest_record(&self) -> GuestRecord {
        let guest = &self.guest;
        GuestRecord {
            mac: guest.mac,
            addresses: [guest.observed.v4, guest.observed.v6, guest.link_local],
        }
    }

    pub(super) fn set_inbound(&mut self, rules: &[Forward]) {
        let outbound = self.forwarding.rules(Direction::Outbound).to_vec();
        if let Err(error) = self.set_forwards(rules, &outbound) {
            tracing::warn!("cannot change the forwarded ports for a migration: {error}");
        }
    }

    fn tcp_ids(&self) -> Vec<FlowId> {
        let tcp = self
            .flows
            .iter()
            .filter(|(_, flow)| matches!(flow.kind, Kind::Tcp(_)));
        tcp.map(|(id, _)| id).collect()
    }

    /// The guest's side of a connection, if that is established.
    fn flow_record(&mut self, id: FlowId) -> Option<FlowRecord> {
        let snapshot =
            self.with_connection(id, |connection, host, _| connection.snapshot(host.socket))??;
        let Flow { key, direction, .. } = self.flows.get(id)?;
        Some(FlowRecord {
            direction: *direction,
            guest: key.remote,
            far: key.local,
            snapshot,
            host: None,
        })
    }

    /// Removes a connection, and returns its socket and that socket's peer.
    fn take_socket(&mut self, id: FlowId) -> Option<(Socket, Endpoint)> {
        let Kind::Tcp(TcpFlow {
            connection,
            socket,
            peer,
            ..
        }) = self.flows.remove(id)?.kind
        else {
            return None;
        };
        connection.release(&mut self.pool);
        // This cannot fail on a socket that is watched.
        let _ = self.flow_watchers[0].remove(&socket.socket);
        Some((socket.socket, peer))
    }
}
