//! Opening sockets, on the host or in the guest's namespace.

use std::io;
use std::os::fd::OwnedFd;

use passt_inany::{Addr, Endpoint, Family, PerFamily, Port};
use passt_linux::{Headroom, Socket, SocketKind};
use passt_rules::{Direction, Protocol};

use crate::Outbound;

/// The descriptors that flows leave, so that a VMM or a control client can always connect.
pub(crate) const BEYOND_FLOWS: u64 = 16;
/// The descriptors that listeners leave.
pub(crate) const BEYOND_LISTENERS: u64 = 64;

/// Makes sockets in the guest's network namespace, so that loopback traffic can bypass the link.
pub trait GuestSockets: Send {
    /// A new TCP or UDP socket, non-blocking and closed on `exec`.
    fn socket(&mut self, family: Family, protocol: Protocol) -> io::Result<OwnedFd>;
}

/// The network namespace of a socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Side {
    Host,
    Guest,
}

impl Side {
    /// Where flows of `direction` are listened for.
    pub(crate) fn origin(direction: Direction) -> Self {
        match direction {
            Direction::Inbound => Self::Host,
            Direction::Outbound => Self::Guest,
        }
    }

    pub(crate) fn other(self) -> Self {
        match self {
            Self::Host => Self::Guest,
            Self::Guest => Self::Host,
        }
    }
}

/// Where a new socket is to send to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Target {
    pub(crate) side: Side,
    pub(crate) to: Endpoint,
    /// The interface of a link-local address.
    pub(crate) scope: u32,
    /// A loopback source address to keep.
    pub(crate) from: Option<Addr>,
}

pub(crate) struct Sockets {
    guest: Option<Box<dyn GuestSockets>>,
    outbound: PerFamily<Outbound>,
    pub(crate) headroom: Headroom,
    pub(crate) listener_headroom: Headroom,
}

impl Sockets {
    pub(crate) fn new(guest: Option<Box<dyn GuestSockets>>, outbound: PerFamily<Outbound>) -> Self {
        Self {
            guest,
            outbound,
            headroom: Headroom::new(BEYOND_FLOWS),
            listener_headroom: Headroom::new(BEYOND_LISTENERS),
        }
    }

    pub(crate) fn reach_guest(&self) -> bool {
        self.guest.is_some()
    }

    pub(crate) fn open(
        &mut self,
        side: Side,
        family: Family,
        protocol: Protocol,
    ) -> io::Result<Socket> {
        match (side, protocol) {
            (Side::Host, Protocol::Tcp) => Socket::new(family, SocketKind::Stream),
            (Side::Host, Protocol::Udp) => Socket::new(family, SocketKind::Datagram),
            (Side::Host, Protocol::Icmp) => Socket::new(family, SocketKind::Ping),
            (Side::Guest, _) => {
                let guest = self.guest.as_mut().ok_or(io::ErrorKind::Unsupported)?;
                Ok(Socket::from_fd(guest.socket(family, protocol)?, family))
            }
        }
    }

    /// The user's choice of address and interface, if it applies to `target`.
    pub(crate) fn outbound(&self, target: &Target) -> Option<&Outbound> {
        let outbound = &self.outbound[target.to.addr.family()];
        let applies = target.side == Side::Host && !target.to.addr.is_loopback();
        (applies && *outbound != Outbound::default()).then_some(outbound)
    }

    /// The address that a socket for `target` is bound to.
    pub(crate) fn source(&self, target: &Target) -> Option<Addr> {
        target
            .from
            .or(self.outbound(target).and_then(|outbound| outbound.address))
    }

    /// An unbound socket that leaves by the right interface.
    pub(crate) fn open_for(&mut self, target: &Target, protocol: Protocol) -> io::Result<Socket> {
        let socket = self.open(target.side, target.to.addr.family(), protocol)?;
        self.headroom.check(&socket)?;
        if let Some(name) = self
            .outbound(target)
            .and_then(|outbound| outbound.interface.as_ref())
        {
            socket.bind_to_device(name)?;
        }
        Ok(socket)
    }

    /// A TCP socket that is connecting to `target`.
    pub(crate) fn connect(&mut self, target: &Target) -> io::Result<Socket> {
        let socket = self.open_for(target, Protocol::Tcp)?;
        if let Some(source) = self.source(target) {
            // Leaves the port to `connect`, which can share it between destinations.
            socket.enable(libc::SOL_IP, libc::IP_BIND_ADDRESS_NO_PORT)?;
            socket.bind(Endpoint::new(source, Port::ANY), target.scope)?;
        }
        stop_pacing_if_local(&socket, target.side, target.to.addr);
        socket.connect(target.to, target.scope)?;
        relay_as_is(&socket)?;
        Ok(socket)
    }
}

/// Keeps a TCP socket from holding small writes back, and from taking urgent bytes out of the stream.
pub(crate) fn relay_as_is(socket: &Socket) -> io::Result<()> {
    socket.enable(libc::SOL_TCP, libc::TCP_NODELAY)?;
    socket.enable(libc::SOL_SOCKET, libc::SO_OOBINLINE)
}

/// Gives Reno to a TCP socket that is about to connect to `addr` or listen there, if only loopback will carry it.
///
/// There is no bottleneck to measure, and BBR's pacing timers cost an eighth of the rate.
/// They outlast a change that is made once the connection is open.
pub(crate) fn stop_pacing_if_local(socket: &Socket, side: Side, addr: Addr) {
    if side == Side::Guest || addr.is_loopback() {
        // A refusal only costs that speed.
        let _ = socket.set_congestion_control("reno");
    }
}

/// Takes "try again" as no bytes moved.
pub(crate) fn or_none(result: io::Result<usize>) -> io::Result<usize> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(0),
        other => other,
    }
}
