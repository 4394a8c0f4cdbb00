//! From the options to the daemon's description.

use std::ffi::OsString;

use passt_autoconf::DEFAULT_MAC;
use passt_engine::{Config, HostOptions};
use passt_host::Overrides;
use passt_inany::Family;
use passt_rules::{Aliases, Direction, Protocol};

use crate::budget::Budget;
use crate::cli::fence;
use crate::cli::options::Options;
use crate::error::Result;
use crate::{Description, Mode, PortSpec, supervisor};

/// `args` are those that `options` were read from.
pub(crate) fn describe(options: Options, args: &[OsString]) -> Result<Description> {
    let mut description = Description::new(options.mode);
    description.config = engine(&options);
    description.host = host(&options);
    description.ports = ports(&options);
    description.warnings = options.warnings();
    let cap = passt_host::memory_limit().and_then(|bytes| bytes.try_into().ok());
    let limit = Budget::for_first_rules(cap, options.traffic.threads)?;
    fence::load_rules(&options, args, limit, &mut description)?;
    description
        .credentials_file
        .clone_from(&options.proxy.auth_file);
    description.config.proxy = fence::proxy(&options)?;
    // The guest needs an address to send its lookups to, even if the host has no resolver.
    let proxy = description.config.proxy.as_ref();
    description.host.ensure_dns_forward = proxy.is_some_and(|proxy| proxy.scheme.resolves_names());
    description.has_credentials_in_args |= description.credentials_file.is_none()
        && proxy.is_some_and(|proxy| proxy.credentials.is_some());
    description.no_offloads = options.traffic.no_offloads;
    description.threads = options.traffic.threads;
    description.unix_ports = options.traffic.unix_ports;
    description.process = options.process;
    description.log = options.log;
    description.vm = options.vm;
    if options.mode == Mode::Passt && description.vm.socket.is_none() && description.vm.fd.is_none()
    {
        description.vm.fd = supervisor::activated_socket()?;
    }
    description.container = options.container;
    description.budget = Budget::new(cap, &description)?;
    description.check()?;
    Ok(description)
}

fn engine(options: &Options) -> Config {
    let traffic = &options.traffic;
    let mut config = Config::default();
    for family in Family::ALL {
        config.translation.aliases[family] = aliases(options, family);
        config.outbound[family].address = options.families[family].source;
        config.outbound[family].interface = options.families[family].outbound_interface.clone();
    }
    config.guest = guest(options);
    config.tcp = !traffic.no_tcp;
    config.udp = !traffic.no_udp;
    config.icmp = !traffic.no_icmp;
    config.freebind = traffic.freebind;
    config.splice = options.serves_namespace() && !traffic.no_splice;
    config.host_lo_to_ns_lo = traffic.host_lo_to_ns_lo;
    config.audit = traffic.audit || traffic.learn.is_some();
    config.allow_from.clone_from(&traffic.allow_from);
    config.ask_timeout = traffic.ask_timeout.unwrap_or(config.ask_timeout);
    config.max_rate = traffic.max_rate;
    config.max_flows = traffic.max_flows.unwrap_or(config.max_flows);
    config
}

fn guest(options: &Options) -> passt_autoconf::Config {
    let chosen = &options.guest;
    let mut guest = passt_autoconf::Config::default();
    guest.mac = chosen.our_mac.unwrap_or(DEFAULT_MAC);
    guest.mtu = options.mtu();
    guest.hostname.clone_from(&chosen.hostname);
    guest.fqdn.clone_from(&chosen.fqdn);
    guest.boot.clone_from(&chosen.boot);
    guest.dhcp = !chosen.no_dhcp;
    guest.dhcpv6 = !chosen.no_dhcpv6;
    guest.ndp = !chosen.no_ndp;
    guest.ra = !chosen.no_ra;
    guest.unsolicited_ra = !chosen.no_ra && !options.serves_namespace();
    guest
}

fn aliases(options: &Options, family: Family) -> Aliases {
    let chosen = &options.families[family];
    let mut aliases = Aliases::default();
    aliases.host_loopback = chosen.host_loopback;
    aliases.host_address = chosen.host_address;
    aliases.dns_forward = chosen.dns_forward;
    aliases.dns_host = chosen.dns_host;
    aliases
}

fn host(options: &Options) -> HostOptions {
    let mut host = HostOptions::default();
    for family in Family::ALL {
        host.families[family] = options.is_on(family).then(|| overrides(options, family));
    }
    host.map_gateway = !options.traffic.no_map_gateway;
    host.dns_servers.clone_from(&options.dns.servers);
    host.dns_search.clone_from(&options.dns.search);
    host.advertise_servers = options.dns.advertise_servers;
    host.advertise_search = options.dns.advertise_search;
    host
}

fn overrides(options: &Options, family: Family) -> Overrides {
    let chosen = &options.families[family];
    let mut overrides = Overrides::default();
    overrides.interface = (options.guest.template.clone()).or(chosen.outbound_interface.clone());
    overrides.address = chosen.address;
    overrides.gateway = chosen.gateway;
    overrides
}

/// The values of `-t`, `-u`, `-T` and `-U`. For pasta, one that was not given is `auto`,
/// unless that would lead round what the user has closed.
fn ports(options: &Options) -> Vec<PortSpec> {
    let traffic = &options.traffic;
    let mut ports = traffic.ports.clone();
    for (protocol, is_off) in [
        (Protocol::Tcp, traffic.no_tcp),
        (Protocol::Udp, traffic.no_udp),
    ] {
        for direction in [Direction::Inbound, Direction::Outbound] {
            let is_given = (traffic.ports.iter())
                .any(|spec| spec.direction == direction && spec.protocol == protocol);
            let is_closed =
                options.is_fenced() || (direction == Direction::Outbound && traffic.no_map_gateway);
            if options.serves_namespace() && !(is_given || is_off || is_closed) {
                ports.push(PortSpec {
                    is_default: true,
                    ..PortSpec::new(direction, protocol, "auto")
                });
            }
        }
    }
    ports
}
