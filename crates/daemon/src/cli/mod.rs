//! The command lines of passt and pasta.
//!
//! The arguments become `Options`, one by one and in order, and those become a
//! `Description`. A mistake is refused before anything is made. The rest of
//! the run is `run`. To embed the networking alone, use `passt-engine`.
//!
//! ```
//! use std::process::ExitCode;
//!
//! let args = vec!["pasta".into(), "--version".into()];
//! // SAFETY: the program has opened no descriptor.
//! let status = unsafe { passt_daemon::main(passt_daemon::Mode::Pasta, args) };
//! assert_eq!(status, ExitCode::SUCCESS);
//! ```

mod describe;
mod fence;
mod options;
mod podman;

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;

use crate::Mode;
use crate::error::Result;
use options::Request;
pub use options::command;

/// Runs passt or pasta to its end, and returns the status to exit with.
///
/// `args` starts with the program's name; if that contains neither `passt` nor `pasta`, the
/// mode is `default`. This takes over the process: call it first, from the only thread. When
/// daemonising, it returns in both processes.
///
/// # Safety
///
/// This closes every descriptor but the standard streams. Nothing in the program may own one.
#[allow(unsafe_code)]
pub unsafe fn main(default: Mode, args: Vec<OsString>) -> ExitCode {
    let mode = options::mode_named(&args).unwrap_or(default);
    let outcome = options::parse(mode, args.clone()).and_then(|request| match request {
        Request::Run(options) => {
            let description = describe::describe(*options, &args)?;
            // SAFETY: the caller vouches for it, and the files that options name are closed again.
            Ok(unsafe { crate::run(description) })
        }
        Request::Print(text) => print(&text),
    });
    outcome.unwrap_or_else(|error| {
        let message = crate::escape(&passt_control::without_credentials(error.to_string(), args));
        let _ = writeln!(
            io::stderr(),
            "{mode}: {message}\nUsage: {mode} [OPTIONS]; see '{mode} --help'"
        );
        ExitCode::FAILURE
    })
}

fn print(text: &str) -> Result<ExitCode> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(ExitCode::SUCCESS),
    }
}
