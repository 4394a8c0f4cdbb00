//! Switches `TCP_REPAIR` for passt, which has no privileges, while a VM migrates.

#![forbid(unsafe_code)]

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{Command, arg, value_parser};
use passt_control::{RepairError, RepairHelper};
use passt_sandbox::Profile;

/// The status for bad usage, which is also clap's.
const USAGE: u8 = 2;

fn command() -> Command {
    let path = arg!(<PATH> "passt's .repair socket, or the directory where it is about to appear");
    Command::new("passt-repair")
        .version(env!("CARGO_PKG_VERSION"))
        .about("Lets passt migrate TCP connections. Needs CAP_NET_ADMIN.")
        .arg(path.value_parser(value_parser!(PathBuf)))
}

fn run(path: &Path) -> Result<(), Box<dyn Error>> {
    let helper = RepairHelper::connect(path)?;
    passt_sandbox::restrict(Profile::Repair)?;
    Ok(helper.serve()?)
}

fn main() -> ExitCode {
    let path: PathBuf = command()
        .get_matches()
        .remove_one("PATH")
        .unwrap_or_default();
    let Err(error) = run(&path) else {
        return ExitCode::SUCCESS;
    };
    eprintln!("passt-repair: {}: {error}", path.display());
    match error.downcast_ref() {
        Some(RepairError::NotSocket) => USAGE.into(),
        _ => ExitCode::FAILURE,
    }
}
