//! inotify watches on everything that decides what a path holds: the file itself, since a
//! write through a bind mount shows nowhere else, and every name on the way to it.

use std::ffi::OsString;
use std::fs;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nix::errno::Errno;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, InotifyEvent, WatchDescriptor};

use crate::RemovalWatch;

/// The kernel's own limit in one lookup.
const MAX_SYMLINKS: usize = 40;

#[derive(Debug)]
pub(super) struct PathWatches {
    inotify: Arc<Inotify>,
    /// Each watch, with the entry that matters if it is on a directory's entries.
    held: Vec<(WatchDescriptor, Option<OsString>)>,
    /// The other user of the inotify instance, whose events we read too.
    shared: Option<RemovalWatch>,
    has_seen_removal: bool,
}

impl PathWatches {
    pub(super) fn new(shared: Option<RemovalWatch>) -> nix::Result<Self> {
        let inotify = match &shared {
            Some(shared) => shared.inotify.clone(),
            None => Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK)?.into(),
        };
        Ok(Self {
            inotify,
            held: Vec::new(),
            shared,
            has_seen_removal: false,
        })
    }

    /// Watches the present ways to `paths`, and nothing else.
    pub(super) fn renew<'a>(
        &mut self,
        mut paths: impl Iterator<Item = &'a Path>,
    ) -> nix::Result<()> {
        // A directory has one watch descriptor, however many of us watch it.
        let kept = self.shared.as_ref().map(|shared| shared.directory);
        for (watch, _) in self
            .held
            .drain(..)
            .filter(|(watch, _)| Some(*watch) != kept)
        {
            // Fails if the kernel has dropped it along with its file.
            let _ = self.inotify.rm_watch(watch);
        }
        paths.try_for_each(|path| self.walk(path))
    }

    /// Resolves `path` as the kernel would, watching each step before it is taken.
    fn walk(&mut self, path: &Path) -> nix::Result<()> {
        let (mut here, mut rest) = (PathBuf::new(), path.to_owned());
        let mut symlinks = 0;
        while let Some(name) = rest.iter().next().map(OsString::from) {
            rest = rest.iter().skip(1).collect();
            let next = here.join(&name);
            // A directory reports its own fate, which spares us its parent's other business.
            if fs::symlink_metadata(&next).is_ok_and(|found| found.is_dir()) {
                self.add(&next, AddWatchFlags::empty(), None)?;
                here = next;
                continue;
            }
            let entries =
                AddWatchFlags::IN_CREATE | AddWatchFlags::IN_DELETE | AddWatchFlags::IN_MOVE;
            self.add(&here, entries, Some(name))?;
            match fs::read_link(&next) {
                Ok(target) if symlinks < MAX_SYMLINKS => {
                    rest = target.join(rest);
                    symlinks += 1;
                }
                // A directory made just now, perhaps.
                Err(_) if next.is_dir() => here = next,
                _ => {
                    return self.add(
                        &next,
                        AddWatchFlags::IN_MODIFY | AddWatchFlags::IN_ATTRIB,
                        None,
                    );
                }
            }
        }
        Ok(())
    }

    fn add(
        &mut self,
        path: &Path,
        events: AddWatchFlags,
        entry: Option<OsString>,
    ) -> nix::Result<()> {
        let fate = AddWatchFlags::IN_DELETE_SELF | AddWatchFlags::IN_MOVE_SELF;
        let besides_earlier = AddWatchFlags::from_bits_retain(libc::IN_MASK_ADD);
        match self
            .inotify
            .add_watch(path, events | fate | besides_earlier)
        {
            Ok(watch) => self.held.push((watch, entry)),
            // Its directory tells when it appears.
            Err(Errno::ENOENT) if entry.is_none() && !events.is_empty() => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Says whether any of the waiting events concerns the path.
    pub(super) fn take_events(&mut self) -> bool {
        let events = self.inotify.read_events().unwrap_or_default();
        if let Some(shared) = &self.shared {
            self.has_seen_removal |= events.iter().any(|event| shared.is_removal(event));
        }
        events.iter().any(|event| self.concerns_the_path(event))
    }

    pub(super) fn has_seen_removal(&self) -> bool {
        self.has_seen_removal
    }

    fn concerns_the_path(&self, event: &InotifyEvent) -> bool {
        let mut held = self.held.iter().filter(|(watch, _)| *watch == event.wd);
        event.mask.contains(AddWatchFlags::IN_Q_OVERFLOW)
            || held.any(|(_, entry)| event.name.is_none() || *entry == event.name)
    }
}

impl AsFd for PathWatches {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inotify.as_fd()
    }
}
