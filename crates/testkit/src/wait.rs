//! Waiting for things that happen by themselves.

use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// The longest time between two attempts.
const MAX_INTERVAL: Duration = Duration::from_millis(20);

/// An attempt that may have to be repeated: `bool`, `Option` or `Result`.
pub trait Attempt {
    /// What success yields.
    type Output;
    /// That, if this attempt succeeded.
    fn succeeded(self) -> Option<Self::Output>;
}

impl Attempt for bool {
    type Output = ();
    fn succeeded(self) -> Option<()> {
        self.then_some(())
    }
}

impl<T> Attempt for Option<T> {
    type Output = T;
    fn succeeded(self) -> Self {
        self
    }
}

impl<T, E> Attempt for Result<T, E> {
    type Output = T;
    fn succeeded(self) -> Option<T> {
        self.ok()
    }
}

/// Repeats `attempt` until it succeeds, which must be within 15 seconds.
#[track_caller]
pub fn eventually<A: Attempt>(what: &str, attempt: impl FnMut() -> A) -> A::Output {
    within(Duration::from_secs(15), what, attempt)
}

/// [`eventually`] with another limit.
#[track_caller]
pub fn within<A: Attempt>(
    limit: Duration,
    what: &str,
    mut attempt: impl FnMut() -> A,
) -> A::Output {
    let start = Instant::now();
    let mut interval = Duration::from_millis(1);
    loop {
        if let Some(output) = attempt().succeeded() {
            return output;
        }
        assert!(start.elapsed() < limit, "not within {limit:?}: {what}");
        thread::sleep(interval);
        interval = (2 * interval).min(MAX_INTERVAL);
    }
}

/// Lets `milliseconds` pass, where time itself is under test: `_timer` names what must run out.
pub fn outlast(_timer: &str, milliseconds: u64) {
    thread::sleep(Duration::from_millis(milliseconds));
}

/// Slows a loop down, to make a slow reader or a trickle. Nothing is waited for.
pub fn pace(milliseconds: u64) {
    thread::sleep(Duration::from_millis(milliseconds));
}

/// Work on another thread.
#[derive(Debug)]
pub struct Task<T>(JoinHandle<T>);

/// Starts `work` on another thread.
pub fn background<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Task<T> {
    Task(thread::spawn(work))
}

impl<T> Task<T> {
    /// Whether the work has ended.
    pub fn is_finished(&self) -> bool {
        self.0.is_finished()
    }

    /// Waits for the result, and passes a panic on.
    pub fn join(self) -> T {
        self.0
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}
