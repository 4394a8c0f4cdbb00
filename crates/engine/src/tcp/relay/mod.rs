//! A connection between the link and a socket: the state machine of [`passt_tcp`], with that socket.

mod connecting;
mod ending;
mod inspection;
mod moving;

use std::time::Instant;

use passt_inany::Endpoint;
use passt_linux::Interest;
use passt_tcp::{
    Connection, Ending, GuestSink, HostSide, Progress, Reset, Segment, Seq, max_segment_size,
};
use passt_wire::{Mac, Sink};

use self::ending::DELIVERY_INTERVAL;
use super::dial::{Dialed, Retry};
use super::inspect::{Filter, Filtered};
use super::socket::PeerSocket;
use super::{End, Fate, Resources};
use crate::api::{CloseReason, FlowState, FlowStatus};
use crate::io::pacing::{LARGE, SMALL, ShortBursts};
use crate::io::{EntryId, Env, LinkKey, Next, Side, Socket, set_traffic_class};
use crate::link::GuestLink;
use crate::link::icmp::GuestError;
use crate::policy::{Gatekeeper, Grant};

#[derive(Debug)]
pub(super) struct Relay {
    key: LinkKey,
    connection: Connection,
    socket: PeerSocket,
    /// The socket's peer.
    peer: Endpoint,
    peer_mac: Mac,
    /// We have connected the socket, and not accepted it.
    is_outbound: bool,
    /// The last data for the guest was small, and no bulk has come from the guest since.
    was_small: bool,
    /// The last data for the guest was a large burst.
    was_large: bool,
    /// What the socket marks its packets with.
    traffic_class: u8,
    waiting: Option<Box<Waiting>>,
    /// Present while the connection is inspected.
    filter: Option<Box<Filter>>,
}

/// What a connection waits for beside its state machine, at its start or its end.
#[expect(clippy::large_enum_variant, reason = "it is boxed where it is stored")]
#[derive(Debug)]
enum Waiting {
    /// A resolver or the proxy, of which there may be several to try.
    Server(Retry),
    /// The guest's answer to our SYN, until this time.
    Guest(Instant),
    /// The peer's acknowledgement of the rest, after both sides have closed.
    Delivery { next_look: Instant, until: Instant },
}

impl Relay {
    pub(super) fn new(
        key: LinkKey,
        connection: Connection,
        dialed: Dialed,
        link: &GuestLink,
    ) -> Self {
        Self {
            key,
            is_outbound: connection.unanswered_syn().is_some(),
            connection,
            socket: PeerSocket::new(dialed.socket),
            peer: dialed.peer,
            peer_mac: link.mac_of(key.peer.addr),
            was_small: false,
            was_large: false,
            traffic_class: 0,
            waiting: dialed.retry.map(|retry| Box::new(Waiting::Server(retry))),
            filter: None,
        }
    }

    pub(super) fn key(&self) -> &LinkKey {
        &self.key
    }

    pub(super) fn socket(&self) -> &dyn Socket {
        self.socket.get()
    }

    /// Gives the peer's packets the DSCP that the guest uses.
    #[inline]
    pub(super) fn set_traffic_class(&mut self, class: u8) {
        if std::mem::replace(&mut self.traffic_class, class) != class {
            set_traffic_class(self.socket(), self.peer.addr.family(), class);
        }
    }

    /// Calls `act` with the connection and all that it needs, and counts what it moves.
    #[inline]
    fn with_host<T>(
        &mut self,
        id: EntryId,
        resources: &mut Resources,
        env: &mut Env,
        act: impl FnOnce(&mut Connection, &mut HostSide<'_, Filtered<'_>>) -> T,
    ) -> T {
        let (connection, now) = (&mut self.connection, env.now());
        let peer = self.socket.lend(id, &mut resources.scratch, env);
        let socket = &mut Filtered::new(peer, self.filter.as_deref_mut());
        let (from_guest, to_guest) = (connection.bytes_from_guest(), connection.bytes_to_guest());
        let result = act(
            connection,
            &mut HostSide::new(socket, &mut resources.pool, now),
        );
        env.count_traffic(Side::Guest, connection.bytes_from_guest() - from_guest);
        env.count_traffic(Side::Host, connection.bytes_to_guest() - to_guest);
        result
    }

    /// Writes the guest's data to the socket.
    #[inline]
    pub(super) fn on_segments<'a, 'b: 'a>(
        &mut self,
        id: EntryId,
        segments: impl Iterator<Item = &'a Segment<'b>>,
        resources: &mut Resources,
        env: &mut Env,
    ) {
        let mut segments = segments.peekable();
        if let Some(first) = segments.peek() {
            self.set_traffic_class(first.traffic_class);
        }
        let (before, now) = (self.connection.bytes_from_guest(), env.now());
        self.with_host(id, resources, env, |connection, host| {
            connection.on_segments(segments, host)
        });
        let len = self.connection.bytes_from_guest() - before;
        self.was_small &= len <= SMALL;
        if self.was_small && len > 0 {
            env.interactive().download_pause().on_request(now);
        }
    }

    pub(super) fn on_ready(
        &mut self,
        id: EntryId,
        ready: Interest,
        resources: &mut Resources,
        env: &mut Env,
    ) {
        let is_delivering = self.is_delivering();
        self.with_host(id, resources, env, |connection, host| {
            host.socket.on_ready(ready);
            if is_delivering {
                return;
            }
            if ready.contains(Interest::ERROR) && !host.socket.is_refusing() {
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

    pub(super) fn on_guest_error(&mut self, error: GuestError) {
        if let GuestError::TooBig { mtu, seq } = error {
            let mss = max_segment_size(self.key.guest.addr.family(), Some(mtu));
            self.connection.on_too_big(seq, mss);
        }
    }

    /// Does what has become due. [`Self::serve`] must follow, unless the connection ends.
    pub(super) fn on_timer(
        &mut self,
        id: EntryId,
        resources: &mut Resources,
        gate: Option<&mut Gatekeeper>,
        env: &mut Env,
    ) -> Option<End> {
        let now = env.now();
        if let Some(Waiting::Delivery { next_look, .. }) = self.waiting.as_deref_mut() {
            *next_look = now + DELIVERY_INTERVAL;
            return None;
        }
        self.connection.on_timer(&mut resources.pool, now);
        self.on_connect_timer(id, resources, gate?, env)
    }

    /// Sends the guest what is due, and returns when the flow needs its next turn.
    #[inline]
    pub(super) fn serve(
        &mut self,
        id: EntryId,
        link: &mut dyn Sink,
        grant: &mut Grant,
        resources: &mut Resources,
        gate: Option<&mut Gatekeeper>,
        env: &mut Env,
    ) -> (Next, Fate) {
        if let Some(&Waiting::Delivery { until, .. }) = self.waiting.as_deref() {
            return (Next::Event, self.check_delivery(until, env.now()));
        }
        if let (Some(_), Some(gate)) = (&self.filter, gate)
            && let Some(reason) = self.inspect(id, grant, resources, gate, env)
        {
            return (Next::Event, Fate::close(reason));
        }
        (self.transmit(id, link, resources, env), self.fate())
    }

    #[inline]
    fn transmit(
        &mut self,
        id: EntryId,
        link: &mut dyn Sink,
        resources: &mut Resources,
        env: &mut Env,
    ) -> Next {
        if self.was_large && env.interactive().download_pause().holds_download() {
            return Next::Turn;
        }
        let (addressing, now) = (env.addressing(&self.key, self.peer_mac), env.now());
        let link: &mut dyn Sink = match env.interactive().expects_message(now) {
            true => &mut ShortBursts(link),
            false => link,
        };
        let guest = &mut GuestSink::new(link, &addressing);
        let before = self.connection.bytes_to_guest();
        let progress = self.with_host(id, resources, env, |connection, host| {
            connection.transmit(guest, host)
        });
        self.note_sent(self.connection.bytes_to_guest() - before, env);
        match progress {
            Progress::More => Next::Turn,
            Progress::Blocked => Next::LinkRoom,
            Progress::Idle if self.filter.as_deref_mut().is_some_and(Filter::take_change) => {
                Next::Turn
            }
            Progress::Idle => Next::Event,
        }
    }

    /// One small piece may be the head or the tail of a download. Two in a row are messages.
    #[inline]
    fn note_sent(&mut self, len: u64, env: &mut Env) {
        if len == 0 {
            return;
        }
        let (is_small, now) = (len <= SMALL, env.now());
        if is_small && self.was_small {
            env.interactive().on_message(now);
        }
        self.was_small = is_small;
        self.was_large = len >= LARGE;
    }

    #[inline]
    pub(super) fn fate(&self) -> Fate {
        let own_deadline = match self.waiting.as_deref() {
            None => None,
            Some(Waiting::Delivery { next_look, .. }) => return Fate::Keep(Some(*next_look)),
            Some(Waiting::Server(retry)) => retry.deadline(),
            Some(Waiting::Guest(deadline)) => Some(*deadline),
        };
        match self.connection.ending() {
            Some(_) if self.filter.as_deref().is_some_and(Filter::is_refusing) => {
                Fate::close(CloseReason::Denied)
            }
            Some(Ending::Finished) if self.filter.as_deref().is_some_and(Filter::holds_data) => {
                Fate::close(CloseReason::Reset)
            }
            Some(Ending::Finished) => Fate::close(CloseReason::Finished),
            Some(Ending::Aborted) if self.connection.was_refused() => Fate::End(End::Refused),
            Some(Ending::Aborted) => Fate::close(CloseReason::Reset),
            None => {
                let inspection = self.filter.as_deref().and_then(Filter::deadline);
                Fate::Keep(
                    self.connection
                        .deadline()
                        .into_iter()
                        .chain(own_deadline)
                        .chain(inspection)
                        .min(),
                )
            }
        }
    }

    /// Returns the connection's new deadline.
    pub(super) fn on_link_up(&mut self, now: Instant) -> Option<Instant> {
        self.connection.on_link_up(now);
        self.connection.deadline()
    }

    pub(super) fn unanswered_syn(&self) -> Option<Seq> {
        self.connection.unanswered_syn()
    }

    pub(super) fn is_superseded_by(&self, syn: &Segment<'_>) -> bool {
        self.connection.is_superseded_by(syn)
    }

    pub(super) fn on_forgotten(&mut self) {
        self.connection.on_forgotten();
    }

    pub(super) fn describe(&self, status: &mut FlowStatus) {
        status.guest = self.key.guest;
        status.guest_peer = self.key.peer;
        status.host = self.socket().local().ok();
        status.host_peer = Some(self.peer);
        status.state = FlowState::Tcp(self.connection.state());
        status.bytes_from_guest = self.connection.bytes_from_guest();
        status.bytes_to_guest = self.connection.bytes_to_guest();
    }
}

pub(super) fn send_reset(key: &LinkKey, peer_mac: Mac, reset: Reset, env: &mut Env) {
    let addressing = env.addressing(key, peer_mac);
    // The outbox counts what it drops.
    let _ = reset.send(&mut GuestSink::new(env.outbox(), &addressing));
}
