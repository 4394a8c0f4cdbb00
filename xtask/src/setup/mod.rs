//! Installing and building what tests and benchmarks need, unless it is there.

mod apt;

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::sys::stat::{Mode, umask};
use passt_testkit::cache;

use crate::run::{self, Run, command};

/// The programs that no lab can do without, and Debian's packages for them.
const PROGRAMS: &[(&str, &str)] = &[
    ("apparmor_parser", "apparmor"),
    ("avahi-browse", "avahi-utils"),
    ("avahi-daemon", "avahi-daemon"),
    ("busybox", "busybox-static"),
    ("bwrap", "bubblewrap"),
    ("catatonit", "catatonit"),
    ("cpio", "cpio"),
    ("curl", "curl"),
    ("dbus-daemon", "dbus-daemon"),
    ("dhclient", "isc-dhcp-client"),
    ("dnsmasq", "dnsmasq-base"),
    ("dpkg-shlibdeps", "dpkg-dev"),
    ("git", "git"),
    ("ip", "iproute2"),
    ("iperf3", "iperf3"),
    ("java", "default-jre-headless"),
    ("jq", "jq"),
    ("microsocks", "microsocks"),
    ("newuidmap", "uidmap"),
    ("nft", "nftables"),
    ("openssl", "openssl"),
    ("ping", "iputils-ping"),
    ("tracepath", "iputils-tracepath"),
    ("/usr/bin/pip3", "python3-pip"),
    ("ps", "procps"),
    ("rpmbuild", "rpm"),
    ("slirp4netns", "slirp4netns"),
    ("socat", "socat"),
    ("ssh", "openssh-client"),
    ("tcpdump", "tcpdump"),
    ("tinyproxy", "tinyproxy-bin"),
    ("traceroute", "traceroute"),
];

/// These are only unpacked, since installing them would start them on the developer's machine.
const SERVERS: &[&str] = &["openssh-server", "squid", "unbound"];

/// The first QEMU that migrates the state of a vhost-user network back end.
const QEMU_VERSION: u32 = 10;
const IMAGES: &str = include_str!("images.sh");

/// Something that some tests need, and that cannot be had on every machine.
#[derive(Clone, Copy)]
pub(crate) enum Extra {
    Qemu,
    Podman,
    Upstream,
    Servers,
}

impl Extra {
    pub(crate) const ALL: [Self; 4] = [Self::Qemu, Self::Podman, Self::Upstream, Self::Servers];

    pub(crate) fn description(self) -> &'static str {
        match self {
            Self::Qemu => "QEMU 10 and its guest",
            Self::Podman => "Podman 5",
            Self::Upstream => "upstream passt",
            Self::Servers => "OpenSSH, Squid and Unbound",
        }
    }

    /// A test that needs this has the word in its name or its module's.
    pub(crate) fn word_in_test_names(self) -> &'static str {
        match self {
            Self::Qemu => "qemu",
            Self::Podman => "podman",
            Self::Upstream => "upstream",
            Self::Servers => "real_clients",
        }
    }

    pub(crate) fn is_ready(self) -> bool {
        match self {
            Self::Qemu => has_qemu() && is_built("vm"),
            Self::Podman => cache::tools().join("podman").exists() && is_built("container"),
            Self::Upstream => cache::tools().join("pasta").exists(),
            Self::Servers => cache::servers().exists(),
        }
    }

    fn install(self) -> Result<()> {
        match self {
            Self::Qemu => install_qemu().and_then(|()| build_image("vm")),
            Self::Podman => install_peers().and_then(|()| build_image("container")),
            Self::Upstream => install_peers(),
            Self::Servers => apt::unpack(SERVERS, &cache::servers()),
        }
    }
}

/// Has root [`install`] whatever is missing.
pub(crate) fn ensure() -> Result<()> {
    if missing_packages().is_empty() && Extra::ALL.into_iter().all(Extra::is_ready) {
        return Ok(());
    }
    if !run::is_root() {
        eprintln!("Some programs are missing. Installing them takes root, through sudo.");
    }
    run::as_root(std::env::current_exe()?).arg("setup").run()
}

/// Fails if a program is still missing afterwards, and only warns about an [`Extra`].
pub(crate) fn install() -> Result<()> {
    // The lab's ordinary user reads the cache.
    umask(Mode::S_IWGRP | Mode::S_IWOTH);
    fs::create_dir_all(cache::folder())?;
    let packages = missing_packages();
    if !packages.is_empty() {
        apt::install(&packages)?;
    }
    for extra in Extra::ALL {
        if !extra.is_ready()
            && let Err(error) = extra.install()
        {
            eprintln!("Cannot install {}: {error:#}", extra.description());
        }
    }
    Ok(())
}

/// The Debian packages that labs need.
pub(crate) fn packages() -> impl Iterator<Item = &'static str> {
    PROGRAMS.iter().map(|&(_, package)| package)
}

fn missing_packages() -> Vec<&'static str> {
    let missing = PROGRAMS
        .iter()
        .filter(|(program, _)| !run::is_installed(program));
    missing.map(|&(_, package)| package).collect()
}

fn has_qemu() -> bool {
    let banner = command("qemu-system-x86_64 --version")
        .read()
        .unwrap_or_default();
    major_version(&banner) >= Some(QEMU_VERSION)
}

fn major_version(banner: &str) -> Option<u32> {
    banner
        .split_once("version ")?
        .1
        .split('.')
        .next()?
        .parse()
        .ok()
}

fn install_qemu() -> Result<()> {
    ensure!(
        cfg!(target_arch = "x86_64"),
        "the guest is built from an x86-64 host's programs"
    );
    if !has_qemu() {
        apt::install_newest("qemu-system-x86")?;
    }
    ensure!(has_qemu(), "this system's QEMU is older");
    Ok(())
}

fn install_peers() -> Result<()> {
    if cache::tools().join("podman").exists() {
        return Ok(());
    }
    ensure!(
        run::is_installed("micromamba"),
        "it comes from conda-forge: put micromamba in PATH"
    );
    let peers = cache::peers();
    eprintln!(
        "Installing Podman 5 and upstream passt from conda-forge in {}",
        peers.display()
    );
    command("micromamba create --quiet --yes --override-channels --channel conda-forge")
        .args(["podman=5", "aardvark-dns", "passt", "--prefix"])
        .arg(&peers)
        .arg("--root-prefix")
        .arg(cache::folder().join("mamba"))
        .run()?;
    command("chmod -R a+rX").arg(&peers).run()
}

/// Beside each image lies the script that built it, so that a change builds it again.
fn recipe(image: &str) -> std::path::PathBuf {
    cache::folder().join(format!("{image}.recipe"))
}

fn is_built(image: &str) -> bool {
    fs::read_to_string(recipe(image)).is_ok_and(|script| script == IMAGES)
}

fn build_image(image: &str) -> Result<()> {
    if is_built(image) {
        return Ok(());
    }
    eprintln!(
        "Building the {image} image in {}",
        cache::folder().display()
    );
    Command::new("bash")
        .args(["-c", IMAGES, "images.sh", image])
        .current_dir(cache::folder())
        .run()
        .with_context(|| format!("cannot build the {image} image"))?;
    Ok(fs::write(recipe(image), IMAGES)?)
}

#[cfg(test)]
mod tests {
    use super::major_version;

    #[test]
    fn reads_the_version_of_qemu() {
        let banner = "QEMU emulator version 10.0.2 (Debian 1:10.0.2+ds-2)\nCopyright";
        assert_eq!(major_version(banner), Some(10));
        assert_eq!(major_version(""), None);
    }
}
