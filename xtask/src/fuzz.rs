//! `cargo xtask fuzz`.
//!
//! Each target moves itself into a network namespace with only loopback before
//! its first input, so none of this needs root.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::run::{self, Run};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// A file in fuzz/src/bin, without its extension [default: each in turn]
    target: Option<String>,
    /// How many inputs each target tries
    #[arg(long, value_name = "N", default_value_t = 1_000_000)]
    runs: u32,
    /// Build with AddressSanitizer, which is several times slower
    #[arg(long)]
    sanitize: bool,
    /// Do not guide the fuzzer by comparisons, which makes it up to several times faster
    #[arg(long)]
    no_trace_compares: bool,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let all = cargo_fuzz("list")
        .read()
        .context("fuzzing needs `cargo install --locked cargo-fuzz`")?;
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
        let corpus = unpack_seeds(target)?;
        let sanitizer = if options.sanitize { "address" } else { "none" };
        let guidance = if options.no_trace_compares {
            "--no-trace-compares"
        } else {
            ""
        };
        let mut fuzz = cargo_fuzz(&format!(
            "run --sanitizer {sanitizer} {guidance} --codegen-units 16 {target} {corpus} -- -runs={} \
             -dict=fuzz/words.dict -max_len=512 -entropic=0 -timeout=60 -print_final_stats=1",
            options.runs
        ));
        failed.extend(fuzz.run().is_err().then_some(target));
    }
    ensure!(failed.is_empty(), "failed: {}", failed.join(", "));
    Ok(())
}

/// Adds the target's seeds to its corpus, and returns that folder.
fn unpack_seeds(target: &str) -> Result<String> {
    let corpus = format!("fuzz/corpus/{target}");
    fs::create_dir_all(run::workspace().join(&corpus))?;
    let mut tar = run::command(&format!(
        "tar -xf fuzz/seeds.tar.xz -C fuzz/corpus {target}"
    ));
    tar.current_dir(run::workspace()).run()?;
    Ok(corpus)
}

/// It builds with debug assertions and overflow checks.
fn cargo_fuzz(arguments: &str) -> Command {
    let mut command = run::cargo(&format!("fuzz {arguments}"));
    // The sanitizer's flag is unstable.
    command.env("RUSTC_BOOTSTRAP", "1");
    // Otherwise each run takes its heap from the kernel again.
    command.env("MALLOC_TRIM_THRESHOLD_", (1 << 30).to_string());
    command.env("MALLOC_MMAP_THRESHOLD_", (32 << 20).to_string());
    command
}
