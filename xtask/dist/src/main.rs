//! Makes a `.deb` and a tarball: `cargo xtask dist`.
//!
//! Both hold the same tree, of `bin` and `share`. This is a package of its own because it
//! links the programs' option definitions, and the rest of xtask should not wait for those.

#![forbid(unsafe_code)]

mod deb;
mod manual;

use std::env::consts::ARCH;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf, absolute};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use nix::sys::stat::{Mode, umask};
use xshell::{Shell, cmd};

/// The packages' name. Distributions give `passt` to the C implementation.
const NAME: &str = "passt-rs";
const VERSION: &str = env!("CARGO_PKG_VERSION");
const WORKSPACE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");
const CARGO: &str = env!("CARGO");

/// Makes a .deb and a tarball of the four programs, with manual pages and completions
#[derive(Parser)]
#[command(bin_name = "cargo xtask dist")]
struct Options {
    /// Pack the binaries in this folder [default: make a release build]
    #[arg(long, value_name = "FOLDER")]
    bin_dir: Option<PathBuf>,
    /// Where the packages go [default: target/dist]
    #[arg(long, value_name = "FOLDER")]
    out_dir: Option<PathBuf>,
    /// Fail if a binary is this large, or larger
    #[arg(long, value_name = "MIB", default_value_t = 3)]
    size_limit: u16,
}

fn main() -> Result<()> {
    let options = Options::parse();
    // Modes are packed as they are.
    umask(Mode::S_IWGRP | Mode::S_IWOTH);
    let sh = Shell::new()?;
    sh.change_dir(WORKSPACE);
    let binaries = match options.bin_dir {
        Some(folder) => absolute(folder)?,
        None => build(&sh)?,
    };
    let output = match options.out_dir {
        Some(folder) => absolute(folder)?,
        None => target_folder(&sh)?.join("dist"),
    };

    let work = sh.create_temp_dir()?;
    let name = format!("{NAME}-{VERSION}-{ARCH}-linux");
    let tree = work.path().join(&name);
    add_binaries(
        &binaries,
        &sh.create_dir(tree.join("bin"))?,
        options.size_limit,
    )?;
    manual::write(&sh, &tree.join("share"))?;

    sh.change_dir(work.path());
    let tarball = sh.create_dir(&output)?.join(format!("{name}.tar.gz"));
    cmd!(
        sh,
        "tar --create --gzip --sort=name --owner=root:0 --group=root:0 --file {tarball} {name}"
    )
    .quiet()
    .run()?;
    println!("{}", tarball.display());
    let deb = deb::pack(&sh, &tree, &output).context("a .deb needs Debian's dpkg-dev")?;
    println!("{}", deb.display());
    Ok(())
}

/// Builds the programs alone, so that no tool adds features to their dependencies.
fn build(sh: &Shell) -> Result<PathBuf> {
    let packages = manual::programs().map(|program| format!("--package={program}"));
    cmd!(sh, "{CARGO} build --locked --release {packages...}").run()?;
    Ok(target_folder(sh)?.join("release"))
}

fn target_folder(sh: &Shell) -> Result<PathBuf> {
    let metadata = cmd!(sh, "{CARGO} metadata --no-deps --format-version=1").read()?;
    let mut metadata: serde_json::Value = serde_json::from_str(&metadata)?;
    Ok(serde_json::from_value(metadata["target_directory"].take())?)
}

fn add_binaries(from: &Path, to: &Path, limit_in_mib: u16) -> Result<()> {
    for program in manual::programs() {
        let [source, copy] = [from, to].map(|folder| folder.join(program.get_name()));
        let size = fs::copy(&source, &copy).with_context(|| source.display().to_string())?;
        ensure!(
            size < u64::from(limit_in_mib) << 20,
            "{program} has {size} bytes, and must be under {limit_in_mib} MiB"
        );
        fs::set_permissions(copy, Permissions::from_mode(0o755))?;
    }
    Ok(())
}
