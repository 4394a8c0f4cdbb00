//! passt-repair's side of its protocol.

use std::io::{self, ErrorKind, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, thread};

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use nix::sys::socket::{setsockopt, sockopt};

use crate::RepairMode;

const SUFFIX: &[u8] = b".repair";
/// How long a new socket may take from `bind` to `listen`.
const LISTEN_WAIT: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_millis(1);

/// Why a [`RepairHelper`] stopped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RepairError {
    /// The path leads to something else.
    #[error("neither a socket nor a directory: give passt's .repair socket, or its directory")]
    NotSocket,
    /// The connection failed.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// A request has an unknown command, or no sockets.
    #[error("bad request (command {0}, {1} sockets): check that this is passt's .repair socket")]
    Request(i8, usize),
    /// The kernel refused the option.
    #[error("cannot set TCP_REPAIR: {0}. It needs CAP_NET_ADMIN over passt's network namespace")]
    Refused(#[source] io::Error),
}

/// Sets `TCP_REPAIR` on the sockets that one passt lends it.
#[derive(Debug)]
pub struct RepairHelper(UnixStream);

impl RepairHelper {
    /// Connects to the socket at `path`, or to the next `*.repair` that appears in that directory.
    pub fn connect(path: &Path) -> Result<Self, RepairError> {
        let kind = fs::metadata(path)?.file_type();
        if kind.is_socket() {
            Ok(Self(UnixStream::connect(path)?))
        } else if kind.is_dir() {
            Ok(Self(connect_when_listening(&next_socket_in(path)?)?))
        } else {
            Err(RepairError::NotSocket)
        }
    }

    /// Answers requests until passt closes the connection. Opens nothing, so it can be confined.
    pub fn serve(mut self) -> Result<(), RepairError> {
        let is_gone = |kind| matches!(kind, ErrorKind::ConnectionReset | ErrorKind::BrokenPipe);
        match self.answer_requests() {
            Err(RepairError::Io(error)) if is_gone(error.kind()) => Ok(()),
            other => other,
        }
    }

    fn answer_requests(&mut self) -> Result<(), RepairError> {
        loop {
            let (mut command, mut sockets) = ([0], Vec::new());
            if passt_linux::recv_with_fds(&self.0, &mut command, &mut sockets)? == 0 {
                return Ok(());
            }
            // Our copies are closed before the answer, so that passt's close is the last.
            switch(command[0], sockets)?;
            self.0.write_all(&command)?;
        }
    }
}

fn switch(command: u8, sockets: Vec<OwnedFd>) -> Result<(), RepairError> {
    let mode = RepairMode::from_byte(command).filter(|_| !sockets.is_empty());
    let mode = mode.ok_or(RepairError::Request(command.cast_signed(), sockets.len()))?;
    let value = (mode as i32).cast_unsigned();
    let set = sockets
        .iter()
        .try_for_each(|socket| setsockopt(socket, sockopt::TcpRepair, &value));
    set.map_err(|errno| RepairError::Refused(errno.into()))
}

/// A socket that is there already is left alone: it may be the other side's of a migration.
fn next_socket_in(directory: &Path) -> io::Result<PathBuf> {
    let inotify = Inotify::init(InitFlags::IN_CLOEXEC)?;
    inotify.add_watch(
        directory,
        AddWatchFlags::IN_CREATE | AddWatchFlags::IN_MOVED_TO,
    )?;
    loop {
        for event in inotify.read_events()? {
            match event.name {
                Some(name) if name.as_encoded_bytes().ends_with(SUFFIX) => {
                    return Ok(directory.join(name));
                }
                _ if event.mask.contains(AddWatchFlags::IN_IGNORED) => {
                    return Err(io::Error::new(
                        ErrorKind::NotFound,
                        "the directory was removed",
                    ));
                }
                _ => {}
            }
        }
    }
}

fn connect_when_listening(path: &Path) -> io::Result<UnixStream> {
    let deadline = Instant::now() + LISTEN_WAIT;
    loop {
        match UnixStream::connect(path) {
            Err(error)
                if error.kind() == ErrorKind::ConnectionRefused && Instant::now() < deadline =>
            {
                thread::sleep(RETRY);
            }
            other => return other,
        }
    }
}
