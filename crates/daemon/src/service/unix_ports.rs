//! `--unix-port`: Unix sockets of the host that lead to ports of the guest.

use std::io::{self, ErrorKind};
use std::os::unix::net::UnixListener;
use std::time::Instant;

use passt_engine::Engine;
use passt_inany::Port;
use passt_linux::{ACCEPT_RETRY, Interest};
use tracing::debug;

use super::Duty;

/// The most clients of one socket that are taken before traffic gets its turn.
const MAX_ACCEPTS: usize = 16;

pub(crate) struct UnixPorts {
    listeners: Vec<(UnixListener, Port)>,
    /// When to take the clients that were left waiting. No event will say so.
    retry: Option<Instant>,
}

impl UnixPorts {
    /// The listeners must not block.
    pub(crate) fn new(listeners: Vec<(UnixListener, Port)>, engine: &Engine) -> io::Result<Self> {
        for (listener, _) in &listeners {
            (engine.watcher()).add(
                listener,
                Duty::UnixPorts as u64,
                Interest::READ | Interest::EDGE,
            )?;
        }
        Ok(Self {
            listeners,
            retry: None,
        })
    }

    pub(super) const fn deadline(&self) -> Option<Instant> {
        self.retry
    }

    pub(super) fn serve(&mut self, engine: &mut Engine, now: Instant) {
        let retries = (self.listeners.iter())
            .filter_map(|(listener, port)| accept(listener, *port, engine, now));
        self.retry = retries.min();
    }
}

/// Returns when to go on, if clients may still be waiting.
fn accept(
    listener: &UnixListener,
    port: Port,
    engine: &mut Engine,
    now: Instant,
) -> Option<Instant> {
    for _ in 0..MAX_ACCEPTS {
        let client = match listener.accept() {
            Ok((client, _)) => client,
            Err(error) if error.kind() == ErrorKind::WouldBlock => return None,
            Err(_) => return Some(now + ACCEPT_RETRY),
        };
        let joined = engine.connect_to_guest(client.into(), port);
        joined.unwrap_or_else(|error| debug!("cannot lead a Unix client to port {port}: {error}"));
    }
    Some(now)
}
