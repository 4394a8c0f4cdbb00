//! The record of what a guest did and tried: a line of JSON for each event.
//!
//! Every event is accounted for. It has a line, or is part of a line's `count`, or is in the
//! number that [`FlowLog::finish`] returns.

mod backlog;
mod destinations;
mod line;
mod retention;
mod writer;

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{io, thread};

use self::backlog::Backlog;
use self::line::Line;
pub use self::line::{FlowEvent, FlowRecord};
use self::writer::Writer;
use crate::{LogFile, RuleEdit};

/// How long the end waits for a write to succeed. A pipe's reader may never come back.
const STALL_TIMEOUT: Duration = Duration::from_secs(2);
/// How long the end waits in all, for a slow reader.
const FINISH_TIMEOUT: Duration = Duration::from_secs(30);
/// The thread only parses and copies lines. Its stack counts against a cap on memory.
const STACK_SIZE: usize = 256 << 10;

/// Writes events to a [`LogFile`] on a thread of its own, so that traffic never waits.
///
/// A flood, and whatever finds no room while the file takes nothing, is folded into counts.
#[derive(Debug)]
pub struct FlowLog(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Debug)]
struct State {
    backlog: Backlog,
    phase: Phase,
    last_progress: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Starting,
    Running,
    Closing,
    Closed,
}

impl FlowLog {
    /// The file's size limit when none is chosen.
    pub const DEFAULT_FILE_LIMIT: u64 = 64 << 20;
    /// The smallest size limit that a user may choose.
    pub const MIN_FILE_LIMIT: u64 = 64 << 10;
    /// The memory that gives every table its full size.
    pub const MAX_MEMORY: usize = 24 << 20;

    /// Starts the thread, and returns once it needs no system call but those for writing.
    ///
    /// What waits to be written stays within `memory_limit` bytes.
    pub fn start(file: LogFile, memory_limit: usize) -> io::Result<Self> {
        let now = Instant::now();
        let state = State {
            backlog: Backlog::new(memory_limit.min(Self::MAX_MEMORY), now),
            phase: Phase::Starting,
            last_progress: now,
        };
        let shared = Arc::new(Shared {
            state: state.into(),
            changed: Condvar::new(),
        });
        let writer = Writer::new(shared.clone(), file);
        let thread = thread::Builder::new().name("flow-log".into());
        thread.stack_size(STACK_SIZE).spawn(move || writer.run())?;
        let is_starting = |state: &mut State| state.phase == Phase::Starting;
        drop(shared.changed.wait_while(shared.lock(), is_starting));
        Ok(Self(shared))
    }

    /// Queues a line.
    pub fn record(&self, record: FlowRecord) {
        self.change(|backlog| backlog.add(record, Instant::now()));
    }

    /// Says that there are now `total` outbound rules, after `edit` or else all new.
    pub fn record_rules(&self, total: usize, edit: Option<&RuleEdit>) {
        self.change(|backlog| backlog.add_line(Line::rules(total, edit), Instant::now()));
    }

    /// Says that `count` events happened, of which nothing is known.
    pub fn record_dropped(&self, count: u64) {
        self.change(|backlog| backlog.add_dropped(count, Instant::now()));
    }

    fn change(&self, change: impl FnOnce(&mut Backlog)) {
        let mut state = self.0.lock();
        if state.backlog.is_empty() {
            self.0.changed.notify_all();
        }
        change(&mut state.backlog);
    }

    /// Waits for the last lines while the file takes them. Returns how many events are missing.
    #[must_use]
    pub fn finish(self) -> u64 {
        self.0.enter(Phase::Closing);
        let start = Instant::now();
        let mut state = self.0.lock();
        while state.phase != Phase::Closed {
            let stalled = state.last_progress.max(start) + STALL_TIMEOUT;
            let deadline = stalled.min(start + FINISH_TIMEOUT);
            let Some(left) = deadline.checked_duration_since(Instant::now()) else {
                break;
            };
            let woken = self.0.changed.wait_timeout(state, left);
            state = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
        state.backlog.events()
    }
}

impl Drop for FlowLog {
    fn drop(&mut self) {
        self.0.enter(Phase::Closed);
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn enter(&self, phase: Phase) {
        self.lock().phase = phase;
        self.changed.notify_all();
    }
}
