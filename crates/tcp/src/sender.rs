//! The stream from the socket to the guest.

use std::io;
use std::time::{Duration, Instant};

use passt_wire::{Full, SpanMut};

use crate::guest_sink::{DataRequest, Header};
use crate::ranges::Range;
use crate::recovery::Recovery;
use crate::rtt::Rtt;
use crate::segment::{Flags, Options};
use crate::{GuestSink, HostSide, HostSocket, Peeked, Rest, Segment, Seq};

/// The most bytes asked for in one socket read. Lending room costs a link by the byte,
/// so the amount doubles only while reads fill it.
const MIN_BURST: usize = 64 << 10;
const MAX_BURST: usize = 1 << 20;
/// How long a guest may sit on the acknowledgement of a lone segment.
const DELAYED_ACK: Duration = Duration::from_millis(200);
/// A smaller segment size would only make work.
const MIN_MSS: u16 = 32;

/// How far the end of the peer's stream has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fin {
    Unseen,
    /// It follows `next`, and is to be sent, perhaps again.
    Due,
    Sent,
    Acked,
}

/// Why sending stopped.
#[derive(Debug)]
pub(crate) enum Stop {
    LinkFull,
    Socket,
}

impl From<Full> for Stop {
    fn from(_: Full) -> Self {
        Self::LinkFull
    }
}

impl From<io::Error> for Stop {
    fn from(_: io::Error) -> Self {
        Self::Socket
    }
}

#[derive(Debug)]
pub(crate) struct Sender {
    /// The socket's first byte.
    in_socket: Seq,
    /// Sent and not acknowledged. The FIN does not count.
    pub(crate) flight: Range,
    pub(crate) fin: Fin,
    /// The guest's window, from the start of the flight, and its shift count.
    pub(crate) window: usize,
    pub(crate) scale: u8,
    /// The guest's segment size, and how much of that the options in each segment take.
    pub(crate) mss: u16,
    pub(crate) options_len: u16,
    pub(crate) sack: bool,
    /// The socket may have bytes past the flight.
    pub(crate) readable: bool,
    burst: usize,
    /// Made at the first loss, which most connections never see.
    recovery: Option<Box<Recovery>>,
    pub(crate) rtt: Rtt,
    /// When to send again, or to probe a closed window.
    pub(crate) timer: Option<Instant>,
    pub(crate) probe_due: bool,
    pub(crate) total: u64,
}

impl Sender {
    /// `first` is the number of the first byte.
    pub(crate) fn new(first: Seq) -> Self {
        Self {
            in_socket: first,
            flight: Range {
                start: first,
                end: first,
            },
            fin: Fin::Unseen,
            window: 0,
            scale: 0,
            mss: 536,
            options_len: 0,
            sack: false,
            readable: false,
            burst: MIN_BURST,
            recovery: None,
            rtt: Rtt::default(),
            timer: None,
            probe_due: false,
            total: 0,
        }
    }

    /// Takes what the guest said in its SYN.
    pub(crate) fn negotiate(&mut self, options: &Options, window: usize) {
        self.mss = options.mss.unwrap_or(self.mss).max(MIN_MSS);
        self.scale = options.window_scale.unwrap_or(0);
        self.sack = options.sack_permitted;
        self.window = window;
    }

    /// The sequence number of a segment that takes none. It stays inside a window
    /// that has shrunk, or the guest would ignore the segment.
    pub(crate) fn next(&self) -> Seq {
        let edge = self.flight.start + self.window;
        if edge < self.flight.end {
            return edge;
        }
        self.flight.end + usize::from(matches!(self.fin, Fin::Sent | Fin::Acked))
    }

    /// A number that the guest has acknowledged, so that it must answer.
    pub(crate) fn probe_seq(&self) -> Seq {
        self.flight.start - 1
    }

    /// The payload of a full segment.
    fn segment_len(&self) -> usize {
        (self.mss - self.options_len).into()
    }

    /// Whether the guest has acknowledged all that the socket is known to have.
    pub(crate) fn is_all_acknowledged(&self) -> bool {
        match self.fin {
            Fin::Unseen => !self.readable && self.flight.len() == 0,
            Fin::Due | Fin::Sent => false,
            Fin::Acked => true,
        }
    }

    /// How many bytes the socket has beyond the flight, counting up to `LIMIT`.
    pub(crate) fn unsent<const LIMIT: usize>(&self, socket: &mut impl HostSocket) -> usize {
        let offset = self.flight.end.since(self.in_socket);
        match socket.peek(offset, &[SpanMut::from(&mut [0; LIMIT][..])]) {
            Ok(Peeked {
                len: 0,
                rest: Rest::More,
            }) => 1,
            Ok(Peeked { len, .. }) => len,
            // A failed socket reports its error only where its data ends.
            Err(_) => 0,
        }
    }

    fn recovery(&mut self) -> &mut Recovery {
        self.recovery.get_or_insert_default()
    }

    fn next_hole(&self) -> Option<Range> {
        self.recovery.as_ref()?.next_hole()
    }

    fn awaits_ack(&self) -> bool {
        self.flight.len() > 0 || self.fin == Fin::Sent
    }

    /// Takes a segment's acknowledgement and window. Returns `false` if it
    /// acknowledges what was never sent.
    #[inline]
    pub(crate) fn on_ack(
        &mut self,
        segment: &Segment<'_>,
        may_be_duplicate: bool,
        now: Instant,
    ) -> bool {
        let fin_end = self.flight.end + usize::from(self.fin != Fin::Unseen);
        if segment.ack < self.flight.start {
            return true;
        } else if !(self.flight.start <= segment.ack && segment.ack <= fin_end) {
            return false;
        }
        let mss = self.segment_len();
        let window = usize::from(segment.window) << self.scale;
        let acked = segment.ack.min(self.flight.end).since(self.flight.start);
        let fin_acked = segment.ack > self.flight.end && self.fin != Fin::Acked;
        self.flight.start += acked;
        if fin_acked {
            self.fin = Fin::Acked;
        }
        let flight = self.flight;
        if acked > 0 || fin_acked {
            self.rtt.on_ack(segment.ack, now);
            if let Some(recovery) = &mut self.recovery {
                recovery.on_advance(acked, flight, mss);
            }
            self.timer = None;
        } else if may_be_duplicate && !self.sack && window == self.window && self.flight.len() > 0 {
            self.recovery().on_duplicate(flight, mss);
        }
        let mut sacks = segment.options.sacks.into_iter().flatten().peekable();
        if self.sack && (self.recovery.is_some() || sacks.peek().is_some()) {
            self.recovery().on_sack(sacks, flight, mss);
        }
        if window == 0 {
            // A guest that is short of memory closes its window and drops what is on the way.
            self.resend_all();
        } else if self.window == 0 {
            self.rtt.backoff = 0;
            self.timer = None;
        }
        self.window = window;
        true
    }

    /// Takes everything in flight as lost.
    pub(crate) fn resend_all(&mut self) {
        let flight = self.flight;
        if flight.len() == 0 {
            return;
        }
        self.recovery().on_dropped(flight);
        if self.fin == Fin::Sent {
            self.fin = Fin::Due;
        }
    }

    pub(crate) fn on_too_big(&mut self, seq: Seq, mss: u16) {
        let mss = mss.max(MIN_MSS);
        if mss < self.mss && self.flight.start <= seq && seq < self.flight.end {
            self.mss = mss;
            self.resend_all();
        }
    }

    pub(crate) fn on_timeout(&mut self) {
        self.timer = None;
        self.rtt.backoff = self.rtt.backoff.saturating_add(1);
        if self.window == 0 {
            self.probe_due = true;
        } else if self.flight.len() > 0 {
            let (flight, mss) = (self.flight, self.segment_len());
            self.recovery().on_timeout(flight, mss);
        }
        if self.fin == Fin::Sent {
            self.fin = Fin::Due;
        }
    }

    /// Starts the timer if something is awaited and it is not running.
    pub(crate) fn arm(&mut self, now: Instant) {
        let is_shut_out = self.window == 0 && (self.readable || self.fin == Fin::Due);
        if self.timer.is_none() && (self.awaits_ack() || is_shut_out) {
            let is_repairing = self.recovery.as_deref().is_some_and(Recovery::is_repairing);
            let is_lone = self.flight.len() <= self.segment_len() && !is_repairing;
            let may_delay = is_lone || self.window == 0;
            self.timer = Some(
                now + self.rtt.timeout(if may_delay {
                    DELAYED_ACK
                } else {
                    Duration::ZERO
                }),
            );
        }
    }

    /// Frees what the guest has acknowledged, which opens the host's window.
    pub(crate) fn discard(&mut self, socket: &mut impl HostSocket) -> io::Result<()> {
        let first = std::mem::replace(&mut self.in_socket, self.flight.start);
        match self.flight.start.since(first) {
            0 => Ok(()),
            acked => socket.discard(acked),
        }
    }

    /// Sends one burst: a hole if there is one, else new data.
    ///
    /// `header` has the acknowledgement and window. Returns whether data went out.
    pub(crate) fn send_burst(
        &mut self,
        header: Header,
        may_finish: bool,
        wire: &mut GuestSink<'_>,
        host: &mut HostSide<'_, impl HostSocket>,
    ) -> Result<bool, Stop> {
        let hole = self.next_hole();
        let Some(range) = self.next_range(hole) else {
            return Ok(false);
        };
        let request = DataRequest {
            header: Header {
                seq: range.start,
                ..header
            },
            offset: range.start.since(self.in_socket),
            len: range.len(),
            mss: self.segment_len() as u16,
            may_finish: may_finish && hole.is_none(),
        };
        let Peeked { len, rest } = wire.send_data(host.socket, request)??;
        if hole.is_some() {
            let flight = self.flight;
            self.recovery().on_resent(range.start + len, flight);
            self.rtt.on_resent();
            return Ok(len > 0);
        }
        self.flight.end += len;
        self.total += len as u64;
        self.readable = rest == Rest::More;
        self.burst = (2 * len).max(self.burst / 2).clamp(MIN_BURST, MAX_BURST);
        if len > 0 {
            self.rtt.on_sent(self.flight.end, host.now);
        }
        if rest == Rest::End && may_finish {
            self.fin = if len > 0 { Fin::Sent } else { Fin::Due };
        }
        Ok(len > 0)
    }

    /// Whether [`Sender::send_burst`] has something to try.
    pub(crate) fn has_work(&self) -> bool {
        self.next_range(self.next_hole()).is_some()
    }

    fn next_range(&self, hole: Option<Range>) -> Option<Range> {
        let mss = self.segment_len();
        let fresh = Range {
            start: self.flight.end,
            end: self.flight.end + self.burst,
        };
        let wanted = hole.or((self.readable && self.fin == Fin::Unseen).then_some(fresh))?;
        let offered = (self.flight.start + self.window).since(wanted.start);
        let allowance = |recovery: &Recovery| offered.min(recovery.allowance(self.flight, mss));
        let allowed = self.recovery.as_deref().map_or(offered, allowance);
        // The first hole holds up everything, so it does not wait for the congestion window.
        let is_first = wanted.start == self.flight.start;
        let usable = if is_first {
            allowed.max(mss.min(offered))
        } else {
            allowed
        };
        // A sliver of window is not worth a segment while acknowledgements will widen it.
        let worthwhile = if is_first {
            1
        } else {
            mss.min(self.window / 2).min(wanted.len()).max(1)
        };
        let len = match usable.min(wanted.len()).min(MAX_BURST) {
            len if len > mss && (hole.is_none() || len < wanted.len()) => len - len % mss,
            len => len,
        };
        (usable >= worthwhile).then_some(Range {
            start: wanted.start,
            end: wanted.start + len,
        })
    }

    /// Sends the FIN by itself, if it is due and all before it is out. Returns whether it did.
    pub(crate) fn send_fin(
        &mut self,
        header: Header,
        wire: &mut GuestSink<'_>,
    ) -> Result<bool, Full> {
        if self.fin != Fin::Due || self.next_hole().is_some() {
            return Ok(false);
        }
        let header = Header {
            seq: self.flight.end,
            flags: header.flags | Flags::FIN,
            ..header
        };
        wire.send(header, &Options::default())?;
        self.fin = Fin::Sent;
        Ok(true)
    }
}
