//! How long to nap during traffic that goes one way.

use std::time::{Duration, Instant};

use super::SMALL;
use crate::io::Side;

/// The pieces of bulk in a row after which naps begin.
const STREAK: u8 = 8;
/// A stream that has just brought this much goes on after a pause of up to `GAP`, as when its
/// sender is slow or works by a timer.
const BULK: u32 = 16 << 10;
const GAP: Duration = Duration::from_millis(6);
/// What a nap should collect.
const BATCH: u32 = 256 << 10;
/// A guest that sends a batch in less than this pauses only for us, so long naps would slow it.
const FAST_UPLOAD: Duration = Duration::from_millis(1);
/// The nap of a fast stream. The kernel adds its timer slack, by default 50 µs.
pub(super) const NAP: Duration = Duration::from_micros(120);
const LONGEST_NAP: Duration = Duration::from_millis(2);
/// A nap that finds nothing costs a wake-up. It counts as much as this many that find data.
const EMPTY_NAP: u8 = 2;
/// When the count of empty naps reaches this, the next `REST` pieces get none.
const MAX_WASTE: u8 = 8 * EMPTY_NAP;
const REST: u8 = 128;
/// Without any nap a stream leaves no processor free, and the slowest answers take twice as long.
pub(super) const SHORTEST_NAP: Duration = Duration::from_micros(30);
/// Messages wait for the end of a nap, and datagrams may overflow their socket meanwhile.
/// So a nap lasts at most this fraction of the time since there were any.
const QUIET_PER_NAP: u32 = 64;
/// The rate is averaged over about this many pieces.
const RATE_PIECES: u32 = 16;

/// A piece is what comes between two pauses.
#[derive(Debug)]
pub(super) struct Stream {
    pub(super) sender: Side,
    began: Instant,
    /// Pieces of bulk, less the small ones between them.
    streak: u8,
    /// The last piece of bulk, and the largest.
    last_piece: u32,
    largest_piece: u32,
    last_heard: Instant,
    /// Moving averages of a piece's size, and of the time between two.
    mean_piece: u32,
    mean_interval: Duration,
    /// The nap that would collect a batch.
    wanted: Duration,
    /// `EMPTY_NAP` for each nap that found nothing, less one for each other.
    waste: u8,
    /// The pieces that are left of a rest from naps.
    rest: u8,
}

impl Stream {
    pub(super) fn new(sender: Side, now: Instant) -> Self {
        Self {
            sender,
            began: now,
            streak: 0,
            last_piece: 0,
            largest_piece: 0,
            last_heard: now,
            mean_piece: 0,
            mean_interval: Duration::ZERO,
            wanted: Duration::ZERO,
            waste: 0,
            rest: 0,
        }
    }

    pub(super) fn on_data(&mut self, len: u64, now: Instant) {
        let piece = len.try_into().unwrap_or(u32::MAX);
        let interval = (now - std::mem::replace(&mut self.last_heard, now)).min(GAP);
        self.mean_piece = self.mean_piece / RATE_PIECES * (RATE_PIECES - 1) + piece / RATE_PIECES;
        self.mean_interval = (self.mean_interval * (RATE_PIECES - 1) + interval) / RATE_PIECES;
        self.rest = self.rest.saturating_sub(1);
        if len > SMALL {
            self.streak = (self.streak + 1).min(2 * STREAK);
            self.last_piece = piece;
            self.largest_piece = self.largest_piece.max(piece);
        } else {
            self.streak = self.streak.saturating_sub(1);
        }
    }

    /// The nap to take now, if any. `interactive` is when there last was a message or a datagram.
    pub(super) fn nap(&self, now: Instant, interactive: Option<Instant>) -> Option<Duration> {
        let limit = |since: Instant| (now - since) / QUIET_PER_NAP;
        (self.streak >= STREAK && self.gains_from_naps()).then(|| {
            let wanted = self.wanted.min(interactive.map_or(LONGEST_NAP, limit));
            wanted.max(NAP).min(limit(self.began).max(SHORTEST_NAP))
        })
    }

    fn gains_from_naps(&self) -> bool {
        // Large pieces need no batching, and their sender may be blocked on a full link.
        let is_batched = self.is_fast_upload() && self.last_piece >= BATCH / 2;
        !is_batched && self.rest == 0
    }

    /// The sender may have been waiting for us all along, so the next nap is shorter.
    pub(super) fn on_nap_found_data(&mut self) {
        self.wanted = self.wanted * 7 / 8;
        self.waste = self.waste.saturating_sub(1);
    }

    pub(super) fn on_nap_found_nothing(&mut self) {
        self.waste += EMPTY_NAP;
        if self.waste >= MAX_WASTE {
            self.waste = 0;
            self.rest = REST;
        }
    }

    /// Data has come only after `pause`, which is longer than any nap in it.
    pub(super) fn on_long_pause(&mut self, pause: Duration) {
        // The last piece may be only the tail of a write.
        let piece = self.last_piece.max(self.mean_piece);
        if piece < BULK || pause >= GAP || self.is_fast_upload() {
            self.streak = 0;
            self.largest_piece = 0;
            self.wanted = Duration::ZERO;
            return;
        }
        // A sender with a small window brings no more in a longer nap, so aim higher only as
        // far as that has paid. One long pause may be chance, so the mean rate must agree.
        let aim = BATCH.min(self.largest_piece.saturating_mul(2));
        let by_pause = pause * aim / piece;
        self.wanted = by_pause.min(self.batch_time()).min(LONGEST_NAP);
    }

    /// How long a batch takes at the mean rate.
    fn batch_time(&self) -> Duration {
        self.mean_interval * BATCH / self.mean_piece.max(1)
    }

    fn is_fast_upload(&self) -> bool {
        self.sender == Side::Guest && self.batch_time() < FAST_UPLOAD
    }
}
