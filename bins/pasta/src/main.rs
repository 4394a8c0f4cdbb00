//! Networking without privileges for containers.

use std::env;
use std::process::ExitCode;

use passt_daemon::Mode;

#[allow(unsafe_code)]
fn main() -> ExitCode {
    // SAFETY: the program has opened no descriptor.
    unsafe { passt_daemon::main(Mode::Pasta, env::args_os().collect()) }
}
