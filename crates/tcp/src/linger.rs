//! How long the side that is left gets to take what the other sent before it went away.
//!
//! On the host's own network those bytes would be in the reader's kernel already, with the
//! reset behind them. Here the reset has to wait. That is harmless to a reader, but a side
//! that is blocked in writing will never read, and only the reset frees it.

use std::time::{Duration, Instant};

/// A side that has written this much to nobody is taken to be blocked in writing.
pub(crate) const BULK: usize = 4096;

/// The time without progress after which the rest is given up: for a side that is blocked
/// in writing, for one that may be, and for one that only reads.
pub(crate) const BLOCKED_TIMEOUT: Duration = Duration::from_secs(3);
pub(crate) const MAYBE_BLOCKED_TIMEOUT: Duration = Duration::from_secs(30);
pub(crate) const READER_TIMEOUT: Duration = Duration::from_secs(4 * 60 * 60);

/// No event reports that a socket's send queue has shrunk, so it is polled, ever less often.
const MIN_POLL: Duration = Duration::from_millis(1);
const MAX_POLL: Duration = Duration::from_millis(500);

/// What a socket still has to do with after the other side of its connection has gone.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Remainder {
    /// The bytes for its peer that the peer has yet to acknowledge, wherever they are.
    pub undelivered: usize,
    /// The bytes from its peer that nobody will read.
    pub unread: usize,
    /// The side that has gone had closed its stream.
    pub is_complete: bool,
}

/// Decides how long a socket stays open before it is reset, so that its peer gets the rest.
///
/// A [`Connection`](crate::Connection) has its own. This is public for callers that also
/// join two sockets directly, and want the same endings.
#[derive(Debug)]
pub struct Linger {
    started: Instant,
    last_progress: Instant,
    /// The count that [`Linger::observe`] saw last.
    mark: u64,
    timeout: Duration,
    poll_at: Option<Instant>,
}

impl Linger {
    /// Starts the wait.
    pub fn new(now: Instant) -> Self {
        Self {
            started: now,
            last_progress: now,
            mark: 0,
            timeout: READER_TIMEOUT,
            poll_at: None,
        }
    }

    /// Looks at what is left. Returns whether to wait on, until the [`deadline`](Self::deadline)
    /// or the socket's next event.
    pub fn waits_for(&mut self, remainder: Remainder, now: Instant) -> bool {
        self.limit_timeout(match remainder.unread {
            BULK.. => BLOCKED_TIMEOUT,
            _ if remainder.is_complete => READER_TIMEOUT,
            _ => MAYBE_BLOCKED_TIMEOUT,
        });
        self.observe(remainder.undelivered as u64, now);
        self.poll_later(now);
        remainder.undelivered > 0 && now < self.last_progress + self.timeout
    }

    /// Takes a count that changes whenever the side takes data.
    pub(crate) fn observe(&mut self, mark: u64, now: Instant) {
        if std::mem::replace(&mut self.mark, mark) != mark {
            self.last_progress = now;
        }
    }

    pub(crate) fn limit_timeout(&mut self, timeout: Duration) {
        self.timeout = self.timeout.min(timeout);
    }

    pub(crate) fn poll_later(&mut self, now: Instant) {
        let pause = now.duration_since(self.started) / 2;
        self.poll_at = Some(now + pause.clamp(MIN_POLL, MAX_POLL));
    }

    /// When to look again.
    pub fn deadline(&self) -> Instant {
        self.poll_at.unwrap_or(self.last_progress + self.timeout)
    }
}
