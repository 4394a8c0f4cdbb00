//! The Landlock domains: for our own processes, and for a command under rules.
//!
//! Besides what it lists, any domain keeps its processes from tracing those outside.

use std::io;
use std::os::fd::BorrowedFd;
use std::path::PathBuf;

use landlock::{
    ABI, Access, AccessFs, BitFlags, CompatLevel, Compatible, PathBeneath, PathFd, Ruleset,
    RulesetAttr, RulesetCreatedAttr, Scope, path_beneath_rules,
};
use nix::sys::stat::{FileStat, fstat};

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// The newest interface that we know.
const NEWEST: ABI = ABI::V9;

/// What one of our processes may still open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Files {
    None,
    /// Anything, to read: a symbolic link in `/etc` may come to lead anywhere.
    Read,
    /// That, and the control groups to write.
    ReadAndJoinGroups,
    /// Unix sockets, abstract ones too.
    Sockets,
    /// Regular files, to read and to replace, below the folders that it has open.
    InOwnFolders,
}

/// Whether signals and abstract sockets can be closed, as since Linux 6.12.
pub(crate) fn has_scopes() -> bool {
    strict().scope(Scope::from_all(ABI::V6)).is_ok()
}

/// Whether the Unix sockets of other processes can be closed, as since Linux 7.1.
pub(crate) fn can_close_sockets() -> bool {
    strict().handle_access(AccessFs::ResolveUnix).is_ok()
}

/// Closes all to the calling thread that this kernel can, except `files` and the network.
pub(crate) fn isolate(files: Files, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
    let read = AccessFs::ReadFile | AccessFs::ReadDir;
    let open: &[(&str, BitFlags<AccessFs>)] = match files {
        Files::None | Files::InOwnFolders => &[],
        Files::Sockets => &[("/", AccessFs::ResolveUnix.into())],
        Files::Read => &[("/", read)],
        Files::ReadAndJoinGroups => &[("/", read), ("/sys/fs/cgroup", AccessFs::WriteFile.into())],
    };
    let mut scopes = Scope::from_all(NEWEST);
    scopes.set(Scope::AbstractUnixSocket, files != Files::Sockets);
    let replace =
        read | AccessFs::WriteFile | AccessFs::Truncate | AccessFs::MakeReg | AccessFs::RemoveFile;
    let is_own_folder = |fd: &&BorrowedFd<'_>| {
        let is_folder = |found: FileStat| found.st_mode & libc::S_IFMT == libc::S_IFDIR;
        files == Files::InOwnFolders && fstat(fd).is_ok_and(is_folder)
    };
    let restrict = || -> Outcome {
        let mut rules = Ruleset::default()
            .handle_access(AccessFs::from_all(NEWEST))?
            .scope(scopes)?
            .create()?;
        for (path, access) in open {
            rules = rules.add_rules(path_beneath_rules([path], *access))?;
        }
        for folder in descriptors.iter().filter(is_own_folder) {
            rules = rules.add_rule(PathBeneath::new(folder, replace))?;
        }
        rules.restrict_self()?;
        Ok(())
    };
    restrict().map_err(io::Error::other)
}

/// Keeps a command from signalling processes outside, and from their sockets but for `allowed`.
///
/// Abstract sockets need nothing: each network namespace has its own.
pub(crate) fn close_signals_and_sockets_but(allowed: &[PathBuf]) -> io::Result<()> {
    let restrict = || -> Outcome {
        let mut rules = strict()
            .handle_access(AccessFs::ResolveUnix | AccessFs::Refer)?
            .scope(Scope::Signal)?
            .create()?
            // Unless it is allowed, any rule about files forbids moving one to another folder.
            .add_rule(PathBeneath::new(PathFd::new("/")?, AccessFs::Refer))?;
        for path in allowed {
            rules = rules.add_rule(PathBeneath::new(PathFd::new(path)?, AccessFs::ResolveUnix))?;
        }
        rules.no_new_privs(false).restrict_self()?;
        Ok(())
    };
    restrict().map_err(io::Error::other)
}

/// Keeps a command from signalling processes outside. It can still mount.
pub(crate) fn close_signals() -> io::Result<()> {
    (strict().scope(Scope::Signal))
        .and_then(|rules| rules.create()?.no_new_privs(false).restrict_self())
        .map(drop)
        .map_err(io::Error::other)
}

fn strict() -> Ruleset {
    Ruleset::default().set_compatibility(CompatLevel::HardRequirement)
}
