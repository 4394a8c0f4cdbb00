//! Sockets that belong to no single connection: listeners, and datagram sockets.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use passt_flow::FlowId;
use passt_inany::{Addr, Endpoint, Family, Port};
use passt_linux::{Interest, Socket, Watcher};
use passt_rules::{Forward, Protocol};
use slab::Slab;

use crate::sockets::Side;

/// The receive buffer asked for on a UDP socket, which the system may cap. The
/// default holds a fraction of a millisecond of a fast flow.
const RECEIVE_BUFFER: i32 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct PortId(pub(crate) u32);

/// The client whose flows leave through one socket, so that all its peers see one port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Client {
    /// Where the socket is.
    pub(crate) side: Side,
    pub(crate) port: Port,
    pub(crate) addr: Addr,
    /// The socket's own address, which also tells its IP version.
    pub(crate) bound_to: Addr,
    pub(crate) is_bound_to_device: bool,
}

#[derive(Clone, Debug)]
pub(crate) enum Role {
    /// Opens flows by this rule.
    Listener(Arc<Forward>),
    /// Carries this client's flows.
    Shared(Client),
    /// Carries one flow.
    Private,
    /// Carries this flow's queries, to any of the resolvers.
    Dns(FlowId),
}

#[derive(Debug)]
pub(crate) struct OpenPort {
    pub(crate) socket: Socket,
    pub(crate) side: Side,
    pub(crate) protocol: Protocol,
    /// What it is bound to.
    pub(crate) local: Endpoint,
    pub(crate) role: Role,
    /// The flows that use it. All but listeners close with the last.
    pub(crate) users: u32,
    pub(crate) queued: bool,
    /// The error queue may hold something.
    pub(crate) has_errors: bool,
}

#[derive(Debug)]
pub(crate) struct Ports {
    open: Slab<OpenPort>,
    shared: BTreeMap<Client, PortId>,
    watcher: Watcher,
}

impl Ports {
    pub(crate) fn new(watcher: Watcher) -> Self {
        Self {
            open: Slab::new(),
            shared: BTreeMap::new(),
            watcher,
        }
    }

    /// Starts serving a bound socket.
    pub(crate) fn add(
        &mut self,
        socket: Socket,
        side: Side,
        protocol: Protocol,
        local: Endpoint,
        role: Role,
    ) -> io::Result<PortId> {
        if protocol != Protocol::Tcp {
            prepare_for_datagrams(&socket, protocol, local.addr)?;
        }
        let id = PortId(self.open.vacant_key() as u32);
        self.watcher
            .add(&socket, id.0.into(), Interest::READ | Interest::EDGE)?;
        if let Role::Shared(client) = role {
            self.shared.insert(client, id);
        }
        self.open.insert(OpenPort {
            socket,
            side,
            protocol,
            local,
            role,
            users: 0,
            queued: false,
            has_errors: false,
        });
        Ok(id)
    }

    pub(crate) fn get(&self, id: PortId) -> Option<&OpenPort> {
        self.open.get(id.0 as usize)
    }

    pub(crate) fn get_mut(&mut self, id: PortId) -> Option<&mut OpenPort> {
        self.open.get_mut(id.0 as usize)
    }

    pub(crate) fn len(&self) -> usize {
        self.open.len()
    }

    pub(crate) fn shrink_to_fit(&mut self) {
        self.open.shrink_to_fit();
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (PortId, &OpenPort)> {
        self.open
            .iter()
            .map(|(index, port)| (PortId(index as u32), port))
    }

    pub(crate) fn of_client(&self, client: &Client) -> Option<PortId> {
        self.shared.get(client).copied()
    }

    /// A flow starts using the port.
    pub(crate) fn retain(&mut self, id: PortId) {
        if let Some(port) = self.get_mut(id) {
            port.users += 1;
        }
    }

    /// A flow stops using the port.
    pub(crate) fn release(&mut self, id: PortId) {
        let Some(port) = self.get_mut(id) else { return };
        port.users = port.users.saturating_sub(1);
        if port.users == 0 && !matches!(port.role, Role::Listener(_)) {
            self.close(id);
        }
    }

    /// Closes a port that no flow uses.
    pub(crate) fn close(&mut self, id: PortId) {
        if let Some(OpenPort {
            role: Role::Shared(client),
            ..
        }) = self.open.try_remove(id.0 as usize)
        {
            self.shared.remove(&client);
        }
    }
}

fn prepare_for_datagrams(socket: &Socket, protocol: Protocol, local: Addr) -> io::Result<()> {
    if socket.family() == Family::V6 {
        socket.enable(libc::SOL_IPV6, libc::IPV6_RECVERR)?;
    }
    let may_carry_v4 =
        local.family() == Family::V4 || (local.is_unspecified() && protocol == Protocol::Udp);
    if may_carry_v4 {
        socket.enable(libc::SOL_IP, libc::IP_RECVERR)?;
    }
    if protocol == Protocol::Udp {
        if may_carry_v4 && socket.family() == Family::V6 {
            // Unlike an IPv4 socket, a dual-stack one starts out deaf to IPv4 groups.
            socket.enable(libc::SOL_IP, libc::IP_MULTICAST_ALL)?;
        }
        socket.set_option(libc::SOL_SOCKET, libc::SO_RCVBUF, RECEIVE_BUFFER)?;
        // Without it, which is before Linux 5.0, datagrams come one by one.
        let _ = socket.enable(libc::SOL_UDP, libc::UDP_GRO);
    }
    Ok(())
}
