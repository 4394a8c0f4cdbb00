//! Following `resolv.conf` from an event loop.
//!
//! What a path holds can change in three ways, and each has its notification: the file
//! or a name on the way to it changes (inotify), or a mount comes or goes (the mount table).

use std::fs::File;
use std::io::{self, Read};
use std::iter;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{self, Path, PathBuf};
use std::time::{Duration, Instant};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};

use super::inotify::PathWatches;
use crate::{HostsFile, RemovalWatch, ResolvConf};

/// The rest of a longer file is not read.
pub(super) const MAX_CONTENTS: usize = 64 * 1024;
/// Time for a writer that has only truncated the file to finish.
const SETTLE: Duration = Duration::from_millis(50);
/// The time between looks when the user's inotify quota is spent.
const POLL_INTERVAL: Duration = Duration::from_millis(500);

const INOTIFY: u64 = 0;
const MOUNTS: u64 = 1;

/// Follows a `resolv.conf` without blocking. It needs to see the file system.
///
/// Call [`update`](Self::update) whenever the descriptor is readable or the deadline has come.
#[derive(Debug)]
pub struct ResolvWatch {
    path: PathBuf,
    contents: Vec<u8>,
    hosts: Option<FollowedHosts>,
    epoll: Epoll,
    watches: Option<PathWatches>,
    _mounts: Option<File>,
    next_read: Option<Instant>,
}

/// A hosts file, and its last version.
#[derive(Debug)]
pub(super) struct FollowedHosts {
    path: PathBuf,
    contents: HostsFile,
    is_new: bool,
}

impl FollowedHosts {
    pub(super) fn open(path: &Path) -> io::Result<(HostsFile, Self)> {
        let contents = HostsFile::read(path);
        let followed = Self {
            path: path::absolute(path)?,
            contents: contents.clone(),
            is_new: false,
        };
        Ok((contents, followed))
    }

    fn read(&mut self) {
        let present = HostsFile::read(&self.path);
        self.is_new |= present != self.contents;
        self.contents = present;
    }
}

impl ResolvWatch {
    /// Reads the file at `path`. One that is missing or unreadable counts as empty.
    pub fn open(path: impl AsRef<Path>) -> io::Result<(ResolvConf, Self)> {
        let mut watch = Self::new(path::absolute(path)?, Vec::new(), None, None)?;
        watch.read(Instant::now());
        Ok((ResolvConf::parse(&watch.contents), watch))
    }

    /// `contents` is the version that is known already.
    pub(super) fn new(
        path: PathBuf,
        contents: Vec<u8>,
        hosts: Option<FollowedHosts>,
        shared: Option<RemovalWatch>,
    ) -> io::Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let watches = PathWatches::new(shared).ok();
        if let Some(watches) = &watches {
            epoll.add(watches, EpollEvent::new(EpollFlags::EPOLLIN, INOTIFY))?;
        }
        let mounts = File::open("/proc/thread-self/mountinfo").ok();
        if let Some(mounts) = &mounts {
            // Its EPOLLPRI is reported only once, so an outer epoll set would use it up.
            // It is always readable, which makes every wake-up an edge.
            let changes = EpollFlags::EPOLLIN | EpollFlags::EPOLLET;
            epoll.add(mounts, EpollEvent::new(changes, MOUNTS))?;
        }
        Ok(Self {
            path,
            contents,
            hosts,
            epoll,
            watches,
            _mounts: mounts,
            next_read: Some(Instant::now()),
        })
    }

    /// Reads the hosts file at `path`, and follows that too: see [`take_hosts`](Self::take_hosts).
    pub fn follow_hosts(&mut self, path: impl AsRef<Path>) -> io::Result<HostsFile> {
        let (contents, followed) = FollowedHosts::open(path.as_ref())?;
        self.hosts = Some(followed);
        self.next_read = Some(Instant::now());
        Ok(contents)
    }

    /// The hosts file's new version, if an [`update`](Self::update) has found one.
    pub fn take_hosts(&mut self) -> Option<HostsFile> {
        let hosts = self.hosts.as_mut()?;
        std::mem::take(&mut hosts.is_new).then(|| hosts.contents.clone())
    }

    /// When [`update`](Self::update) has work even if the descriptor stays quiet.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.next_read
    }

    /// The file's new version, if it has changed.
    pub fn update(&mut self, now: Instant) -> Option<ResolvConf> {
        self.new_contents(now).map(ResolvConf::parse)
    }

    pub(super) fn new_contents(&mut self, now: Instant) -> Option<&[u8]> {
        if self.take_events() {
            self.next_read.get_or_insert(now + SETTLE);
        }
        let is_due = self.next_read.is_some_and(|due| due <= now);
        (is_due && self.read(now)).then_some(&self.contents)
    }

    /// Whether the file of the [`RemovalWatch`] that shares our inotify instance is gone.
    pub(super) fn has_seen_removal(&self) -> bool {
        (self.watches.as_ref()).is_some_and(PathWatches::has_seen_removal)
    }

    /// Says whether the file may have changed.
    fn take_events(&mut self) -> bool {
        let mut events = [EpollEvent::empty(); 2];
        let count = self.epoll.wait(&mut events, EpollTimeout::ZERO);
        let mut may_have_changed = false;
        for event in &events[..count.unwrap_or(0)] {
            may_have_changed |= match (event.data(), &mut self.watches) {
                (INOTIFY, Some(watches)) => watches.take_events(),
                _ => true,
            };
        }
        may_have_changed
    }

    /// Says whether the contents have changed.
    fn read(&mut self, now: Instant) -> bool {
        // Watch, then read: a change in between is then seen twice rather than never.
        let paths = iter::once(&*self.path).chain(self.hosts.iter().map(|hosts| &*hosts.path));
        let is_watched = (self.watches.as_mut()).is_some_and(|all| all.renew(paths).is_ok());
        self.hosts.iter_mut().for_each(FollowedHosts::read);
        self.next_read = (!is_watched).then(|| now + POLL_INTERVAL);
        let earlier = std::mem::replace(&mut self.contents, read(&self.path));
        earlier != self.contents
    }
}

impl AsFd for ResolvWatch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.0.as_fd()
    }
}

/// A file that is missing or unreadable counts as empty.
pub(super) fn read(path: &Path) -> Vec<u8> {
    let mut contents = Vec::new();
    let limit = MAX_CONTENTS as u64;
    let outcome = File::open(path).and_then(|file| file.take(limit).read_to_end(&mut contents));
    outcome.map_or(Vec::new(), |_| contents)
}
