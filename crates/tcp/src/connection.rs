//! A connection's life: opening, the two streams, and ending.

mod ending;
mod input;
mod keep_alive;
mod output;
mod timers;

use std::time::Instant;

pub(crate) use self::ending::Departure;
use self::keep_alive::PeerProbe;
use crate::linger::Linger;
use crate::receiver::Receiver;
use crate::sender::{self, Sender};
use crate::timestamps::{self, Timestamp, Timestamps};
use crate::{ConnectionState, HostSide, HostSocket, Pool, Segment, Seq, window};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    /// The guest has sent a SYN, and the socket is connecting.
    Connecting,
    /// The socket has connected, and the guest is told so.
    SynReceived,
    /// A peer has connected, and the guest is asked.
    SynSent,
    Established,
    /// The guest is gone, and the peer is still to get what the guest sent.
    Draining(Departure),
    /// The socket has failed, and the guest is still to get what the peer sent.
    Flushing,
    /// The guest is to be sent a reset.
    Resetting,
    /// The guest has answered our SYN with a reset.
    Refused,
    Aborted,
    /// The guest is gone, and the socket has taken all of its stream.
    Finished,
}

/// One translated TCP connection. See the [crate's contract](crate#calling-contract).
#[derive(Debug)]
pub struct Connection {
    pub(crate) state: State,
    pub(crate) rx: Receiver,
    pub(crate) tx: Sender,
    /// The number of the guest's SYN.
    guest_isn: Seq,
    /// The segment size that we offer.
    pub(crate) mss: u16,
    /// The most payload that the guest puts in a segment.
    guest_mss: u16,
    /// Until the guest's SYN has come, this is only an offer.
    pub(crate) timestamps: Option<Timestamps>,
    /// Our SYN is to be sent, perhaps again.
    pub(crate) syn_due: bool,
    /// An acknowledgement from an earlier connection, which a reset must clear away.
    stale_ack: Option<Seq>,
    last_heard: Instant,
    /// Keep-alives that the guest has not answered.
    probes: u16,
    peer_probe: Option<Box<PeerProbe>>,
    socket_failed: bool,
    /// Only while draining or flushing, which few connections come to.
    linger: Option<Box<Linger>>,
    /// The timestamp in the guest's SYN.
    syn_timestamp: Option<u32>,
}

impl Connection {
    pub(crate) fn new(state: State, first: Seq, mss: u16, now: Instant) -> Self {
        Self {
            state,
            rx: Receiver::new(Seq(0), window::SCALE),
            tx: Sender::new(first),
            guest_isn: Seq(0),
            mss,
            guest_mss: mss,
            timestamps: None,
            syn_due: state == State::SynSent,
            stale_ack: None,
            last_heard: now,
            probes: 0,
            peer_probe: None,
            socket_failed: false,
            linger: None,
            syn_timestamp: None,
        }
    }

    /// The guest has sent `syn`, and a socket is connecting for it. The guest gets
    /// no answer before [`on_writable`](Self::on_writable) or [`reset`](Self::reset).
    ///
    /// `mss` is the segment size to offer; see [`max_segment_size`](crate::max_segment_size).
    pub fn from_guest(syn: &Segment<'_>, isn: Seq, mss: u16, now: Instant) -> Self {
        let mut connection = Self::new(State::Connecting, isn + 1, mss, now);
        connection.take_syn(syn);
        connection
    }

    /// A peer has connected, and the guest is to be asked.
    pub fn to_guest(isn: Seq, mss: u16, now: Instant) -> Self {
        Self::new(State::SynSent, isn + 1, mss, now)
    }

    /// Makes a connection that has just been opened use timestamps, if the guest does.
    /// Without them a guest cannot reuse a port that is in `TIME-WAIT`.
    ///
    /// The segment size on offer shrinks by up to 31 bytes, to one that Linux copies faster.
    /// The clock counts from `epoch`, which must be the same for all of a guest's connections.
    #[must_use]
    pub fn with_timestamps(mut self, epoch: Instant) -> Self {
        // Zero would read as "nothing to echo" when it comes back.
        let offer = Timestamps::new(epoch, Timestamp { value: 1, echo: 0 });
        match self.state {
            State::SynSent => {
                self.mss = timestamps::aligned_mss(self.mss);
                self.timestamps = Some(offer);
            }
            State::Connecting if self.syn_timestamp.is_some() => {
                self.mss = timestamps::aligned_mss(self.mss);
                self.agree_on_timestamps(Some(offer));
            }
            _ => {}
        }
        self
    }

    fn take_syn(&mut self, syn: &Segment<'_>) {
        let scale = syn.options.window_scale.map_or(0, |_| window::SCALE);
        self.guest_isn = syn.seq;
        self.rx = Receiver::new(syn.seq + 1, scale);
        self.tx.negotiate(&syn.options, syn.window.into());
        self.syn_timestamp = syn.options.timestamp.map(|timestamp| timestamp.value);
        self.agree_on_timestamps(self.timestamps);
    }

    fn agree_on_timestamps(&mut self, offer: Option<Timestamps>) {
        let agreed = offer.zip(self.syn_timestamp);
        self.set_timestamps(agreed.map(|(offer, value)| offer.echoing(value)));
    }

    /// Segment sizes count options as payload (RFC 6691), so both shrink with timestamps.
    pub(crate) fn set_timestamps(&mut self, timestamps: Option<Timestamps>) {
        self.timestamps = timestamps;
        self.tx.options_len = timestamps.map_or(0, |_| timestamps::OPTION_LEN);
        let mss = self.mss.min(self.tx.mss);
        self.guest_mss = mss.saturating_sub(self.tx.options_len).max(1);
    }

    /// The number of the guest's SYN, if that still awaits the socket's connecting.
    pub fn unanswered_syn(&self) -> Option<Seq> {
        (self.state == State::Connecting).then_some(self.guest_isn)
    }

    /// Whether the handshake is still under way.
    pub fn is_opening(&self) -> bool {
        matches!(
            self.state,
            State::Connecting | State::SynReceived | State::SynSent
        )
    }

    /// Whether the guest answered our SYN with a reset, which leaves the socket untouched.
    pub fn was_refused(&self) -> bool {
        self.state == State::Refused
    }

    /// Whether `segment` opens another connection between the same endpoints.
    /// The guest has then forgotten this one.
    pub fn is_superseded_by(&self, segment: &Segment<'_>) -> bool {
        segment.is_opening() && segment.seq != self.guest_isn && self.state != State::SynSent
    }

    /// The bytes that the guest was told have arrived, and that the socket has yet to take.
    pub fn bytes_held(&self) -> usize {
        self.rx.held_len()
    }

    /// The socket has data to read, or its peer has closed.
    pub fn on_readable(&mut self) {
        self.tx.readable = true;
    }

    /// The socket has connected, or has room to write.
    pub fn on_writable(&mut self, host: &mut HostSide<'_, impl HostSocket>) {
        match self.state {
            State::Connecting => {
                self.state = State::SynReceived;
                self.syn_due = true;
                self.last_heard = host.now;
            }
            State::Established | State::Draining(_) => {
                if self.is_over_for_guest() {
                    // The guest has no more to say, so the peer's progress keeps the connection.
                    self.last_heard = host.now;
                }
                let written = self.rx.on_writable(host);
                self.after_write(written, host);
            }
            _ => {}
        }
    }

    /// A router in the guest has reported that the segment at `seq` was too big, and that `mss`
    /// would fit; see [`max_segment_size`](crate::max_segment_size). A report about anything
    /// but data in flight is ignored (RFC 5927).
    pub fn on_too_big(&mut self, seq: Seq, mss: u16) {
        self.tx.on_too_big(seq, mss);
    }

    /// A guest has appeared on the link, so that waiting longer to resend is pointless.
    pub fn on_link_up(&mut self, now: Instant) {
        self.tx.rtt.backoff = 0;
        self.tx.timer = self.tx.timer.map(|_| now);
    }

    /// Acts on the result of writing to the socket, and passes on the guest's FIN when it is due.
    fn after_write(
        &mut self,
        written: std::io::Result<()>,
        host: &mut HostSide<'_, impl HostSocket>,
    ) {
        // With both streams over, closing the socket says the same.
        let must_shut_down =
            written.is_ok() && self.rx.pass_fin() && self.tx.fin != sender::Fin::Acked;
        if written.is_err() || (must_shut_down && host.socket.shutdown().is_err()) {
            self.reset();
        }
    }

    /// Gives back what the connection holds of `pool`, for other connections to use.
    /// Dropping it also keeps the pool's accounts right, but frees the memory.
    pub fn release(mut self, pool: &mut Pool) {
        self.rx.release(pool);
    }

    /// Moves what the connection holds of the pool `from` to the pool `to`, which later
    /// calls must then pass. That may leave `to` above its limit; see [`Pool::is_crowded`].
    pub fn change_pool(&mut self, from: &mut Pool, to: &mut Pool) {
        self.rx.change_pool(from, to);
    }

    /// How far the connection has come.
    pub fn state(&self) -> ConnectionState {
        let peer_closed = self.tx.fin != sender::Fin::Unseen;
        match (self.state, self.rx.is_complete(), peer_closed) {
            (State::Connecting, ..) => ConnectionState::Connecting,
            (State::SynReceived, ..) => ConnectionState::SynReceived,
            (State::SynSent, ..) => ConnectionState::SynSent,
            (State::Established, false, false) => ConnectionState::Established,
            (State::Established, true, false) => ConnectionState::GuestClosed,
            (State::Established, false, true) => ConnectionState::PeerClosed,
            _ => ConnectionState::Closing,
        }
    }

    /// The payload bytes passed from the guest to the socket.
    pub fn bytes_from_guest(&self) -> u64 {
        self.rx.total
    }

    /// The payload bytes sent to the guest, each counted once.
    pub fn bytes_to_guest(&self) -> u64 {
        self.tx.total
    }
}
