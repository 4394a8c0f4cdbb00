//! What a connection does with the guest's segments.

use std::io;
use std::time::Duration;

use super::{Connection, State};
use crate::receiver::Run;
use crate::segment::Flags;
use crate::sender::Fin;
use crate::{HostSide, HostSocket, Segment};

/// The silence before a keep-alive may have been cut short by an answer to ours.
const MIN_KEEP_ALIVE: Duration = Duration::from_secs(15);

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
        if self.state == State::Established {
            let written = taken.and_then(|()| self.rx.commit(&mut run, host));
            // The connection may end here, and closing a socket with unread data resets it.
            let is_last = self.tx.fin == Fin::Acked;
            let written = written.and_then(|()| {
                if is_last {
                    self.tx.discard(host.socket)
                } else {
                    Ok(())
                }
            });
            self.settle(written, host);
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
            let written = self.rx.commit(run, host);
            self.on_reset(segment);
            return written;
        }
        match self.state {
            State::SynSent => self.on_syn_answer(segment, host),
            State::Resetting if segment.flags.contains(Flags::ACK) => {
                _ = self.tx.on_ack(segment, false, host.now)
            }
            State::SynReceived if segment.is_opening() => self.syn_due = true,
            State::SynReceived if self.acknowledges_syn(segment) => self.establish(segment, host),
            _ => {}
        }
        if self.state != State::Established {
            return Ok(());
        }
        let silence = host
            .now
            .duration_since(std::mem::replace(&mut self.last_heard, host.now));
        self.probes = 0;
        if segment.flags.contains(Flags::SYN) {
            self.rx.ack_now();
            return Ok(());
        }
        if !segment.flags.contains(Flags::ACK) {
            return Ok(());
        }
        let is_keep_alive = segment.seq + 1 == self.rx.ack()
            && segment.payload.len() <= 1
            && !segment.flags.contains(Flags::FIN);
        if is_keep_alive {
            self.on_keep_alive(silence, host);
        }
        let is_bare = segment.end() == segment.seq && !is_keep_alive;
        if !self.tx.on_ack(segment, is_bare, host.now) {
            self.rx.ack_now();
            return Ok(());
        }
        self.rx.accept(segment, run, host)
    }

    fn acknowledges_syn(&self, segment: &Segment<'_>) -> bool {
        segment.flags.contains(Flags::ACK) && segment.ack == self.tx.flight.start
    }

    fn establish(&mut self, segment: &Segment<'_>, host: &HostSide<'_, impl HostSocket>) {
        (self.state, self.syn_due, self.tx.timer) = (State::Established, false, None);
        self.tx.probe_due = false;
        self.tx.rtt.on_ack(segment.ack, host.now);
    }

    fn on_syn_answer(&mut self, segment: &Segment<'_>, host: &HostSide<'_, impl HostSocket>) {
        if !self.acknowledges_syn(segment) {
            self.stale_ack = segment.flags.contains(Flags::ACK).then_some(segment.ack);
        } else if segment.flags.contains(Flags::SYN) {
            self.take_syn(segment);
            self.establish(segment, host);
        }
    }

    fn on_reset(&mut self, segment: &Segment<'_>) {
        let is_ours = match self.state {
            State::SynSent => self.acknowledges_syn(segment),
            State::Refused | State::Aborted | State::Draining => false,
            _ => self.rx.next <= segment.seq && segment.seq <= self.rx.window.edge + 1,
        };
        if !is_ours || self.is_over_for_guest() {
            return;
        }
        // A guest forgets a closed connection after a while, trusting that its data arrives.
        let was_forgotten = self.probes > 0 && self.rx.is_complete() && self.tx.flight.len() == 0;
        self.state = match self.state {
            State::SynSent => State::Refused,
            State::Established if was_forgotten => State::Draining,
            _ => State::Aborted,
        };
    }

    /// Middleboxes on the way to the peer should see the same pulse as we do.
    fn on_keep_alive(&mut self, silence: Duration, host: &mut HostSide<'_, impl HostSocket>) {
        self.rx.ack_now();
        // The probe of a closed window looks the same.
        if !self.keeps_alive && !self.rx.window.is_stalled() {
            self.keeps_alive = true;
            host.socket.keep_alive(silence.max(MIN_KEEP_ALIVE));
        }
    }
}
