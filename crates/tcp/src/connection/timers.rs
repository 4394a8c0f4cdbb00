//! What a connection does as time passes.

use std::time::{Duration, Instant};

use super::ending::Departure;
use super::{Connection, State};
use crate::{Pool, linger};

/// The guest's silence after which it is asked whether it still knows the connection.
const KEEP_ALIVE: Duration = Duration::from_secs(60);
/// The silence that ends a connection: while opening or resetting, with data
/// outstanding, and when idle.
const GIVE_UP_OPENING: Duration = Duration::from_secs(120);
const GIVE_UP_SENDING: Duration = Duration::from_secs(15 * 60);
const GIVE_UP_IDLE: Duration = Duration::from_secs(4 * 60 * 60);

impl Connection {
    /// When [`on_timer`](Self::on_timer) is next needed.
    pub fn deadline(&self) -> Option<Instant> {
        [
            self.tx.timer,
            self.rx.window.deadline(),
            self.silence_deadline(),
            self.linger_deadline(),
            self.peer_probe.as_ref().map(|probe| probe.deadline()),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    /// Does whatever has become due.
    pub fn on_timer(&mut self, pool: &mut Pool, now: Instant) {
        let is_due = |deadline: Option<Instant>| deadline.is_some_and(|deadline| deadline <= now);
        if is_due(self.rx.window.deadline()) {
            self.rx.window.end_promise(pool);
        }
        if is_due(self.silence_deadline()) {
            self.on_silence(now.duration_since(self.last_heard));
        }
        if is_due(self.linger_deadline()) {
            self.on_linger_timer(now);
        }
        self.on_probe_timer(now);
        if is_due(self.tx.timer) {
            self.tx.on_timeout();
            self.syn_due = matches!(self.state, State::SynReceived | State::SynSent);
        }
    }

    fn silence_deadline(&self) -> Option<Instant> {
        let silence = match self.state {
            State::SynReceived | State::SynSent | State::Resetting => GIVE_UP_OPENING,
            // A peer can keep its window closed for ever.
            State::Established if self.is_over_for_guest() => linger::READER_TIMEOUT,
            State::Established | State::Flushing => KEEP_ALIVE * (u32::from(self.probes) + 1),
            _ => return None,
        };
        Some(self.last_heard + silence)
    }

    fn linger_deadline(&self) -> Option<Instant> {
        match (self.state, &self.linger) {
            (State::Draining(_) | State::Flushing, Some(linger)) => Some(linger.deadline()),
            // The first look at the socket is overdue.
            (State::Draining(_), None) => Some(self.last_heard),
            _ => None,
        }
    }

    fn on_silence(&mut self, silence: Duration) {
        let timeout = match self.tx.flight.len() {
            0 => GIVE_UP_IDLE,
            _ => GIVE_UP_SENDING,
        };
        if !matches!(self.state, State::Established | State::Flushing) || self.is_over_for_guest() {
            self.state = State::Aborted;
        } else if silence < timeout {
            self.probes = (silence.as_secs() / KEEP_ALIVE.as_secs()) as u16;
            self.tx.probe_due = true;
        } else {
            // Should the guest come back, its next segment is answered with a reset.
            self.on_guest_gone(Departure::Aborted);
        }
    }
}
