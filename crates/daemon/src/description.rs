//! All that a run is told. `None` and `false` are what the programs do without the option.

use std::ffi::OsString;
use std::fmt;
use std::ops::RangeInclusive;
use std::os::fd::RawFd;
use std::path::PathBuf;

use passt_control::FlowLog;
use passt_engine::{Config, HostOptions};
use passt_inany::{PerFamily, Port};
use passt_rules::{Direction, Protocol};
use passt_sandbox::Identity;
use passt_tap::Mac;
use tracing::Level;

use crate::budget::Budget;
use crate::error::{Result, ensure};
use crate::forwards::Forwards;

/// Which of the two programs runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    /// The guest is a virtual machine, behind a Unix socket.
    #[default]
    Passt,
    /// The guest is a network namespace, behind a tap device.
    Pasta,
}

impl Mode {
    /// The program's name.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Passt => "passt",
            Self::Pasta => "pasta",
        }
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// What to run. Start from [`Description::new`].
#[derive(Clone, Debug, Default)]
pub(crate) struct Description {
    /// The kind of guest.
    pub(crate) mode: Mode,
    /// Our own process.
    pub(crate) process: Process,
    /// What is recorded, and where.
    pub(crate) log: Logging,
    /// The engine's settings, as far as they do not come from the host.
    pub(crate) config: Config,
    /// How the rest is taken from the host.
    pub(crate) host: HostOptions,
    /// The ports to forward.
    pub(crate) ports: Vec<PortSpec>,
    /// The Unix sockets that lead to ports of the guest.
    pub(crate) unix_ports: Vec<UnixPort>,
    /// The file that gets the rules which would have allowed the run.
    pub(crate) learn: Option<PathBuf>,
    /// A denial makes the exit status non-zero.
    pub(crate) fail_on_deny: bool,
    /// Leave no checksum or segmentation to the other end of a tap or of vhost-user.
    pub(crate) no_offloads: bool,
    /// The queues of a tap or of vhost-user, each with a thread. Zero counts as one.
    pub(crate) threads: usize,
    /// The link to a virtual machine.
    pub(crate) vm: Vm,
    /// pasta's namespaces.
    pub(crate) container: Container,
    /// The files of rules and the lists that were read, as the options spell them.
    pub(crate) rule_files: Vec<PathBuf>,
    /// Such files that hold a proxy's credentials are here instead.
    pub(crate) secret_rule_files: Vec<PathBuf>,
    /// The file that the proxy's credentials were read from.
    pub(crate) credentials_file: Option<PathBuf>,
    /// A proxy's credentials are in its URL, on our command line.
    pub(crate) has_credentials_in_args: bool,
    /// There is a rule, a proxy or `--isolate`, even if that is only an empty list.
    pub(crate) has_fence_options: bool,
    /// How our memory is divided.
    pub(crate) budget: Budget,
    /// Warnings about the description itself, to be logged once the log is open.
    pub(crate) warnings: Vec<String>,
}

impl Description {
    /// A run that copies the host's network and forwards no port.
    pub(crate) fn new(mode: Mode) -> Self {
        Self {
            mode,
            ..Self::default()
        }
    }

    /// Finds the mistakes that show before anything is made.
    pub(crate) fn check(&self) -> Result {
        let has_queues = self.has_tap() || self.vm.vhost_user;
        let message = "--threads needs a link with several queues: pasta's tap, or --vhost-user";
        ensure(self.threads <= 1 || has_queues, message)?;
        if let Some(path) = self
            .config
            .policy
            .allowed_sockets()
            .next()
            .filter(|_| !self.spawns())
        {
            let remedy = "only a command that pasta spawns is kept from Unix sockets; leave it out";
            return Err(format!("the rule for unix:{}: {remedy}", path.display()).into());
        }
        let has_family = PerFamily::from_fn(|family| self.host.families[family].is_some());
        Forwards::new(self, has_family).map(drop)
    }

    /// Whether pasta makes namespaces for a command, rather than joining some.
    pub(crate) fn spawns(&self) -> bool {
        self.mode == Mode::Pasta && !self.container.exists()
    }

    /// Whether the link is a tap that we make.
    pub(crate) fn has_tap(&self) -> bool {
        self.mode == Mode::Pasta && self.vm.fd.is_none() && !self.container.splice_only
    }

    /// Whether the guest is pasta's namespace itself, rather than a VM.
    pub(crate) fn serves_namespace(&self) -> bool {
        self.mode == Mode::Pasta && self.container.vm_tap.is_none()
    }

    /// Whether a spawned command is kept from outside sockets and from our files.
    pub(crate) fn confines_command(&self) -> bool {
        self.is_fenced() || self.container.vm_tap.is_some()
    }

    /// Whether denials are listed at the end. Rules may also come later, by pesto.
    pub(crate) fn reports_denials(&self) -> bool {
        let may_deny = self.is_fenced() || self.process.control_socket.is_some();
        self.fail_on_deny || (self.spawns() && may_deny && self.learn.is_none())
    }

    /// Whether the guest is kept from going wherever it likes.
    pub(crate) fn is_fenced(&self) -> bool {
        self.has_fence_options
    }

    /// Whether a command asks the DNS forwarding address rather than the host's resolvers.
    /// One that configures its own network, or has none, keeps the host's file if it can.
    pub(crate) fn gives_own_resolv_conf(&self) -> bool {
        self.spawns() && self.container.configure
    }
}

/// Our own process.
#[derive(Clone, Debug, Default)]
pub(crate) struct Process {
    /// Stay with the caller when ready, as pasta always does with a command.
    pub(crate) foreground: bool,
    /// The user to become. Root becomes `nobody` otherwise.
    pub(crate) run_as: Option<Identity>,
    /// Use `chroot` where `pivot_root` is impossible.
    pub(crate) chroot_fallback: bool,
    /// Refuse to start where namespaces are forbidden, rather than use Landlock.
    pub(crate) needs_namespaces: bool,
    /// A descriptor that gets a line, and is closed, when ready.
    pub(crate) ready_fd: Option<RawFd>,
    /// Where the PID is written when ready.
    pub(crate) pid_file: Option<PathBuf>,
    /// Where pesto connects.
    pub(crate) control_socket: Option<PathBuf>,
}

/// What is recorded, and where.
#[derive(Clone, Debug, Default)]
pub(crate) struct Logging {
    /// The least important level that is logged, if not `INFO`.
    pub(crate) level: Option<Level>,
    /// A file to log to, instead of syslog.
    pub(crate) file: Option<PathBuf>,
    /// The most bytes in that file, if not 1 MiB.
    pub(crate) file_limit: Option<u64>,
    /// The time between two prints of the counters, or 0 for none.
    pub(crate) stats_seconds: u32,
    /// A pcap file for the guest's link.
    pub(crate) capture: Option<PathBuf>,
    /// A file or pipe for a line of JSON about each flow, denial and lookup.
    pub(crate) flows: Option<PathBuf>,
    /// The most bytes in that file, if not 64 MiB.
    pub(crate) flows_limit: Option<u64>,
}

impl Logging {
    /// What [`Logging::flows_limit`] may be.
    pub(crate) const FLOWS_LIMITS: RangeInclusive<u64> = FlowLog::MIN_FILE_LIMIT..=i64::MAX as u64;
}

/// Ports to forward, as `-t`, `-u`, `-T` and `-U` spell them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct PortSpec {
    /// Inbound for the host's ports, outbound for those of the guest's loopback.
    pub(crate) direction: Direction,
    /// TCP or UDP.
    pub(crate) protocol: Protocol,
    /// The specification, such as `8080:80` or `auto`.
    pub(crate) text: String,
    /// The user did not ask for it.
    pub(crate) is_default: bool,
}

impl PortSpec {
    /// The text is read at start-up, as its meaning depends on the host.
    pub(crate) fn new(direction: Direction, protocol: Protocol, text: impl Into<String>) -> Self {
        Self {
            direction,
            protocol,
            text: text.into(),
            is_default: false,
        }
    }
}

/// A Unix socket of the host that leads to a TCP port of the guest.
#[derive(Clone, Debug)]
pub(crate) struct UnixPort {
    pub(crate) path: PathBuf,
    pub(crate) port: Port,
}

/// The link to a virtual machine.
#[derive(Clone, Debug, Default)]
pub(crate) struct Vm {
    /// Where the VMM connects, if not at the first free `/tmp/passt_N.socket`.
    pub(crate) socket: Option<PathBuf>,
    /// A stream socket to use instead, or instead of pasta's tap. A connected one implies `one_off`.
    pub(crate) fd: Option<RawFd>,
    /// Quit when the VMM disconnects.
    pub(crate) one_off: bool,
    /// Speak vhost-user rather than the stream protocol.
    pub(crate) vhost_user: bool,
    /// Where passt-repair connects, if not next to the VMM's socket.
    pub(crate) repair_socket: Option<PathBuf>,
    /// Have no socket for passt-repair.
    pub(crate) no_repair: bool,
    /// Quit once the VM has migrated away.
    pub(crate) migrate_exit: bool,
    /// Close migrated connections rather than keep them silent.
    pub(crate) migrate_no_linger: bool,
}

/// pasta's namespaces. Without `pid` and `netns`, they are made for a command.
#[derive(Clone, Debug, Default)]
pub(crate) struct Container {
    /// The process whose network namespace is joined.
    pub(crate) pid: Option<i32>,
    /// The program and its arguments; the user's login shell if empty.
    pub(crate) command: Vec<OsString>,
    /// The network namespace to join.
    pub(crate) netns: Option<PathBuf>,
    /// The user namespace to join.
    pub(crate) userns: Option<PathBuf>,
    /// Neither join nor create a user namespace.
    pub(crate) netns_only: bool,
    /// Stay when the namespace's file or process is gone.
    pub(crate) no_netns_quit: bool,
    /// Bring the tap up, with addresses and routes.
    pub(crate) configure: bool,
    /// Give it one address, not all of the template interface's.
    pub(crate) no_copy_addresses: bool,
    /// Give it one default route, not all of the template interface's routes.
    pub(crate) no_copy_routes: bool,
    /// The tap's name, if not the template interface's.
    pub(crate) tap_name: Option<String>,
    /// The tap's MAC address, if not a random one.
    pub(crate) tap_mac: Option<Mac>,
    /// Make no tap: only forward loopback traffic.
    pub(crate) splice_only: bool,
    /// Run the command as our user, not as root of its namespaces.
    pub(crate) keep_id: bool,
    /// Leave the command in our PID namespace.
    pub(crate) no_pidns: bool,
    /// The tap that the command, a VMM, opens. What is behind that is the guest.
    pub(crate) vm_tap: Option<String>,
}

impl Container {
    /// Whether it names a network namespace that exists already.
    pub(crate) fn exists(&self) -> bool {
        self.pid.is_some() || self.netns.is_some()
    }
}
