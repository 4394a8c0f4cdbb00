//! What a supervisor passes us, and what it is told: `--ready-fd`, and systemd's protocols.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::RawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::{env, process};

use passt_sandbox::Pid;
use tracing::{debug, warn};

use crate::Description;
use crate::error::{Result, ensure};

/// Where systemd puts the first socket that it passes.
const FIRST_ACTIVATED: RawFd = 3;

/// The socket that we were activated by, as in `sd_listen_fds(3)`.
pub(crate) fn activated_socket() -> Result<Option<RawFd>> {
    let count = env::var("LISTEN_FDS").unwrap_or_default();
    if names_us("LISTEN_PID") != Some(true) || matches!(&*count, "" | "0") {
        return Ok(None);
    }
    ensure(
        count == "1",
        format_args!(
            "LISTEN_FDS is {count:?}, but we serve one socket: give the unit one ListenStream=, or choose with --fd"
        ),
    )?;
    Ok(Some(FIRST_ACTIVATED))
}

/// Whether the variable holds our PID, if it is set.
fn names_us(variable: &str) -> Option<bool> {
    Some(env::var_os(variable)? == *process::id().to_string())
}

/// Whoever waits for us to be ready, besides the caller.
pub(crate) struct Supervisor {
    ready_fd: Option<File>,
    /// Connected to `NOTIFY_SOCKET`, as in `sd_notify(3)`.
    manager: Option<UnixDatagram>,
}

impl Supervisor {
    /// Call this in the process that the caller started, while it has a file system.
    pub(crate) fn connect(description: &Description, ready_fd: Option<File>) -> Self {
        // Podman and RootlessKit pass their own unit's variables on, and are not ready when we are.
        let is_ours = names_us("SYSTEMD_EXEC_PID").unwrap_or(!description.container.exists());
        let address = env::var_os("NOTIFY_SOCKET").filter(|address| is_ours && !address.is_empty());
        let manager = address.and_then(|address| {
            let report = |error: &_| warn!("cannot notify NOTIFY_SOCKET {address:?}: {error}");
            connect(&address).inspect_err(report).ok()
        });
        Self { ready_fd, manager }
    }

    /// Clients can connect. `daemon` is the process that serves them, unless that is this one.
    pub(crate) fn ready(&mut self, daemon: Option<Pid>) {
        if let Some(Err(error)) =
            (self.ready_fd.take()).map(|mut file| file.write_all(b"READY=1\n"))
        {
            warn!("cannot write to --ready-fd: {error}");
        }
        let main_pid = daemon.map_or(String::new(), |pid| format!("MAINPID={pid}\n"));
        self.notify(&format!("{main_pid}READY=1\n"));
    }

    /// For a daemon, whose launcher reports that it is ready.
    pub(crate) fn close_ready_fd(&mut self) {
        self.ready_fd = None;
    }

    pub(crate) fn stopping(&self) {
        self.notify("STOPPING=1\n");
    }

    fn notify(&self, message: &str) {
        if let Some(Err(error)) =
            (self.manager.as_ref()).map(|socket| socket.send(message.as_bytes()))
        {
            debug!("cannot notify the service manager: {error}");
        }
    }
}

fn connect(address: &OsStr) -> io::Result<UnixDatagram> {
    let socket = UnixDatagram::unbound()?;
    socket.connect_addr(&match address.as_bytes() {
        [b'@', name @ ..] => SocketAddr::from_abstract_name(name)?,
        _ => SocketAddr::from_pathname(address)?,
    })?;
    // A manager that is busy must not hold traffic up for long.
    socket.set_write_timeout(Some(std::time::Duration::from_secs(2)))?;
    Ok(socket)
}
