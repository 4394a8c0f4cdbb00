//! Builds, tests and benchmarks the workspace: `cargo xtask --help`.
//!
//! Cargo always runs as the caller. Only the steps that need root, which are
//! installing packages and making labs, go through `sudo`.

#![forbid(unsafe_code)]

mod bench;
mod compat;
mod cross;
mod fuzz;
mod old_kernel;
mod pause;
mod released;
mod run;
mod setup;
mod soak;
mod test;

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use clap::Parser;

use crate::run::Run;

/// Builds, tests and benchmarks the workspace. Needs root or sudo.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Installs what is missing and runs every test, ignored ones too
    Test {
        /// Run only tests whose name contains one of these
        filters: Vec<String>,
    },
    /// Compares our speed with upstream's, slirp4netns's and the host's own
    Bench(bench::Options),
    /// Runs the fuzz targets, with cargo-fuzz
    Fuzz(fuzz::Options),
    /// Loads each link for ten minutes, and checks that nothing is lost or left behind
    Soak(soak::Options),
    /// Runs end-to-end tests in QEMU: on Debian's kernel, under AppArmor, or on aarch64
    OldKernel(old_kernel::Options),
    /// Checks that a VM moves from each release to this build, with its connections
    Compat,
    /// Compiles for riscv64, ppc64le, s390x and 32-bit ARM, and runs unit tests on an emulated s390x
    Cross,
    /// Makes a .deb, an .rpm and tarballs
    #[command(disable_help_flag = true)]
    Dist {
        #[arg(allow_hyphen_values = true)]
        options: Vec<String>,
    },
    /// Installs and builds what tests and benchmarks need
    Setup,
    /// Runs a command or a shell, for an hour at most, on the host of a new lab
    Lab {
        /// The binaries to put in the lab [default: the workspace's debug build]
        #[arg(long, value_name = "FOLDER")]
        bin_dir: Option<PathBuf>,
        /// The command and its arguments
        #[arg(trailing_var_arg = true, default_value = "bash")]
        command: Vec<String>,
    },
    /// Measures how long a migration pauses 1 and 1,000 connections
    Pause {
        /// The binaries to measure: ours, or upstream's
        folder: PathBuf,
    },
    /// Moves a guest from the passt at this path to ours, for `compat`
    #[command(hide = true)]
    MigrateFrom { source: PathBuf },
    /// Takes one figure for `bench`
    #[command(hide = true)]
    Measure(bench::Measurement),
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Test { filters } => test::run(&filters),
        Task::Bench(options) => bench::run(&options),
        Task::Fuzz(options) => fuzz::run(&options),
        Task::Soak(options) => soak::run(&options),
        Task::OldKernel(options) => old_kernel::run(&options),
        Task::Compat => compat::run(),
        Task::Cross => cross::run(),
        Task::Dist { options } => run::cargo("run --quiet --package passt-dist --")
            .current_dir(".")
            .args(options)
            .run(),
        _ if !run::is_root() => {
            let mut again = run::as_root(std::env::current_exe()?);
            again.args(std::env::args_os().skip(1)).run()
        }
        Task::Setup => setup::install(),
        Task::Lab { bin_dir, command } => {
            let binaries = bin_dir.map_or_else(|| run::output_folder("dev"), Ok)?;
            passt_testkit::move_into_lab(&binaries, Duration::from_secs(3600));
            Command::new(&command[0]).args(&command[1..]).run()
        }
        Task::Pause { folder } => pause::measure(&folder),
        Task::MigrateFrom { source } => compat::migrate_from(&source),
        Task::Measure(measurement) => measurement.take(),
    }
}
