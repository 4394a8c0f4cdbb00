//! Failures, as finished messages for the user.

use std::fmt::Display;

/// Nothing here handles a failure by its kind: it is printed, and the status is 1.
pub(crate) type Error = Box<dyn std::error::Error + Send + Sync>;
pub(crate) type Result<T = (), E = Error> = std::result::Result<T, E>;

/// Says what was being done.
pub(crate) trait Context<T> {
    fn context(self, what: impl Display) -> Result<T>;
}

impl<T, E: Display> Context<T> for Result<T, E> {
    fn context(self, what: impl Display) -> Result<T> {
        self.map_err(|cause| format!("{what}: {cause}").into())
    }
}

/// Fails with `message` unless `condition` holds.
pub(crate) fn ensure(condition: bool, message: impl Display) -> Result {
    match condition {
        true => Ok(()),
        false => Err(message.to_string().into()),
    }
}
