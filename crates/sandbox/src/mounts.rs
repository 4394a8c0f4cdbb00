//! Bind mounts, and the mount table.

use std::ffi::OsString;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use nix::fcntl::{OFlag, open};
use nix::mount::{MsFlags, mount};
use nix::sys::stat::Mode;
use nix::sys::statvfs::{FsFlags, statvfs};

use crate::root::NONE;

pub(crate) const NULL: &str = "/dev/null";

/// A handle on what `path` names, which may be a symbolic link.
pub(crate) fn open_path(path: impl AsRef<Path>) -> nix::Result<OwnedFd> {
    let flags = OFlag::O_PATH | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
    open(path.as_ref(), flags, Mode::empty())
}

/// A path to exactly the file and mount of `fd`.
pub(crate) fn proc_path(fd: &OwnedFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_raw_fd()).into()
}

pub(crate) fn bind(source: impl AsRef<Path>, target: impl AsRef<Path>) -> nix::Result<()> {
    mount(
        Some(source.as_ref()),
        target.as_ref(),
        NONE,
        MsFlags::MS_BIND,
        NONE,
    )
}

/// Like [`bind`], with the mounts below `source`.
pub(crate) fn bind_tree(source: &Path, target: &Path) -> nix::Result<()> {
    let flags = MsFlags::MS_BIND | MsFlags::MS_REC;
    mount(Some(source), target, NONE, flags, NONE)
}

pub(crate) fn make_read_only(mount_point: &Path) -> nix::Result<()> {
    let present = statvfs(mount_point)?.flags();
    // A user namespace may not clear these.
    let kept = [
        (FsFlags::ST_NOSUID, MsFlags::MS_NOSUID),
        (FsFlags::ST_NODEV, MsFlags::MS_NODEV),
        (FsFlags::ST_NOEXEC, MsFlags::MS_NOEXEC),
    ];
    let mut flags = MsFlags::MS_REMOUNT | MsFlags::MS_BIND | MsFlags::MS_RDONLY;
    for (reported, flag) in kept {
        flags.set(flag, present.contains(reported));
    }
    mount(NONE, mount_point, NONE, flags, NONE)
}

/// A line of `/proc/self/mountinfo`.
#[derive(Debug)]
pub(crate) struct Mount {
    device: Vec<u8>,
    /// The part of the file system that is shown.
    pub(crate) root: PathBuf,
    pub(crate) point: PathBuf,
    pub(crate) is_tmpfs: bool,
}

#[derive(Debug)]
pub(crate) struct MountTable(pub(crate) Vec<Mount>);

impl MountTable {
    pub(crate) fn read() -> io::Result<Self> {
        let table = fs::read("/proc/self/mountinfo")?;
        let lines = table.split(|byte| *byte == b'\n');
        Ok(Self(lines.filter_map(Mount::parse).collect()))
    }

    /// The canonical `path`, and every other at which a bind mount shows the same file.
    pub(crate) fn aliases(&self, path: &Path) -> Vec<PathBuf> {
        let identity = |path: &Path| {
            let found = fs::symlink_metadata(path).ok()?;
            Some((found.dev(), found.ino()))
        };
        let mut paths = vec![path.to_owned()];
        let above = self.0.iter().filter(|mount| path.starts_with(&mount.point));
        let Some(own) = above.max_by_key(|mount| mount.point.as_os_str().len()) else {
            return paths;
        };
        let in_file_system = rebase(path, &own.point, &own.root).unwrap_or_default();
        for other in self.0.iter().filter(|other| other.device == own.device) {
            let alias = rebase(&in_file_system, &other.root, &other.point);
            let is_new =
                |alias: &PathBuf| !paths.contains(alias) && identity(alias) == identity(path);
            paths.extend(alias.filter(is_new));
        }
        paths
    }
}

fn rebase(path: &Path, from: &Path, to: &Path) -> Option<PathBuf> {
    Some(to.iter().chain(path.strip_prefix(from).ok()?).collect())
}

impl Mount {
    fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.split(|byte| *byte == b' ').skip(2);
        Some(Self {
            device: fields.next()?.to_vec(),
            root: unescape(fields.next()?),
            point: unescape(fields.next()?),
            is_tmpfs: fields.skip_while(|field| *field != b"-").nth(1)? == b"tmpfs",
        })
    }
}

/// The kernel writes white space and backslashes as a backslash and three octal digits.
fn unescape(field: &[u8]) -> PathBuf {
    let mut parts = field.split(|byte| *byte == b'\\');
    let mut bytes = parts.next().unwrap_or_default().to_vec();
    for (digits, rest) in parts.filter_map(|part| part.split_at_checked(3)) {
        bytes.push(digits.iter().fold(0, |byte, digit| byte << 3 | digit & 7));
        bytes.extend(rest);
    }
    OsString::from_vec(bytes).into()
}
