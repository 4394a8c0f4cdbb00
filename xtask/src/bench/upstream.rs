//! The newest release of the C implementation, as Debian builds it: with its AVX2 variant.

use std::path::PathBuf;

use anyhow::{Context, Result};
use passt_testkit::cache;

use crate::run::{self, Run};

/// Returns the folder of its programs. They are fetched if they are missing, or if `refresh`.
pub(super) fn fetch(refresh: bool) -> Result<PathBuf> {
    let root = cache::folder().join("newest-upstream");
    let programs = root.join("usr/bin");
    if refresh || !programs.join("pasta").exists() {
        eprintln!("Unpacking passt of Debian unstable in {}", root.display());
        run::as_root("bash")
            .args(["-c", include_str!("upstream.sh"), "upstream.sh"])
            .arg(&root)
            .run()
            .context("cannot fetch upstream: name a folder that has it with --upstream")?;
    }
    Ok(programs)
}
