//! Taking connections from TCP listeners.

use std::collections::BTreeSet;
use std::io;
use std::time::Instant;

use passt_inany::{Endpoint, Family};
use passt_linux::{ACCEPT_RETRY, Interest, Socket, SocketKind};

use crate::ports::{OpenPort, PortId, Role};
use crate::routing::{Arrival, Onward};
use crate::schedule::Next;
use crate::sockets::relay_as_is;
use crate::state::State;

/// The connections taken in one turn, once the first is on its way.
const BATCH: usize = 16;

/// Listeners whose clients wait for memory or a descriptor. No event will tell of those.
#[derive(Debug, Default)]
pub(crate) struct Stalled {
    listeners: BTreeSet<PortId>,
    retry: Option<Instant>,
}

impl Stalled {
    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.retry
    }
}

/// A descriptor to give up when there is none left to refuse a connection with.
pub(super) fn spare_descriptor() -> Option<Socket> {
    Socket::new(Family::V4, SocketKind::Datagram).ok()
}

impl State {
    pub(crate) fn serve_listener(&mut self, id: PortId, is_bulk: bool) -> Next {
        for _ in 0..if is_bulk { BATCH } else { 1 } {
            let Some(port) = self.ports.get(id) else {
                return Next::Event;
            };
            match port.socket.accept() {
                Ok((socket, client)) => self.on_accepted(id, socket, client),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Next::Event,
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    if !self.turn_away(id) {
                        return Next::Event;
                    }
                    self.note_no_socket(&error);
                }
            }
        }
        Next::Turn
    }

    pub(crate) fn retry_stalled_listeners(&mut self) {
        let stalled = &mut self.forwarding.stalled;
        if stalled.retry.take_if(|due| *due <= self.now).is_some() {
            for id in std::mem::take(&mut stalled.listeners) {
                self.on_port_ready(id, Interest::READ);
            }
        }
    }

    /// Resets the next client, which would otherwise wait in vain. Returns whether there was one.
    fn turn_away(&mut self, id: PortId) -> bool {
        self.forwarding.spare = None;
        let accepted = self.ports.get(id).map(|port| port.socket.accept());
        let refused = accepted.map(|client| client.map(|(socket, _)| socket.reset_on_close()));
        self.forwarding.spare = spare_descriptor();
        if let Some(Err(error)) = &refused
            && error.kind() != io::ErrorKind::WouldBlock
        {
            self.forwarding.stalled.listeners.insert(id);
            self.forwarding
                .stalled
                .retry
                .get_or_insert(self.now + ACCEPT_RETRY);
        }
        matches!(refused, Some(Ok(())))
    }

    fn on_accepted(&mut self, id: PortId, socket: Socket, client: Endpoint) {
        if let Err(error) = self.sockets.headroom.check(&socket) {
            self.note_no_socket(&error);
            return socket.reset_on_close();
        }
        let Some(OpenPort {
            role: Role::Listener(rule),
            side,
            ..
        }) = self.ports.get(id)
        else {
            return;
        };
        match relay_as_is(&socket).and_then(|()| socket.local()) {
            Ok(asked) => self.pass_on(socket, &Arrival::new(rule, *side, client, asked)),
            Err(_) => socket.reset_on_close(),
        }
    }

    /// Connects a client to the other side, or resets it.
    pub(crate) fn pass_on(&mut self, socket: Socket, arrival: &Arrival) {
        match self
            .route_onward(arrival)
            .filter(|_| self.has_room_for_flow())
        {
            Some(Onward::Link(key)) => self.open_to_guest(key, socket, arrival),
            Some(Onward::Socket(target)) => self.open_splice(socket, arrival, &target),
            None => socket.reset_on_close(),
        }
    }
}
