//! The command line: its definition, and what it asks for.

mod check;
mod parse;
mod table;
#[cfg(test)]
pub(crate) mod tests;
mod values;

use std::ffi::OsString;
use std::fmt;
use std::os::fd::RawFd;
use std::path::{Path, PathBuf};

use passt_inany::{Addr, Family, PerFamily, Prefix};
use passt_rules::{Direction, Policy, Protocol};
use passt_sandbox::Identity;
use passt_tap::Mac;
use tracing::Level;

pub use parse::command;
pub(crate) use parse::{Request, parse};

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
    /// The mode that the program's name gives, so that one can be a link to the other.
    pub(crate) fn named(args: &[OsString]) -> Option<Self> {
        let name = Path::new(args.first()?).file_name()?.to_string_lossy();
        let modes = [Self::Pasta, Self::Passt];
        modes.into_iter().find(|mode| name.contains(mode.name()))
    }

    fn name(self) -> &'static str {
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

/// The options, after each has acted in turn. `None` means not given.
#[derive(Clone, Debug, Default)]
pub(crate) struct Options {
    pub(crate) mode: Mode,
    pub(crate) process: Process,
    pub(crate) log: Logging,
    pub(crate) guest: Guest,
    pub(crate) dns: Dns,
    pub(crate) traffic: Traffic,
    pub(crate) families: PerFamily<FamilyOptions>,
    pub(crate) vm: Vm,
    pub(crate) container: Container,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Process {
    pub(crate) foreground: bool,
    pub(crate) run_as: Option<Identity>,
    pub(crate) chroot_fallback: bool,
    pub(crate) pid_file: Option<PathBuf>,
    pub(crate) control_socket: Option<PathBuf>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Logging {
    pub(crate) level: Option<Level>,
    pub(crate) file: Option<PathBuf>,
    pub(crate) file_limit: Option<u64>,
    pub(crate) stats_seconds: u32,
    pub(crate) capture: Option<PathBuf>,
}

/// What the guest is told.
#[derive(Clone, Debug, Default)]
pub(crate) struct Guest {
    pub(crate) mtu: Option<u16>,
    pub(crate) netmask: Option<u8>,
    pub(crate) our_mac: Option<Mac>,
    pub(crate) template: Option<String>,
    pub(crate) hostname: Option<String>,
    pub(crate) fqdn: Option<String>,
    pub(crate) no_dhcp: bool,
    pub(crate) no_dhcpv6: bool,
    pub(crate) no_ndp: bool,
    pub(crate) no_ra: bool,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Dns {
    pub(crate) servers: Option<Vec<Addr>>,
    pub(crate) search: Option<Vec<String>>,
    pub(crate) advertise_servers: bool,
    pub(crate) advertise_search: bool,
}

/// What may pass, in either direction.
#[derive(Clone, Debug, Default)]
pub(crate) struct Traffic {
    pub(crate) only_family: Option<Family>,
    pub(crate) no_tcp: bool,
    pub(crate) no_udp: bool,
    pub(crate) no_icmp: bool,
    pub(crate) no_map_gateway: bool,
    pub(crate) ports: Vec<PortSpec>,
    pub(crate) freebind: bool,
    pub(crate) policy: Policy,
    pub(crate) isolate: bool,
}

/// The value of `-t`, `-u`, `-T` or `-U`, whose meaning depends on the other options.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct PortSpec {
    pub(crate) direction: Direction,
    pub(crate) protocol: Protocol,
    pub(crate) text: String,
}

/// Options that are given once for each IP version.
#[derive(Clone, Debug, Default)]
pub(crate) struct FamilyOptions {
    pub(crate) address: Option<Prefix>,
    /// The user wrote the address with its length.
    pub(crate) has_length: bool,
    pub(crate) gateway: Option<Addr>,
    pub(crate) source: Option<Addr>,
    pub(crate) outbound_interface: Option<String>,
    pub(crate) dns_forward: Option<Addr>,
    pub(crate) dns_host: Option<Addr>,
    pub(crate) host_loopback: Option<Addr>,
    pub(crate) host_address: Option<Addr>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Vm {
    pub(crate) socket: Option<PathBuf>,
    pub(crate) fd: Option<RawFd>,
    pub(crate) one_off: bool,
    pub(crate) vhost_user: bool,
    pub(crate) print_capabilities: bool,
    pub(crate) repair_socket: Option<PathBuf>,
    pub(crate) no_repair: bool,
    pub(crate) migrate_exit: bool,
    pub(crate) migrate_no_linger: bool,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Container {
    /// The process whose namespaces are joined.
    pub(crate) pid: Option<i32>,
    pub(crate) command: Vec<OsString>,
    pub(crate) netns: Option<PathBuf>,
    pub(crate) userns: Option<PathBuf>,
    pub(crate) netns_only: bool,
    pub(crate) no_netns_quit: bool,
    pub(crate) configure: bool,
    pub(crate) no_copy_addresses: bool,
    pub(crate) no_copy_routes: bool,
    pub(crate) tap_name: Option<String>,
    pub(crate) tap_mac: Option<Mac>,
    pub(crate) host_lo_to_ns_lo: bool,
    pub(crate) no_splice: bool,
    pub(crate) splice_only: bool,
}

impl Options {
    /// Whether pasta makes namespaces for a command, rather than joining some.
    pub(crate) fn spawns(&self) -> bool {
        self.mode == Mode::Pasta && self.container.pid.is_none() && self.container.netns.is_none()
    }

    /// Whether `-4` or `-6` leaves `family` on.
    pub(crate) fn wants(&self, family: Family) -> bool {
        self.traffic.only_family != Some(family.other())
    }

    /// The MTU to advertise, if any.
    pub(crate) fn mtu(&self) -> Option<u16> {
        Some(self.guest.mtu.unwrap_or(values::DEFAULT_MTU)).filter(|mtu| *mtu != 0)
    }
}
