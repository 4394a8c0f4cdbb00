//! Switches `TCP_REPAIR` for passt, which has no privileges, while a VM migrates.

#![forbid(unsafe_code)]

mod command;

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use command::command;
use passt_control::{RepairError, RepairHelper};
use passt_sandbox::Profile;

/// The status for bad usage, which is also clap's.
const USAGE: u8 = 2;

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
