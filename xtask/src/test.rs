//! `cargo xtask test`.

use std::num::NonZero;
use std::process::Command;
use std::{env, thread};

use anyhow::{Result, ensure};

use crate::run::{self, Run, cargo};
use crate::setup::{self, Extra};

pub(crate) fn run(filters: &[String]) -> Result<()> {
    setup::ensure()?;
    let absent: Vec<Extra> = Extra::ALL
        .into_iter()
        .filter(|extra| !extra.is_ready())
        .collect();

    // With the tests, so that dependencies are built once, with one set of features.
    cargo("build --workspace --bins --tests").run()?;
    let plain = cargo("test --workspace --no-fail-fast --quiet --")
        .args(filters)
        .run();
    let skipped = absent
        .iter()
        .flat_map(|extra| ["--skip", extra.word_in_test_names()]);
    let privileged = ignored_tests().args(skipped).args(filters).run();

    for &extra in &absent {
        list_tests_of(extra)?;
    }
    plain.and(privileged)?;
    let in_ci = env::var("CI").is_ok_and(|value| value == "true");
    ensure!(
        absent.is_empty() || !in_ci,
        "with CI=true, no test may be left out"
    );
    Ok(())
}

/// Runs the ignored tests as root.
fn ignored_tests() -> Command {
    let mut cargo = cargo("test --workspace --tests --no-fail-fast --quiet");
    if !run::is_root() {
        cargo.args([
            "--config",
            &format!("target.'cfg(all())'.runner = {:?}", run::SUDO),
        ]);
    }
    if env::var_os("RUST_TEST_THREADS").is_none() {
        // They spend about half their time waiting.
        let threads = 2 * thread::available_parallelism().map_or(1, NonZero::get);
        cargo.env("RUST_TEST_THREADS", threads.to_string());
    }
    cargo.args(["--", "--ignored"]);
    cargo
}

fn list_tests_of(extra: Extra) -> Result<()> {
    let mut list = cargo("test --quiet --workspace --tests -- --ignored --list");
    let list = list.arg(extra.word_in_test_names()).read()?;
    for name in list.lines().filter_map(|line| line.strip_suffix(": test")) {
        eprintln!("Left out for want of {}: {name}", extra.description());
    }
    Ok(())
}
