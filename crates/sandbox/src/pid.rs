//! Process IDs.

use std::fmt;

/// A process, as the caller's PID namespace numbers it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pid(pub i32);

impl Pid {
    /// The calling process.
    pub fn this() -> Self {
        Self(std::process::id().cast_signed())
    }
}

impl fmt::Display for Pid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
