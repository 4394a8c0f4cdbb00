//! Connecting through a proxy.

use std::time::{Duration, Instant};
use std::{fmt, io};

use passt_fence::Proxy;
use passt_fence::proxy::{Failure, Handshake, Server};
use passt_inany::{Endpoint, Port};
use passt_rules::Name;

use crate::context::Context;
use crate::counters::Counter;
use crate::network::Socket;

/// How long a proxy may take in all. Tor needs some seconds.
const TIMEOUT: Duration = Duration::from_secs(30);
/// Mostly enough for a whole reply.
const READ_SIZE: usize = 512;

/// The way from a proxy's addresses to a connection with the server behind it.
pub(crate) struct Tunnel {
    handshake: Handshake,
    server: Server,
    port: Port,
    /// How many of the proxy's addresses have been tried.
    tried: usize,
    pub(crate) deadline: Instant,
}

/// Why a proxy did not connect. It reads as the end of a sentence about the proxy.
#[derive(Debug, thiserror::Error)]
pub(crate) enum TunnelError {
    #[error("cannot be reached: {0}")]
    Unreachable(io::ErrorKind),
    #[error("closed the connection")]
    Closed,
    #[error("did not connect within {} seconds", TIMEOUT.as_secs())]
    Stalled,
    #[error(transparent)]
    Failed(#[from] Failure),
}

impl Tunnel {
    /// The proxy is given `name` if there is one, and else the address of `to`.
    pub(super) fn new(proxy: &Proxy, to: Endpoint, name: Option<&Name>, now: Instant) -> Self {
        let server = name.map_or(Server::Addr(to.addr), |name| Server::Name(*name));
        Self {
            handshake: Handshake::new(proxy.scheme, proxy.credentials.as_ref(), &server, to.port),
            server,
            port: to.port,
            tried: 0,
            deadline: now + TIMEOUT,
        }
    }

    pub(super) fn next_address(&mut self, proxy: &Proxy) -> Option<Endpoint> {
        self.tried += 1;
        proxy.addresses.get(self.tried - 1).copied()
    }

    /// Goes on with the handshake on a connected socket, and returns whether it is done.
    ///
    /// What the server has sent behind the proxy's reply stays in the socket.
    pub(crate) fn advance(&mut self, socket: &dyn Socket) -> Result<bool, TunnelError> {
        let mut buffer = [0; READ_SIZE];
        while !self.handshake.is_done() {
            let output = self.handshake.take_output();
            // If this fails, the reply or the end of the stream tells more.
            let is_sent =
                output.is_empty() || socket.send(&[output[..].into()]).ok() == Some(output.len());
            let len = match socket.peek(&[buffer.as_mut_slice().into()]) {
                Ok(len @ 1..) => len,
                Err(error) if is_sent && error.kind() == io::ErrorKind::WouldBlock => {
                    return Ok(false);
                }
                _ => return Err(TunnelError::Closed),
            };
            let taken = self.handshake.receive(&buffer[..len])?;
            socket.discard(taken).or(Err(TunnelError::Closed))?;
        }
        Ok(true)
    }

    pub(crate) fn note_failure(&self, error: &TunnelError, context: &mut Context) {
        let message = format_args!("no connection to {self:?}: the proxy {error}");
        context.note(Counter::ProxyFailed, message);
    }
}

/// Only whom it is for: the handshake holds the password.
impl fmt::Debug for Tunnel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.server.authority(self.port))
    }
}
