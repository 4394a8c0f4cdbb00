//! Networking without privileges for virtual machines.

use std::env;
use std::process::ExitCode;

use passt_cli::Mode;

fn main() -> ExitCode {
    passt_cli::run(Mode::Passt, env::args_os().collect())
}
