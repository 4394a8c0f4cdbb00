//! What a connection does with the guest's segments.

use std::io;
use std::time::Instant;

use super::ending::Departure;
use super::{Connection, State};
use crate::receiver::Run;
use crate::segment::Flags;
use crate::sender::Fin;
use crate::{HostSide, HostSocket, Segment};

impl Connection {
    /// Takes segments from the guest, in order of arrival. The more at once, the fewer writes.
    pub fn on_segments<'a, 'b: 'a>(
        &mut self,
        segments: impl IntoIterator<Item = &'a Segment<'b>>,
        host: &mut HostSide<'_, impl HostSocket>,
    ) {
        let mut run = Run::new();
        let mut segments = segments.into_iter();
        let taken = segments.try_for_each(|segment| self.on_segment(segment, &mut run, host));
        if matches!(self.state, State::Established | State::Draining(_)) {
            let mut written = taken.and_then(|()| self.rx.commit(&mut run, host));
            // The connection may end here, and closing a socket with unread data resets it.
            if written.is_ok() && self.tx.fin == Fin::Acked {
                written = self.tx.discard(host.socket);
            }
            self.after_write(written, host);
        }
    }

    #[inline]
    fn on_segment<'a>(
        &mut self,
        segment: &Segment<'a>,
        run: &mut Run<'a>,
        host: &mut HostSide<'_, impl HostSocket>,
    ) -> io::Result<()> {
        if segment.flags.contains(Flags::RST) {
            // What came before the reset is still delivered.
            if self.state == State::Established {
                self.rx.commit(run, host)?;
            }
            self.on_reset(segment);
            return Ok(());
        }
        self.note_timestamp(segment);
        match self.state {
            State::SynSent => self.on_syn_answer(segment, host.now),
            State::SynReceived if segment.is_opening() => self.syn_due = true,
            State::SynReceived if self.acknowledges_syn(segment) => {
                self.establish(segment, host.now);
            }
            _ => {}
        }
        if !matches!(self.state, State::Established | State::Flushing) {
            return Ok(());
        }
        self.last_heard = host.now;
        self.probes = 0;
        if segment.flags.contains(Flags::SYN) {
            self.rx.ack_now();
            return Ok(());
        }
        if !segment.flags.contains(Flags::ACK) {
            return Ok(());
        }
        if self.state == State::Flushing {
            self.on_flushing_segment(segment, host.now);
            return Ok(());
        }
        let is_keep_alive = segment.seq + 1 == self.rx.ack()
            && segment.payload.len() <= 1
            && !segment.flags.contains(Flags::FIN);
        let awaits_peer = is_keep_alive && self.on_keep_alive(host);
        let is_bare = segment.end() == segment.seq && !is_keep_alive;
        if !self.tx.on_ack(segment, is_bare, host.now) {
            self.rx.ack_now();
            return Ok(());
        }
        match awaits_peer {
            true => Ok(()),
            false => self.rx.accept(segment, run, host),
        }
    }

    fn acknowledges_syn(&self, segment: &Segment<'_>) -> bool {
        segment.flags.contains(Flags::ACK) && segment.ack == self.tx.flight.start
    }

    /// Keeps the timestamp to echo (RFC 7323, 4.3).
    #[inline]
    fn note_timestamp(&mut self, segment: &Segment<'_>) {
        if let (Some(ours), Some(theirs)) = (&mut self.timestamps, segment.options.timestamp)
            && self.state != State::SynSent
            && segment.seq <= self.rx.last_ack_sent()
        {
            ours.on_segment(theirs.value);
        }
    }

    fn establish(&mut self, segment: &Segment<'_>, now: Instant) {
        self.state = match self.socket_failed {
            false => State::Established,
            true => State::Flushing,
        };
        self.syn_due = false;
        self.tx.timer = None;
        self.tx.probe_due = false;
        self.tx.rtt.on_ack(segment.ack, now);
    }

    fn on_syn_answer(&mut self, segment: &Segment<'_>, now: Instant) {
        if self.acknowledges_syn(segment) {
            if segment.flags.contains(Flags::SYN) {
                self.take_syn(segment);
                self.establish(segment, now);
            }
        } else if segment.flags.contains(Flags::ACK) {
            // The guest has an earlier connection in `TIME-WAIT`. Our reset normally ends
            // that, so the first time the SYN follows at once.
            self.stale_ack = Some(segment.ack);
            if self.tx.rtt.backoff == 0 {
                self.tx.rtt.backoff = 1;
                self.syn_due = true;
            }
        }
    }

    fn on_reset(&mut self, segment: &Segment<'_>) {
        let is_ours = match self.state {
            State::SynSent => self.acknowledges_syn(segment),
            State::Refused | State::Aborted | State::Finished | State::Draining(_) => false,
            _ => self.rx.next <= segment.seq && segment.seq <= self.rx.window.edge + 1,
        };
        if !is_ours || self.is_over_for_guest() {
            return;
        }
        if self.state == State::SynSent {
            self.state = State::Refused;
        } else if self.probes > 0 || self.tx.fin != Fin::Unseen {
            // This answers our probe, our FIN or a repeated acknowledgement. A guest forgets
            // a closed connection after a while, trusting that its data arrives.
            self.on_guest_gone(Departure::Forgot);
        } else {
            self.on_guest_gone(Departure::Aborted);
        }
    }
}
