//! Why a run ends, and with which status.

use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};

use nix::sys::signal::Signal;
use tracing::{debug, info};

use super::signals::QUITTING;

/// As in shells, added to the number of the signal that ended a program.
const KILLED: i32 = 128;

#[derive(Clone, Copy)]
pub(super) enum Exit {
    Signal(Signal),
    CommandEnded(ExitStatus),
    NamespaceGone,
    VmmGone,
}

/// Whether peers got all that the guest was told has arrived.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Delivery {
    Complete,
    Incomplete,
}

impl Exit {
    pub(super) fn log(self) {
        match self {
            Self::Signal(signal) => debug!("quitting on {signal}"),
            Self::CommandEnded(status) => debug!("the command has ended ({status})"),
            Self::NamespaceGone => info!("Quitting: the namespace is gone"),
            Self::VmmGone => info!("Quitting: the VMM has disconnected"),
        }
    }

    /// With `has_failed`, a status that would be 0 is 1.
    pub(super) fn status(self, has_failed: bool) -> ExitCode {
        let status = match self {
            Self::Signal(signal) if !QUITTING.contains(&signal) => KILLED + signal as i32,
            Self::CommandEnded(status) => {
                (status.code()).unwrap_or(KILLED + status.signal().unwrap_or(0))
            }
            _ => 0,
        };
        match (status, has_failed) {
            (0, true) => ExitCode::FAILURE,
            _ => ExitCode::from(status as u8),
        }
    }
}
