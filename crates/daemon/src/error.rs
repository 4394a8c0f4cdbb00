//! Failures, as finished messages for the user.

use std::fmt::Display;

pub(crate) use passt_linux::Context;

/// Nothing here handles a failure by its kind: it is printed, and the status is 1.
pub(crate) type Error = Box<dyn std::error::Error + Send + Sync>;
pub(crate) type Result<T = (), E = Error> = std::result::Result<T, E>;

/// Fails with `message` unless `condition` holds.
pub(crate) fn ensure(condition: bool, message: impl Display) -> Result {
    match condition {
        true => Ok(()),
        false => Err(message.to_string().into()),
    }
}
