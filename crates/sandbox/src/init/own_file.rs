//! A command's own `/etc/resolv.conf`: a file on a private tmpfs, mounted over the host's.
//!
//! When the host replaces its file by renaming, as most network managers do, the kernel removes
//! the mounts on the old one in every namespace. So init mounts ours again.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use nix::fcntl::{OFlag, open};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sys::stat::Mode;

use crate::error::{Result, Step};
use crate::root::{NONE, stop_propagation};

const PATH: &str = "/etc/resolv.conf";
/// The tmpfs is mounted here while the file is made, before the command runs.
const SCRATCH: &str = "/tmp";
const SCRATCH_FILE: &str = "/tmp/resolv.conf";
const NULL: &str = "/dev/null";
const NAME_SERVICES: [&str; 2] = [
    "/run/systemd/resolve/io.systemd.Resolve",
    "/var/run/nscd/socket",
];

pub(super) struct OwnResolvConf {
    file: File,
    /// A mount of the file that stays, since only a mounted file can be mounted elsewhere.
    source: OwnedFd,
    /// The host's file under ours, and the path that it had then.
    covered: Option<(OwnedFd, PathBuf)>,
    mount_table: File,
}

impl OwnResolvConf {
    pub(super) fn mount(contents: &[u8]) -> Result<Self> {
        stop_propagation(MsFlags::MS_SLAVE)?;
        let make = || -> io::Result<Self> {
            let (file, source) = make_file()?;
            let mut own = Self {
                file,
                source,
                covered: None,
                mount_table: File::open("/proc/self/mountinfo")?,
            };
            own.set(contents);
            match own.cover() {
                // It is covered once the host has one.
                Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(own),
                outcome => outcome.map(|()| own),
            }
        };
        make().step("give the command its own resolv.conf")
    }

    /// Reports `POLLPRI` when a mount has come or gone.
    pub(super) fn mount_table(&self) -> BorrowedFd<'_> {
        self.mount_table.as_fd()
    }

    /// Writes before it truncates, so that no reader finds the file empty.
    pub(super) fn set(&mut self, contents: &[u8]) {
        let written = self.file.write_all_at(contents, 0);
        let _ = written.and_then(|()| self.file.set_len(contents.len() as u64));
    }

    /// Covers a new file of the host's. A mount that the command has made or removed is its own affair.
    pub(super) fn keep_in_place(&mut self) {
        let is_replaced = |(fd, path): &(OwnedFd, PathBuf)| {
            fs::read_link(proc_path(fd)).is_ok_and(|present| present != *path)
        };
        if self.covered.as_ref().is_none_or(is_replaced) {
            // A failure is tried again at the next wake-up.
            let _ = self.cover();
        }
    }

    /// A symbolic link is covered itself: its target may be missing, or change.
    fn cover(&mut self) -> io::Result<()> {
        let hosts = open_path(PATH)?;
        let path = fs::read_link(proc_path(&hosts))?;
        bind(&proc_path(&self.source), &proc_path(&hosts))?;
        self.covered = Some((hosts, path));
        Ok(())
    }
}

/// Returns the file, and a lasting mount of it that no path leads to: it lies on `/dev/null`,
/// under a second mount of `/dev/null` itself.
fn make_file() -> io::Result<(File, OwnedFd)> {
    let flags = MsFlags::MS_NODEV | MsFlags::MS_NOEXEC | MsFlags::MS_NOSUID;
    mount(
        Some("resolv.conf"),
        SCRATCH,
        Some("tmpfs"),
        flags,
        Some("size=128k"),
    )?;
    let make = || -> io::Result<(File, OwnedFd)> {
        let file = File::create(SCRATCH_FILE)?;
        file.set_permissions(Permissions::from_mode(0o644))?;
        let null = open_path(NULL)?;
        bind(SCRATCH_FILE, &proc_path(&null))?;
        let source = open_path(NULL);
        bind(&proc_path(&null), NULL)?;
        Ok((file, source?))
    };
    let made = make();
    umount2(SCRATCH, MntFlags::MNT_DETACH)?;
    made
}

pub(super) fn hide_name_services() -> Result<()> {
    stop_propagation(MsFlags::MS_SLAVE)?;
    let mut present = NAME_SERVICES
        .into_iter()
        .filter(|path| Path::new(path).exists());
    present.try_for_each(|path| bind(NULL, path).step(format!("hide {path}")))
}

fn open_path(path: &str) -> nix::Result<OwnedFd> {
    open(
        path,
        OFlag::O_PATH | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC,
        Mode::empty(),
    )
}

/// A path to exactly the file and mount of `fd`.
fn proc_path(fd: &OwnedFd) -> String {
    format!("/proc/self/fd/{}", fd.as_raw_fd())
}

fn bind(source: &str, target: &str) -> nix::Result<()> {
    mount(Some(source), target, NONE, MsFlags::MS_BIND, NONE)
}
