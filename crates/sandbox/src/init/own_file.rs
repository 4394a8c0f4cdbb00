//! A file on a private tmpfs, mounted over one of the host's.
//!
//! When the host replaces its file by renaming, as most network managers do, the kernel removes
//! the mounts on the old one in every namespace. So init mounts ours again.

use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use nix::fcntl::readlinkat;
use nix::mount::{MntFlags, MsFlags, mount, umount2};

use crate::mounts::{NULL, bind, open_path, proc_path};

/// The tmpfs is mounted here while the file is made, before the command runs.
const SCRATCH: &str = "/tmp";
const SCRATCH_FILE: &str = "/tmp/file";
/// The rest of a longer file of the host's is not read. The largest block-lists have half of it.
const MAX_COVERED: u64 = 64 << 20;

/// A file's inode, length and time of change.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Version(u64, u64, i64, i64);

pub(super) struct OwnFile {
    path: &'static Path,
    file: File,
    /// A mount of the file that stays, since only a mounted file can be mounted elsewhere.
    source: OwnedFd,
    /// The host's file under ours, and the path that it had then.
    covered: Option<(OwnedFd, PathBuf)>,
}

impl OwnFile {
    pub(super) fn mount(path: &'static str, contents: &[u8]) -> io::Result<Self> {
        let (file, source) = make_file()?;
        let mut own = Self {
            path: path.as_ref(),
            file,
            source,
            covered: None,
        };
        own.set(contents)?;
        own.keep_in_place().map(|()| own)
    }

    /// Writes before it truncates, so that no reader finds the file empty.
    pub(super) fn set(&self, contents: &[u8]) -> io::Result<()> {
        self.file.write_all_at(contents, 0)?;
        self.file.set_len(contents.len() as u64)
    }

    /// Covers a new file of the host's. A mount that the command has made or removed is left so.
    pub(super) fn keep_in_place(&mut self) -> io::Result<()> {
        let is_replaced = |(fd, path): &(OwnedFd, PathBuf)| {
            fs::read_link(proc_path(fd)).is_ok_and(|present| present != *path)
        };
        match self
            .covered
            .as_ref()
            .is_none_or(is_replaced)
            .then(|| self.cover())
        {
            // It is covered once the host has one.
            Some(Err(error)) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            outcome => outcome.unwrap_or(Ok(())),
        }
    }

    /// The contents of the host's file, unless it is still the version that is `known`.
    pub(super) fn read_covered(&self, known: &mut Option<Version>) -> Option<Vec<u8>> {
        let (covered, _) = self.covered.as_ref()?;
        let target = readlinkat(covered, "").map(|target| self.path.with_file_name(target));
        let file = File::open(target.unwrap_or_else(|_| proc_path(covered))).ok()?;
        let found = file.metadata().ok()?;
        let version = Version(found.ino(), found.len(), found.ctime(), found.ctime_nsec());
        if known.replace(version) == Some(version) {
            return None;
        }
        let mut contents = Vec::new();
        file.take(MAX_COVERED).read_to_end(&mut contents).ok()?;
        Some(contents)
    }

    /// A symbolic link is covered itself: its target may be missing, or change.
    fn cover(&mut self) -> io::Result<()> {
        let hosts = open_path(self.path)?;
        let path = fs::read_link(proc_path(&hosts))?;
        bind(proc_path(&self.source), proc_path(&hosts))?;
        self.covered = Some((hosts, path));
        Ok(())
    }
}

/// Returns the file, and a lasting mount of it that no path leads to: it lies on `/dev/null`,
/// under a second mount of `/dev/null` itself.
fn make_file() -> io::Result<(File, OwnedFd)> {
    let flags = MsFlags::MS_NODEV | MsFlags::MS_NOEXEC | MsFlags::MS_NOSUID;
    mount(
        Some("pasta"),
        SCRATCH,
        Some("tmpfs"),
        flags,
        Some("size=65m"),
    )?;
    let make = || -> io::Result<(File, OwnedFd)> {
        let file = File::create(SCRATCH_FILE)?;
        file.set_permissions(Permissions::from_mode(0o644))?;
        let null = open_path(NULL)?;
        bind(SCRATCH_FILE, proc_path(&null))?;
        let source = open_path(NULL);
        bind(proc_path(&null), NULL)?;
        Ok((file, source?))
    };
    let made = make();
    umount2(SCRATCH, MntFlags::MNT_DETACH)?;
    made
}
