//! Opening and closing single listeners.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use passt_inany::{Addr, Endpoint, Family, Port};
use passt_rules::{Forward, Protocol};

use super::Forwards;
use crate::io::{ListenerId, RESERVED_BY_LISTENERS, Side, SocketId};
use crate::policy::{Context, is_discovery_port};
use crate::tcp::{prepare_stream, stop_pacing_if_local};
use crate::udp::Datagrams;

/// See [`Builder::privileged_bind`](crate::Builder::privileged_bind).
pub(crate) type Binder = Box<dyn FnMut(BorrowedFd<'_>, Endpoint, u32) -> io::Result<()> + Send>;

/// Where a listener is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ListenerKey {
    pub(super) side: Side,
    pub(super) protocol: Protocol,
    pub(super) port: Port,
    pub(super) addr: Option<Addr>,
}

impl ListenerKey {
    pub(super) fn any_address(side: Side, protocol: Protocol, port: Port) -> Self {
        Self {
            side,
            protocol,
            port,
            addr: None,
        }
    }

    /// The port, whatever the address.
    pub(super) fn without_address(self) -> Self {
        Self { addr: None, ..self }
    }
}

/// Who has a listener's socket.
#[derive(Clone, Copy, Debug)]
pub(super) enum Handle {
    Tcp(ListenerId),
    Udp(SocketId),
}

impl Forwards {
    pub(super) fn open(
        &mut self,
        key: &ListenerKey,
        rule: &Arc<Forward>,
        udp: &mut Datagrams,
        cx: &mut Context<'_>,
    ) -> io::Result<()> {
        let topology = cx.gate.topology();
        let is_dual_stack = key.addr.is_none() && topology.is_on(Family::V4);
        let widest = if topology.is_on(Family::V6) {
            Family::V6
        } else {
            Family::V4
        };
        let local = Endpoint::new(key.addr.unwrap_or(Addr::unspecified(widest)), key.port);
        let family = local.addr.family();
        let socket = cx.env.network().socket(key.side, family, key.protocol)?;
        if rule.auto {
            // How many of these there are is up to the other side.
            cx.env.check_headroom(&*socket, RESERVED_BY_LISTENERS)?;
        }
        if family == Family::V6 {
            socket.set_option(libc::SOL_IPV6, libc::IPV6_V6ONLY, (!is_dual_stack).into())?;
        }
        if let Some(name) = &rule.interface {
            socket.bind_to_device(name)?;
        }
        if topology.freebind() {
            socket.set_option(libc::SOL_IP, libc::IP_FREEBIND, 1)?;
        }
        let may_share = match rule.auto {
            true => cx.gate.may_share(key.port),
            false => is_discovery_port(key.port),
        };
        let is_shared = key.side == Side::Host && (may_share || local.addr.is_multicast());
        if key.protocol == Protocol::Tcp || is_shared {
            socket.set_option(libc::SOL_SOCKET, libc::SO_REUSEADDR, 1)?;
        }
        let scope = if rule.interface.is_some() {
            0
        } else {
            topology.host().interface_index.v6
        };
        socket.bind(local, scope).or_else(|error| {
            let needs_help = key.side == Side::Host && error.raw_os_error() == Some(libc::EACCES);
            match (&mut self.binder, socket.descriptor()) {
                (Some(bind), Some(descriptor)) if needs_help => bind(descriptor, local, scope),
                _ => Err(error),
            }
        })?;
        if key.side == Side::Host
            && !local.addr.is_unspecified()
            && local.addr != Addr::loopback(family)
        {
            // This does nothing to a bound socket, but keeps other instances' `-T auto` from taking the
            // port in their namespaces, whose guests may want to serve it at an address of their own.
            socket.set_option(libc::SOL_IP, libc::IP_BIND_ADDRESS_NO_PORT, 1)?;
        }
        if key.protocol == Protocol::Tcp {
            // Accepted sockets inherit these.
            stop_pacing_if_local(&*socket, key.side, local.addr);
            prepare_stream(&*socket)?;
            socket.listen()?;
        }
        let handle = match key.protocol {
            Protocol::Tcp => Handle::Tcp(self.tcp.add(socket, key.side, rule.clone(), cx.env)?),
            _ => Handle::Udp(udp.add_listener(socket, key.side, local, rule.clone(), cx.env)?),
        };
        self.open.insert(*key, (rule.clone(), handle));
        Ok(())
    }

    /// A listener that stays goes by `rule` from now on.
    pub(super) fn set_rule(&mut self, key: &ListenerKey, rule: &Arc<Forward>, udp: &mut Datagrams) {
        let Some((current, handle)) = self.open.get_mut(key) else {
            return;
        };
        current.clone_from(rule);
        match *handle {
            Handle::Tcp(id) => self.tcp.set_rule(id, rule.clone()),
            Handle::Udp(id) => udp.set_listener_rule(id, rule.clone()),
        }
    }

    /// TCP connections carry on. UDP flows end with their listener.
    pub(super) fn close<'a>(
        &mut self,
        keys: impl Iterator<Item = &'a ListenerKey>,
        udp: &mut Datagrams,
        cx: &mut Context<'_>,
    ) {
        let mut sockets = BTreeSet::new();
        for (_, handle) in keys.filter_map(|key| self.open.remove(key)) {
            match handle {
                Handle::Tcp(id) => self.tcp.close(id),
                Handle::Udp(id) => _ = sockets.insert(id),
            }
        }
        udp.close_listeners(&sockets, cx);
    }
}
