//! Debian's packages.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::run::{Run, command, is_installed};

const BACKPORTS: &str = "bookworm-backports";
const BACKPORTS_SOURCE: &str = "/etc/apt/sources.list.d/bookworm-backports.list";
const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

pub(super) fn install(packages: &[&str]) -> Result<()> {
    prepare(packages)?;
    apt_get("install", packages)
}

/// Puts the files of `packages` in `folder`, and installs only what they depend on.
pub(super) fn unpack(packages: &[&str], folder: &Path) -> Result<()> {
    prepare(packages)?;
    // An interrupted run must not look finished.
    let work = folder.with_extension("partial");
    let _ = fs::remove_dir_all(&work);
    fs::create_dir(&work)?;
    command("apt-get -qq -o APT::Sandbox::User=root download")
        .args(packages)
        .current_dir(&work)
        .run()?;
    for archive in fs::read_dir(&work)?.collect::<Result<Vec<_>, _>>()? {
        let archive = archive.path();
        let needs = command("dpkg-deb --field")
            .arg(&archive)
            .arg("Depends")
            .read()?;
        apt_get("satisfy", &[needs.trim()])?;
        command("dpkg-deb --extract")
            .args([&archive, &work])
            .run()?;
        fs::remove_file(archive)?;
    }
    Ok(fs::rename(work, folder)?)
}

/// Takes `package` from the backports on Debian 12, and from the system's own release elsewhere.
pub(super) fn install_newest(package: &str) -> Result<()> {
    prepare(&[package])?;
    let on_debian_12 =
        fs::read_to_string("/etc/debian_version").is_ok_and(|version| version.starts_with("12."));
    if !on_debian_12 {
        return apt_get("install", &[package]);
    }
    if mirror_of(BACKPORTS)?.is_none() {
        let mirror = mirror_of("bookworm")?.context("apt has no source for bookworm")?;
        eprintln!("Adding {BACKPORTS} to apt's sources, as {BACKPORTS_SOURCE}");
        fs::write(
            BACKPORTS_SOURCE,
            format!("deb [signed-by={KEYRING}] {mirror} {BACKPORTS} main\n"),
        )?;
        update();
    }
    apt_get("install", &["--target-release", BACKPORTS, package])
}

fn prepare(packages: &[&str]) -> Result<()> {
    let packages = packages.join(" ");
    ensure!(
        is_installed("apt-get"),
        "this system has no apt: install its equivalents of Debian's {packages}"
    );
    eprintln!("Installing with apt: {packages}");
    update();
    Ok(())
}

/// One unreachable source need not stop us. If it was the one we need, installing says so.
fn update() {
    if let Err(error) = command("apt-get -qq update").run() {
        eprintln!("{error}; carrying on with the lists that apt has");
    }
}

fn apt_get(action: &str, arguments: &[&str]) -> Result<()> {
    let mut install = command("apt-get -qq --yes --no-install-recommends");
    // Reading its output keeps dpkg's chatter off the screen; errors still show.
    install
        .arg(action)
        .args(arguments)
        .env("DEBIAN_FRONTEND", "noninteractive")
        .read()
        .map(drop)
}

/// Where apt gets `release` from, if it does.
fn mirror_of(release: &str) -> Result<Option<String>> {
    let mirrors = command("apt-get indextargets --format $(REPO_URI)")
        .args([&format!("Release: {release}"), "Component: main"])
        .read()?;
    Ok(mirrors.lines().next().map(String::from))
}
