//! The part of the engine that the guest runs on next: sockets are restored, and flows go on.

use std::io;

use passt_inany::{Addr, Endpoint, Port};
use passt_linux::{Fin, TcpImage};
use passt_rules::{Direction, Forward, Protocol};
use passt_tcp::Snapshot;

use super::{
    FlowRecord, GuestRecord, HostRecord, Migration, Owners, SocketState, StateError, SuspendedFlow,
    TcpRepair, format, kernel, switch,
};
use crate::io::{Side, Socket, zero_if_would_block};
use crate::policy::{Arrival, Context, Origin};
use crate::tcp::{Streams, prepare_stream};

/// A state that is whole. What it says is still the word of the VMM.
pub(crate) struct SavedState {
    guest: GuestRecord,
    flows: Vec<FlowRecord>,
}

impl SavedState {
    pub(crate) fn decode(state: &[u8]) -> Result<Self, StateError> {
        format::decode(state).map(|(guest, flows)| Self { guest, flows })
    }
}

impl Migration {
    pub(crate) fn load(
        &mut self,
        saved: SavedState,
        owners: &mut Owners<'_>,
        repair: &mut dyn TcpRepair,
    ) {
        learn_guest(&saved.guest, &mut owners.cx);
        let suspended = |record| SuspendedFlow {
            record,
            socket_state: SocketState::Closed,
            allowed: None,
        };
        *self = Self {
            flows: saved.flows.into_iter().map(suspended).collect(),
            forwards: std::mem::take(&mut self.forwards),
            ..Self::default()
        };
        self.restore_sockets(owners, repair);
    }

    /// Makes a socket for each flow that lacks one. Where that fails, the flow is given up.
    fn restore_sockets(&mut self, owners: &mut Owners<'_>, repair: &mut dyn TcpRepair) {
        let forwards = [&self.forwards, owners.forwards.rules(Direction::Inbound)].concat();
        let mut opened = Vec::new();
        for flow in self
            .flows
            .iter_mut()
            .filter(|flow| flow.socket_state.get().is_none())
        {
            match flow.open_socket(&forwards, owners) {
                Some(Ok(socket)) => opened.push((socket, flow)),
                Some(Err(error)) => flow.give_up(&error),
                None => {}
            }
        }
        let is_frozen = switch(repair, true, opened.iter().map(|(socket, _)| &**socket));
        let scope = owners.scope();
        for (socket, flow) in opened {
            flow.record.host.take_if(|_| !is_frozen);
            match flow
                .record
                .host
                .as_ref()
                .map(|host| restore(&*socket, host, scope))
            {
                Some(Ok(())) => flow.socket_state = SocketState::Restored(socket),
                Some(Err(error)) => flow.give_up(&error),
                None => {}
            }
        }
    }

    pub(crate) fn resume(&mut self, owners: &mut Owners<'_>, repair: &mut dyn TcpRepair) {
        self.restore_sockets(owners, repair);
        self.silencers.clear();
        self.flows.iter_mut().for_each(SuspendedFlow::listen_again);
        let is_thawed = switch(
            repair,
            false,
            self.flows.iter().filter_map(|flow| flow.socket_state.get()),
        );
        for mut flow in self.flows.drain(..) {
            match is_thawed.then(|| flow.adopt(owners)).flatten() {
                Some(Ok(())) => continue,
                Some(Err(error)) => flow.give_up(&error),
                None => {}
            }
            Streams::reset_saved(
                &flow.record.key(),
                flow.record.snapshot.reset(),
                &mut owners.cx,
            );
        }
        if self.needs_review {
            owners.streams.review(&mut owners.cx);
        }
        if !self.forwards.is_empty() && owners.forwards.rules(Direction::Inbound).is_empty() {
            owners.set_inbound(&self.forwards);
        }
    }
}

fn learn_guest(record: &GuestRecord, cx: &mut Context<'_>) {
    if record.mac.is_unicast() {
        cx.env.set_guest_mac(record.mac);
    }
    record
        .addresses
        .into_iter()
        .flatten()
        .for_each(|addr| cx.link.on_migration(addr));
}

/// How the connection of `record` would have come about here.
fn origin_of(record: &FlowRecord, host: &HostRecord, forwards: &[Forward]) -> Option<Origin> {
    if record.direction == Direction::Outbound {
        return Some(Origin::Link(record.key()));
    }
    // Upstream may leave the socket's own address unspecified.
    let is_at = |listen: Addr| {
        listen.is_unspecified() || host.local.addr.is_unspecified() || listen == host.local.addr
    };
    let rule = forwards.iter().find(|rule| {
        rule.protocol == Protocol::Tcp
            && rule.contains(host.local.port)
            && rule.map(host.local.port) == record.guest.port
            && rule.listen.is_none_or(is_at)
    })?;
    Some(Origin::Listener(Arrival::new(
        rule,
        Side::Host,
        host.peer,
        host.local,
    )))
}

impl SuspendedFlow {
    fn give_up(&mut self, error: &io::Error) {
        let FlowRecord { guest, far, .. } = self.record;
        tracing::warn!("cannot restore the connection between {guest} and {far}: {error}");
        self.record.host = None;
        self.socket_state = SocketState::Closed;
    }

    /// A socket to restore, if the flow is allowed. `None` if it was given up before.
    fn open_socket(
        &mut self,
        forwards: &[Forward],
        owners: &mut Owners<'_>,
    ) -> Option<io::Result<Box<dyn Socket>>> {
        let host = self.record.host.as_ref()?;
        let Owners {
            streams,
            datagrams,
            cx,
            ..
        } = owners;
        datagrams.make_room(cx);
        if self.allowed.is_none()
            && let Some(origin) = origin_of(&self.record, host, forwards)
        {
            let grant = cx.gate.restore(
                &origin,
                host.peer,
                cx.link,
                &|key| streams.find(key).is_some(),
                cx.env,
            );
            self.allowed = grant.map(Into::into);
        }
        let topology = cx.gate.topology();
        Some(match (&self.allowed, self.record.direction) {
            (Some(_), Direction::Outbound) => topology.socket_for(
                &topology.target(Side::Host, host.peer),
                Protocol::Tcp,
                cx.env,
            ),
            (Some(_), Direction::Inbound) => {
                cx.env
                    .network()
                    .socket(Side::Host, host.peer.addr.family(), Protocol::Tcp)
            }
            (None, Direction::Outbound) => {
                Err(io::Error::other("the guest could not open it here"))
            }
            (None, Direction::Inbound) => Err(io::Error::other("its port is not forwarded here")),
        })
    }

    /// Thawing probes the peer, whose answer must be heard. To a finished connection's
    /// segments, the peer could only answer with a reset.
    fn listen_again(&mut self) {
        if let (Some(host), Some(socket)) = (&self.record.host, self.socket_state.get())
            && !host.image.is_finished()
            && let Err(error) =
                kernel(socket).and_then(|socket| socket.set_deaf(host.peer.addr.family(), false))
        {
            self.give_up(&error);
        }
    }

    /// Puts a thawed flow into the table. `None` if it was given up before.
    fn adopt(&mut self, owners: &mut Owners<'_>) -> Option<io::Result<()>> {
        let (allowed, host) = (self.allowed.take()?, self.record.host.as_ref()?);
        let (socket, prepared) =
            match std::mem::replace(&mut self.socket_state, SocketState::Closed) {
                SocketState::Original(socket) => {
                    // A flow starts without a peek offset, as do kernels that lack them.
                    let _ = socket.set_option(libc::SOL_SOCKET, libc::SO_PEEK_OFF, -1);
                    (socket, Ok(()))
                }
                SocketState::Restored(socket) => {
                    let sent = send_unsent(&*socket, &host.image, &mut self.record.snapshot);
                    (socket, sent)
                }
                SocketState::Closed => return None,
            };
        Some(prepared.and_then(|()| {
            if self.record.direction == Direction::Inbound {
                // Thawing clears this, and its listener could then not be opened again.
                socket.set_option(libc::SOL_SOCKET, libc::SO_REUSEADDR, 1)?;
            }
            let (key, saved) = (self.record.key(), &self.record.snapshot);
            owners
                .streams
                .resume(allowed, key, saved, (socket, host.peer), &mut owners.cx)
        }))
    }
}

fn restore(socket: &dyn Socket, host: &HostRecord, scope: u32) -> io::Result<()> {
    // A finished connection only holds data. Its own port may be in TIME-WAIT.
    let port = if host.image.is_finished() {
        Port::ANY
    } else {
        host.local.port
    };
    prepare_stream(socket)?;
    let socket = kernel(socket)?;
    socket.set_deaf(host.peer.addr.family(), true)?;
    socket.restore(
        &host.image,
        Endpoint::new(host.local.addr, port),
        host.peer,
        scope,
    )
}

/// Sends what the original socket had yet to send. What does not fit, we hold again.
fn send_unsent(socket: &dyn Socket, image: &TcpImage, snapshot: &mut Snapshot) -> io::Result<()> {
    if !image.unsent.is_empty() {
        let sent = zero_if_would_block(socket.send(&[image.unsent.as_slice().into()]))?;
        snapshot.held = [&image.unsent[sent..], &snapshot.held].concat();
    }
    snapshot.shut_down &= image.fin != Fin::Unsent;
    Ok(())
}
