//! The start-up order and the main loop of passt and pasta.
//!
//! A run has two stages:
//!
//! 1. Start-up completes the options from the host, opens all that will ever be needed,
//!    starts the helper processes, and enters the sandbox. Only then does it report ready.
//! 2. The service turns the engine, and between turns serves its other duties: signals, the
//!    namespace's end, new listeners, a changing host, pesto and migration.
//!
//! This crate is internal. Its interface is what the programs and the packaging tool need:
//! [`main`], [`command()`] and [`Mode`]. It reaches the engine only through the interface that
//! any embedder has; to embed the networking alone, use `passt-engine`.

#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod assemble;
mod budget;
mod cli;
mod command;
mod confinement;
mod container;
mod description;
mod error;
mod fence;
mod files;
mod forwards;
mod helpers;
mod isolation;
mod learn;
mod listing;
mod log;
mod retry;
mod search;
mod service;
mod settings;
mod sockets;
mod start;
mod summary;
mod supervisor;
mod workers;

use std::process::ExitCode;

pub use cli::{command, main};
pub use description::Mode;
use description::{Container, Description, Logging, PortSpec, Process, UnixPort, Vm};
use log::Log;
use log::escape;

/// Runs passt or pasta to its end, and returns the status to exit with.
///
/// It installs a tracing subscriber and a panic hook, forks, and ends in a sandbox. What goes
/// wrong is logged. When daemonising, this returns in both processes.
///
/// # Safety
///
/// This closes every descriptor but the standard streams, and takes the one in [`Vm::fd`].
/// Nothing in the program may own any of those.
#[allow(unsafe_code)]
unsafe fn run(description: Description) -> ExitCode {
    let log = match Log::install(&description) {
        Ok(log) => log,
        Err(error) => {
            eprintln!("{}: {error}", description.mode);
            return ExitCode::FAILURE;
        }
    };
    passt_sandbox::exit_on_panic(|panic| tracing::error!("this is a bug: {panic}"));
    let own_files = confinement::OwnFiles::list(&description);
    // SAFETY: the caller vouches for it, and the log has opened nothing yet.
    let inherited = unsafe { files::Inherited::take(&description) };
    let outcome =
        inherited.and_then(|inherited| start::run(description, inherited, &own_files, &log));
    outcome.unwrap_or_else(|error| {
        tracing::error!("{error}");
        ExitCode::FAILURE
    })
}
