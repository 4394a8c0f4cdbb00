//! Returning memory to the kernel when a burst is over.

use std::time::{Duration, Instant};

use passt_engine::Engine;

/// A smaller fall in use is not worth a wake-up.
const MIN_FALL: usize = 32 << 10;
/// Lets the rest of the burst end, and keeps a load that swings from paying often.
const DELAY: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(crate) struct Trimmer {
    /// The most in use since the last trim.
    peak: usize,
    due: Option<Instant>,
}

impl Trimmer {
    /// Plans a trim once use has halved.
    pub(super) fn observe(&mut self, engine: &Engine) {
        let in_use = engine.memory_in_use();
        self.peak = self.peak.max(in_use);
        if self.peak - in_use >= in_use.max(MIN_FALL) {
            self.due.get_or_insert_with(|| Instant::now() + DELAY);
        }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.due
    }

    pub(super) fn serve(&mut self, engine: &mut Engine) {
        engine.shrink_to_fit();
        passt_sandbox::trim_heap();
        self.peak = engine.memory_in_use();
        self.due = None;
    }
}
