//! Following `resolv.conf` for a process that has no file system.
//!
//! A [`Follower`] runs where the file can be seen and sends its contents, each
//! time they change, to [`Updates`] in the sandbox. It sleeps on inotify, which
//! watches the file itself (a write through a bind mount shows nowhere else)
//! and every name on the way to it, and on the mount table.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::{self, Path, PathBuf};
use std::thread;
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, InotifyEvent, WatchDescriptor};
use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockType, recv, send, socketpair};

use crate::ResolvConf;

/// The rest of a longer file is not read.
const MAX_CONTENTS: usize = 64 * 1024;
/// The kernel's own limit in one lookup.
const MAX_SYMLINKS: usize = 40;
/// Time for a writer that has only truncated the file to finish.
const SETTLE: Duration = Duration::from_millis(50);
/// Milliseconds between looks when the user's inotify quota is spent.
const POLL_INTERVAL: u16 = 500;

/// Reads the `resolv.conf` at `path`, and prepares to follow it.
///
/// A file that is missing or unreadable counts as empty. Whoever runs the
/// [`Follower`] after a `fork` must drop its copy of [`Updates`].
pub fn follow_resolv_conf(path: impl AsRef<Path>) -> io::Result<(ResolvConf, Follower, Updates)> {
    let path = path::absolute(path)?;
    let (socket, other) = socketpair(
        AddressFamily::Unix,
        SockType::SeqPacket,
        None,
        SockFlag::SOCK_CLOEXEC,
    )?;
    let sent = read(&path);
    Ok((
        ResolvConf::parse(&sent),
        Follower { path, socket, sent },
        Updates(other),
    ))
}

/// The contents and a newline, because an empty message would read as a hang-up.
fn read(path: &Path) -> Vec<u8> {
    let mut contents = Vec::new();
    let limit = MAX_CONTENTS as u64 - 1;
    if File::open(path)
        .and_then(|file| file.take(limit).read_to_end(&mut contents))
        .is_err()
    {
        contents.clear();
    }
    contents.push(b'\n');
    contents
}

/// The receiving end. Its descriptor is readable when there is news.
#[derive(Debug)]
pub struct Updates(OwnedFd);

impl Updates {
    /// The next version of the file, if one has come. An error means that the follower is gone.
    pub fn receive(&mut self) -> io::Result<Option<ResolvConf>> {
        let (socket, flags) = (self.0.as_raw_fd(), MsgFlags::MSG_DONTWAIT);
        let len = match recv(
            socket,
            &mut [],
            flags | MsgFlags::MSG_PEEK | MsgFlags::MSG_TRUNC,
        ) {
            Err(Errno::EAGAIN | Errno::EINTR) => return Ok(None),
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            len => len?,
        };
        let mut contents = vec![0; len.min(MAX_CONTENTS)];
        recv(socket, &mut contents, flags)?;
        Ok(Some(ResolvConf::parse(&contents)))
    }
}

impl AsFd for Updates {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The sending end, which needs to see the file system.
#[derive(Debug)]
pub struct Follower {
    path: PathBuf,
    socket: OwnedFd,
    sent: Vec<u8>,
}

impl Follower {
    /// Sends each new version of the file, until [`Updates`] is closed.
    pub fn run(mut self) -> io::Result<()> {
        let mounts = File::open("/proc/self/mountinfo").ok();
        let mut watches = None;
        loop {
            // Watch, then read: a change in between is then seen twice rather than never.
            watches = Watches::renew(watches, &self.path).ok();
            match self.send_if_changed() {
                Err(Errno::EPIPE | Errno::ECONNRESET) => return Ok(()),
                result => result?,
            }
            if !self.await_change(watches.as_ref(), mounts.as_ref())? {
                return Ok(());
            }
            thread::sleep(SETTLE);
        }
    }

    fn send_if_changed(&mut self) -> nix::Result<()> {
        let contents = read(&self.path);
        if contents != self.sent {
            send(self.socket.as_raw_fd(), &contents, MsgFlags::MSG_NOSIGNAL)?;
            self.sent = contents;
        }
        Ok(())
    }

    /// Sleeps until the file may have changed. Says whether anybody still cares.
    fn await_change(&self, watches: Option<&Watches>, mounts: Option<&File>) -> io::Result<bool> {
        let timeout = watches.map_or(POLL_INTERVAL.into(), |_| PollTimeout::NONE);
        let mut fds = vec![PollFd::new(self.socket.as_fd(), PollFlags::POLLIN)];
        fds.extend(mounts.map(|mounts| PollFd::new(mounts.as_fd(), PollFlags::POLLPRI)));
        let inotify_at = fds.len();
        fds.extend(watches.map(|watches| PollFd::new(watches.inotify.as_fd(), PollFlags::POLLIN)));
        loop {
            match poll(&mut fds, timeout) {
                Err(Errno::EINTR) => continue,
                result => result?,
            };
            match (fds.iter().position(|fd| fd.any() == Some(true)), watches) {
                (Some(0), _) => return Ok(false),
                (Some(at), Some(watches)) if at == inotify_at && !watches.take_events()? => {}
                _ => return Ok(true),
            }
        }
    }
}

impl AsFd for Follower {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Watches on everything that decides what a path holds.
struct Watches {
    inotify: Inotify,
    /// With the entry that matters, in a directory whose entries are watched.
    held: Vec<(WatchDescriptor, Option<OsString>)>,
}

impl Watches {
    /// Watches the present way to `path`, and nothing else.
    fn renew(old: Option<Self>, path: &Path) -> nix::Result<Self> {
        let (inotify, stale) = match old {
            Some(old) => (old.inotify, old.held),
            None => (
                Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK)?,
                Vec::new(),
            ),
        };
        for (watch, _) in stale {
            // Fails if the kernel has dropped it along with its file.
            let _ = inotify.rm_watch(watch);
        }
        let mut watches = Self {
            inotify,
            held: Vec::new(),
        };
        watches.walk(path)?;
        Ok(watches)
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
                    (rest, symlinks) = (target.join(rest), symlinks + 1)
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
    fn take_events(&self) -> nix::Result<bool> {
        let concerns_us = |event: &InotifyEvent| {
            let mut held = self.held.iter().filter(|(watch, _)| *watch == event.wd);
            event.mask.contains(AddWatchFlags::IN_Q_OVERFLOW)
                || held.any(|(_, entry)| event.name.is_none() || *entry == event.name)
        };
        Ok(self.inotify.read_events()?.iter().any(concerns_us))
    }
}
