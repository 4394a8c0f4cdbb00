//! Options, logging, start-up and the main loop of passt and pasta.
//!
//! A run has three stages:
//!
//! 1. The command line becomes `Options`. A mistake is refused before anything is made.
//! 2. Start-up joins them with the host's state into the engine's configuration,
//!    opens all that will ever be needed, and enters the sandbox.
//! 3. The service turns the engine, and between turns serves what else can happen:
//!    signals, the namespace's end, new listeners, a changing host, and pesto.
//!
//! [`run`] takes over the process: it closes descriptors, installs a tracing
//! subscriber, forks, and ends in a sandbox. Call it first, from the only thread,
//! and exit with its result. To embed the networking alone, use `passt-engine`.
//!
//! ```
//! use std::process::ExitCode;
//!
//! let args = vec!["pasta".into(), "--version".into()];
//! assert_eq!(passt_cli::run(passt_cli::Mode::Pasta, args), ExitCode::SUCCESS);
//! ```

#![forbid(unsafe_code)]
#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod assemble;
mod config;
mod container;
mod dns;
mod error;
mod files;
mod forwards;
mod log;
mod options;
mod service;
mod sockets;
mod start;
mod summary;

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;

use error::Result;
use log::Log;
pub use options::{Mode, command};
use options::{Options, Request};

/// Runs passt or pasta to its end, and returns the status to exit with.
///
/// `args` starts with the program's name; if that contains neither `passt` nor
/// `pasta`, the mode is `default`. When daemonising, this returns in both processes.
pub fn run(default: Mode, args: Vec<OsString>) -> ExitCode {
    let mode = Mode::named(&args).unwrap_or(default);
    let outcome = match options::parse(mode, args) {
        Ok(Request::Run(options)) => serve(&options),
        Ok(Request::Print(text)) => print(&text),
        Err(error) => Err(error),
    };
    outcome.unwrap_or_else(|error| {
        let message = log::escape(&error.to_string());
        let _ = writeln!(
            io::stderr(),
            "{mode}: {message}\nUsage: {mode} [OPTIONS]; see '{mode} --help'"
        );
        ExitCode::FAILURE
    })
}

/// Fails only before there is a log to report to.
fn serve(options: &Options) -> Result<ExitCode> {
    forwards::check(options)?;
    let log = Log::install(options.mode, &options.log)?;
    Ok(start::run(options, &log).unwrap_or_else(|error| {
        tracing::error!("{error}");
        ExitCode::FAILURE
    }))
}

fn print(text: &str) -> Result<ExitCode> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(ExitCode::SUCCESS),
    }
}
