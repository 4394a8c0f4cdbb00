//! A command in new namespaces, under a first process of ours.
//!
//! The kernel treats the first process of a PID namespace specially: a signal without a handler
//! does nothing to it, orphans become its children, and its end kills all the others. A
//! command in that place would ignore Ctrl-C, so a small init takes it and starts the command.
//! Init listens to us on a socket pair. When that closes it exits, so nothing outlives us,
//! however we end. Without a PID namespace, init adopts the orphans and kills them itself.

mod child;
mod descendants;
mod etc;
mod namespaces;
mod own_file;
mod ssh_config;

use std::ffi::OsString;
use std::os::fd::{AsRawFd, OwnedFd};
use std::process;

use nix::sys::signal::Signal;
use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockType, send, socketpair};
use nix::unistd::geteuid;

use self::namespaces::fork_into_namespaces;
use crate::error::{Context, Error, Result};
use crate::{Confinement, Keep, Pid, broker};

/// The first byte of each message to init.
mod request {
    pub(super) const RELEASE: u8 = 0;
    /// The signal's number follows.
    pub(super) const SIGNAL: u8 = 1;
    /// The file's contents follow.
    pub(super) const RESOLV_CONF: u8 = 2;
}

/// A command, and how it is to run.
#[derive(Debug)]
pub struct Launch {
    /// If this cannot be run or confined, the status is 1.
    pub program: process::Command,
    /// It is also added to the command's `/etc/hosts`.
    pub hostname: OsString,
    /// Whether the namespaces belong to a new user namespace, in which we are root.
    pub own_user: bool,
    /// What it is kept from.
    pub confinement: Option<Confinement>,
    /// Takes what goes wrong in the new process, where only the standard streams are open.
    pub report: fn(&Error),
}

/// Where a command is to stay more like a process outside.
#[derive(Clone, Copy, Debug, Default)]
pub struct LaunchOptions {
    /// It has our user and group, and no capability, instead of being root. Needs `own_user`.
    pub keep_id: bool,
    /// It stays in our PID namespace.
    pub no_pidns: bool,
}

pub(crate) fn channel() -> Result<(OwnedFd, OwnedFd)> {
    socketpair(
        AddressFamily::Unix,
        SockType::SeqPacket,
        None,
        SockFlag::SOCK_CLOEXEC,
    )
    .context("cannot make a socket pair")
}

/// The first process of new PID, network, mount, IPC and UTS namespaces.
///
/// It starts the command at [`Init::release`], and exits with the command's status, or 128
/// plus the signal that killed it. Dropping this kills every process in the namespaces.
#[derive(Debug)]
pub struct Init {
    pid: Pid,
    channel: OwnedFd,
}

impl Init {
    /// Creates the namespaces and the process. The caller must have one thread.
    ///
    /// # Safety
    ///
    /// In the new process, `program` and `report` must use no descriptor but the standard streams.
    pub unsafe fn spawn(launch: Launch, options: LaunchOptions) -> Result<Self> {
        if options.no_pidns && launch.confinement.is_some() {
            Confinement::check_without_pid_namespace(launch.own_user)?;
        }
        let needs_broker = launch
            .confinement
            .as_ref()
            .is_some_and(Confinement::uses_landlock);
        let keep = match launch.own_user {
            // A user has every capability in the user namespaces that it owns.
            true => Some(Keep::Nothing),
            false if geteuid().is_root() => None,
            false => Some(Keep::Mounts),
        };
        let broker = needs_broker.then(|| broker::start(keep)).transpose()?;
        let (channel, childs_end) = channel()?;
        let kept = Vec::from_iter(broker.iter().chain([&childs_end]).map(AsRawFd::as_raw_fd));
        // SAFETY: the child uses only those, and the caller vouches for the rest.
        match unsafe { fork_into_namespaces(launch.own_user, options, &kept) }? {
            Some(pid) => Ok(Self { pid, channel }),
            None => child::run(launch, options, childs_end, broker),
        }
    }

    /// The process, a child of ours.
    pub fn pid(&self) -> Pid {
        self.pid
    }

    /// Gives the command an `/etc/resolv.conf` of its own, or changes what that says.
    ///
    /// The first call must come before [`release`](Self::release).
    pub fn set_resolv_conf(&self, contents: &str) -> Result<()> {
        self.send(request::RESOLV_CONF, contents.as_bytes())
            .context("cannot give the command its resolv.conf")
    }

    /// Starts the command.
    pub fn release(&self) -> Result<()> {
        self.send(request::RELEASE, &[])
            .context("cannot start the command")
    }

    /// Passes a signal that we got on to the command, unless the terminal has sent it there too.
    pub fn signal(&self, signal: Signal) -> Result<()> {
        self.send(request::SIGNAL, &[signal as u8])
            .context("cannot pass a signal on")
    }

    fn send(&self, request: u8, body: &[u8]) -> nix::Result<()> {
        let flags = MsgFlags::MSG_NOSIGNAL | MsgFlags::MSG_DONTWAIT;
        send(
            self.channel.as_raw_fd(),
            &[&[request], body].concat(),
            flags,
        )
        .map(drop)
    }
}
