//! Makes the packages: `cargo xtask dist`.
//!
//! All hold the same tree, of `bin`, `lib` and `share`. This is a package of its own because it
//! links the programs' option definitions, and the rest of xtask should not wait for those.

#![forbid(unsafe_code)]

mod binaries;
mod deb;
mod manual;
mod rpm;

use std::env::consts::ARCH;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf, absolute};

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};
use nix::sys::stat::{Mode, umask};
use xshell::{Shell, cmd};

/// The packages' name. Distributions give `passt` to the C implementation.
const NAME: &str = "passt-rs";
const VERSION: &str = env!("CARGO_PKG_VERSION");
const SUMMARY: &str = "networking without privileges for virtual machines and containers";
const DESCRIPTION: &str = "\
passt connects a virtual machine, and pasta a network namespace, to the host's
network through ordinary sockets. This is an independent implementation in
Rust, which takes the place of the passt package.";
const WORKSPACE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

/// Packs the four programs, with manual pages and completions
#[derive(Parser)]
#[command(bin_name = "cargo xtask dist")]
struct Options {
    /// What to make [default: all, but with --bin-dir not static]
    formats: Vec<Format>,
    /// Pack the binaries in this folder [default: make release builds]
    #[arg(long, value_name = "FOLDER")]
    bin_dir: Option<PathBuf>,
    /// Where the packages go [default: target/dist]
    #[arg(long, value_name = "FOLDER")]
    out_dir: Option<PathBuf>,
    /// Fail if a binary is this large, or larger
    #[arg(long, value_name = "MIB", default_value_t = 4)]
    size_limit: u16,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Format {
    /// A tarball for systems with this machine's C library
    Tarball,
    /// A package for Debian and Ubuntu, with AppArmor profiles
    Deb,
    /// A package for Fedora, openSUSE and their kin
    Rpm,
    /// A tarball of static binaries, for any Linux
    Static,
}

fn main() -> Result<()> {
    let options = Options::parse();
    // Modes are packed as they are.
    umask(Mode::S_IWGRP | Mode::S_IWOTH);
    // One format's tools may be missing, which is no reason to withhold the others.
    let mut is_complete = true;
    for format in options.formats() {
        match make(format, &options) {
            Ok(package) => println!("{}", package.display()),
            Err(error) => {
                eprintln!("Error: {error:#}");
                is_complete = false;
            }
        }
    }
    ensure!(is_complete, "not every package could be made");
    Ok(())
}

impl Options {
    fn formats(&self) -> Vec<Format> {
        if !self.formats.is_empty() {
            return self.formats.clone();
        }
        let mut all = Format::value_variants().to_vec();
        all.retain(|&format| format != Format::Static || self.bin_dir.is_none());
        all
    }
}

fn make(format: Format, options: &Options) -> Result<PathBuf> {
    let sh = Shell::new()?;
    sh.change_dir(WORKSPACE);
    let binaries = match (&options.bin_dir, format) {
        (Some(folder), _) => absolute(folder)?,
        (None, Format::Static) => binaries::with_musl(&sh)?,
        (None, _) => binaries::dynamic(&sh)?,
    };
    let output = match &options.out_dir {
        Some(folder) => absolute(folder)?,
        None => binaries::target_folder(&sh)?.join("dist"),
    };

    let work = sh.create_temp_dir()?;
    let root = work.path().join("root");
    let bin = sh.create_dir(root.join("usr/bin"))?;
    add_binaries(&binaries, &bin, options.size_limit)?;
    manual::write(&sh, &root.join("usr/share"))?;
    let units = sh.create_dir(root.join("usr/lib/systemd/user"))?;
    for unit in sh.read_dir("xtask/dist/systemd")? {
        cmd!(sh, "install --mode=644 {unit} {units}").read()?;
    }

    sh.change_dir(work.path());
    sh.create_dir(&output)?;
    match format {
        Format::Tarball => tarball(&sh, &root, &output, "linux"),
        Format::Static => tarball(&sh, &root, &output, "linux-static"),
        Format::Deb => deb::pack(&sh, &root, &output).context("a .deb needs Debian's dpkg-dev"),
        Format::Rpm => rpm::pack(&sh, &root, &output).context("an .rpm needs rpmbuild"),
    }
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

/// Packs the `usr` of `root` under a name that ends in `system`. `sh` is in a scratch folder.
fn tarball(sh: &Shell, root: &Path, output: &Path, system: &str) -> Result<PathBuf> {
    let name = format!("{NAME}-{VERSION}-{ARCH}-{system}");
    fs::rename(root.join("usr"), sh.current_dir().join(&name))?;
    let tarball = output.join(format!("{name}.tar.gz"));
    cmd!(
        sh,
        "tar --create --gzip --sort=name --owner=root:0 --group=root:0 --file {tarball} {name}"
    )
    .quiet()
    .run()?;
    Ok(tarball)
}
