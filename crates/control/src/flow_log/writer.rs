//! The thread that moves the backlog to the file.

use std::io::{self, ErrorKind};
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::retention::FirstLines;
use super::{Phase, Shared, State};
use crate::LogFile;

/// How long events are collected before they are written together.
const BATCH_TIME: Duration = Duration::from_millis(50);
/// How soon a file that took nothing is tried again.
const RETRY_TIME: Duration = Duration::from_millis(500);

pub(super) struct Writer {
    shared: Arc<Shared>,
    file: LogFile,
    /// The oldest lines of the backlog, of which a stream has taken a part.
    lines_under_way: usize,
    /// A failure was reported, and the backlog has not been written since.
    is_failing: bool,
}

impl Writer {
    pub(super) const fn new(shared: Arc<Shared>, file: LogFile) -> Self {
        Self {
            shared,
            file,
            lines_under_way: 0,
            is_failing: false,
        }
    }

    pub(super) fn run(mut self) {
        self.shared.enter(Phase::Running);
        let mut pause = BATCH_TIME;
        loop {
            let phase = self.await_work(pause);
            if phase == Phase::Closed {
                return;
            }
            pause = BATCH_TIME;
            match self.write_backlog(phase) {
                // The reader is slow, which the next attempt waits for.
                Err(error) if is_temporary(&error) => continue,
                Err(error) => {
                    self.report(&error);
                    pause = RETRY_TIME;
                }
                Ok(()) => self.is_failing = false,
            }
            if phase == Phase::Closing {
                return self.shared.enter(Phase::Closed);
            }
        }
    }

    fn await_work(&self, pause: Duration) -> Phase {
        let (shared, changed) = (&self.shared, &self.shared.changed);
        let is_running = |state: &mut State| state.phase == Phase::Running;
        let is_idle = |state: &mut State| is_running(state) && state.backlog.is_empty();
        drop(changed.wait_while(shared.lock(), is_idle));
        drop(changed.wait_timeout_while(shared.lock(), pause, is_running));
        shared.lock().phase
    }

    /// Lines stay in the backlog until they are written, so a disk that has room again gets them.
    fn write_backlog(&mut self, phase: Phase) -> io::Result<()> {
        let mut text = Vec::new();
        loop {
            if self.lines_under_way == 0 {
                let lines = self.next_lines(&mut text, phase);
                if lines == 0 {
                    return Ok(());
                }
                self.file.append::<FirstLines>(&text, RETRY_TIME)?;
                self.lines_under_way = lines;
            }
            self.file.flush(RETRY_TIME)?;
            let mut state = self.shared.lock();
            state.backlog.consume(mem::take(&mut self.lines_under_way));
            state.last_progress = Instant::now();
        }
    }

    fn next_lines(&self, text: &mut Vec<u8>, phase: Phase) -> usize {
        let backlog = &mut self.shared.lock().backlog;
        backlog.queue_counts(Instant::now(), phase == Phase::Closing);
        backlog.peek(text, LogFile::MAX_APPEND)
    }

    /// As an error, which reaches standard error even while a command has that to itself.
    fn report(&mut self, error: &io::Error) {
        if !mem::replace(&mut self.is_failing, true) {
            tracing::error!("cannot write the flow log: {error}; events are held and counted");
        }
    }
}

fn is_temporary(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
}
