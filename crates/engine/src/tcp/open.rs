//! Opening translated connections, from either side.

use std::io;

use passt_flow::FlowId;
use passt_inany::{Endpoint, Port};
use passt_linux::Socket;
use passt_rules::Direction;
use passt_tap::Bytes;
use passt_tcp::{Connection, GuestSide, Reset, Segment, Seq, max_segment_size};

use super::{Alternative, INTEREST, PeerSocket, TcpFlow};
use crate::counters::Counter;
use crate::flow::{Flow, Key, Kind};
use crate::icmp::Unreachable;
use crate::resolvers::PATIENCE;
use crate::routing::{Arrival, Outward};
use crate::state::State;

/// The port whose failures say that a resolver is down; few speak TLS on the other.
const PLAIN_DNS: Port = Port(53);

/// A socket that is connecting, to whom, and what to try next.
type Attempt = (Socket, Endpoint, Option<Alternative>);

impl State {
    pub(crate) fn on_syn(&mut self, key: &Key, syn: &Segment<'_>) {
        if let Some(id) = self.flows.find(key) {
            if self.with_connection(id, |connection, _, _| connection.is_superseded_by(syn))
                != Some(true)
            {
                return self.on_segments(id, [syn].into_iter());
            }
            self.with_connection(id, |connection, _, _| connection.on_forgotten());
            self.settle_tcp(id);
            // If the old one still has data to write, the guest will ask again.
            if self.flows.get(id).is_some() {
                return;
            }
        }
        match self.open_for_guest(key, syn) {
            Ok(()) => {}
            Err(Some(why)) => self.report_unanswered(key, why, syn.seq()),
            Err(None) => self.refuse_segment(key, syn),
        }
    }

    /// The error says why the destination is unreachable, or is `None` for a reset.
    fn open_for_guest(&mut self, key: &Key, syn: &Segment<'_>) -> Result<(), Option<Unreachable>> {
        // A guest may put off acting on an ICMP error, so a denial is a reset.
        let outward = self
            .route_outward(key)
            .map_err(|why| (why != Unreachable::Prohibited).then_some(why))?;
        self.has_room_for_flow().then_some(()).ok_or(None)?;
        let attempt = match outward {
            Outward::To(target) => self
                .sockets
                .connect(&target)
                .map(|socket| (socket, target.to, None)),
            Outward::Resolvers => self.connect_to_resolver(
                key.local.port,
                self.preference.first(),
                self.host.resolvers.len(),
            ),
        };
        let (socket, peer, alternative) =
            attempt.map_err(|error| self.note_failure(key.local, &error))?;
        let (isn, mss) = self.opening_values(key);
        let connection = Connection::from_guest(syn, isn, mss, self.now);
        let id = self
            .add_tcp(*key, Direction::Outbound, connection, socket, peer)
            .ok_or(None)?;
        self.set_alternative(id, alternative);
        Ok(())
    }

    /// Connects to the first of `count` resolvers, from number `first` on, that does not fail at once.
    fn connect_to_resolver(
        &mut self,
        port: Port,
        first: usize,
        count: usize,
    ) -> io::Result<Attempt> {
        let mut result = Err(io::Error::from_raw_os_error(libc::EHOSTUNREACH));
        for step in 0..count {
            let index = (first + step) % self.host.resolvers.len().max(1);
            let Some(target) = self.resolver(index, port) else {
                break;
            };
            let (left, until) = (count - step - 1, self.now + PATIENCE);
            let alternative = (left > 0).then_some(Alternative::Resolver { index, left, until });
            result = self
                .sockets
                .connect(&target)
                .map(|socket| (socket, target.to, alternative));
            if result.is_ok() {
                break;
            }
        }
        result
    }

    /// Passes a peer's connection on to the guest.
    pub(crate) fn open_to_guest(&mut self, key: Key, socket: Socket, arrival: &Arrival) {
        let (isn, mss) = self.opening_values(&key);
        let connection = Connection::to_guest(isn, mss, self.now);
        if let Some(id) = self.add_tcp(key, Direction::Inbound, connection, socket, arrival.client)
        {
            self.set_alternative(id, arrival.fallback().map(Alternative::Family));
            self.greet_if_unknown();
            self.wake(id);
        }
    }

    fn opening_values(&self, key: &Key) -> (Seq, u16) {
        let mss = max_segment_size(key.remote.addr.family(), self.config.guest.mtu);
        (self.isn.generate(key.remote, key.local, self.now), mss)
    }

    /// Adds a connection to the table, and watches its socket.
    pub(crate) fn add_tcp(
        &mut self,
        key: Key,
        direction: Direction,
        connection: Connection,
        socket: Socket,
        peer: Endpoint,
    ) -> Option<FlowId> {
        let (socket, peer_mac) = (PeerSocket::new(socket), self.guest.mac_of(key.local.addr));
        let tcp = TcpFlow {
            connection,
            socket,
            peer,
            peer_mac,
            alternative: None,
        };
        let id = self.add_flow(key, None, direction, Kind::Tcp(tcp))?;
        self.watch_tcp(id).then_some(id)
    }

    /// Returns whether the flow is still there.
    fn watch_tcp(&mut self, id: FlowId) -> bool {
        let Some(Flow {
            kind: Kind::Tcp(tcp),
            ..
        }) = self.flows.get(id)
        else {
            return false;
        };
        let Err(error) = self.flow_watchers[0].add(&tcp.socket.socket, id.to_bits(), INTEREST)
        else {
            return true;
        };
        self.note_no_socket(&error);
        self.abort_tcp(id);
        false
    }

    fn set_alternative(&mut self, id: FlowId, alternative: Option<Alternative>) {
        if let Some(Alternative::Resolver { until, .. }) = alternative {
            self.flows.wake_by(id, until);
        }
        if let Some(tcp) = self.tcp_flow(id) {
            tcp.alternative = alternative.map(Box::new);
        }
    }

    pub(super) fn on_opening_timer(&mut self, id: FlowId) {
        let now = self.now;
        let Some(tcp) = self
            .tcp_flow(id)
            .filter(|tcp| tcp.connection.unanswered_syn().is_some())
        else {
            return;
        };
        match tcp.alternative.as_deref() {
            Some(&Alternative::Resolver { until, .. }) if now < until => {
                self.flows.wake_by(id, until)
            }
            _ => _ = self.try_next_resolver(id),
        }
    }

    /// Returns whether there was another to try.
    fn try_next_resolver(&mut self, id: FlowId) -> bool {
        let Some(tcp) = self.tcp_flow(id) else {
            return false;
        };
        let (port, alternative) = (tcp.peer.port, tcp.alternative.take());
        let Some(&Alternative::Resolver { index, left, .. }) = alternative.as_deref() else {
            return false;
        };
        if port == PLAIN_DNS {
            self.preference
                .on_failure(index, self.host.resolvers.len(), self.now);
        }
        let Ok((socket, peer, alternative)) = self.connect_to_resolver(port, index + 1, left)
        else {
            return false;
        };
        self.counters.add(Counter::DnsFailovers, 1);
        if let Some(tcp) = self.tcp_flow(id) {
            (tcp.socket, tcp.peer) = (PeerSocket::new(socket), peer);
        }
        self.set_alternative(id, alternative);
        self.watch_tcp(id);
        true
    }

    pub(super) fn on_connect_failed(&mut self, id: FlowId, error: Option<io::Error>) {
        if self.try_next_resolver(id) {
            return;
        }
        let Some(Flow {
            key,
            kind: Kind::Tcp(tcp),
            ..
        }) = self.flows.get_mut(id)
        else {
            return;
        };
        match (
            error.as_ref().and_then(Unreachable::from_error),
            tcp.connection.unanswered_syn(),
        ) {
            (Some(why), Some(seq)) => {
                let key = *key;
                self.report_unanswered(&key, why, seq);
                self.remove_flow(id);
            }
            _ => tcp.connection.reset(),
        }
    }

    /// The guest has refused or reset the connection, or has been told that the peer did.
    pub(super) fn on_aborted(&mut self, id: FlowId) {
        let alternative = self
            .tcp_flow(id)
            .filter(|tcp| tcp.connection.was_refused())
            .and_then(|tcp| tcp.alternative.take());
        let Some(&Alternative::Family(arrival)) = alternative.as_deref() else {
            return self.abort_tcp(id);
        };
        if let Some(Flow {
            kind: Kind::Tcp(tcp),
            ..
        }) = self.flows.remove(id)
        {
            // It is about to be watched under another flow's token.
            let _ = self.flow_watchers[0].remove(&tcp.socket.socket);
            self.pass_on(tcp.socket.socket, &arrival);
        }
    }

    fn report_unanswered(&mut self, key: &Key, why: Unreachable, syn: Seq) {
        self.report_unreachable(key, why, Bytes::new(&[syn.0.to_be_bytes()[..].into()]));
    }

    /// Answers a segment that belongs to no connection.
    pub(crate) fn refuse_segment(&mut self, key: &Key, segment: &Segment<'_>) {
        if let Some(reset) = Reset::answering(segment) {
            self.send_reset(key, reset);
        }
    }

    pub(crate) fn send_reset(&mut self, key: &Key, reset: Reset) {
        let route = &self.guest.route(key, self.guest.mac_of(key.local.addr));
        // The outbox counts what it drops.
        let _ = reset.send(&mut GuestSide::new(&mut self.outbox, route));
    }
}
