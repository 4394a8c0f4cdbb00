//! The guest's keep-alives, which are answered only once the peer has shown that it is there.
//!
//! The guest's own timers and counts thus decide when a vanished peer is given up, and
//! middleboxes on the way to the peer see the same pulse as we do.

use std::time::{Duration, Instant};

use super::Connection;
use crate::{HostSide, HostSocket};

/// A peer that was heard this lately is not asked. Linux sends no probe sooner.
const RECENT: Duration = Duration::from_secs(1);
/// No event tells of the peer's answer, so the socket is looked at after each doubling of this.
const FIRST_LOOK: Duration = Duration::from_millis(4);
/// The guest has long sent its next keep-alive by then, if it sends any.
const LAST_LOOK: Duration = Duration::from_secs(16);

/// A keep-alive that has been passed on, and whose answer the guest waits for.
#[derive(Debug)]
pub(crate) struct PeerProbe {
    sent: Instant,
    wait: Duration,
    /// The timer has fired, and the next transmission looks at the socket.
    is_due: bool,
}

impl PeerProbe {
    pub(super) fn deadline(&self) -> Instant {
        self.sent + self.wait
    }
}

impl Connection {
    /// Returns whether the guest has to wait for its answer.
    pub(super) fn on_keep_alive(&mut self, host: &mut HostSide<'_, impl HostSocket>) -> bool {
        // The probe of a closed window looks the same. And while data is on its way, the
        // socket's own retransmissions find a vanished peer.
        let must_ask = !self.rx.window.is_stalled()
            && host
                .socket
                .peer_silence()
                .is_some_and(|silence| silence >= RECENT)
            && self.rx.held_len() + host.socket.unacknowledged() == 0;
        self.peer_probe = must_ask.then(|| {
            Box::new(PeerProbe {
                sent: host.now,
                wait: FIRST_LOOK,
                is_due: false,
            })
        });
        match must_ask {
            true => host.socket.probe_peer(),
            false => self.rx.ack_now(),
        }
        must_ask
    }

    pub(super) fn on_probe_timer(&mut self, now: Instant) {
        if let Some(probe) = self
            .peer_probe
            .as_mut()
            .filter(|probe| probe.deadline() <= now)
        {
            probe.is_due = true;
            probe.wait = 2 * (now - probe.sent);
        }
    }

    /// Answers the guest if the peer has answered us.
    #[inline]
    pub(super) fn check_peer_probe(&mut self, host: &mut HostSide<'_, impl HostSocket>) {
        let Some(probe) = self.peer_probe.as_mut().filter(|probe| probe.is_due) else {
            return;
        };
        probe.is_due = false;
        // Without an answer, the silence is at least `RECENT` longer than the wait.
        let waited = host.now - probe.sent;
        let has_answered = host
            .socket
            .peer_silence()
            .is_none_or(|silence| silence < waited + RECENT / 2);
        if has_answered {
            self.rx.ack_now();
        }
        if has_answered || waited >= LAST_LOOK {
            self.peer_probe = None;
        }
    }
}
