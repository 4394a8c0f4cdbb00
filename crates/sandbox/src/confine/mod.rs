//! Keeping a command from the ways around its network's rules: the Unix sockets of other
//! processes, and the files that hold those rules, their record and a proxy's password.
//!
//! Files are covered by mounts, which are then locked against a command that is root of its
//! namespaces. Sockets are closed by Landlock, or where that cannot be had by mounts too.

mod calls;
mod files;
mod lock;
mod sockets;

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use caps::{CapSet, Capability};
use nix::mount::MsFlags;

use self::files::ProtectedFile;
pub(crate) use self::files::ProtectedPaths;
pub use self::files::Protection;
use self::sockets::OutsideSockets;
use crate::error::{Context, Error, Policed, Result};
use crate::mounts::MountTable;
use crate::root::stop_propagation;
use crate::{broker, landlock};

/// What a command is kept from.
#[derive(Debug)]
pub struct Confinement {
    mounts: MountTable,
    files: Vec<ProtectedFile>,
    /// Never a folder: the command could move or mount any other socket into that.
    allowed_sockets: Vec<PathBuf>,
    /// What mounts must cover, where Landlock cannot be used.
    sockets_to_cover: Option<OutsideSockets>,
}

impl Confinement {
    /// Closes every Unix socket but those that are now at or below `allowed_sockets`.
    ///
    /// The caller must have one thread, and be in the host's network namespace.
    pub fn new<'a>(allowed_sockets: impl IntoIterator<Item = &'a Path>) -> Result<Self> {
        let find = |path: &Path| {
            let advice = "Check the path, and start its server first";
            fs::canonicalize(path)
                .context(format!("cannot allow the Unix socket {path:?}"))
                .map_err(|error| error.advise(&[libc::ENOENT], advice))
        };
        let allowed_sockets = allowed_sockets
            .into_iter()
            .map(find)
            .collect::<Result<Vec<_>>>()?;
        let mounts = MountTable::read().context("cannot read the mount table")?;
        let has_landlock = landlock::can_close_sockets() && broker::is_available();
        Ok(Self {
            sockets_to_cover: (!has_landlock)
                .then(|| OutsideSockets::find(&mounts, &allowed_sockets)),
            files: Vec::new(),
            allowed_sockets: sockets::at_or_below(&allowed_sockets, &mounts),
            mounts,
        })
    }

    /// Adds a file. What has no name, such as a pipe that was inherited, is left as it is.
    pub fn protect(&mut self, path: &Path, protection: Protection) -> Result<()> {
        let file = ProtectedFile::find(path, protection, &self.mounts);
        self.files
            .extend(file.context(format!("cannot keep {path:?} from the command"))?);
        Ok(())
    }

    /// The files that have `protection`.
    pub fn files(&self, protection: Protection) -> impl Iterator<Item = &Path> {
        self.files
            .iter()
            .filter(move |file| file.protection() == protection)
            .map(ProtectedFile::path)
    }

    /// Whether Landlock is used, which also closes every socket that is made later.
    pub fn uses_landlock(&self) -> bool {
        self.sockets_to_cover.is_none()
    }

    /// Fails unless a command that sees the host's processes can be kept from using them.
    pub(crate) fn check_without_pid_namespace(own_user: bool) -> Result<()> {
        let cause = match (own_user, landlock::has_scopes()) {
            (true, true) => return Ok(()),
            (false, _) => "it needs a user namespace of its own too. Leave --no-pidns out",
            (_, false) => "that needs Landlock and Linux 6.12. Leave --no-pidns out",
        };
        let what = "cannot keep a command under rules from the host's processes";
        Err(Error::new(what, cause))
    }

    /// Makes and locks the mounts, in the command's mount namespace.
    pub(crate) fn mount(&self, own_user: bool) -> Result<ProtectedPaths> {
        stop_propagation(MsFlags::MS_SLAVE)?;
        let directory = env::current_dir();
        // Covers come first, so that the copies of folders which are mounted next have them too.
        for file in &self.files {
            file.cover()
                .context(format!("cannot keep {:?} from the command", file.path()))?;
        }
        if let Some(sockets) = &self.sockets_to_cover {
            sockets.cover()?;
        }
        files::pin_ways_to(&self.files)?;
        // Otherwise a relative path would be on another mount than the absolute one.
        let _ = directory.and_then(env::set_current_dir);
        lock::lock_mounts(own_user)?;
        ProtectedPaths::open(&self.files).context("cannot watch the protected files")
    }

    /// Restricts the process that is about to become the command. `broker` leads to its broker.
    pub(crate) fn enter(
        &self,
        own_user: bool,
        no_pidns: bool,
        broker: Option<&OwnedFd>,
    ) -> Result<()> {
        // In our own user namespace, this capability would open our memory and descriptors.
        if !own_user {
            caps::drop(None, CapSet::Bounding, Capability::CAP_SYS_PTRACE)
                .map_err(io::Error::other)
                .context("cannot keep the command from tracing us")?;
        }
        calls::refuse().policed_context("cannot filter the command's system calls")?;
        let Some(broker) = broker else {
            // Even from a PID namespace, a signal to the process group reaches us. But an outer
            // pasta's broker would serve no command that has a Landlock domain of its own.
            if no_pidns || (landlock::has_scopes() && !landlock::can_close_sockets()) {
                landlock::close_signals().context("cannot keep the command's signals inside")?;
            }
            return Ok(());
        };
        landlock::close_signals_and_sockets_but(&self.allowed_sockets)
            .context("cannot close Unix sockets with Landlock")?;
        broker::attach(broker).policed_context("cannot pass the command's mounts to their helper")
    }
}
