//! A Unix socket that only its owner can use.

use std::os::fd::AsRawFd;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::{fs, io};

use nix::errno::Errno;
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, UnixAddr};
use nix::sys::stat::{Mode, fchmod};

/// Listens at `path`, with mode 0600 from the first moment, whatever the umask allows.
///
/// A socket file that nobody holds is replaced. Anything else at `path` is left
/// alone, and gives [`io::ErrorKind::AddrInUse`].
pub fn listen(path: &Path) -> io::Result<UnixListener> {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let listener = socket::socket(AddressFamily::Unix, SockType::Stream, flags, None)?;
    // The file that `bind` makes inherits the socket's mode.
    fchmod(&listener, Mode::S_IRUSR | Mode::S_IWUSR)?;
    if is_stale(path) {
        fs::remove_file(path)?;
    }
    socket::bind(listener.as_raw_fd(), &UnixAddr::new(path)?)?;
    socket::listen(&listener, Backlog::MAXCONN)?;
    Ok(listener.into())
}

/// Probes with a datagram socket, which a live stream listener refuses without noticing.
fn is_stale(path: &Path) -> bool {
    let is_socket = fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket());
    let probe = || {
        let flags = SockFlag::SOCK_CLOEXEC;
        let probe = socket::socket(AddressFamily::Unix, SockType::Datagram, flags, None)?;
        socket::connect(probe.as_raw_fd(), &UnixAddr::new(path)?)
    };
    is_socket && probe() == Err(Errno::ECONNREFUSED)
}
