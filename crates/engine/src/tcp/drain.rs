//! Stopping without losing what the guest was told has arrived.
//!
//! Each connection stays for as long as its peer takes data. No event reports that a send
//! queue has shrunk, so the connections are looked at in turn.

use std::time::{Duration, Instant};

use super::upload::{MAX_EXPENDABLE_TAIL, Stage, Upload};
use super::{Kind, Streams};
use crate::api::CloseReason;
use crate::io::{EntryId, Env};
use crate::policy::Context;

/// How long a peer may take nothing: if it then loses data, and if the kernel goes on for us.
const STALL_TIMEOUT: Duration = Duration::from_secs(10);
const BRIEF_STALL_TIMEOUT: Duration = Duration::from_secs(2);
/// The time between two looks. Up to `FEW` connections are also looked at after every turn.
const TICK: Duration = Duration::from_millis(20);
const FEW: usize = 16;
/// For how many ticks an open stream may have nothing on its way. After `BULK` bytes the guest's
/// kernel may have more, which it paces or must send again. Each further `BULK` restarts the count.
const IDLE_TICKS: u16 = 3;
const IDLE_TICKS_AFTER_BULK: u16 = 50;
const IDLE_TICKS_WHILE_ARRIVING: u16 = 250;
const BULK: u64 = 4 << 10;
/// More than any send buffer holds. A stream that goes on for longer has a live program behind it.
const MAX_REST: u64 = 64 << 20;
/// How long the guest's last datagrams may keep coming.
const GRACE: Duration = Duration::from_millis(50);
#[derive(Debug)]
pub(crate) struct Drain {
    /// The connections that were there at the start. Later ones are not waited for.
    waits: Vec<Wait>,
    stall_timeout: Duration,
    start: Instant,
    next_tick: Instant,
    from_guest: u64,
}

/// The wait for one connection.
#[derive(Debug)]
struct Wait {
    id: EntryId,
    written_at_start: u64,
    last_seen: Upload,
    last_progress: Instant,
    idle_ticks: u16,
    /// What had been written when `idle_ticks` started.
    written_at_idle: u64,
}

enum Step {
    Stay,
    DismissGuest,
    /// The guest has stalled in the middle of a stream, all of which the peer has.
    GiveUp,
    Close(CloseReason),
}

impl Wait {
    fn review(
        &mut self,
        upload: Upload,
        is_tick: bool,
        stall_timeout: Duration,
        now: Instant,
    ) -> Step {
        if std::mem::replace(&mut self.last_seen, upload) != upload {
            self.last_progress = now;
        }
        let pause = now.duration_since(self.last_progress);
        match upload.stage {
            Stage::WithKernel
                if upload.undelivered <= MAX_EXPENDABLE_TAIL || pause >= BRIEF_STALL_TIMEOUT =>
            {
                Step::Close(CloseReason::Finished)
            }
            Stage::Failed => Step::Close(CloseReason::Reset),
            _ if pause >= stall_timeout => Step::Close(CloseReason::Ended),
            Stage::Open => self.review_open(upload, is_tick),
            Stage::Ending | Stage::WithKernel => Step::Stay,
        }
    }

    /// Decides whether the guest's kernel is still worth waiting for.
    fn review_open(&mut self, upload: Upload, is_tick: bool) -> Step {
        if upload.written >= self.written_at_idle + BULK {
            self.idle_ticks = 0;
            self.written_at_idle = upload.written;
        }
        self.idle_ticks += u16::from(is_tick && upload.undelivered == 0);
        let is_arriving = self.written_at_idle > self.written_at_start;
        let allowed = match upload.written {
            _ if is_arriving => IDLE_TICKS_WHILE_ARRIVING,
            BULK.. => IDLE_TICKS_AFTER_BULK,
            _ => IDLE_TICKS,
        };
        match self.idle_ticks > allowed {
            true if is_arriving => Step::GiveUp,
            false if upload.written <= self.written_at_start + MAX_REST => Step::Stay,
            _ => Step::DismissGuest,
        }
    }
}

impl Drain {
    pub(crate) fn new(streams: &mut Streams, env: &Env) -> Self {
        let now = env.now();
        streams.resources.lost = Some(0);
        let waits = streams.flows.iter().filter_map(|(id, stream)| {
            let upload = upload_of(&stream.kind)?;
            Some(Wait {
                id,
                written_at_start: upload.written,
                last_seen: upload,
                last_progress: now,
                idle_ticks: 0,
                written_at_idle: upload.written,
            })
        });
        Self {
            waits: waits.collect(),
            stall_timeout: STALL_TIMEOUT,
            start: now,
            next_tick: now,
            from_guest: env.traffic().from.guest,
        }
    }

    /// Gives up on stalled peers sooner, for a caller that blocks.
    pub(crate) fn hurry(&mut self) {
        self.stall_timeout = BRIEF_STALL_TIMEOUT;
    }

    pub(crate) fn deadline(&self) -> Instant {
        self.next_tick
    }

    /// Takes nothing more from the guest, and resets its side of each connection.
    pub(crate) fn dismiss_guest(&self, streams: &mut Streams, env: &mut Env) {
        self.waits
            .iter()
            .for_each(|wait| streams.dismiss_guest(wait.id, env));
    }

    /// Call this after each round. Returns whether the wait is over.
    pub(crate) fn check(
        &mut self,
        streams: &mut Streams,
        has_datagrams: impl FnOnce() -> bool,
        cx: &mut Context<'_>,
    ) -> bool {
        let now = cx.env.now();
        let is_tick = now >= self.next_tick;
        if is_tick {
            self.next_tick = now + TICK;
        }
        if is_tick || self.waits.len() <= FEW {
            self.review_all(streams, is_tick, cx);
        }
        let from_guest = cx.env.traffic().from.guest;
        let has_moved = std::mem::replace(&mut self.from_guest, from_guest) != from_guest;
        let must_wait = !self.waits.is_empty()
            || (has_moved && now < self.start + GRACE)
            || (now < self.start + self.stall_timeout && has_datagrams());
        !must_wait
    }

    /// Closes the connections that are left, and returns how many have lost data in all.
    pub(crate) fn finish(self, streams: &mut Streams, cx: &mut Context<'_>) -> usize {
        streams.close_all(cx);
        streams.resources.lost.take().unwrap_or(0)
    }

    fn review_all(&mut self, streams: &mut Streams, is_tick: bool, cx: &mut Context<'_>) {
        self.waits.retain_mut(|wait| {
            let Some(upload) = streams
                .flows
                .get(wait.id)
                .and_then(|stream| upload_of(&stream.kind))
            else {
                return false;
            };
            match wait.review(upload, is_tick, self.stall_timeout, cx.env.now()) {
                Step::Stay => {}
                Step::DismissGuest => streams.dismiss_guest(wait.id, cx.env),
                Step::GiveUp => {
                    streams.resources.lost = streams.resources.lost.map(|lost| lost + 1);
                    streams.close(wait.id, CloseReason::Ended, cx);
                }
                Step::Close(reason) => streams.close(wait.id, reason, cx),
            }
            streams.contains(wait.id)
        });
    }
}

fn upload_of(kind: &Kind) -> Option<Upload> {
    match kind {
        Kind::Relay(relay) => Some(relay.upload()),
        Kind::Splice(splice) => Some(splice.upload()),
        Kind::Undecided(_) | Kind::Away => None,
    }
}
