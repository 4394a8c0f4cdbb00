//! Idle datagram flows give way when descriptors or ports run short.

use std::time::Duration;

use super::Datagrams;
use crate::io::{Counter, Env, Shortage};
use crate::policy::Context;

/// A lookup may need a socket for each IP version, on the network and on loopback.
const SOCKETS_PER_FLOW: usize = 4;
/// So few sockets are not the cause of a shortage. Until a flow is refused, they may wait
/// `ANSWER_TIME` for an answer.
const FEW: usize = 16;
const ANSWER_TIME: Duration = Duration::from_secs(5);

impl Datagrams {
    /// Whether [`Self::make_room`] may end any flow.
    #[inline]
    pub(crate) fn must_make_room(&self, env: &Env) -> bool {
        self.required_idleness(env).is_some()
    }

    /// Call this before a socket is made for a flow of any protocol.
    #[inline]
    pub(crate) fn make_room(&mut self, cx: &mut Context<'_>) {
        if let Some(at_least) = self.required_idleness(cx.env) {
            self.evict_idlest(at_least, cx);
        }
        cx.env.clear_shortage();
    }

    /// How long a socket must have been idle to give way. `None` if none has to.
    #[inline]
    fn required_idleness(&self, env: &Env) -> Option<Duration> {
        let count = self.sockets.len_for_flows();
        match env.shortage() {
            _ if count == 0 => None,
            _ if self.sockets.room() < SOCKETS_PER_FLOW => Some(Duration::ZERO),
            Shortage::None => None,
            Shortage::Near if count < FEW => Some(ANSWER_TIME),
            Shortage::Near | Shortage::Reached => Some(Duration::ZERO),
        }
    }

    /// Closes the longest-idle eighth of the sockets that have been idle for more than `at_least`,
    /// so that the search is paid for once in many flows.
    #[cold]
    fn evict_idlest(&mut self, at_least: Duration, cx: &mut Context<'_>) {
        let now = cx.env.now();
        let idle = self.sockets.iter().filter(|(_, shared)| {
            shared.rule().is_none()
                && shared.last_active() + at_least < now
                && !shared.has_backlog()
        });
        let mut idle: Vec<_> = idle
            .map(|(id, shared)| (shared.last_active(), id))
            .collect();
        idle.sort_unstable();
        idle.truncate(idle.len().div_ceil(8));
        let count = self.close_sockets(&idle.into_iter().map(|(_, id)| id).collect(), cx);
        cx.env.count(Counter::Evicted, count as u64);
    }
}
