//! Closing the Unix sockets of other processes with mounts, where Landlock cannot.
//!
//! A mount covers only what exists. The folders in `/run` that hold sockets are therefore replaced
//! by copies without them, so that a service which starts or restarts later stays closed too.

use std::collections::{BTreeSet, VecDeque};
use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::{env, io};

use nix::mount::{MsFlags, mount};

use super::files::{could_change, reach};
use crate::error::{Context, Result};
use crate::mounts::{MountTable, NULL, bind, bind_tree, make_read_only, open_path, proc_path};

const RUN: &str = "/run";
/// The entries that are looked at below each searched folder, the shallowest first.
const MAX_SEARCHED: usize = 4096;

#[derive(Debug)]
pub(super) struct OutsideSockets {
    sockets: BTreeSet<PathBuf>,
    folders: BTreeSet<PathBuf>,
    /// The one replaced folder that stays writable. What is put there is not meant to last.
    runtime_folder: Option<PathBuf>,
}

impl OutsideSockets {
    pub(super) fn find(mounts: &MountTable, allowed: &[PathBuf]) -> Self {
        let directory = env::current_dir().unwrap_or_default();
        let mut candidates = bound_paths();
        // The kernel lists no socket of another network namespace, nor where a relative path leads.
        for folder in [RUN.as_ref(), "/tmp".as_ref(), &*directory] {
            search(folder, mounts, &mut candidates);
        }
        let binds = mounts.0.iter().filter(|mount| mount.root != Path::new("/"));
        candidates.extend(binds.map(|mount| mount.point.clone()));

        let is_socket =
            |path: &PathBuf| fs::metadata(path).is_ok_and(|found| found.file_type().is_socket());
        let is_closed = |path: &Path| !allowed.iter().any(|open| path.starts_with(open));
        let sockets: BTreeSet<_> = (candidates.into_iter().filter(is_socket))
            .filter_map(|path| fs::canonicalize(path).ok())
            .map(|path| mounts.aliases(&path))
            .filter(|aliases| aliases.iter().all(|path| is_closed(path)))
            .flatten()
            .collect();

        let runtime_folder =
            env::var_os("XDG_RUNTIME_DIR").and_then(|path| fs::canonicalize(path).ok());
        let is_replaceable = |folder: &&Path| {
            let takes_no_work = !could_change(folder) || Some(*folder) == runtime_folder.as_deref();
            folder.starts_with(RUN) && takes_no_work && is_closed(folder) && *folder != directory
        };
        let folders = sockets.iter().filter_map(|socket| socket.parent());
        let folders = folders
            .chain([RUN.as_ref()])
            .chain(runtime_folder.as_deref());
        Self {
            folders: folders.filter(is_replaceable).map(PathBuf::from).collect(),
            sockets,
            runtime_folder,
        }
    }

    pub(super) fn cover(&self) -> Result<()> {
        for socket in &self.sockets {
            let cover = || reach(socket)?.map_or(Ok(()), |path| unless_gone(bind(NULL, path)));
            cover().context(format!("cannot close the Unix socket {socket:?}"))?;
        }
        for folder in &self.folders {
            (self.replace(folder))
                .context(format!("cannot close the Unix sockets in {folder:?}"))?;
        }
        Ok(())
    }

    /// Covers `folder` with a tmpfs that has mounts of all its other entries.
    fn replace(&self, folder: &Path) -> io::Result<()> {
        // The sockets in a folder that we may not list have their own covers.
        let Ok(entries) = fs::read_dir(folder) else {
            return Ok(());
        };
        let entries: Vec<_> = entries.collect::<io::Result<_>>()?;
        let original = open_path(folder)?;
        let options = format!("mode={:o}", fs::metadata(folder)?.mode() & 0o7777);
        let flags = MsFlags::MS_NODEV | MsFlags::MS_NOSUID;
        mount(Some("tmpfs"), folder, Some("tmpfs"), flags, Some(&*options))?;
        for entry in entries {
            if !self.sockets.contains(&entry.path()) {
                let source = proc_path(&original).join(entry.file_name());
                unless_gone(show_at(&source, &entry.path()))?;
            }
        }
        if Some(folder) != self.runtime_folder.as_deref() {
            make_read_only(folder)?;
        }
        Ok(())
    }
}

fn show_at(source: &Path, target: &Path) -> io::Result<()> {
    match fs::symlink_metadata(source) {
        Ok(found) if found.is_symlink() => return symlink(fs::read_link(source)?, target),
        Ok(found) if found.is_dir() => fs::create_dir(target)?,
        Ok(_) => drop(File::create(target)?),
        // Such as another user's FUSE mount, which the command could not use either.
        Err(_) => return Ok(()),
    }
    Ok(bind_tree(source, target)?)
}

/// Other processes go on while we work, and may remove what we have found.
fn unless_gone(outcome: Result<(), impl Into<io::Error>>) -> io::Result<()> {
    match outcome.map_err(Into::into) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}

pub(super) fn at_or_below(paths: &[PathBuf], mounts: &MountTable) -> Vec<PathBuf> {
    let mut found = BTreeSet::new();
    for path in paths {
        match path.is_dir() {
            true => search(path, mounts, &mut found),
            false => _ = found.insert(path.clone()),
        }
    }
    found.into_iter().collect()
}

/// The absolute paths to which sockets of this network namespace were bound.
fn bound_paths() -> BTreeSet<PathBuf> {
    let table = fs::read("/proc/net/unix").unwrap_or_default();
    let path = |line: &[u8]| {
        let start = line.iter().position(|byte| b"/@".contains(byte))?;
        let is_absolute = line[..=start].ends_with(b" /");
        is_absolute.then(|| OsStr::from_bytes(&line[start..]).into())
    };
    table
        .split(|byte| *byte == b'\n')
        .filter_map(path)
        .collect()
}

fn search(folder: &Path, mounts: &MountTable, found: &mut BTreeSet<PathBuf>) {
    // Another file system may be remote, and keep us waiting.
    let foreign = mounts.0.iter().filter(|mount| !mount.is_tmpfs);
    let foreign: BTreeSet<_> = foreign.map(|mount| &mount.point).collect();
    let (mut folders, mut left) = (VecDeque::from([folder.to_owned()]), MAX_SEARCHED);
    while let (Some(folder), 1..) = (folders.pop_front(), left) {
        for entry in fs::read_dir(folder)
            .into_iter()
            .flatten()
            .flatten()
            .take(left)
        {
            left -= 1;
            match entry.file_type() {
                Ok(kind) if kind.is_socket() => _ = found.insert(entry.path()),
                Ok(kind) if kind.is_dir() && !foreign.contains(&entry.path()) => {
                    folders.push_back(entry.path());
                }
                _ => {}
            }
        }
    }
}
