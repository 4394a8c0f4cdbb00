//! Waiting for an earlier instance that is just exiting, and still holds a port or a socket.

use std::thread;
use std::time::{Duration, Instant};

const BUSY_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY_INTERVAL: Duration = Duration::from_millis(50);

/// Repeats `attempt` for two seconds, while it fails with an error that `is_busy`.
pub(crate) fn retry_while_busy<T, E>(
    mut attempt: impl FnMut() -> Result<T, E>,
    is_busy: impl Fn(&E) -> bool,
) -> Result<T, E> {
    let deadline = Instant::now() + BUSY_TIMEOUT;
    loop {
        match attempt() {
            Err(error) if is_busy(&error) && Instant::now() < deadline => {
                thread::sleep(RETRY_INTERVAL)
            }
            outcome => return outcome,
        }
    }
}
