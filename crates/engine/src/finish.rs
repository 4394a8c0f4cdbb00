//! Stopping without losing what the guest was told has arrived.

use std::time::{Duration, Instant};

use crate::Engine;
use crate::flow::Kind;

/// How long peers may take nothing, and how long they get in all.
const PATIENCE: Duration = Duration::from_secs(2);
const LIMIT: Duration = Duration::from_secs(30);
/// How long the guest gets to send the rest of a stream that is still flowing.
const GRACE: Duration = Duration::from_millis(50);

impl Engine {
    /// Closes everything, after passing on what slow peers have yet to take.
    ///
    /// Forwarded ports are released first. With nothing on the way this returns at once, else
    /// after at most 30 seconds, or 2 without progress. A peer that misses data sees a
    /// reset, not the end of the stream. Close your own watched descriptors before.
    pub fn finish(mut self) {
        let start = Instant::now();
        let (mut until, mut traffic) = (start, self.state.counters.traffic());
        let mut has_held = false;
        while self.turn(Some(until)).is_ok() {
            while self.next_event().is_some() {}
            let (now, latest) = (self.state.now, self.state.counters.traffic());
            let holds = self.state.pool.held() > 0
                || self.state.flows.iter().any(
                    |(_, flow)| matches!(&flow.kind, Kind::Splice(splice) if splice.holds_data()),
                );
            let has_moved = std::mem::replace(&mut traffic, latest) != latest;
            if holds && !has_held {
                // Removing rules cannot fail.
                let _ = self.set_forwards(&[], &[]);
            }
            // Traffic alone is no reason to stay: it may never end.
            if holds && (has_moved || !has_held) {
                until = now + PATIENCE;
            } else if has_moved {
                until = if has_held { now } else { start } + GRACE;
            }
            has_held |= holds;
            if now >= until.min(start + LIMIT) {
                break;
            }
        }
        for (_, flow) in self.state.flows.iter() {
            match &flow.kind {
                Kind::Tcp(tcp) if tcp.connection.holds_data() => tcp.socket.socket.reset_on_close(),
                Kind::Splice(splice) => splice.reset_if_unfinished(),
                _ => {}
            }
        }
    }
}
