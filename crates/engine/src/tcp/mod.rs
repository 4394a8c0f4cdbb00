//! Driving translated TCP connections with real sockets, the link and the clock.

mod open;
mod socket;

use std::time::Instant;

use passt_flow::FlowId;
use passt_inany::Endpoint;
use passt_linux::Interest;
use passt_tap::{Link, Mac, Route};
use passt_tcp::{Connection, Ending, GuestSide, HostSide, Progress, Segment};

pub(crate) use self::socket::{INTEREST, Peer, PeerSocket};
use crate::FlowStatus;
use crate::counters::Counter;
use crate::flow::Kind;
use crate::routing::Arrival;
use crate::schedule::Next;
use crate::state::State;

#[derive(Debug)]
pub(crate) struct TcpFlow {
    pub(crate) connection: Connection,
    pub(crate) socket: PeerSocket,
    /// The socket's peer.
    pub(crate) peer: Endpoint,
    peer_mac: Mac,
    /// What to try if this opening fails.
    alternative: Option<Box<Alternative>>,
}

#[derive(Debug)]
enum Alternative {
    /// The resolver after number `index`, of which `left` are untried; also once it is `until`.
    Resolver {
        index: usize,
        left: usize,
        until: Instant,
    },
    /// The guest's other IP version.
    Family(Arrival),
}

impl TcpFlow {
    pub(crate) fn describe(&self, status: &mut FlowStatus) {
        (status.host, status.host_peer) = (self.socket.socket.local().ok(), Some(self.peer));
        status.state = self.connection.state_name();
        status.bytes_from_guest = self.connection.bytes_from_guest();
        status.bytes_to_guest = self.connection.bytes_to_guest();
    }
}

impl State {
    pub(crate) fn tcp_flow(&mut self, id: FlowId) -> Option<&mut TcpFlow> {
        match &mut self.flows.get_mut(id)?.kind {
            Kind::Tcp(tcp) => Some(tcp),
            _ => None,
        }
    }

    /// Calls `act` with a connection and all that it needs, unless it is gone.
    #[inline]
    pub(crate) fn with_connection<T>(
        &mut self,
        id: FlowId,
        act: impl FnOnce(&mut Connection, &mut HostSide<'_, Peer<'_>>, &Route) -> T,
    ) -> Option<T> {
        let flow = self.flows.get_mut(id)?;
        let Kind::Tcp(tcp) = &mut flow.kind else {
            return None;
        };
        let (route, connection) = (
            self.guest.route(&flow.key, tcp.peer_mac),
            &mut tcp.connection,
        );
        let socket = &mut Peer {
            inner: &mut tcp.socket,
            scratch: &mut self.scratch,
            watcher: &self.flow_watchers[0],
            id,
        };
        let (from_guest, to_guest) = (connection.bytes_from_guest(), connection.bytes_to_guest());
        let result = act(
            connection,
            &mut HostSide::new(socket, &mut self.pool, self.now),
            &route,
        );
        self.counters.add(
            Counter::BytesFromGuest,
            connection.bytes_from_guest() - from_guest,
        );
        self.counters.add(
            Counter::BytesToGuest,
            connection.bytes_to_guest() - to_guest,
        );
        Some(result)
    }

    pub(crate) fn on_segments<'a, 'b: 'a>(
        &mut self,
        id: FlowId,
        segments: impl Iterator<Item = &'a Segment<'b>>,
    ) {
        self.with_connection(id, |connection, host, _| {
            connection.on_segments(segments, host)
        });
        self.wake(id);
    }

    pub(crate) fn on_tcp_ready(&mut self, id: FlowId, ready: Interest) {
        let Some(tcp) = self.tcp_flow(id) else { return };

        if tcp.connection.unanswered_syn().is_some() && ready.contains(Interest::ERROR) {
            let error = tcp.socket.socket.take_error();
            return self.on_connect_failed(id, error);
        }
        self.with_connection(id, |connection, host, _| {
            host.socket.on_ready(ready);
            if ready.contains(Interest::ERROR) {
                return connection.reset();
            }
            if ready.intersects(Interest::READ | Interest::READ_CLOSED | Interest::URGENT) {
                connection.on_readable();
            }
            if ready.contains(Interest::WRITE) {
                connection.on_writable(host);
            }
        });
    }

    pub(crate) fn on_tcp_timer(&mut self, id: FlowId) {
        self.with_connection(id, |connection, host, _| {
            connection.on_timer(host.pool, host.now)
        });
        self.on_opening_timer(id);
        self.greet_if_unknown();
        // A flow that waits for the link gets no turn, but its time may be up.
        self.settle_tcp(id);
        self.wake(id);
    }

    pub(crate) fn serve_tcp(&mut self, id: FlowId, link: &mut dyn Link) -> Next {
        let progress = self.with_connection(id, |connection, host, route| {
            connection.transmit(&mut GuestSide::new(link, route), host)
        });
        self.settle_tcp(id);
        match progress {
            Some(Progress::More) => Next::Turn,
            Some(Progress::Blocked) => Next::LinkRoom,
            Some(Progress::AckWaiting) => {
                self.schedule.defer_ack(id, self.now);
                Next::Event
            }
            Some(Progress::Idle) | None => Next::Event,
        }
    }

    /// Closes a connection that is over, or sets its timer.
    fn settle_tcp(&mut self, id: FlowId) {
        let Some(tcp) = self.tcp_flow(id) else {
            return;
        };
        match tcp.connection.ending() {
            Some(Ending::Finished) => self.remove_flow(id),
            Some(Ending::Aborted) => self.on_aborted(id),
            None => {
                if !tcp.connection.is_opening() {
                    tcp.alternative = None;
                }
                if let Some(deadline) = tcp.connection.deadline() {
                    self.flows.wake_by(id, deadline);
                }
            }
        }
    }

    /// Removes a flow so that its peer sees a reset. The guest is not told.
    pub(crate) fn abort_tcp(&mut self, id: FlowId) {
        if let Some(tcp) = self.tcp_flow(id) {
            tcp.socket.socket.reset_on_close();
            self.counters.add(Counter::TcpResets, 1);
        }
        self.remove_flow(id);
    }

    /// Lets out the acknowledgements that no reply has carried.
    pub(crate) fn hurry_acks(&mut self) {
        while let Some(id) = self.schedule.pop_waiting_ack() {
            if self
                .tcp_flow(id)
                .is_some_and(|tcp| tcp.connection.hurry_ack())
            {
                self.wake(id);
            }
        }
    }

    /// The guest has become reachable, so what waits for a timeout need not.
    pub(crate) fn resend_now(&mut self) {
        let ids: Vec<_> = self.flows.iter().map(|(id, _)| id).collect();
        for id in ids {
            self.with_connection(id, |connection, host, _| connection.on_link_up(host.now));
            self.settle_tcp(id);
        }
    }
}
