//! Frames that came on one worker's queue, and are for another.

use std::io;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

use nix::sys::eventfd::{EfdFlags, EventFd};
use passt_linux::{Interest, Watcher};
use passt_wire::{Batch, Bytes, Offload};

/// The most bytes that wait for one worker. More frames are dropped.
const LIMIT: usize = 8 << 20;
/// The same under a low limit on the pool, as a fraction of that.
const POOL_FRACTION: usize = 16;

/// Numbers the link's queues, and so the workers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Queue(pub(super) usize);

impl Queue {
    pub(crate) const FIRST: Self = Self(0);
}

#[derive(Debug, Default)]
pub(super) struct Mail {
    bytes: Vec<u8>,
    /// With the queue that each came on.
    frames: Vec<(Range<usize>, Offload, Queue)>,
}

impl Mail {
    /// Shows the frames in batches that each came on one queue, and forgets them.
    pub(super) fn drain(&mut self, mut deliver: impl FnMut(&Batch<'_>, Queue)) {
        let runs = self.frames.chunk_by(|a, b| a.2 == b.2);
        for frames in runs.flat_map(|run| run.chunks(Batch::MAX_FRAMES)) {
            let mut batch = Batch::new();
            for (range, offload, _) in frames {
                // A batch holds that many.
                let _ = batch.push(*offload, [self.bytes[range.clone()].into()]);
            }
            deliver(&batch, frames[0].2);
        }
        self.bytes.clear();
        self.frames.clear();
    }
}

#[derive(Debug)]
pub(super) struct Mailbox {
    mail: Mutex<Mail>,
    /// It is never read: each write is an edge for epoll.
    wakeup: EventFd,
    limit: usize,
}

impl Mailbox {
    /// A mailbox whose owner is woken through `watcher`.
    pub(super) fn new(watcher: &Watcher, max_held: usize) -> io::Result<Self> {
        let wakeup = EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC)?;
        watcher.add(&wakeup, 0, Interest::READ | Interest::EDGE)?;
        let mail = Mutex::default();
        let limit = (max_held / POOL_FRACTION).clamp(1 << 20, LIMIT);
        Ok(Self {
            mail,
            wakeup,
            limit,
        })
    }

    pub(super) fn wake(&self) {
        // It takes 2⁶⁴ writes.
        let _ = self.wakeup.write(1);
    }

    /// Adds a copy of `frame`, and returns whether there was room.
    pub(super) fn post(&self, frame: Bytes<'_>, offload: Offload, came_on: Queue) -> bool {
        let mut mail = lock(&self.mail);
        let range = mail.bytes.len()..mail.bytes.len() + frame.len();
        if range.end > self.limit {
            return false;
        }
        mail.bytes.resize(range.end, 0);
        frame.copy_to(&mut mail.bytes[range.clone()]);
        mail.frames.push((range, offload, came_on));
        let is_first = mail.frames.len() == 1;
        drop(mail);
        if is_first {
            self.wake();
        }
        true
    }

    /// Exchanges what has come for `empty`, whose memory is used next.
    pub(super) fn collect(&self, empty: &mut Mail) {
        std::mem::swap(&mut *lock(&self.mail), empty);
    }

    pub(super) fn shrink_to_fit(&self) {
        let mut mail = lock(&self.mail);
        mail.bytes.shrink_to_fit();
        mail.frames.shrink_to_fit();
    }
}

/// A thread that has panicked leaves nothing half done that would be unsafe to close.
pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
