//! The Debian package.

use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{DESCRIPTION, NAME, SUMMARY, VERSION};

/// The AppArmor policy, and the scripts that load it.
const FILES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/debian");

/// Makes a package of `root` in `output`. `sh` is in a scratch folder.
pub(crate) fn pack(sh: &Shell, root: &Path, output: &Path) -> Result<PathBuf> {
    add_apparmor_policy(sh, root)?;
    let description = DESCRIPTION.replace('\n', "\n ");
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
Description: {SUMMARY}
 {description}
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

/// Its files have the paths of upstream's, so dpkg replaces those that upstream's package left.
fn add_apparmor_policy(sh: &Shell, root: &Path) -> Result<()> {
    let etc = sh.create_dir(root.join("etc"))?;
    let control = sh.create_dir(root.join("DEBIAN"))?;
    cmd!(sh, "cp -r --no-preserve=mode {FILES}/apparmor.d {etc}").read()?;
    cmd!(sh, "install {FILES}/postinst {FILES}/postrm {control}").read()?;
    cmd!(sh, "install --mode=644 {FILES}/triggers {control}").read()?;
    let policy = cmd!(sh, "find {etc} -type f -printf '/etc/%P\\n'").read()?;
    Ok(sh.write_file(control.join("conffiles"), policy + "\n")?)
}

/// The packages, with versions, that the binaries in `folder` are linked against, if any.
fn libraries(sh: &Shell, folder: &Path) -> Result<String> {
    // dpkg-shlibdeps runs only where these are.
    sh.write_file("debian/control", "")?;
    let binaries = sh.read_dir(folder)?;
    let answer = cmd!(sh, "dpkg-shlibdeps -O {binaries...}").read()?;
    Ok(answer.trim_start_matches("shlibs:Depends=").into())
}
