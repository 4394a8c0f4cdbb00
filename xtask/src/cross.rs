//! `cargo xtask cross`: the programs compile for other processors, and the crates that depend on
//! byte order pass their tests on an emulated big-endian one.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::run::{self, Run, cargo, command};

const BIG_ENDIAN: &str = "s390x-unknown-linux-gnu";
const TARGETS: [&str; 4] = [
    BIG_ENDIAN,
    "armv7-unknown-linux-gnueabihf",
    "powerpc64le-unknown-linux-gnu",
    "riscv64gc-unknown-linux-gnu",
];
const PROGRAMS: &str = "-p passt -p pasta -p pesto -p passt-repair";
/// Sums, headers and the seccomp filter. Other crates read the wire through these, or through
/// types that name their byte order.
const EMULATED: &str = "-p passt-checksum -p passt-inany -p passt-wire -p passt-sandbox \
                        --lib --test addresses --test framing";

const LINKER: &str = "s390x-linux-gnu-gcc";
const EMULATOR: &str = "qemu-s390x";
const LIBRARIES: &str = "/usr/s390x-linux-gnu";
const PACKAGES: &str = "gcc-s390x-linux-gnu libc6-dev-s390x-cross qemu-user";

pub(crate) fn run() -> Result<()> {
    install_emulator().with_context(|| format!("cannot install Debian's {PACKAGES}"))?;
    let toolchain = Toolchain::find()?;
    let mut check = toolchain.cargo(&format!("check --keep-going {PROGRAMS}"));
    for target in TARGETS {
        check.args(["--target", target]);
    }
    check.run()?;
    let settings = [
        format!("target.{BIG_ENDIAN}.linker = '{LINKER}'"),
        format!("target.{BIG_ENDIAN}.runner = '{EMULATOR} -L {LIBRARIES}'"),
    ];
    toolchain
        .cargo(&format!("test --quiet --target {BIG_ENDIAN} {EMULATED}"))
        .args(settings.iter().flat_map(|setting| ["--config", setting]))
        .run()
}

fn install_emulator() -> Result<()> {
    let has_libraries = Path::new(LIBRARIES).join("lib/crt1.o").exists();
    if has_libraries && run::is_installed(LINKER) && run::is_installed(EMULATOR) {
        return Ok(());
    }
    let install = format!(
        "apt-get -qq update; DEBIAN_FRONTEND=noninteractive \
         apt-get -qq install --yes --no-install-recommends {PACKAGES}"
    );
    run::as_root("sh").args(["-c", &install]).read().map(drop)
}

struct Toolchain {
    /// Apart from the usual one, where the settings below would make Cargo rebuild the macros.
    target_folder: PathBuf,
    /// The standard library's source, unless rustup has every target.
    source: Option<PathBuf>,
}

impl Toolchain {
    fn find() -> Result<Self> {
        let target_folder = run::output_folder("dev")?.with_file_name("cross");
        let is_installed = |target: &&str| {
            let folder = command("rustc --print target-libdir --target")
                .arg(target)
                .read();
            folder.is_ok_and(|folder| Path::new(folder.trim()).exists())
        };
        let advice = || {
            format!(
                "this needs `rustup target add {}`, or else micromamba",
                TARGETS.join(" ")
            )
        };
        let source = match TARGETS.iter().all(is_installed) {
            true => None,
            false => Some(fetch_source(&target_folder).with_context(advice)?),
        };
        Ok(Self {
            target_folder,
            source,
        })
    }

    fn cargo(&self, arguments: &str) -> Command {
        let mut cargo = cargo(arguments);
        cargo
            .args(["--locked", "--target-dir"])
            .arg(&self.target_folder)
            .env("CARGO_INCREMENTAL", "0")
            .env("CARGO_PROFILE_DEV_DEBUG", "false");
        if let Some(source) = &self.source {
            cargo
                .arg("-Zbuild-std=std")
                .env("RUSTC_BOOTSTRAP", "1")
                // Cargo has no other setting for a source that lies outside the toolchain.
                .env("__CARGO_TESTS_ONLY_SRC_ROOT", source);
        }
        cargo
    }
}

/// Unpacks conda-forge's copy of the source that belongs to our compiler.
fn fetch_source(folder: &Path) -> Result<PathBuf> {
    let banner = command("rustc --version").read()?;
    let version = banner.split(' ').nth(1).context("rustc has no version")?;
    let prefix = folder.join(format!("rust-src-{version}"));
    let source = prefix.join("lib/rustlib/src/rust/library");
    if !source.join("Cargo.lock").exists() {
        command(
            "micromamba create --quiet --yes --no-deps --override-channels --channel conda-forge",
        )
        .arg("--prefix")
        .arg(prefix)
        .arg(format!("rust-src={version}"))
        .run()?;
    }
    Ok(source)
}
