//! Becoming just like the thread whose call we make, except for its Landlock domain.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::{fs, io, ptr};

use caps::{CapSet, CapsHashSet};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::sched::{CloneFlags, setns};
use nix::unistd::{Gid, Pid, Uid, chroot, fchdir, getgroups, setfsgid, setfsuid, setgroups};

use crate::descriptors::close_all_but;
use crate::mounts::open_path;
use crate::raise_descriptor_limit;

/// Those that decide whether a mount is allowed, and what it shows.
const NAMESPACES: [(&str, CloneFlags); 7] = [
    ("user", CloneFlags::CLONE_NEWUSER),
    ("mnt", CloneFlags::CLONE_NEWNS),
    ("pid", CloneFlags::CLONE_NEWPID),
    ("net", CloneFlags::CLONE_NEWNET),
    ("ipc", CloneFlags::CLONE_NEWIPC),
    ("uts", CloneFlags::CLONE_NEWUTS),
    ("cgroup", CloneFlags::CLONE_NEWCGROUP),
];

pub(super) struct Caller {
    pidfd: OwnedFd,
    /// The namespaces that are not ours.
    namespaces: CloneFlags,
    root: OwnedFd,
    directory: OwnedFd,
    /// Copies of its descriptors, and its numbers for them.
    descriptors: Vec<(OwnedFd, RawFd)>,
    ids: Ids,
    capabilities: CapsHashSet,
}

impl Caller {
    /// Copies those of `descriptors` that the thread has open.
    pub(super) fn open(thread: Pid, descriptors: &BTreeSet<RawFd>) -> io::Result<Self> {
        // SAFETY: this takes no pointer, and returns a new descriptor.
        let pidfd = unsafe {
            own(libc::syscall(
                libc::SYS_pidfd_open,
                thread.as_raw(),
                libc::PIDFD_THREAD,
            ))
        }?;
        let mut namespaces = CloneFlags::empty();
        for (name, flag) in NAMESPACES {
            let of = |process: &str| fs::read_link(format!("/proc/{process}/ns/{name}"));
            namespaces.set(flag, of(&thread.to_string())? != of("self")?);
        }
        let copy = |number: &RawFd| {
            // SAFETY: as above.
            let copy = unsafe {
                own(libc::syscall(
                    libc::SYS_pidfd_getfd,
                    pidfd.as_raw_fd(),
                    *number,
                    0,
                ))
            };
            Some((copy.ok()?, *number))
        };
        Ok(Self {
            descriptors: descriptors.iter().filter_map(copy).collect(),
            pidfd,
            namespaces,
            root: open_path(format!("/proc/{thread}/root/"))?,
            directory: open_path(format!("/proc/{thread}/cwd/"))?,
            ids: Ids::of(thread)?,
            capabilities: caps::read(Some(thread.as_raw()), CapSet::Effective)
                .map_err(io::Error::other)?,
        })
    }

    pub(super) fn join_namespaces(&self) -> io::Result<()> {
        self.ids.assume()?;
        Ok(setns(&self.pidfd, self.namespaces)?)
    }

    /// Takes its root, directory, descriptors and capabilities, after [`Self::join_namespaces`].
    ///
    /// # Safety
    ///
    /// This closes or replaces every descriptor. Nothing may use or drop one afterwards.
    pub(super) unsafe fn impersonate(&self) -> io::Result<()> {
        fchdir(&self.root)?;
        chroot(".")?;
        fchdir(&self.directory)?;
        raise_descriptor_limit().map_err(io::Error::other)?;
        // The copies first go above all the numbers that they are to get.
        let numbers: Vec<_> = self.descriptors.iter().map(|(_, number)| *number).collect();
        let above = numbers.iter().max().map_or(0, |highest| highest + 1);
        let lift = |(copy, _): &(OwnedFd, RawFd)| fcntl(copy.as_fd(), FcntlArg::F_DUPFD(above));
        let lifted = self
            .descriptors
            .iter()
            .map(lift)
            .collect::<nix::Result<Vec<_>>>()?;
        for (copy, number) in lifted.into_iter().zip(&numbers) {
            // SAFETY: the caller vouches for it.
            Errno::result(unsafe { libc::dup3(copy, *number, 0) })?;
        }
        // SAFETY: as above.
        unsafe { close_all_but(&numbers) }?;
        caps::set(None, CapSet::Effective, &self.capabilities).map_err(io::Error::other)
    }
}

/// # Safety
///
/// `outcome` must be that of a call which returns a new descriptor.
unsafe fn own(outcome: libc::c_long) -> nix::Result<OwnedFd> {
    // SAFETY: the caller vouches for it.
    Errno::result(outcome).map(|fd| unsafe { OwnedFd::from_raw_fd(fd as RawFd) })
}

/// Who a thread is to the file system.
struct Ids {
    user: Uid,
    group: Gid,
    groups: Vec<Gid>,
}

impl Ids {
    fn of(thread: Pid) -> io::Result<Self> {
        let status = fs::read(format!("/proc/{thread}/status"))?;
        let status = String::from_utf8_lossy(&status);
        let numbers = |field| {
            let line = status.lines().find_map(|line| line.strip_prefix(field));
            (line.unwrap_or_default().split_whitespace())
                .filter_map(|word| word.parse::<u32>().ok())
        };
        let for_files = |field| numbers(field).nth(3).ok_or(io::ErrorKind::InvalidData);
        Ok(Self {
            user: for_files("Uid:")?.into(),
            group: for_files("Gid:")?.into(),
            groups: numbers("Groups:").map(Gid::from).collect(),
        })
    }

    fn assume(&self) -> nix::Result<()> {
        if getgroups()? != self.groups {
            setgroups(&self.groups)?;
        }
        // These report no failure, only the ID that was in force before.
        let set = || (setfsgid(self.group), setfsuid(self.user));
        set();
        (set() == (self.group, self.user))
            .then_some(())
            .ok_or(Errno::EPERM)
    }
}

/// Notes that a process makes a Landlock domain of its own, whose rules we must not get round.
///
/// The mark has to reach its descendants, and to last. So it is a lower hard `RLIMIT_LOCKS`, a
/// limit that the kernel no longer enforces.
pub(super) fn mark_self_restricted(thread: Pid) -> nix::Result<()> {
    let mark = marked_limit()?.min(lock_limit(thread, None)?);
    lock_limit(thread, Some(mark)).map(drop)
}

pub(super) fn is_self_restricted(thread: Pid) -> bool {
    !matches!((lock_limit(thread, None), marked_limit()), (Ok(limit), Ok(mark)) if limit > mark)
}

fn marked_limit() -> nix::Result<libc::rlim_t> {
    Ok(lock_limit(Pid::this(), None)?.saturating_sub(1))
}

/// Returns the hard limit that was in force.
fn lock_limit(thread: Pid, new: Option<libc::rlim_t>) -> nix::Result<libc::rlim_t> {
    let limit = |value| libc::rlimit {
        rlim_cur: value,
        rlim_max: value,
    };
    let (new, mut old) = (new.map(limit), limit(0));
    let new = new.as_ref().map_or(ptr::null(), ptr::from_ref);
    // SAFETY: `new` is null or readable, and `old` is writable.
    Errno::result(unsafe { libc::prlimit(thread.as_raw(), libc::RLIMIT_LOCKS, new, &mut old) })?;
    Ok(old.rlim_max)
}
