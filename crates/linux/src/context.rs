//! Failures that say what was being done.

use std::error::Error;
use std::fmt::{self, Display};
use std::io;

use nix::errno::Errno;

/// What could not be done, why, and perhaps the remedy. It displays as a message for the user.
#[derive(Debug)]
pub struct Failure {
    what: String,
    cause: Box<dyn Error + Send + Sync>,
    advice: Option<&'static str>,
}

impl Failure {
    /// `what` starts the message, as in "cannot open the file".
    pub fn new(what: impl Display, cause: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        // An `Errno` would display its symbol.
        let cause = match cause.into().downcast::<Errno>() {
            Ok(errno) => io::Error::from(*errno).into(),
            Err(other) => other,
        };
        let what = what.to_string();
        Self {
            what,
            cause,
            advice: None,
        }
    }

    /// Replaces the advice, if a system call failed with one of `codes`.
    #[must_use]
    pub fn advise(mut self, codes: &[i32], advice: &'static str) -> Self {
        let code = self.cause.downcast_ref().and_then(io::Error::raw_os_error);
        if code.is_some_and(|code| codes.contains(&code)) {
            self.advice = Some(advice);
        }
        self
    }
}

impl Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.what, self.cause)?;
        self.advice.map_or(Ok(()), |advice| write!(f, ". {advice}"))
    }
}

impl Error for Failure {}

/// Turns any error into a [`Failure`].
pub trait Context<T> {
    /// See [`Failure::new`].
    fn context(self, what: impl Display) -> Result<T, Failure>;
}

impl<T, E: Into<Box<dyn Error + Send + Sync>>> Context<T> for Result<T, E> {
    fn context(self, what: impl Display) -> Result<T, Failure> {
        self.map_err(|cause| Failure::new(what, cause))
    }
}
