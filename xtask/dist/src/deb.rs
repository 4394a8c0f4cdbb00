//! The Debian package.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::{NAME, VERSION};

/// Moves `tree` into a package in `output`, as its `/usr`. `sh` is in a scratch folder.
pub(crate) fn pack(sh: &Shell, tree: &Path, output: &Path) -> Result<PathBuf> {
    let root = sh.create_dir("root")?;
    fs::rename(tree, root.join("usr"))?;
    let architecture = cmd!(sh, "dpkg --print-architecture").read()?;
    let libraries = libraries(sh, &root.join("usr/bin"))?;
    let usage = cmd!(sh, "du --summarize --apparent-size -k {root}").read()?;
    let kib = usage.split('\t').next().unwrap_or_default();
    let control = format!(
        "\
Package: {NAME}
Version: {VERSION}
Architecture: {architecture}
Maintainer: The contributors to passt and pasta in Rust
Installed-Size: {kib}
Depends: {libraries}
Conflicts: passt
Replaces: passt
Provides: passt
Section: net
Priority: optional
Description: networking without privileges for virtual machines and containers
 passt connects a virtual machine, and pasta a network namespace, to the host's
 network through ordinary sockets. This is an independent implementation in
 Rust, which takes the place of the passt package.
"
    );
    sh.write_file(root.join("DEBIAN/control"), control)?;
    let deb = output.join(format!("{NAME}_{VERSION}_{architecture}.deb"));
    cmd!(
        sh,
        "dpkg-deb --root-owner-group -Zgzip --build {root} {deb}"
    )
    .read()?;
    Ok(deb)
}

/// The packages, with versions, that the binaries in `folder` are linked against.
fn libraries(sh: &Shell, folder: &Path) -> Result<String> {
    // dpkg-shlibdeps runs only where these are.
    sh.write_file("debian/control", "")?;
    sh.create_dir("root/DEBIAN")?;
    let binaries = sh.read_dir(folder)?;
    let answer = cmd!(sh, "dpkg-shlibdeps -O {binaries...}").read()?;
    let list = answer.strip_prefix("shlibs:Depends=");
    Ok(list.context("dpkg-shlibdeps names no library")?.into())
}
