//! What a connection sends to the guest.

use std::time::{Duration, Instant};

use passt_wire::Full;

use super::{Connection, State};
use crate::guest_sink::Header;
use crate::segment::{Flags, Options};
use crate::sender::Stop;
use crate::window::UNSCALED;
use crate::{GuestSink, HostSide, HostSocket, Progress, Reset};

/// So many bytes to the guest make a download.
const DOWNLOAD: u64 = 64 << 10;
/// Linux sizes a receive buffer by what was read in a round trip, less what is unread. It does that
/// at a peek too, when a small window's one burst is all unread, and so may never enlarge it.
/// From this size on it does.
const DOWNLOAD_WINDOW: usize = 512 << 10;

impl Connection {
    /// Sends what is due, up to one burst of data.
    pub fn transmit(
        &mut self,
        wire: &mut GuestSink<'_>,
        host: &mut HostSide<'_, impl HostSocket>,
    ) -> Progress {
        if let Some(timestamps) = &mut self.timestamps {
            timestamps.tick(host.now);
        }
        if self.socket_failed && self.is_opening() {
            self.review_opening(host);
        }
        self.check_peer_probe(host);
        let sent = match self.state {
            State::SynReceived | State::SynSent => self.send_handshake(wire, host.now),
            State::Established => self.send_streams(wire, host),
            State::Flushing => self.flush(wire, host),
            State::Resetting => self.send_reset(wire),
            State::Draining(departure) => self.drain(departure, host),
            State::Connecting | State::Refused | State::Aborted | State::Finished => {
                Ok(Progress::Idle)
            }
        };
        if matches!(self.state, State::Established | State::Flushing) {
            self.tx.arm(host.now);
        }
        sent.unwrap_or_else(|stop| match stop {
            Stop::LinkFull => Progress::Blocked,
            Stop::Socket => {
                self.reset();
                Progress::More
            }
        })
    }

    fn header(&self) -> Header {
        Header {
            seq: self.tx.next(),
            ack: self.rx.ack(),
            flags: Flags::ACK,
            window: self.rx.window.field(self.rx.next, self.guest_mss.into()),
            timestamp: self.timestamps.map(|timestamps| timestamps.latest()),
        }
    }

    fn send_handshake(&mut self, wire: &mut GuestSink<'_>, now: Instant) -> Result<Progress, Stop> {
        if let Some(seq) = self.stale_ack {
            Reset::at(seq).send(wire)?;
            self.stale_ack = None;
        }
        if self.syn_due {
            self.send_syn(wire)?;
            match self.tx.rtt.backoff {
                0 => self.tx.rtt.on_sent(self.tx.flight.start, now),
                _ => self.tx.rtt.on_resent(),
            }
            self.syn_due = false;
            self.tx.timer = Some(now + self.tx.rtt.timeout(Duration::ZERO));
        }
        Ok(Progress::Idle)
    }

    fn send_syn(&self, wire: &mut GuestSink<'_>) -> Result<(), Full> {
        // An answer may only use the options that were asked for.
        let is_answer = self.state == State::SynReceived;
        let options = Options {
            mss: Some(self.mss),
            window_scale: Some(self.rx.window.scale).filter(|&scale| scale > 0),
            sack_permitted: self.tx.sack || !is_answer,
            ..Options::default()
        };
        let mut header = Header {
            seq: self.tx.probe_seq(),
            flags: Flags::SYN,
            window: UNSCALED as u16,
            ..self.header()
        };
        header.flags.set(Flags::ACK, is_answer);
        wire.send(header, &options)
    }

    fn send_streams(
        &mut self,
        wire: &mut GuestSink<'_>,
        host: &mut HostSide<'_, impl HostSocket>,
    ) -> Result<Progress, Stop> {
        self.tx.discard(host.socket)?;
        let mss = self.guest_mss.into();
        if !self.rx.is_complete() && self.rx.window.reopen(self.rx.next, mss, host) {
            self.rx.ack_now();
        }
        let before = self.bytes_to_guest();
        let sent_data = self.send_due(wire, host);
        if before < DOWNLOAD && self.bytes_to_guest() >= DOWNLOAD {
            host.socket.grow_receive_buffer(DOWNLOAD_WINDOW);
        }
        let sent_data = sent_data?;
        Ok(if sent_data && self.tx.has_work() {
            Progress::More
        } else {
            Progress::Idle
        })
    }

    /// Sends a burst, the FIN, a probe and acknowledgements, as far as each is due.
    /// Returns whether data went out.
    pub(super) fn send_due(
        &mut self,
        wire: &mut GuestSink<'_>,
        host: &mut HostSide<'_, impl HostSocket>,
    ) -> Result<bool, Stop> {
        let header = self.header();
        let may_finish = !self.socket_failed;
        let sent_data = self.tx.send_burst(header, may_finish, wire, host)?;
        if self.tx.send_fin(header, wire)? || sent_data {
            self.rx.on_ack_carried();
        }
        if self.tx.probe_due {
            let seq = self.tx.probe_seq();
            wire.send(Header { seq, ..header }, &Options::default())?;
            self.tx.probe_due = false;
        }
        self.send_acks(wire)?;
        Ok(sent_data)
    }

    fn send_acks(&mut self, wire: &mut GuestSink<'_>) -> Result<(), Full> {
        if self.rx.owes_ack() {
            self.rx.ack_now();
        }
        while self.rx.acks_due > 0 {
            let mut options = Options::default();
            if self.tx.sack {
                // The blocks say it all; only a guest without them counts duplicates.
                options.sacks = self.rx.sack_blocks();
                self.rx.acks_due = 1;
            }
            wire.send(self.header(), &options)?;
            self.rx.on_pure_ack_sent();
        }
        Ok(())
    }
}
