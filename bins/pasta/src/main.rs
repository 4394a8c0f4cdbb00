//! Networking without privileges for containers.

use std::env;
use std::process::ExitCode;

use passt_cli::Mode;

fn main() -> ExitCode {
    passt_cli::run(Mode::Pasta, env::args_os().collect())
}
