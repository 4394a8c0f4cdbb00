//! Opening datagram flows, and choosing their sockets.

use std::io;

use passt_flow::FlowId;
use passt_inany::{Addr, Endpoint, Family, Port};
use passt_linux::Socket;
use passt_rules::{Direction, Protocol};
use passt_tap::Bytes;

use super::End;
use crate::counters::Counter;
use crate::flow::{Key, Place};
use crate::ports::{Client, OpenPort, PortId, Role};
use crate::routing::{Arrival, Onward, Outward};
use crate::sockets::{Side, Target};
use crate::state::State;

impl State {
    /// Opens the flow that the guest starts on `key` with `first`, or tells it why not.
    pub(crate) fn open_from_link(&mut self, key: &Key, first: Bytes<'_>) -> Option<FlowId> {
        let outward = self
            .route_outward(key)
            .inspect_err(|&why| self.report_unreachable(key, why, first))
            .ok()?;
        self.has_room_for_flow().then_some(())?;
        let Outward::To(target) = outward else {
            return self.open_dns_flow(key);
        };
        let host = self.open_end(key.protocol, key.remote, &target)?;
        self.add_datagram_flow([End::on_link(*key), host], Direction::Outbound)
    }

    /// Opens the flow of a client that came to a listener, whose side of it is `near`.
    pub(super) fn open_from_listener(&mut self, near: End, arrival: &Arrival) -> Option<FlowId> {
        // Such a flow costs its sender one datagram, and must not keep the guest's own out.
        if self.flows.len() >= self.flows.limit() / 2 {
            self.note(
                Counter::TableFull,
                format_args!("refused a forwarded UDP flow: half of all flows are in use"),
            );
            return None;
        }
        let far = match self.route_onward(arrival)? {
            Onward::Link(key) => {
                self.greet_if_unknown();
                End::on_link(key)
            }
            Onward::Socket(target) => self.open_end(Protocol::Udp, arrival.client, &target)?,
        };
        let id = match arrival.side {
            Side::Host => self.add_datagram_flow([far, near], Direction::Inbound),
            Side::Guest => self.add_datagram_flow([near, far], Direction::Outbound),
        }?;
        self.prepare_fallback(id, arrival);
        Some(id)
    }

    /// The side of `client`'s flow that talks to `target`.
    fn open_end(&mut self, protocol: Protocol, client: Endpoint, target: &Target) -> Option<End> {
        let opened = match protocol {
            Protocol::Udp => self.port_for(client, target),
            _ => self.open_port(protocol, target, Port::ANY, Role::Private),
        };
        let id = opened
            .inspect_err(|error| self.note_port_failure(protocol, error))
            .ok()?;
        let port = self.ports.get(id)?;
        if target.to.addr.is_multicast() {
            keep_multicast_off_the_host(&port.socket, target.to.addr.family());
        }
        Some(End {
            key: key_on(id, port, target.to),
            source: None,
            scope: target.scope,
        })
    }

    fn note_port_failure(&mut self, protocol: Protocol, error: &io::Error) {
        if protocol != Protocol::Icmp || error.kind() != io::ErrorKind::PermissionDenied {
            return self.note_no_socket(error);
        }
        self.counters.add(Counter::NoSocket, 1);
        if !std::mem::replace(&mut self.warned_about_ping, true) {
            tracing::warn!(
                "ping is not allowed for this user; to allow it, run on the host: \
                 sysctl net.ipv4.ping_group_range='0 2147483647'"
            );
        }
    }

    /// A socket from which `target` can tell `client`'s datagrams, if possible by its own port.
    fn port_for(&mut self, client: Endpoint, target: &Target) -> io::Result<PortId> {
        let owner = Client {
            side: target.side,
            port: client.port,
            addr: client.addr,
            bound_to: self.bound_address(target),
            is_bound_to_device: self
                .sockets
                .outbound(target)
                .is_some_and(|outbound| outbound.interface.is_some()),
        };
        let Some(id) = self
            .ports
            .of_client(&owner)
            .or_else(|| self.listener_of(&owner))
        else {
            // A socket on the very port that it sends to would only hear itself.
            let is_local = target.side == Side::Guest || self.host.owns(target.to.addr);
            let port = if is_local && target.to.port == client.port {
                Port::ANY
            } else {
                client.port
            };
            return self.open_port(Protocol::Udp, target, port, Role::Shared(owner));
        };
        // Two aliases can lead to one peer, whose replies must still be told apart.
        let is_taken = |port| self.flows.find(&key_on(id, port, target.to)).is_some();
        let hears_itself =
            |port: &OpenPort| port.local.port == target.to.port && self.host.owns(target.to.addr);
        if self
            .ports
            .get(id)
            .is_some_and(|port| is_taken(port) || hears_itself(port))
        {
            return self.open_port(Protocol::Udp, target, Port::ANY, Role::Private);
        }
        Ok(id)
    }

    /// A listener that forwards `client`'s port number to `client`, and so is its port on the host.
    fn listener_of(&self, client: &Client) -> Option<PortId> {
        let is_plain = client.side == Side::Host
            && client.bound_to.is_unspecified()
            && !client.is_bound_to_device;
        let mut listeners = self
            .forwarding
            .listeners_on(Side::Host, Protocol::Udp, client.port);
        listeners.find(|id| match self.ports.get(*id).map(|port| &port.role) {
            Some(Role::Listener(rule)) if is_plain && !client.addr.is_loopback() => {
                rule.listen.is_none_or(|listen| listen == client.bound_to)
                    && rule.target.is_none_or(|target| target == client.addr)
                    && rule.interface.is_none()
                    && rule.map(client.port) == client.port
            }
            _ => false,
        })
    }

    /// The host's loopback gets sockets of its own, which the network cannot reach.
    fn bound_address(&self, target: &Target) -> Addr {
        let family = target.to.addr.family();
        let usual = if target.to.addr.is_loopback() {
            Addr::loopback(family)
        } else {
            Addr::unspecified(family)
        };
        self.sockets.source(target).unwrap_or(usual)
    }

    /// A new socket for `target`, on `wanted` if nobody else has that port.
    pub(super) fn open_port(
        &mut self,
        protocol: Protocol,
        target: &Target,
        wanted: Port,
        role: Role,
    ) -> io::Result<PortId> {
        let socket = self.sockets.open_for(target, protocol)?;
        if protocol == Protocol::Udp && socket.family() == Family::V6 {
            socket.enable(libc::SOL_IPV6, libc::IPV6_V6ONLY)?;
        }
        let mut local = Endpoint::new(self.bound_address(target), wanted);
        if wanted == Port::ANY || socket.bind(local, target.scope).is_err() {
            socket.bind(Endpoint::new(local.addr, Port::ANY), target.scope)?;
            local.port = socket.local()?.port;
        }
        self.ports.add(socket, target.side, protocol, local, role)
    }
}

/// The key of a flow that we start, to which the kernel may give any local address.
pub(super) fn key_on(id: PortId, port: &OpenPort, peer: Endpoint) -> Key {
    Key {
        place: Place::Port(id),
        protocol: port.protocol,
        remote: peer,
        local: port.local,
    }
}

/// A copy for the host would come straight back through any listener on that port.
fn keep_multicast_off_the_host(socket: &Socket, family: Family) {
    let (level, name) = match family {
        Family::V4 => (libc::SOL_IP, libc::IP_MULTICAST_LOOP),
        Family::V6 => (libc::SOL_IPV6, libc::IPV6_MULTICAST_LOOP),
    };
    // Every kernel has these options.
    let _ = socket.set_option(level, name, 0_i32);
}
