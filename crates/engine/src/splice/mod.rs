//! TCP between the loopback interfaces of the host and a namespace, socket to socket.

mod half;
mod pipes;

use std::io;

use passt_flow::FlowId;
use passt_inany::Endpoint;
use passt_linux::{Interest, Socket};
use passt_rules::{Direction, Protocol};

use self::half::Half;
pub(crate) use self::pipes::Pipes;
use crate::FlowStatus;
use crate::counters::Counter;
use crate::flow::{Flow, Key, Kind, Place};
use crate::routing::Arrival;
use crate::schedule::Next;
use crate::sockets::{Side, Target};
use crate::state::State;
use crate::tcp::INTEREST;

const CLIENT: usize = 0;
const SERVER: usize = 1;

#[derive(Debug)]
pub(crate) struct SpliceFlow {
    /// To the client and to the server.
    sockets: [Socket; 2],
    /// The stream from each.
    halves: [Half; 2],
    arrival: Arrival,
    server: Endpoint,
    connected: bool,
    /// A socket has failed. What can be delivered at once is, and then both are reset.
    failed: bool,
}

impl SpliceFlow {
    pub(crate) fn on_ready(&mut self, end: usize, ready: Interest) {
        self.halves[end].on_source_ready(ready);
        self.halves[1 - end].on_destination_ready(ready);
        self.failed |= ready.contains(Interest::ERROR);
        if end == SERVER && !self.connected {
            // A server may accept and reset before we look.
            let has_accepted = |error: io::Error| {
                matches!(error.raw_os_error(), Some(libc::ECONNRESET | libc::EPIPE))
            };
            self.connected = !ready.contains(Interest::ERROR)
                || self.sockets[SERVER].take_error().is_some_and(has_accepted);
        }
    }

    fn pump(&mut self, pipes: &mut Pipes, scratch: &mut [u8]) {
        for from in [CLIENT, SERVER] {
            let (half, [source, destination]) = (
                &mut self.halves[from],
                [from, 1 - from].map(|end| &self.sockets[end]),
            );
            if half.pump(source, destination, pipes, scratch).is_err() {
                self.failed = true;
                half.abandon(pipes);
            }
        }
        for from in [CLIENT, SERVER] {
            // With both streams over, closing the sockets says the same.
            let is_needed = !self.failed && !self.halves[1 - from].is_delivered();
            let half = &mut self.halves[from];
            if is_needed && half.is_delivered() && !std::mem::replace(&mut half.shut_down, true) {
                self.failed = self.sockets[1 - from].shutdown().is_err();
            }
        }
    }

    pub(crate) fn holds_data(&self) -> bool {
        self.halves.iter().any(Half::holds_data)
    }

    /// Makes closing reset both sides, if data would be lost.
    pub(crate) fn reset_if_unfinished(&self) {
        if self.holds_data() {
            self.sockets.iter().for_each(Socket::reset_on_close);
        }
    }

    /// The bytes from the guest, and to it.
    fn totals(&self) -> [u64; 2] {
        let guest = self.end_on(Side::Guest);
        [guest, 1 - guest].map(|end| self.halves[end].total)
    }

    fn end_on(&self, side: Side) -> usize {
        if self.arrival.side == side {
            CLIENT
        } else {
            SERVER
        }
    }

    pub(crate) fn describe(&self, status: &mut FlowStatus) {
        let (host, guest) = (self.end_on(Side::Host), self.end_on(Side::Guest));
        let remote = [self.arrival.client, self.server];
        (status.host, status.host_peer) = (self.sockets[host].local().ok(), Some(remote[host]));
        status.guest = remote[guest];
        status.guest_peer = self.sockets[guest].local().unwrap_or(status.guest_peer);
        [status.bytes_from_guest, status.bytes_to_guest] = self.totals();
        status.state = match (
            self.connected,
            self.halves[guest].ended,
            self.halves[host].ended,
        ) {
            (false, ..) => "connecting",
            (_, false, false) => "established",
            (_, true, false) => "guest-closed",
            (_, false, true) => "peer-closed",
            (_, true, true) => "closing",
        };
    }

    pub(crate) fn release(self, pipes: &mut Pipes) {
        self.halves
            .into_iter()
            .for_each(|mut half| half.abandon(pipes));
    }
}

impl State {
    /// Joins `client` to a new connection to `target`.
    pub(crate) fn open_splice(&mut self, client: Socket, arrival: &Arrival, target: &Target) {
        let server = match self.sockets.connect(target) {
            Ok(server) => server,
            Err(error) => {
                self.note_failure(target.to, &error);
                return self.fall_back(client, arrival);
            }
        };
        let place = Place::Spliced(self.serial.next());
        let key = Key {
            place,
            protocol: Protocol::Tcp,
            remote: arrival.client,
            local: arrival.asked,
        };
        let direction = if arrival.side == Side::Host {
            Direction::Inbound
        } else {
            Direction::Outbound
        };
        let (sockets, halves) = ([client, server], Default::default());
        let splice = SpliceFlow {
            sockets,
            halves,
            arrival: *arrival,
            server: target.to,
            connected: false,
            failed: false,
        };
        let Some(id) = self.add_flow(key, None, direction, Kind::Splice(splice)) else {
            return;
        };
        let Some(Flow {
            kind: Kind::Splice(splice),
            ..
        }) = self.flows.get(id)
        else {
            return;
        };
        let mut ends = self.flow_watchers.iter().zip(&splice.sockets);
        if let Err(error) =
            ends.try_for_each(|(watcher, socket)| watcher.add(socket, id.to_bits(), INTEREST))
        {
            splice.sockets.iter().for_each(Socket::reset_on_close);
            self.note_no_socket(&error);
            self.remove_flow(id);
        }
    }

    /// Tries the other IP version, or resets the client.
    fn fall_back(&mut self, client: Socket, arrival: &Arrival) {
        match arrival.fallback() {
            Some(arrival) => self.pass_on(client, &arrival),
            None => client.reset_on_close(),
        }
    }

    pub(crate) fn serve_splice(&mut self, id: FlowId) -> Next {
        let Some(Flow {
            kind: Kind::Splice(splice),
            ..
        }) = self.flows.get_mut(id)
        else {
            return Next::Event;
        };
        if !splice.connected {
            if splice.failed {
                self.on_splice_refused(id);
            }
            return Next::Event;
        }
        let before = splice.totals();
        splice.pump(&mut self.pipes, &mut self.scratch);
        for (index, counter) in [Counter::BytesFromGuest, Counter::BytesToGuest]
            .into_iter()
            .enumerate()
        {
            self.counters
                .add(counter, splice.totals()[index] - before[index]);
        }
        if splice.halves.iter().any(Half::has_work) {
            return Next::Turn;
        }
        if splice.failed {
            splice.sockets.iter().for_each(Socket::reset_on_close);
            self.counters.add(Counter::TcpResets, 1);
        }
        if splice.failed || splice.halves.iter().all(Half::is_delivered) {
            self.remove_flow(id);
        }
        Next::Event
    }

    fn on_splice_refused(&mut self, id: FlowId) {
        if let Some(Flow {
            kind:
                Kind::Splice(SpliceFlow {
                    sockets: [client, _],
                    arrival,
                    ..
                }),
            ..
        }) = self.flows.remove(id)
        {
            // It may be about to be watched under another flow's token.
            let _ = self.flow_watchers[CLIENT].remove(&client);
            self.fall_back(client, &arrival);
        }
    }
}
