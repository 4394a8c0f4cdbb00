//! `cargo xtask old-kernel`: pasta's end-to-end tests in a VM that has no network card.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::run::{self, Run, cargo, command};
use crate::{setup, soak};

const IMAGE: &str = concat!(include_str!("../setup/images.sh"), include_str!("image.sh"));

/// Words in the names of tests that are about passt, or need programs that the VM lacks.
/// An emulated processor cannot fill the flow table before its flows expire.
const LEFT_OUT: &str =
    "::stream vhost_user framing:: migration:: leases:: qemu podman full_flow_table";

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Run only tests whose name contains one of these
    filters: Vec<String>,
    /// Take the binaries from here instead of building them
    #[arg(long, value_name = "FOLDER")]
    bin_dir: Option<PathBuf>,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    setup::ensure()?;
    let binaries = match &options.bin_dir {
        Some(folder) => folder.canonicalize()?,
        None => soak::build_binaries()?,
    };
    let folder = run::output_folder("old-kernel")?;
    fs::create_dir_all(&folder)?;
    let skipped = LEFT_OUT.replace(' ', " --skip ");
    let filters = options.filters.join(" ");
    Command::new("bash")
        .args(["-c", IMAGE, "images.sh", "vm"])
        .args([test_executable()?, binaries])
        .arg(format!(
            "--ignored --test-threads 1 --skip {skipped} {filters}"
        ))
        .current_dir(&folder)
        .run()
        .context("cannot build the VM's image")?;
    boot(&folder)
}

fn test_executable() -> Result<PathBuf> {
    let build = "test --package passt-testkit --test e2e --no-run --message-format json";
    let messages = cargo(build).read()?;
    let executable = messages.lines().find_map(|line| {
        let message: serde_json::Value = serde_json::from_str(line).ok()?;
        message["executable"].as_str().map(PathBuf::from)
    });
    executable.context("Cargo built no test executable")
}

/// Shows the console, which must report that tests ran and passed.
fn boot(folder: &Path) -> Result<()> {
    let mut qemu = command(
        "timeout 7200 qemu-system-x86_64 -accel tcg -cpu max -m 3072 -nodefaults -nic none \
         -display none -no-reboot -serial stdio -kernel vmlinuz -initrd initrd -append",
    )
    // Huge pages would blur the measures of memory.
    .arg(
        "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests transparent_hugepage=never",
    )
    .current_dir(folder)
    .stdin(Stdio::null())
    .stdout(Stdio::piped())
    .spawn()
    .context("cannot start QEMU")?;
    let mut verdict = String::new();
    for line in BufReader::new(qemu.stdout.take().context("no console")?).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).trim_end().to_owned();
        println!("{line}");
        if line.starts_with("test result:") {
            verdict = line;
        }
    }
    qemu.wait()?;
    ensure!(!verdict.contains("ok. 0 passed"), "no test matches");
    ensure!(
        verdict.starts_with("test result: ok."),
        "the tests did not pass"
    );
    Ok(())
}
