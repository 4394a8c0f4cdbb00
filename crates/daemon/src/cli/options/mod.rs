//! The command line: its definition, and what it asks for.

mod check;
mod parse;
mod table;
#[cfg(test)]
mod tests;
mod values;
mod warnings;

use std::ffi::OsString;
use std::num::NonZeroU64;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::{Container, Logging, Mode, PortSpec, Process, UnixPort, Vm};
use passt_inany::{Addr, Family, PerFamily, Prefix};
use passt_rules::Pattern;
use passt_tap::Mac;

use crate::cli::fence::ProxyOptions;
use passt_control::RuleSource;

pub use parse::command;
pub(crate) use parse::{Request, parse};

/// The mode that the program's name gives, so that one can be a link to the other.
pub(crate) fn mode_named(args: &[OsString]) -> Option<Mode> {
    let name = Path::new(args.first()?).file_name()?.to_string_lossy();
    let modes = [Mode::Pasta, Mode::Passt];
    modes.into_iter().find(|mode| name.contains(mode.name()))
}

/// The options, after each has acted in turn. `None` means not given.
#[derive(Clone, Debug, Default)]
pub(crate) struct Options {
    pub(crate) mode: Mode,
    pub(crate) print_capabilities: bool,
    pub(crate) process: Process,
    pub(crate) log: Logging,
    pub(crate) guest: Guest,
    pub(crate) dns: Dns,
    pub(crate) traffic: Traffic,
    pub(crate) proxy: ProxyOptions,
    pub(crate) families: PerFamily<FamilyOptions>,
    pub(crate) vm: Vm,
    pub(crate) container: Container,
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
    pub(crate) boot: Vec<passt_autoconf::Boot>,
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
    pub(crate) host_lo_to_ns_lo: bool,
    pub(crate) no_splice: bool,
    pub(crate) no_offloads: bool,
    pub(crate) threads: usize,
    pub(crate) rules: Vec<RuleSource>,
    pub(crate) isolate: bool,
    pub(crate) unix_ports: Vec<UnixPort>,
    pub(crate) allow_from: Vec<Pattern>,
    pub(crate) audit: bool,
    pub(crate) learn: Option<PathBuf>,
    pub(crate) fail_on_deny: bool,
    pub(crate) ask_timeout: Option<Duration>,
    pub(crate) max_rate: Option<NonZeroU64>,
    pub(crate) max_flows: Option<usize>,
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

impl Options {
    /// Whether pasta makes namespaces for a command, rather than joining some.
    pub(crate) fn spawns(&self) -> bool {
        self.mode == Mode::Pasta && !self.container.exists()
    }

    /// Whether the guest is pasta's namespace itself, rather than a VM.
    pub(crate) fn serves_namespace(&self) -> bool {
        self.mode == Mode::Pasta && self.container.vm_tap.is_none()
    }

    /// Whether there is a rule, a proxy, `--isolate` or `--learn`.
    pub(crate) fn is_fenced(&self) -> bool {
        !self.traffic.rules.is_empty()
            || self.traffic.isolate
            || self.traffic.learn.is_some()
            || self.proxy.url.is_some()
    }

    /// Whether `-4` or `-6` leaves `family` on.
    pub(crate) fn wants(&self, family: Family) -> bool {
        self.traffic.only_family != Some(family.other())
    }

    /// Whether the guest gets `family`. With a small MTU the kernel refuses a tap's IPv6 addresses.
    pub(crate) fn is_on(&self, family: Family) -> bool {
        let is_refused = self.container.configure && self.mtu_below_ipv6().is_some();
        self.wants(family) && !(family == Family::V6 && is_refused)
    }

    fn mtu_below_ipv6(&self) -> Option<u16> {
        self.mtu().filter(|mtu| *mtu < Family::V6.min_mtu())
    }

    /// The MTU to advertise, if any.
    pub(crate) fn mtu(&self) -> Option<u16> {
        Some(self.guest.mtu.unwrap_or(values::DEFAULT_MTU)).filter(|mtu| *mtu != 0)
    }
}
