//! The part of the engine that the guest runs on next: sockets are restored, and flows go on.

use std::io;

use passt_inany::{Endpoint, Port};
use passt_linux::{Fin, Socket, TcpImage};
use passt_rules::{Direction, Protocol};
use passt_tcp::{Connection, Seq, Snapshot};

use super::{FlowRecord, GuestRecord, HostRecord, Parked, Parking, TcpRepair, switch};
use crate::counters::Counter;
use crate::sockets::{Side, Target, or_none, relay_as_is};
use crate::state::State;

impl Parked {
    /// Makes a socket for each flow that lacks one. Where that fails, the flow is given up.
    pub(super) fn restore_sockets(&mut self, state: &mut State, repair: &mut dyn TcpRepair) {
        let mut opened = Vec::new();
        for (record, parking) in &mut self.flows {
            if let (Some(host), Parking::Closed) = (&record.host, &parking) {
                match state.open_for_record(record, host) {
                    Ok(socket) => opened.push((socket, record, parking)),
                    Err(error) => give_up(record, &error),
                }
            }
        }
        let is_frozen = switch(repair, true, opened.iter().map(|(socket, ..)| socket));
        for (socket, record, parking) in opened {
            record.host.take_if(|_| !is_frozen);
            match record
                .host
                .as_ref()
                .map(|host| restore(&socket, host, state))
            {
                Some(Ok(())) => *parking = Parking::Restored(socket),
                Some(Err(error)) => give_up(record, &error),
                None => {}
            }
        }
    }

    pub(super) fn resume(mut self, state: &mut State, repair: &mut dyn TcpRepair) {
        self.restore_sockets(state, repair);
        self.silencers.clear();
        // Thawing probes the peer, whose answer must be heard. To a finished
        // connection's segments, the peer could only answer with a reset.
        for (record, parking) in &mut self.flows {
            if let (Some(host), Some(socket)) = (&record.host, parking.socket())
                && !host.image.is_finished()
                && let Err(error) = socket.set_deaf(host.peer.addr.family(), false)
            {
                give_up(record, &error);
                *parking = Parking::Closed;
            }
        }
        let sockets = self
            .flows
            .iter()
            .filter_map(|(_, parking)| parking.socket());
        let is_thawed = switch(repair, false, sockets);
        for (mut record, parking) in self.flows {
            match is_thawed.then(|| state.adopt(&mut record, parking)) {
                Some(Ok(true)) => continue,
                Some(Err(error)) => give_up(&mut record, &error),
                Some(Ok(false)) | None => {}
            }
            state.reset_guest(&record);
        }
        if !self.forwards.is_empty() && state.forwarding.rules(Direction::Inbound).is_empty() {
            state.set_inbound(&self.forwards);
        }
    }
}

fn give_up(record: &mut FlowRecord, error: &io::Error) {
    tracing::warn!(
        "cannot restore the connection between {} and {}: {error}",
        record.guest,
        record.far
    );
    record.host = None;
}

fn restore(socket: &Socket, host: &HostRecord, state: &State) -> io::Result<()> {
    // A finished connection only holds data. Its own port may be in TIME-WAIT.
    let port = if host.image.is_finished() {
        Port::ANY
    } else {
        host.local.port
    };
    let local = Endpoint::new(host.local.addr, port);
    socket.set_deaf(host.peer.addr.family(), true)?;
    relay_as_is(socket)?;
    socket.restore(&host.image, local, host.peer, state.host.interface_index.v6)
}

/// Sends what the original socket had yet to send. What does not fit, we hold again.
fn send_unsent(socket: &Socket, image: &TcpImage, snapshot: &mut Snapshot) -> io::Result<()> {
    if !image.unsent.is_empty() {
        let sent = or_none(socket.send(&[image.unsent.as_slice().into()]))?;
        snapshot.held = [&image.unsent[sent..], &snapshot.held].concat();
    }
    snapshot.shut_down &= image.fin != Fin::Unsent;
    Ok(())
}

impl State {
    pub(super) fn learn_guest(&mut self, guest: &GuestRecord) {
        if guest.mac.is_unicast() {
            self.guest.mac = guest.mac;
        }
        for addr in guest.addresses.into_iter().flatten() {
            if self.guest.observed[addr.family()].is_some() {
                self.guest.observe(addr, &self.config.translation);
            }
        }
    }

    fn open_for_record(&mut self, record: &FlowRecord, host: &HostRecord) -> io::Result<Socket> {
        if record.direction == Direction::Inbound {
            return self
                .sockets
                .open(Side::Host, host.peer.addr.family(), Protocol::Tcp);
        }
        let refused = |_| io::Error::other("the guest could not open it here");
        self.route_outward(&record.key()).map_err(refused)?;
        let target = Target {
            side: Side::Host,
            to: host.peer,
            scope: 0,
            from: None,
        };
        self.sockets.open_for(&target, Protocol::Tcp)
    }

    /// Puts a thawed flow into the table. Returns `false` if it was given up before.
    fn adopt(&mut self, record: &mut FlowRecord, parking: Parking) -> io::Result<bool> {
        let key = record.key();
        let (socket, peer) = match (parking, &record.host) {
            (Parking::Original(socket), Some(host)) => {
                // A flow starts without a peek offset, as do kernels that lack them.
                let _ = socket.set_option(libc::SOL_SOCKET, libc::SO_PEEK_OFF, -1);
                (socket, host.peer)
            }
            (Parking::Restored(socket), Some(host)) => {
                send_unsent(&socket, &host.image, &mut record.snapshot)?;
                (socket, host.peer)
            }
            _ => return Ok(false),
        };
        if record.direction == Direction::Inbound {
            // Thawing clears this, and its listener could then not be opened again.
            socket.enable(libc::SOL_SOCKET, libc::SO_REUSEADDR)?;
        }
        if let Some(stale) = self.flows.find(&key) {
            self.abort_tcp(stale);
        }
        if !self.has_room_for_flow() {
            socket.reset_on_close();
            return Ok(false);
        }
        // A connection needs its place in the table to be restored.
        let stand_in = Connection::to_guest(Seq(0), record.snapshot.receive_mss, self.now);
        let Some(id) = self.add_tcp(key, record.direction, stand_in, socket, peer) else {
            return Ok(false);
        };
        let restored = self.with_connection(id, |connection, host, _| {
            Connection::restore(&record.snapshot, host).map(|restored| *connection = restored)
        });
        if restored.flatten().is_none() {
            self.abort_tcp(id);
            return Err(io::Error::other(
                "its state is impossible, or holds too much data",
            ));
        }
        self.wake(id);
        Ok(true)
    }

    fn reset_guest(&mut self, record: &FlowRecord) {
        self.send_reset(&record.key(), record.snapshot.reset());
        self.counters.add(Counter::TcpResets, 1);
    }
}
