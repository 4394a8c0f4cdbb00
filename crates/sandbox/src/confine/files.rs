//! Covering single files, and keeping their paths from leading elsewhere.

use std::collections::BTreeSet;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{self, Path, PathBuf};
use std::{env, fs, io, iter};

use nix::errno::Errno;
use nix::fcntl::readlinkat;
use nix::unistd::{AccessFlags, access, geteuid};

use crate::error::{Context, Result};
use crate::mounts::{MountTable, NULL, bind, bind_tree, make_read_only, open_path, proc_path};

/// What a command may still do with a file. It cannot change, rename or remove it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protection {
    /// Read it.
    ReadOnly,
    /// Nothing: it sees `/dev/null` there.
    Hidden,
}

#[derive(Debug)]
pub(super) struct ProtectedFile {
    /// The canonical path, and then its aliases.
    paths: Vec<PathBuf>,
    protection: Protection,
    /// The folders and symbolic links on the way to it that our user could replace.
    way: BTreeSet<PathBuf>,
}

impl ProtectedFile {
    pub(super) fn find(
        path: &Path,
        protection: Protection,
        mounts: &MountTable,
    ) -> io::Result<Option<Self>> {
        let canonical = match fs::canonicalize(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            found => found?,
        };
        let metadata = fs::metadata(&canonical)?;
        let protection = match metadata.file_type() {
            kind if kind.is_file() || kind.is_socket() => protection,
            // A read-only mount does not keep anybody from reading or writing a pipe.
            kind if kind.is_fifo() => Protection::Hidden,
            _ => return Ok(None),
        };
        let is_exposed = protection == Protection::Hidden || could_change(&canonical);
        if metadata.nlink() > 1 && is_exposed {
            return Err(io::Error::other(
                "it has another hard link, which would stay open. Use a copy",
            ));
        }
        let paths = mounts.aliases(&canonical);
        let mut way = BTreeSet::new();
        for path in iter::once(&path::absolute(path)?).chain(&paths) {
            add_steps(path, &mut way);
        }
        way.retain(|step| !paths.contains(step) && step.parent().is_some_and(could_change));
        Ok(Some(Self {
            paths,
            protection,
            way,
        }))
    }

    pub(super) fn path(&self) -> &Path {
        &self.paths[0]
    }

    pub(super) fn protection(&self) -> Protection {
        self.protection
    }

    pub(super) fn cover(&self) -> io::Result<()> {
        for path in &self.paths {
            let Some(path) = reach(path)? else { continue };
            match self.protection {
                Protection::Hidden => bind(NULL, &path)?,
                Protection::ReadOnly => bind(&path, &path).and_then(|()| make_read_only(&path))?,
            }
        }
        Ok(())
    }
}

/// Whether our user may write to `path`, or give itself the right to.
pub(super) fn could_change(path: &Path) -> bool {
    let is_ours = fs::metadata(path).is_ok_and(|found| found.uid() == geteuid().as_raw());
    match access(path, AccessFlags::W_OK) {
        Ok(()) => true,
        Err(error) => is_ours && error != Errno::EROFS,
    }
}

/// Adds every name that is looked up for `path`, which resolves and so has no loop of links.
fn add_steps(path: &Path, steps: &mut BTreeSet<PathBuf>) {
    for step in path.ancestors() {
        let folder = step
            .parent()
            .and_then(|folder| fs::canonicalize(folder).ok());
        let Some((folder, name)) = folder.zip(step.file_name()) else {
            continue;
        };
        let step = folder.join(name);
        let target = fs::read_link(&step);
        // The command has another /proc, and no name in it can be replaced.
        if !step.starts_with("/proc")
            && steps.insert(step)
            && let Ok(target) = target
        {
            add_steps(&folder.join(target), steps);
        }
    }
}

/// A path by which we reach the canonical `path`; `None` if the command has none either.
pub(super) fn reach(path: &Path) -> io::Result<Option<PathBuf>> {
    // The working directory may lie inside a folder that we cannot search.
    let directory = env::current_dir().unwrap_or_default();
    let relative = directory.ancestors().enumerate().find_map(|(ups, base)| {
        let rest = path.strip_prefix(base).ok()?;
        Some(PathBuf::from_iter(iter::repeat_n("..", ups)).join(rest))
    });
    for candidate in iter::once(path.to_owned()).chain(relative) {
        match open_path(&candidate) {
            Ok(_) => return Ok(Some(candidate)),
            Err(Errno::EACCES | Errno::ENOENT) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(None)
}

/// Mounts each step on itself, since a mount point cannot be renamed or removed.
pub(super) fn pin_ways_to(files: &[ProtectedFile]) -> Result<()> {
    // Parents come first in this order, so no pin is copied by another.
    let steps: BTreeSet<_> = files.iter().flat_map(|file| &file.way).collect();
    let pin = |step: &Path| -> io::Result<()> {
        if let Some(step) = reach(step)? {
            let itself = open_path(step)?;
            bind_tree(&proc_path(&itself), &proc_path(&itself))?;
        }
        Ok(())
    };
    (steps.into_iter())
        .try_for_each(|step| pin(step).context(format!("cannot keep {step:?} in place")))
}

/// Tells whether the protected files are still where they were.
///
/// A mount holds its name only for processes that have it in their own mount namespace. The
/// kernel lets any other rename or remove the file, such as an editor on the host.
pub(crate) struct ProtectedPaths {
    /// Our `/proc/self/fd`, which the command could cover.
    descriptors: OwnedFd,
    files: Vec<(OwnedFd, PathBuf)>,
}

impl ProtectedPaths {
    pub(super) fn open(files: &[ProtectedFile]) -> io::Result<Self> {
        let open = |file: &ProtectedFile| Some((open_path(file.path()).ok()?, file.path().into()));
        Ok(Self {
            descriptors: open_path("/proc/self/fd")?,
            files: files.iter().filter_map(open).collect(),
        })
    }

    pub(crate) fn displaced(&self) -> impl Iterator<Item = &Path> {
        let is_displaced = |(file, path): &&(OwnedFd, PathBuf)| {
            let present = readlinkat(&self.descriptors, file.as_raw_fd().to_string().as_str());
            !present.is_ok_and(|present| *path == present)
        };
        self.files
            .iter()
            .filter(is_displaced)
            .map(|(_, path)| &**path)
    }
}
