//! A translated TCP connection: the state machine of [`passt_tcp`], with its socket.

mod dialing;
mod gate;
mod socket;

use passt_flow::FlowId;
use passt_inany::Endpoint;
use passt_linux::Interest;
use passt_tcp::{
    Connection, Ending, GuestSink, HostSide, Progress, Reset, Segment, Snapshot, max_segment_size,
};
use passt_wire::{Mac, Sink};

use self::gate::{Gate, Gated};
use self::socket::{Closer, Peer, PeerSocket};
use crate::context::{Context, Fate};
use crate::dial::{Dialed, Search};
use crate::icmp::GuestError;
use crate::interactive::{LARGE, SMALL, ShortBursts};
use crate::key::{LinkKey, Owner, Token};
use crate::network::{Socket, set_traffic_class};
use crate::schedule::Next;
use crate::side::Side;
use crate::status::{CloseReason, FlowState, FlowStatus};
use crate::upload::{Stage, Upload};
use crate::view::View;

#[derive(Debug)]
pub(crate) struct TcpFlow {
    pub(crate) key: LinkKey,
    pub(crate) connection: Connection,
    /// The socket's peer.
    pub(crate) peer: Endpoint,
    socket: PeerSocket,
    peer_mac: Mac,
    /// We have connected the socket, and not accepted it.
    is_outbound: bool,
    /// The last data for the guest was small, and no bulk has come from the guest since.
    was_small: bool,
    /// The last data for the guest was a large burst.
    was_large: bool,
    /// What the socket marks its packets with.
    traffic_class: u8,
    /// Present while other resolvers are left to try, or the proxy has yet to connect.
    search: Option<Box<Search>>,
    /// Present while the fence reads the connection.
    gate: Option<Box<Gate>>,
}

impl TcpFlow {
    pub(crate) fn new(
        key: LinkKey,
        connection: Connection,
        dialed: Dialed,
        search: Option<Box<Search>>,
        view: &View,
    ) -> Self {
        Self {
            key,
            is_outbound: connection.unanswered_syn().is_some(),
            connection,
            peer: dialed.peer,
            socket: PeerSocket::new(dialed.socket),
            peer_mac: view.addresses.mac_of(key.peer.addr),
            was_small: false,
            was_large: false,
            traffic_class: 0,
            search,
            gate: None,
        }
    }

    pub(crate) fn socket(&self) -> &dyn Socket {
        &*self.socket.socket
    }

    /// Gives the peer's packets the DSCP that the guest uses.
    #[inline]
    pub(crate) fn mark(&mut self, class: u8) {
        if std::mem::replace(&mut self.traffic_class, class) != class {
            set_traffic_class(self.socket(), self.peer.addr.family(), class);
        }
    }

    /// Calls `act` with the connection and all that it needs, and counts what it moves.
    #[inline]
    fn with_host<T>(
        &mut self,
        id: FlowId,
        context: &mut Context,
        act: impl FnOnce(&mut Connection, &mut HostSide<'_, Gated<'_>>) -> T,
    ) -> T {
        let connection = &mut self.connection;
        let peer = Peer {
            inner: &mut self.socket,
            scratch: &mut context.scratch,
            network: &mut *context.network,
            token: Token(Owner::Flow(id, Side::Host)),
        };
        let gate = self.gate.as_deref_mut();
        let socket = &mut Gated { peer, gate };
        let (from_guest, to_guest) = (connection.bytes_from_guest(), connection.bytes_to_guest());
        let result = act(
            connection,
            &mut HostSide::new(socket, &mut context.pool, context.now),
        );
        let counters = &mut context.counters;
        counters.add_traffic(Side::Guest, connection.bytes_from_guest() - from_guest);
        counters.add_traffic(Side::Host, connection.bytes_to_guest() - to_guest);
        result
    }

    #[inline]
    pub(crate) fn on_segments<'a, 'b: 'a>(
        &mut self,
        id: FlowId,
        segments: impl Iterator<Item = &'a Segment<'b>>,
        context: &mut Context,
    ) {
        let mut segments = segments.peekable();
        if let Some(first) = segments.peek() {
            self.mark(first.traffic_class);
        }
        let before = self.connection.bytes_from_guest();
        self.with_host(id, context, |connection, host| {
            connection.on_segments(segments, host)
        });
        let len = self.connection.bytes_from_guest() - before;
        self.was_small &= len <= SMALL;
        if self.was_small && len > 0 {
            context.interactive.hold.on_request(context.now);
        }
    }

    pub(crate) fn on_ready(&mut self, id: FlowId, ready: Interest, context: &mut Context) {
        self.with_host(id, context, |connection, host| {
            host.socket.peer.on_ready(ready);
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

    pub(crate) fn on_guest_error(&mut self, error: GuestError) {
        if let GuestError::TooBig { mtu, seq } = error {
            let mss = max_segment_size(self.key.guest.addr.family(), Some(mtu));
            self.connection.on_too_big(seq, mss);
        }
    }

    /// Sends what is due, and returns when the flow needs its next turn.
    #[inline]
    pub(crate) fn serve(&mut self, id: FlowId, link: &mut dyn Sink, context: &mut Context) -> Next {
        if self.was_large && context.interactive.hold.holds_download() {
            return Next::Turn;
        }
        let addressing = context.addressing(&self.key, self.peer_mac);
        let link: &mut dyn Sink = match context.interactive.expects_message(context.now) {
            true => &mut ShortBursts(link),
            false => link,
        };
        let guest = &mut GuestSink::new(link, &addressing);
        let before = self.connection.bytes_to_guest();
        let progress = self.with_host(id, context, |connection, host| {
            connection.transmit_to(guest, host)
        });
        self.note_sent(self.connection.bytes_to_guest() - before, context);
        match progress {
            Progress::More => Next::Turn,
            Progress::Blocked => Next::LinkRoom,
            _ if self.gate.as_deref_mut().is_some_and(Gate::take_change) => Next::Turn,
            Progress::AckWaiting => Next::AckTimeout,
            Progress::Idle => Next::Event,
        }
    }

    /// One small piece may be the head or the tail of a download. Two in a row are messages.
    #[inline]
    fn note_sent(&mut self, len: u64, context: &mut Context) {
        if len == 0 {
            return;
        }
        let is_small = len <= SMALL;
        if is_small && self.was_small {
            context.interactive.on_message(context.now);
        }
        self.was_small = is_small;
        self.was_large = len >= LARGE;
    }

    #[inline]
    pub(crate) fn fate(&self) -> Fate {
        match self.connection.ending() {
            Some(Ending::Finished) if self.gate.as_deref().is_some_and(Gate::holds_data) => {
                Fate::Close(CloseReason::Reset)
            }
            Some(Ending::Finished) => Fate::Close(CloseReason::Finished),
            Some(Ending::Aborted) if self.connection.was_refused() => Fate::FallBack,
            Some(Ending::Aborted) => Fate::Close(CloseReason::Reset),
            None => {
                let search = self.search.as_ref().and_then(|search| search.deadline());
                let gate = self.gate.as_deref().and_then(Gate::deadline);
                Fate::Keep(
                    self.connection
                        .deadline()
                        .into_iter()
                        .chain(search)
                        .chain(gate)
                        .min(),
                )
            }
        }
    }

    /// The guest's side of the connection, if that is established.
    pub(crate) fn snapshot(&mut self, id: FlowId, context: &mut Context) -> Option<Snapshot> {
        if self.gate.as_deref().is_some_and(Gate::has_own_state) {
            return None;
        }
        self.with_host(id, context, |connection, host| {
            connection.snapshot(host.socket)
        })
    }

    /// Goes on from `saved`. Returns whether that makes sense, and there is room for its data.
    pub(crate) fn restore(&mut self, id: FlowId, saved: &Snapshot, context: &mut Context) -> bool {
        let restored = self.with_host(id, context, |_, host| Connection::restore(saved, host));
        restored
            .map(|restored| self.connection = restored)
            .is_some()
    }

    pub(crate) fn upload(&self) -> Upload {
        let is_shut_down = self.socket.first_to_close.is_some();
        let stage = if self.socket.has_failed {
            Stage::Failed
        } else if is_shut_down && self.socket().unread().is_ok_and(|unread| unread == 0) {
            // Closing a socket that has unread data would reset it.
            Stage::WithKernel
        } else if self.connection.is_over_for_guest() {
            Stage::Ending
        } else {
            Stage::Open
        };
        let queued = self.socket().unacknowledged().unwrap_or(0);
        let gated = self.gate.as_deref().is_some_and(Gate::holds_data);
        Upload {
            written: self.connection.bytes_from_guest(),
            undelivered: queued.saturating_sub(is_shut_down.into())
                + self.connection.bytes_held()
                + usize::from(gated),
            stage,
        }
    }

    /// Resets the guest's side. The peer still gets what the guest was told has arrived.
    pub(crate) fn dismiss_guest(&mut self, context: &mut Context) {
        if let Some(reset) = self.connection.dismiss_guest() {
            send_reset(&self.key, self.peer_mac, reset, context);
        }
    }

    /// Tells each side how the connection has ended.
    pub(crate) fn end(mut self, reason: CloseReason, context: &mut Context) {
        match (reason, self.socket.first_to_close) {
            (CloseReason::Finished, None) => self.socket().finish_on_close(),
            (CloseReason::Finished, Some(Closer::Guest)) if self.is_outbound => {
                context.note_time_wait(Side::Host, self.socket(), self.peer);
            }
            (CloseReason::Finished, Some(_)) => {}
            (_, first_to_close) => {
                if first_to_close.is_some() {
                    self.socket().reset_on_close();
                }
                context.note_reset(|| self.upload());
            }
        }
        if let Some(reset) = self.connection.abort() {
            send_reset(&self.key, self.peer_mac, reset, context);
        }
        self.connection.release(&mut context.pool);
    }

    /// Gives up the socket, no longer watched, without a word to either side.
    pub(crate) fn into_socket(self, context: &mut Context) -> Box<dyn Socket> {
        context.network.unwatch(self.socket());
        self.connection.release(&mut context.pool);
        self.socket.socket
    }

    pub(crate) fn describe(&self, status: &mut FlowStatus) {
        status.guest = self.key.guest;
        status.guest_peer = self.key.peer;
        status.host = self.socket().local().ok();
        status.host_peer = Some(self.peer);
        status.phase = FlowState::Tcp(self.connection.state());
        status.bytes_from_guest = self.connection.bytes_from_guest();
        status.bytes_to_guest = self.connection.bytes_to_guest();
    }
}

pub(crate) fn send_reset(key: &LinkKey, peer_mac: Mac, reset: Reset, context: &mut Context) {
    let addressing = context.addressing(key, peer_mac);
    // The outbox counts what it drops.
    let _ = reset.send_to(&mut GuestSink::new(&mut context.outbox, &addressing));
}
