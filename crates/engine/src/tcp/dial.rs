//! From a route to a TCP socket that is connecting: direct, to a resolver, to the proxy, or the embedder's.

use std::io;
use std::time::Instant;

use passt_inany::{Addr, Endpoint, Family, Port};
use passt_linux::Interest;
use passt_rules::Protocol;

use super::Resources;
use super::proxy::ProxyDial;
use super::resolvers::ResolverDial;
use super::time_wait::{TimeWaits, allow_reuse};
use crate::io::{Env, Side, Socket, set_traffic_class};
use crate::policy::{Gatekeeper, Route, Target};

/// What a connection's socket is watched for.
pub(super) const STREAM_INTEREST: Interest = Interest::READ
    .union(Interest::WRITE)
    .union(Interest::READ_CLOSED)
    .union(Interest::URGENT);

/// A socket that is connecting, or connected.
pub(super) struct Dialed {
    pub(super) socket: Box<dyn Socket>,
    pub(super) peer: Endpoint,
    /// Present if a failure of this socket is not the end.
    pub(super) retry: Option<Retry>,
}

impl Dialed {
    pub(super) fn new(socket: Box<dyn Socket>, peer: Endpoint) -> Self {
        Self {
            socket,
            peer,
            retry: None,
        }
    }
}

/// A dial that tries one address after another.
#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "it is boxed where it is stored")]
pub(super) enum Retry {
    Resolvers(ResolverDial),
    Proxy(ProxyDial),
}

impl Retry {
    /// When the flow needs its timer even without an error.
    pub(super) fn deadline(&self) -> Option<Instant> {
        match self {
            Self::Resolvers(dial) => dial.deadline(),
            Self::Proxy(dial) => Some(dial.deadline()),
        }
    }

    /// The current socket could not connect.
    pub(super) fn on_error(&mut self) {
        match self {
            Self::Resolvers(dial) => dial.on_error(),
            Self::Proxy(dial) => dial.on_error(),
        }
    }

    /// Connects to the next address that does not fail at once, if one is due.
    pub(super) fn next(&mut self, dialer: &mut Dialer<'_>) -> Option<io::Result<Dialed>> {
        match self {
            Self::Resolvers(dial) => dial.next(dialer),
            Self::Proxy(dial) => dial.next(dialer),
        }
    }
}

/// Makes the sockets of one connection.
pub(super) struct Dialer<'a> {
    /// The DSCP that the first packet is to have, in the upper six bits.
    traffic_class: u8,
    time_waits: &'a mut TimeWaits,
    pub(super) gate: &'a mut Gatekeeper,
    pub(super) env: &'a mut Env,
}

impl<'a> Dialer<'a> {
    pub(super) fn new(
        traffic_class: u8,
        resources: &'a mut Resources,
        gate: &'a mut Gatekeeper,
        env: &'a mut Env,
    ) -> Self {
        Self {
            traffic_class,
            time_waits: &mut resources.time_waits,
            gate,
            env,
        }
    }

    pub(super) fn dial(&mut self, route: Route) -> io::Result<Dialed> {
        let mut retry = match route {
            Route::Direct(target) => return self.connect(&target),
            Route::Resolvers(port) => Retry::Resolvers(ResolverDial::new(port, self)),
            Route::Proxy(request) => Retry::Proxy(ProxyDial::new(*request, self)),
            // A connection needs a socket, and one that is not connected is writable at once.
            Route::Nowhere => {
                let socket = self.env.socket(Side::Host, Family::V4, Protocol::Tcp)?;
                return Ok(Dialed::new(
                    socket,
                    Endpoint::new(Addr::unspecified(Family::V4), Port::ANY),
                ));
            }
            Route::Given(socket, target) => {
                return start_connecting(self.env.network().adopt(socket, target.to)?, &target);
            }
            Route::Link(_) => return Err(unreachable()),
        };
        let first = retry.next(self).ok_or_else(unreachable)??;
        Ok(Dialed {
            retry: Some(retry),
            ..first
        })
    }

    pub(super) fn connect(&mut self, target: &Target) -> io::Result<Dialed> {
        if let Some(port) = self.time_waits.take(target.side, target.to, self.env.now())
            && let Ok(dialed) = self.connect_from(port, target)
        {
            return Ok(dialed);
        }
        self.connect_from(Port::ANY, target)
    }

    fn connect_from(&mut self, port: Port, target: &Target) -> io::Result<Dialed> {
        let (topology, family) = (self.gate.topology(), target.to.addr.family());
        let socket = topology.socket_for(target, Protocol::Tcp, self.env)?;
        if self.traffic_class != 0 {
            set_traffic_class(&*socket, family, self.traffic_class);
        }
        let source = topology.source_for(target);
        if port != Port::ANY {
            allow_reuse(&*socket);
            let source = source.unwrap_or(Addr::unspecified(family));
            socket.bind(Endpoint::new(source, port), target.scope)?;
        } else if let Some(source) = source {
            // Leaves the port to `connect`, which can share it between destinations.
            socket.set_option(libc::SOL_IP, libc::IP_BIND_ADDRESS_NO_PORT, 1)?;
            socket.bind(Endpoint::new(source, Port::ANY), target.scope)?;
        }
        stop_pacing_if_local(&*socket, target.side, target.to.addr);
        start_connecting(socket, target)
    }
}

fn unreachable() -> io::Error {
    io::Error::from_raw_os_error(libc::EHOSTUNREACH)
}

fn start_connecting(socket: Box<dyn Socket>, target: &Target) -> io::Result<Dialed> {
    match socket.connect(target.to, target.scope) {
        // The embedder's socket may be on its way already.
        Err(error) if matches!(error.raw_os_error(), Some(libc::EISCONN | libc::EALREADY)) => {}
        result => result?,
    }
    prepare_stream(&*socket)?;
    Ok(Dialed::new(socket, target.to))
}

/// Makes a TCP socket relay a stream as it is: small writes go at once, and urgent bytes stay in line.
///
/// Closing it resets the connection until we say otherwise, so that a peer never takes
/// a stream for complete because we were killed.
pub(crate) fn prepare_stream(socket: &dyn Socket) -> io::Result<()> {
    socket.reset_on_close();
    socket.set_option(libc::SOL_TCP, libc::TCP_NODELAY, 1)?;
    socket.set_option(libc::SOL_SOCKET, libc::SO_OOBINLINE, 1)
}

/// Gives Reno to a TCP socket that is about to connect to `addr` or listen there, if only loopback will carry it.
///
/// There is no bottleneck to measure, and BBR's pacing timers cost an eighth of the rate.
/// They outlast a change that is made once the connection is open.
pub(crate) fn stop_pacing_if_local(socket: &dyn Socket, side: Side, addr: Addr) {
    if let Some(socket) = socket.kernel()
        && (side == Side::Guest || addr.is_loopback())
    {
        // A refusal only costs that speed.
        let _ = socket.set_congestion_control("reno");
    }
}
