//! Joining a guest's namespaces, and leaving the caller's.

use std::fs::{self, File};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::statfs::{NSFS_MAGIC, fstatfs};

use crate::error::{Context, DENIED, Policed, Result};
use crate::is_namespace_admin;

/// A guest's network namespace, and the user namespace that gives rights over it.
#[derive(Debug)]
pub struct Namespaces {
    pub(crate) net: Namespace,
    user: Option<Namespace>,
}

impl Namespaces {
    /// Opens namespace files, such as those in `/proc/PID/ns` and `/run/netns`.
    pub fn open(net: &Path, user: Option<&Path>) -> Result<Self> {
        let net = Namespace::open(net, "network")?;
        let user = user.map(Namespace::open_other_user).transpose()?.flatten();
        Ok(Self { net, user })
    }

    /// Opens a network namespace's file, and finds the user namespace that owns it.
    ///
    /// That need not be the one of the processes in it: bubblewrap moves them on to another.
    pub fn open_with_owner(net: &Path) -> Result<Self> {
        let net = Namespace::open(net, "network")?;
        let user = net.owner().filter(Namespace::is_other_user);
        Ok(Self { net, user })
    }

    /// Whether there is a user namespace that is not ours.
    pub fn has_other_user(&self) -> bool {
        self.user.is_some()
    }

    /// Moves the process, which must have one thread, to the user namespace.
    pub fn join_user(&self) -> Result<()> {
        self.user.as_ref().map_or(Ok(()), Namespace::join_user)
    }
}

/// Moves the process, which must have one thread, to the user namespace at `path`.
pub fn join_user_namespace(path: &Path) -> Result<()> {
    Namespace::open_other_user(path)?.map_or(Ok(()), |user| user.join_user())
}

#[derive(Debug)]
pub(crate) struct Namespace {
    file: File,
    path: PathBuf,
    kind: &'static str,
}

impl Namespace {
    fn open(path: &Path, kind: &'static str) -> Result<Self> {
        let advice = "Run as the user who owns it";
        let file = File::open(path)
            .context(format!("cannot open the {kind} namespace {path:?}"))
            .map_err(|error| error.advise(DENIED, advice))?;
        let path = path.to_owned();
        Ok(Self { file, path, kind })
    }

    /// `None` if we are in it already: the kernel would refuse to enter it again.
    fn open_other_user(path: &Path) -> Result<Option<Self>> {
        Ok(Some(Self::open(path, "user")?).filter(Self::is_other_user))
    }

    fn is_other_user(&self) -> bool {
        let id = |metadata: fs::Metadata| (metadata.dev(), metadata.ino());
        let ours = fs::metadata("/proc/self/ns/user").map(id).ok();
        self.file.metadata().map(id).ok() != ours
    }

    /// `None` if it lies outside our own user namespace, or this is no namespace.
    /// Entering this one then fails, and says why.
    fn owner(&self) -> Option<Self> {
        // Another kind of file might take the request for one of its own.
        (fstatfs(&self.file).ok()?.filesystem_type() == NSFS_MAGIC).then_some(())?;
        // SAFETY: this request takes no argument.
        let fd = unsafe { libc::ioctl(self.file.as_raw_fd(), libc::NS_GET_USERNS) };
        // SAFETY: the descriptor is new, and ours alone.
        let file = (fd >= 0).then(|| unsafe { File::from_raw_fd(fd) })?;
        Some(Self {
            file,
            path: self.path.clone(),
            kind: "owner of the network",
        })
    }

    fn join_user(&self) -> Result<()> {
        self.join(CloneFlags::CLONE_NEWUSER)
    }

    /// Moves the calling thread.
    pub(crate) fn join_net(&self) -> Result<()> {
        self.join(CloneFlags::CLONE_NEWNET).map_err(|error| {
            let advice = "That takes CAP_SYS_ADMIN over it: name the user namespace that owns \
                          it with --userns, or run as root";
            error.advise(&[libc::EPERM], advice)
        })
    }

    fn join(&self, kind: CloneFlags) -> Result<()> {
        setns(&self.file, kind)
            .policed_context(format!(
                "cannot enter the {} namespace {:?}",
                self.kind, self.path
            ))
            .map_err(|error| error.advise(&[libc::EINVAL], "It is not a namespace of that kind"))
    }
}

/// Gets the right to make namespaces, by making a user namespace if need be.
pub(crate) fn become_namespace_admin() -> Result<()> {
    if is_namespace_admin() {
        return Ok(());
    }
    unshare(CloneFlags::CLONE_NEWUSER).policed_context("cannot create a user namespace")
}

/// Leaves the caller's mount, IPC and UTS namespaces. Threads started earlier stay behind.
pub(crate) fn detach() -> Result<()> {
    unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWIPC | CloneFlags::CLONE_NEWUTS)
        .policed_context("cannot create mount, IPC and UTS namespaces")
}
