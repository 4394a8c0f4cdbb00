//! Networking without privileges for virtual machines.

use std::env;
use std::process::ExitCode;

use passt_daemon::Mode;

#[allow(unsafe_code)]
fn main() -> ExitCode {
    // SAFETY: the program has opened no descriptor.
    unsafe { passt_daemon::main(Mode::Passt, env::args_os().collect()) }
}
