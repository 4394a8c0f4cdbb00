//! The end of a relay: the rest of its data, and what each side is told.

use std::time::{Duration, Instant};

use super::{Relay, Waiting, send_reset};
use crate::api::CloseReason;
use crate::io::{Env, Side, Socket};
use crate::tcp::inspect::Filter;
use crate::tcp::socket::Closer;
use crate::tcp::upload::{MAX_EXPENDABLE_TAIL, Stage, Upload};
use crate::tcp::{Fate, Resources};

/// How often a socket that both sides have closed is looked at, and when it is left to the kernel.
pub(super) const DELIVERY_INTERVAL: Duration = Duration::from_secs(1);
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(15 * 60);

impl Relay {
    pub(super) fn is_delivering(&self) -> bool {
        matches!(self.waiting.as_deref(), Some(Waiting::Delivery { .. }))
    }

    /// The bytes in the socket that the peer has yet to acknowledge.
    fn unacknowledged(&self) -> usize {
        let fin = usize::from(self.socket.first_to_close().is_some());
        self.socket()
            .unacknowledged()
            .unwrap_or(0)
            .saturating_sub(fin)
    }

    /// The connection has finished. If the peer lacks some of it, this returns when to look again.
    pub(in crate::tcp) fn await_delivery(&mut self, now: Instant) -> Option<Instant> {
        if self.is_delivering() || self.socket.has_failed() || self.unacknowledged() == 0 {
            return None;
        }
        // Otherwise closing the socket ends the stream, and the peer must not wait for that.
        if self.socket.first_to_close().is_none() {
            self.socket.shut_down().ok()?;
        }
        let (next_look, until) = (now + DELIVERY_INTERVAL, now + DELIVERY_TIMEOUT);
        self.waiting = Some(Box::new(Waiting::Delivery { next_look, until }));
        Some(next_look)
    }

    pub(super) fn check_delivery(&self, until: Instant, now: Instant) -> Fate {
        match (self.socket.has_failed(), self.unacknowledged()) {
            (true, left) if left > MAX_EXPENDABLE_TAIL => Fate::close(CloseReason::Reset),
            (false, 1..) if now < until => self.fate(),
            _ => Fate::close(CloseReason::Finished),
        }
    }

    pub(in crate::tcp) fn upload(&self) -> Upload {
        let stage = if self.socket.has_failed() {
            Stage::Failed
        } else if self.socket.first_to_close().is_some()
            && self.socket().unread().is_ok_and(|unread| unread == 0)
        {
            // Closing a socket that has unread data would reset it.
            Stage::WithKernel
        } else if self.connection.is_over_for_guest() {
            Stage::Ending
        } else {
            Stage::Open
        };
        let filtered = self.filter.as_deref().is_some_and(Filter::holds_data);
        Upload {
            written: self.connection.bytes_from_guest(),
            undelivered: self.unacknowledged()
                + self.connection.bytes_held()
                + usize::from(filtered),
            stage,
        }
    }

    /// Resets the guest's side. The peer still gets what the guest was told has arrived.
    pub(in crate::tcp) fn dismiss_guest(&mut self, env: &mut Env) {
        if !self.is_delivering()
            && let Some(reset) = self.connection.dismiss_guest()
        {
            send_reset(&self.key, self.peer_mac, reset, env);
        }
    }

    /// Tells each side how the connection has ended.
    pub(in crate::tcp) fn close(
        mut self,
        reason: CloseReason,
        resources: &mut Resources,
        env: &mut Env,
    ) {
        let is_finished = reason == CloseReason::Finished
            || (reason == CloseReason::Ended && self.is_delivering());
        match (is_finished, self.socket.first_to_close()) {
            (true, None) => self.socket().finish_on_close(),
            (true, Some(Closer::Guest)) if self.is_outbound => {
                resources.note_time_wait(Side::Host, self.socket(), self.peer, env)
            }
            (true, Some(_)) => {}
            (false, first_to_close) => {
                if first_to_close.is_some() {
                    self.socket().reset_on_close();
                }
                resources.note_reset(|| self.upload(), env);
            }
        }
        if let Some(reset) = self.connection.abort() {
            send_reset(&self.key, self.peer_mac, reset, env);
        }
        self.connection.release(&mut resources.pool);
    }

    /// Gives up the socket, no longer watched, without a word to either side.
    pub(in crate::tcp) fn into_socket(
        self,
        resources: &mut Resources,
        env: &mut Env,
    ) -> Box<dyn Socket> {
        env.network().unwatch(self.socket());
        self.connection.release(&mut resources.pool);
        self.socket.into_inner()
    }
}
