//! Choosing or making the socket of a UDP or ping flow.

use std::io;
use std::os::fd::OwnedFd;

use passt_inany::{Addr, Endpoint, Family, Port};
use passt_rules::Protocol;

use super::ends::{Multipoint, SocketEnd};
use super::sockets::{Client, Role, SharedSocket, Sockets, bound_interface};
use crate::io::{Side, SocketId, SocketKey};
use crate::policy::{Context, Origin, Target, Topology};

impl Sockets {
    /// The end through which the flow from `origin` reaches `target`.
    pub(super) fn end_for(
        &mut self,
        origin: &Origin,
        target: &Target,
        is_taken: &dyn Fn(&SocketKey) -> bool,
        cx: &mut Context<'_>,
    ) -> io::Result<SocketEnd> {
        let id = match origin.protocol() {
            Protocol::Udp => self.socket_for(origin.client(), target, is_taken, cx)?,
            protocol => self.open(protocol, target, Port::ANY, Role::Private, cx)?,
        };
        self.end_through(id, target, cx)
    }

    /// The end through the embedder's `socket`.
    pub(super) fn adopt(
        &mut self,
        socket: OwnedFd,
        protocol: Protocol,
        mut target: Target,
        cx: &mut Context<'_>,
    ) -> io::Result<SocketEnd> {
        let socket = cx.env.network().adopt(socket, target.to)?;
        target.to = socket
            .kernel()
            .and_then(|socket| socket.peer().ok())
            .unwrap_or(target.to);
        let any = Endpoint::new(Addr::unspecified(target.to.addr.family()), Port::ANY);
        let local = socket.local().unwrap_or(any);
        let new = SharedSocket::new(
            socket,
            target.side,
            protocol,
            local,
            Role::Private,
            cx.env.now(),
        );
        let id = self.add(new, cx.env)?;
        self.end_through(id, &target, cx)
    }

    fn end_through(
        &mut self,
        id: SocketId,
        target: &Target,
        cx: &mut Context<'_>,
    ) -> io::Result<SocketEnd> {
        let shared = self.get_mut(id).ok_or(io::ErrorKind::NotFound)?;
        let end = prepare_end(id, shared, target, cx);
        // No flow will release a socket that was made for this one.
        if end.is_err() && !shared.is_in_use() && shared.rule().is_none() {
            self.close(id);
        }
        end
    }

    /// A socket from which `target` can tell `client`'s datagrams, if possible by its own port.
    fn socket_for(
        &mut self,
        client: Endpoint,
        target: &Target,
        is_taken: &dyn Fn(&SocketKey) -> bool,
        cx: &mut Context<'_>,
    ) -> io::Result<SocketId> {
        let topology = cx.gate.topology();
        let owner = Client {
            side: target.side,
            port: client.port,
            addr: client.addr,
            bound_to: bound_address(target, topology),
            is_bound_to_device: topology.interface_for(target).is_some(),
        };
        // A socket on the very port that it sends to would only hear itself.
        let is_local = target.side == Side::Guest || topology.host().owns(target.to.addr);
        let hears_itself = |port| is_local && port == target.to.port;
        let Some(id) = self
            .of_client(&owner)
            .or_else(|| self.listener_of(&owner, target, cx))
        else {
            let port = Some(client.port).filter(|port| !hears_itself(*port));
            return self.open(
                Protocol::Udp,
                target,
                port.unwrap_or(Port::ANY),
                Role::Client(owner),
                cx,
            );
        };
        // Two aliases can lead to one peer, whose replies must still be told apart.
        let is_unusable = |local: Endpoint| {
            hears_itself(local.port)
                || is_taken(&SocketKey {
                    socket: id,
                    local,
                    peer: target.to,
                })
        };
        match self
            .get(id)
            .map(SharedSocket::local)
            .is_some_and(is_unusable)
        {
            true => self.open(Protocol::Udp, target, Port::ANY, Role::Private, cx),
            false => Ok(id),
        }
    }

    /// A listener that forwards `client`'s port number to the guest, and so is its port on the host.
    ///
    /// The rule's target is not compared, since a router in the guest may hide it.
    fn listener_of(
        &self,
        client: &Client,
        target: &Target,
        cx: &mut Context<'_>,
    ) -> Option<SocketId> {
        if client.side != Side::Host || client.addr.is_loopback() {
            return None;
        }
        let wanted = client.bound_to;
        let can_send = |listen: Addr| {
            let is_open_choice = listen.is_unspecified()
                || (wanted.is_unspecified() && !listen.is_loopback() && !listen.is_multicast());
            listen == wanted || (listen.family() == wanted.family() && is_open_choice)
        };
        let rules = self
            .listeners_on(client.port)
            .filter_map(|(id, listener)| Some((id, listener.rule()?)));
        let fitting = rules.filter(|(_, rule)| {
            rule.listen.is_none_or(can_send) && rule.map(client.port) == client.port
        });
        let (id, rule) = fitting.min_by_key(|(_, rule)| rule.listen)?;
        rule.interface
            .as_deref()
            .is_none_or(|name| leaves_by(name, target, cx))
            .then_some(id)
    }

    /// A new socket for `target`, on `wanted` if nobody else has that port.
    pub(super) fn open(
        &mut self,
        protocol: Protocol,
        target: &Target,
        wanted: Port,
        role: Role,
        cx: &mut Context<'_>,
    ) -> io::Result<SocketId> {
        if self.room() == 0 {
            return Err(io::Error::from_raw_os_error(libc::EADDRINUSE));
        }
        let topology = cx.gate.topology();
        let socket = topology.socket_for(target, protocol, cx.env)?;
        if protocol == Protocol::Udp && target.to.addr.family() == Family::V6 {
            socket.set_option(libc::SOL_IPV6, libc::IPV6_V6ONLY, 1)?;
        }
        if is_multipoint(target, topology) && cx.gate.may_share(wanted) {
            // Such protocols take their own port as the mark of a full responder.
            socket.set_option(libc::SOL_SOCKET, libc::SO_REUSEADDR, 1)?;
        }
        let mut local = Endpoint::new(bound_address(target, topology), wanted);
        if wanted == Port::ANY || socket.bind(local, target.scope).is_err() {
            socket.bind(Endpoint::new(local.addr, Port::ANY), target.scope)?;
            local.port = socket.local()?.port;
        }
        // This does nothing to a bound socket, but tells other instances' scans that it is no service.
        socket.set_option(libc::SOL_IP, libc::IP_BIND_ADDRESS_NO_PORT, 1)?;
        let new = SharedSocket::new(socket, target.side, protocol, local, role, cx.env.now());
        self.add(new, cx.env)
    }
}

fn prepare_end(
    id: SocketId,
    shared: &mut SharedSocket,
    target: &Target,
    cx: &mut Context<'_>,
) -> io::Result<SocketEnd> {
    let (local, to) = (shared.local(), target.to);
    let is_multipoint =
        shared.protocol() == Protocol::Udp && is_multipoint(target, cx.gate.topology());
    let interface = interface_through(shared, target, is_multipoint, cx)?;
    // Naming an interface would otherwise override the socket's own address.
    let source = match local.addr.is_unspecified() {
        true => cx.gate.topology().source_for(target),
        false => Some(local.addr).filter(|_| interface != 0),
    };
    if is_multipoint {
        shared.prepare_for_multipoint(to.addr)?;
    }
    // Answers to DNS queries come from the port that was asked, or are forged.
    if shared.rule().is_none() && shared.is_host_udp() && to.port != Port::DNS {
        shared.note_asked(to, is_multipoint);
    }
    let multipoint = is_multipoint.then(|| Multipoint {
        may_reach_host: cx.gate.allows_udp_to_host(to.addr.family(), to.port),
    });
    let key = SocketKey {
        socket: id,
        local,
        peer: to,
    };
    Ok(SocketEnd::new(key, source, target.scope).routed(interface, multipoint))
}

/// The interface that each datagram for `target` must name, or 0.
fn interface_through(
    shared: &SharedSocket,
    target: &Target,
    is_multipoint: bool,
    cx: &mut Context<'_>,
) -> io::Result<u32> {
    let (rule, topology) = (shared.rule(), cx.gate.topology());
    if rule.is_some_and(|rule| rule.interface.is_some()) {
        return shared.bound_interface();
    }
    match topology.interface_for(target) {
        // The listener must go on hearing every interface, so it cannot be bound to this one.
        Some(_) if rule.is_some() => {
            bound_interface(&*topology.socket_for(target, Protocol::Udp, cx.env)?)
        }
        Some(_) if is_multipoint => shared.bound_interface(),
        // A subnet's broadcast address tells its interface. The others do not.
        None if is_multipoint && !target.to.addr.is_unicast() => Ok(target.scope),
        _ => Ok(0),
    }
}

fn is_multipoint(target: &Target, topology: &Topology) -> bool {
    let addr = target.to.addr;
    target.side == Side::Host && (addr.is_multicast() || topology.host().is_broadcast(addr))
}

/// Whether datagrams for `target` would leave by the interface `name` anyway.
fn leaves_by(name: &str, target: &Target, cx: &mut Context<'_>) -> bool {
    let topology = cx.gate.topology();
    if let Some(chosen) = topology.interface_for(target) {
        return chosen == name;
    }
    if is_multipoint(target, topology) {
        return true;
    }
    // The kernel's choice of source address shows which route it takes.
    let mut source = |interface: Option<&str>| {
        let socket = topology.socket_for(target, Protocol::Udp, cx.env).ok()?;
        interface
            .map_or(Ok(()), |name| socket.bind_to_device(name))
            .ok()?;
        socket.connect(target.to, target.scope).ok()?;
        Some(socket.local().ok()?.addr)
    };
    source(None).is_some_and(|usual| source(Some(name)) == Some(usual))
}

/// The host's loopback gets sockets of its own, which the network cannot reach.
fn bound_address(target: &Target, topology: &Topology) -> Addr {
    let family = target.to.addr.family();
    let usual = match target.to.addr.is_loopback() {
        true => Addr::loopback(family),
        false => Addr::unspecified(family),
    };
    topology.source_for(target).unwrap_or(usual)
}
