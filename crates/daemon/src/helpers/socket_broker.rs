//! The process that connects to the Unix sockets which rules name with `to unix:`.
//!
//! The main process has no file system, and cannot make a Unix socket. It sends this helper a
//! path, and gets a connection if that path was configured at the start.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use nix::errno::Errno;
use nix::fcntl::{OFlag, open, openat};
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, UnixAddr};
use nix::sys::stat::{Mode, SFlag, fstat};
use passt_rules::Policy;
use passt_sandbox::{Keep, Profile};

use super::channel::{self, Requester};
use crate::error::{Context, Result};

/// The helper ends when this is dropped.
pub(crate) struct SocketBroker(Requester);

impl SocketBroker {
    #[allow(unsafe_code)]
    pub(crate) fn start_if_needed(policy: &Policy) -> Result<Option<Self>> {
        let targets: BTreeMap<_, _> = (policy.service_sockets())
            .map(|path| (path.to_owned(), without_links(path)))
            .collect();
        if targets.is_empty() {
            return Ok(None);
        }
        let (ours, theirs) = channel::pair().context("cannot start the helper for Unix sockets")?;
        let (name, kept) = (c"socket-broker", [theirs.as_raw_fd()]);
        let body = move || {
            theirs.serve(|path, _| {
                let target = targets.get(Path::new(OsStr::from_bytes(path)));
                Ok(Some(connect(target.ok_or(Errno::EACCES)?)?))
            })
        };
        // SAFETY: the body uses only its end of the channel and what it opens.
        unsafe {
            passt_sandbox::fork_helper(name, Profile::SocketBroker, Keep::Nothing, &kept, body)
        }?;
        Ok(Some(Self(ours)))
    }

    /// Never waits for the server: one whose backlog is full refuses.
    pub(crate) fn connect(&mut self, path: &Path) -> io::Result<OwnedFd> {
        let outcome = self.0.ask(path.as_os_str().as_bytes(), None);
        let outcome = outcome.ok_or_else(|| io::Error::other("socket-broker has ended"))?;
        Ok(outcome?.ok_or(Errno::EMFILE)?)
    }
}

/// Follows the symbolic links in `path` now, as far as it exists.
fn without_links(path: &Path) -> PathBuf {
    let resolve = |base: &Path| {
        let mut resolved = fs::canonicalize(base).ok().filter(|_| base.is_absolute())?;
        resolved.extend(path.strip_prefix(base).ok()?);
        Some(resolved)
    };
    path.ancestors()
        .find_map(resolve)
        .unwrap_or_else(|| path.into())
}

fn connect(target: &Path) -> nix::Result<OwnedFd> {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let socket = socket::socket(AddressFamily::Unix, SockType::Stream, flags, None)?;
    if let [b'@', name @ ..] = target.as_os_str().as_bytes() {
        socket::connect(socket.as_raw_fd(), &UnixAddr::new_abstract(name)?)?;
    } else {
        let file = open_socket_file(target)?;
        let by_descriptor = format!("/proc/self/fd/{}", file.as_raw_fd());
        socket::connect(socket.as_raw_fd(), &UnixAddr::new(&*by_descriptor)?)?;
    }
    Ok(socket)
}

/// Follows no link: a guest that may write to the folder could lead us to another server by one.
fn open_socket_file(path: &Path) -> nix::Result<OwnedFd> {
    let flags = OFlag::O_PATH | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
    let root = open("/", flags, Mode::empty())?;
    let file = (path.iter().skip(1)).try_fold(root, |folder, name| {
        openat(folder, name, flags, Mode::empty())
    })?;
    let found = fstat(&file)?;
    let is_socket = SFlag::from_bits_truncate(found.st_mode) & SFlag::S_IFMT == SFlag::S_IFSOCK;
    (is_socket && found.st_nlink == 1)
        .then_some(file)
        .ok_or(Errno::ECONNREFUSED)
}
