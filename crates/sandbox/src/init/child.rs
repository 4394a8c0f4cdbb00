//! The init process itself.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::{io, iter};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, SigmaskHow, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::socket::{MsgFlags, recv};
use nix::unistd::{self, ForkResult, getpgid};

use super::descendants::Descendants;
use super::etc::Etc;
use super::namespaces::{exec, forgo_capabilities, prepare};
use super::{Launch, LaunchOptions, request, ssh_config};
use crate::confine::ProtectedPaths;
use crate::error::{Context, Error, Result};
use crate::process::{exit_now, fork_alone, reap};
use crate::{Keep, Profile, drop_capabilities, overwrite_arguments, restrict};

/// The longest `resolv.conf` that we read, and some.
const MAX_MESSAGE: usize = 80 << 10;
/// As in shells, added to the number of the signal that killed a command.
const KILLED: i32 = 128;
/// Milliseconds between looks at the host's files: a write through another path raises no event.
const CHECK_INTERVAL: u16 = 1000;

/// `broker` leads to the helper that makes a confined command's mounts.
pub(super) fn run(
    launch: Launch,
    options: LaunchOptions,
    channel: OwnedFd,
    broker: Option<OwnedFd>,
) -> ! {
    let report = launch.report;
    let supervise = || -> Result<i32> {
        let resolv_conf = await_release(&channel);
        let mut supervisor = Supervisor::start(launch, options, resolv_conf.as_deref(), broker)?;
        let status = supervisor.run(&channel)?;
        drop(supervisor.descendants.take());
        supervisor.report_displaced_files(report);
        Ok(status)
    };
    exit_now(supervise().inspect_err(report).unwrap_or(1))
}

/// The next message's request and body. `None` if our parent has gone.
fn receive(channel: &OwnedFd) -> Option<(u8, Vec<u8>)> {
    let mut message = vec![0; MAX_MESSAGE];
    match recv(channel.as_raw_fd(), &mut message, MsgFlags::empty()) {
        Ok(len @ 1..) => Some((message[0], message[1..len].to_vec())),
        _ => None,
    }
}

/// Returns the contents of the command's `resolv.conf`, if it is to have its own.
fn await_release(channel: &OwnedFd) -> Option<Vec<u8>> {
    let mut resolv_conf = None;
    loop {
        match receive(channel).unwrap_or_else(|| exit_now(1)) {
            (request::RELEASE, _) => return resolv_conf,
            (request::RESOLV_CONF, contents) => resolv_conf = Some(contents),
            _ => {}
        }
    }
}

/// Blanks our copy of the parent's arguments, so that `pkill -f pasta` does not match us.
fn rename_to_init() -> Result<()> {
    prctl::set_name(c"init").context("cannot change our name")?;
    overwrite_arguments(|arguments| {
        let name = b"init".iter().chain(iter::repeat(&0));
        arguments
            .iter_mut()
            .zip(name)
            .for_each(|(old, new)| *old = *new);
    })
}

struct Supervisor {
    command: unistd::Pid,
    signals: SignalFd,
    /// The keyboard's signals that came to us, and that our parent has yet to pass on.
    sent_to_group: SigSet,
    etc: Option<Etc>,
    protected: Option<ProtectedPaths>,
    /// Where no PID namespace ends them with us.
    descendants: Option<Descendants>,
}

impl Supervisor {
    /// Starts the command, and gives up all that supervising it does not need.
    fn start(
        launch: Launch,
        options: LaunchOptions,
        resolv_conf: Option<&[u8]>,
        broker: Option<OwnedFd>,
    ) -> Result<Self> {
        let Launch {
            program,
            hostname,
            own_user,
            confinement,
            report,
        } = launch;
        prepare(&hostname, options, report);
        if own_user {
            let _ = ssh_config::copy_included_files().inspect_err(report);
        }
        let descendants = (options.no_pidns.then(Descendants::adopt).transpose())
            .context("cannot keep track of the command's processes")?;
        let protected = (confinement.as_ref())
            .map(|confinement| confinement.mount(own_user))
            .transpose()?;
        let taken = Signal::SIGCHLD | Signal::SIGINT | Signal::SIGQUIT | Signal::SIGIO;
        // Without a PID namespace, what is sent to our process group would end us.
        let callers_mask = (SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK))
            .context("cannot block signals")?;
        let flags = SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC;
        let signals = SignalFd::with_flags(&taken, flags).context("cannot receive signals")?;
        let etc = Etc::mount(resolv_conf, &hostname, report);
        let _ = rename_to_init().inspect_err(report);
        prctl::set_dumpable(false).context("cannot forbid tracing")?;
        let ForkResult::Parent { child } = fork_alone().context("cannot start the command")? else {
            let enter = || -> Result<()> {
                (callers_mask.thread_set_mask()).context("cannot unblock signals")?;
                if let Some(confinement) = &confinement {
                    confinement.enter(own_user, options.no_pidns, broker.as_ref())?;
                }
                options.keep_id.then(forgo_capabilities).unwrap_or(Ok(()))
            };
            match enter().inspect_err(report) {
                Ok(()) => exec(program, report),
                Err(_) => exit_now(1),
            }
        };
        drop(broker);
        drop_capabilities(Keep::Mounts)?;
        restrict(Profile::Init)?;
        Ok(Self {
            command: child,
            signals,
            sent_to_group: SigSet::empty(),
            etc,
            protected,
            descendants,
        })
    }

    fn report_displaced_files(&self, report: fn(&Error)) {
        for path in self.protected.iter().flat_map(ProtectedPaths::displaced) {
            let cause = "it was renamed, replaced or removed while the command ran";
            let failure = Err::<(), _>(io::Error::other(cause));
            let _ = failure
                .context(format!("cannot vouch for {path:?}"))
                .inspect_err(report);
        }
    }

    /// Returns the status to exit with.
    fn run(&mut self, channel: &OwnedFd) -> Result<i32> {
        loop {
            let has_message = self.wait(channel).context("cannot wait for the command")?;
            self.take_signals();
            if let Some(status) = self.reap() {
                return Ok(status);
            }
            if has_message {
                let Some((request, body)) = receive(channel) else {
                    return Ok(1);
                };
                self.serve(request, &body);
            }
            if let Some(etc) = &mut self.etc {
                etc.refresh();
            }
        }
    }

    /// Says whether the channel is readable.
    fn wait(&self, channel: &OwnedFd) -> nix::Result<bool> {
        let readable = [channel.as_fd(), self.signals.as_fd()];
        let mut fds = Vec::from(readable.map(|fd| PollFd::new(fd, PollFlags::POLLIN)));
        let mut timeout = PollTimeout::NONE;
        if let Some(etc) = &self.etc {
            fds.push(PollFd::new(etc.mount_table(), PollFlags::POLLPRI));
            timeout = CHECK_INTERVAL.into();
        }
        match poll(&mut fds, timeout) {
            Err(Errno::EINTR) => Ok(false),
            outcome => outcome.map(|_| fds[0].any() == Some(true)),
        }
    }

    fn take_signals(&mut self) {
        while let Ok(Some(received)) = self.signals.read_signal() {
            let signal = Signal::try_from(received.ssi_signo.cast_signed());
            if let Ok(signal @ (Signal::SIGINT | Signal::SIGQUIT)) = signal {
                self.sent_to_group.add(signal);
            }
        }
    }

    /// Collects orphans, and the command's status if it has ended.
    fn reap(&self) -> Option<i32> {
        let (_, status) = iter::from_fn(reap).find(|(pid, _)| pid.0 == self.command.as_raw())?;
        status
            .code()
            .or(status.signal().map(|signal| KILLED + signal))
    }

    fn serve(&mut self, request: u8, body: &[u8]) {
        match (request, body, &self.etc) {
            (request::SIGNAL, &[number], _) => self.pass_on(number),
            (request::RESOLV_CONF, contents, Some(etc)) => etc.set_resolv_conf(contents),
            _ => {}
        }
    }

    /// Ctrl-C goes to our parent, to us and to the command, and a program may count its presses.
    /// The kernel signals a group's youngest first, so ours has come before the parent's message.
    fn pass_on(&mut self, number: u8) {
        let Ok(signal) = Signal::try_from(i32::from(number)) else {
            return;
        };
        let is_in_our_group = getpgid(Some(self.command)) == getpgid(None);
        if !(self.sent_to_group.contains(signal) && is_in_our_group) {
            // It fails only if the command has ended, which we learn next.
            let _ = kill(self.command, signal);
        }
        self.sent_to_group.remove(signal);
    }
}
