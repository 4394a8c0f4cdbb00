//! `cargo xtask fuzz`.
//!
//! Each target moves itself into a network namespace with only loopback before
//! its first input, so none of this needs root.

use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::run::{self, Run};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// A file in fuzz/src/bin, without its extension [default: each in turn]
    target: Option<String>,
    /// How long each target runs
    #[arg(long, value_name = "N", default_value_t = 300, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let all = cargo_fuzz("list").read().context(
        "fuzzing needs `rustup toolchain install nightly` and `cargo install cargo-fuzz`",
    )?;
    let is_wanted = |name: &&str| {
        options
            .target
            .as_deref()
            .is_none_or(|target| target == *name)
    };
    let targets: Vec<_> = all.lines().filter(is_wanted).collect();
    ensure!(!targets.is_empty(), "no such target; choose one of:\n{all}");

    let mut failed = Vec::new();
    for target in targets {
        let mut fuzz = cargo_fuzz(&format!(
            "run --codegen-units 8 {target} -- -max_total_time={} -timeout=60 -len_control=10 -print_final_stats=1",
            options.seconds
        ));
        failed.extend(fuzz.run().is_err().then_some(target));
    }
    ensure!(failed.is_empty(), "failed: {}", failed.join(", "));
    Ok(())
}

/// It builds with AddressSanitizer, debug assertions and overflow checks.
fn cargo_fuzz(arguments: &str) -> Command {
    // `$CARGO` is one toolchain's own, and cannot switch to another.
    let mut command = run::command(&format!("rustup run nightly cargo fuzz {arguments}"));
    command.current_dir(run::workspace());
    command
}
