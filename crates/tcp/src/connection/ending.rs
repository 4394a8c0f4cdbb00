//! How a connection ends when one side goes away.
//!
//! The other side still gets every byte that was acknowledged. After those it gets a FIN
//! if the first side had closed its stream, and a reset.

use std::time::Instant;

use super::{Connection, State};
use crate::linger::{self, Linger, Remainder};
use crate::segment::Flags;
use crate::sender::{Fin, Stop};
use crate::{Ending, GuestSink, HostSide, HostSocket, Progress, Reset, Segment, receiver};

/// Why the guest is gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Departure {
    /// It no longer knows the connection, as is usual some time after it has closed.
    Forgot,
    /// It has reset the connection, or has fallen silent.
    Aborted,
}

impl Connection {
    /// The guest no longer knows the connection. The peer still gets all that the guest
    /// was told has arrived, before there is an [`ending`](Self::ending).
    pub fn on_forgotten(&mut self) {
        self.on_guest_gone(Departure::Forgot);
    }

    /// The socket has failed. The guest gets the data that had arrived, for as long as it
    /// keeps taking it, then the peer's FIN if there was one, and then a reset.
    pub fn reset(&mut self) {
        self.socket_failed = true;
        self.state = match self.state {
            State::Established if !self.is_over_for_guest() => State::Flushing,
            State::Established | State::Draining(_) => State::Aborted,
            // `transmit` decides about an opening, since that takes a look at the socket.
            other => other,
        };
    }

    /// Ends the connection at once, whatever is on its way. Returns the reset that tells
    /// the guest, unless the guest is done with the connection.
    pub fn abort(&mut self) -> Option<Reset> {
        let reset = self.dismiss_guest();
        self.state = State::Aborted;
        reset
    }

    /// Ends the connection for the guest alone, and goes on as after
    /// [`on_forgotten`](Self::on_forgotten). Returns the reset as [`abort`](Self::abort) does.
    pub fn dismiss_guest(&mut self) -> Option<Reset> {
        let is_known = self.ending().is_none() && !self.is_over_for_guest();
        self.on_forgotten();
        is_known.then(|| self.final_reset())
    }

    /// How the connection ended, if it has. Look after [`transmit`](Self::transmit).
    pub fn ending(&self) -> Option<Ending> {
        match self.state {
            State::Refused | State::Aborted => Some(Ending::Aborted),
            State::Finished => Some(Ending::Finished),
            State::Established => (self.is_over_for_guest()
                && self.rx.fin == receiver::Fin::Passed)
                .then_some(Ending::Finished),
            _ => None,
        }
    }

    /// Whether the guest needs nothing more from this connection: it is gone, or both
    /// streams have ended for it. Only the peer may still have data to take.
    pub fn is_over_for_guest(&self) -> bool {
        matches!(self.state, State::Draining(_))
            || (self.rx.is_complete() && self.tx.fin == Fin::Acked && self.rx.acks_due == 0)
    }

    fn final_reset(&self) -> Reset {
        Reset::acknowledging(self.tx.next(), self.rx.ack())
    }

    pub(super) fn on_guest_gone(&mut self, departure: Departure) {
        self.tx.timer = None;
        self.state = match self.state {
            State::Established => State::Draining(departure),
            state @ (State::Draining(_) | State::Finished) => state,
            _ => State::Aborted,
        };
    }

    /// The handshake of a failed socket goes on only if the peer has left data.
    pub(super) fn review_opening(&mut self, host: &mut HostSide<'_, impl HostSocket>) {
        if self.tx.unsent::<1>(host.socket) == 0 {
            self.state = State::Resetting;
            self.tx.timer = None;
        } else if self.state == State::Connecting {
            self.on_writable(host);
        }
    }

    /// Takes a segment from the guest while the socket has failed. Its data is never
    /// acknowledged, since that can go nowhere.
    pub(super) fn on_flushing_segment(&mut self, segment: &Segment<'_>, now: Instant) {
        let is_bare = segment.end() == segment.seq && segment.seq >= self.rx.next;
        self.tx.on_ack(segment, is_bare, now);
        let written = (segment.seq + segment.payload.len()).since(self.rx.ack());
        if written > 0 && !segment.payload.is_empty() {
            let is_bulk = written >= linger::BULK.min(self.guest_mss.into());
            self.linger(now).limit_timeout(match is_bulk {
                true => linger::BLOCKED_TIMEOUT,
                false => linger::MAYBE_BLOCKED_TIMEOUT,
            });
        } else if segment.flags.contains(Flags::FIN) && segment.end() == self.rx.next + 1 {
            self.rx.fin = receiver::Fin::Passed;
            self.rx.ack_now();
        } else if segment.seq < self.rx.ack() {
            self.rx.ack_now();
        }
    }

    /// Sends the guest what is left in the failed socket, and then the reset.
    pub(super) fn flush(
        &mut self,
        wire: &mut GuestSink<'_>,
        host: &mut HostSide<'_, impl HostSocket>,
    ) -> Result<Progress, Stop> {
        self.rx.abandon(host.pool);
        let taken = self.tx.flight.start.0.into();
        self.linger(host.now).observe(taken, host.now);
        match self.flush_burst(wire, host) {
            Ok(Some(progress)) => Ok(progress),
            Err(Stop::LinkFull) => Err(Stop::LinkFull),
            Ok(None) | Err(Stop::Socket) => {
                self.stop_flushing();
                self.send_reset(wire)
            }
        }
    }

    /// `None` once the guest has acknowledged everything.
    fn flush_burst(
        &mut self,
        wire: &mut GuestSink<'_>,
        host: &mut HostSide<'_, impl HostSocket>,
    ) -> Result<Option<Progress>, Stop> {
        self.tx.discard(host.socket)?;
        if self.tx.fin == Fin::Unseen {
            // To a read, the end of a failed socket's data may look like the end of the stream.
            self.tx.readable = self.tx.unsent::<1>(host.socket) > 0;
            if !self.tx.readable && host.socket.has_received_fin() {
                self.tx.fin = Fin::Due;
            }
        }
        if self.tx.is_all_acknowledged() {
            return Ok(None);
        }
        let sent_data = self.send_due(wire, host)?;
        Ok(Some(if sent_data {
            Progress::More
        } else {
            Progress::Idle
        }))
    }

    pub(super) fn stop_flushing(&mut self) {
        self.state = State::Resetting;
        self.tx.timer = None;
        self.linger = None;
    }

    pub(super) fn send_reset(&mut self, wire: &mut GuestSink<'_>) -> Result<Progress, Stop> {
        if !self.is_over_for_guest() {
            self.final_reset().send(wire)?;
        }
        self.state = State::Aborted;
        Ok(Progress::Idle)
    }

    /// Ends the connection if the peer has all that the departed guest sent, or takes no more.
    pub(super) fn drain(
        &mut self,
        departure: Departure,
        host: &mut HostSide<'_, impl HostSocket>,
    ) -> Result<Progress, Stop> {
        self.tx.discard(host.socket)?;
        let unread = self.tx.flight.len() + self.tx.unsent::<{ linger::BULK }>(host.socket);
        if departure == Departure::Forgot && unread == 0 && self.rx.fin == receiver::Fin::Passed {
            // The kernel delivers the rest, as for any program that has closed.
            self.state = State::Finished;
            return Ok(Progress::Idle);
        }
        let remainder = Remainder {
            undelivered: self.rx.held_len() + host.socket.unacknowledged(),
            unread,
            is_complete: self.rx.is_complete(),
        };
        // Most resets find nothing left, and need no linger.
        if remainder.undelivered == 0 || !self.linger(host.now).waits_for(remainder, host.now) {
            self.state = State::Aborted;
        }
        Ok(Progress::Idle)
    }

    fn linger(&mut self, now: Instant) -> &mut Linger {
        self.linger
            .get_or_insert_with(|| Box::new(Linger::new(now)))
    }

    pub(super) fn on_linger_timer(&mut self, now: Instant) {
        match self.state {
            State::Flushing => {
                // The link gets the usual time to take the reset.
                self.last_heard = now;
                self.stop_flushing();
            }
            _ => self.linger(now).poll_later(now),
        }
    }
}
