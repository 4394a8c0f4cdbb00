//! The project's releases, taken from its git history.

use std::fmt;
use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};

use crate::run::{self, Run, cargo};

/// A commit that users have.
#[derive(Clone, Copy)]
pub(crate) struct Release(&'static str);

impl Release {
    /// The oldest comes first. Benchmarks compare with the last.
    pub(crate) const ALL: [Self; 2] = [
        // Saves version 1 of the state's format.
        Self("2ab2b913dfd2"),
        // Version 2.
        Self("efa6aeac056a"),
    ];

    /// Writes its files to a new folder, and returns that.
    ///
    /// They bear the commit's time, so Cargo builds them only once.
    fn export(self) -> Result<PathBuf> {
        let is_known = git(&format!("cat-file -e {self}^{{commit}}"))
            .stderr(Stdio::null())
            .status()
            .is_ok_and(|status| status.success());
        ensure!(
            is_known,
            "the released commit {self} is not here: use a git clone, and if it is shallow, \
             run `git fetch --unshallow`"
        );
        let folder = self.folder()?.join("source");
        if folder.exists() {
            fs::remove_dir_all(&folder)?;
        }
        fs::create_dir_all(&folder)?;
        let archive = folder.with_extension("tar");
        git(&format!("archive {self} --output"))
            .arg(&archive)
            .run()?;
        let mut tar = run::command("tar --extract --file");
        tar.arg(archive).current_dir(&folder).run()?;
        Ok(folder)
    }

    /// Builds its programs with a Cargo `profile`, and returns their folder.
    pub(crate) fn build(self, profile: &str) -> Result<PathBuf> {
        let programs = "-p passt -p pasta -p pesto -p passt-repair";
        self.cargo(&format!("build --locked --profile {profile} {programs}"))?
            .current_dir(self.export()?)
            .run()?;
        Ok(self.folder()?.join(run::folder_name(profile)))
    }

    /// Cargo, with a target folder in which today's binaries are not overwritten.
    fn cargo(self, arguments: &str) -> Result<Command> {
        let mut cargo = cargo(arguments);
        cargo
            .env("CARGO_TARGET_DIR", self.folder()?)
            .env("CARGO_INCREMENTAL", "0")
            // A newer compiler's warnings are no fault of the release.
            .env("RUSTFLAGS", "--allow=warnings");
        Ok(cargo)
    }

    fn folder(self) -> Result<PathBuf> {
        run::output_folder(&format!("released-{self}"))
    }
}

impl fmt::Display for Release {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.0)
    }
}

fn git(arguments: &str) -> Command {
    let mut git = run::command(&format!("git {arguments}"));
    git.current_dir(run::workspace());
    git
}
