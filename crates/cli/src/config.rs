//! From options and the host's state to the engine's configuration.

use passt_autoconf::{DEFAULT_MAC, LOCAL_GATEWAY};
use passt_engine::Config;
use passt_host::{Follower, Monitor, Plan, ResolvConf, Updates, Wishes};
use passt_inany::{Family, PerFamily};
use passt_rules::Aliases;
use tracing::warn;

use crate::dns;
use crate::error::{Context, Result};
use crate::forwards::Forwards;
use crate::options::{Mode, Options};

const MIN_IPV6_MTU: u16 = Family::V6.min_mtu();

/// What follows from the options and the host, before anything is changed.
pub(crate) struct Settings {
    pub(crate) monitor: Monitor,
    pub(crate) plan: Plan,
    pub(crate) config: Config,
    pub(crate) forwards: Forwards,
    pub(crate) memory_limit: Option<usize>,
    pub(crate) follower: Option<(Follower, Updates)>,
}

impl Settings {
    pub(crate) fn gather(options: &Options) -> Result<Self> {
        let (mut monitor, plan) = Monitor::open(wishes(options))?;
        let (resolv_conf, follower, updates) = passt_host::follow_resolv_conf(ResolvConf::PATH)
            .context("cannot follow resolv.conf")?;
        monitor.set_resolvers(&resolv_conf);
        let mut config = engine(options, &plan, &resolv_conf)?;
        let memory_limit = passt_host::memory_limit().and_then(|bytes| bytes.try_into().ok());
        if let Some(bytes) = memory_limit {
            config.fit_into(bytes);
        }
        let is_followed = dns::depends_on_resolv_conf(options, &config.translation);
        let follower = is_followed.then_some((follower, updates));
        let has_family = PerFamily::from_fn(|family| plan.networks[family].is_some());
        let loopback_dns = dns::shared_loopback_resolvers(options, &resolv_conf)
            .next()
            .is_some();
        let forwards = Forwards::new(options, has_family, loopback_dns)?;
        Ok(Self {
            monitor,
            plan,
            config,
            forwards,
            memory_limit,
            follower,
        })
    }
}

/// What the user chose for the guest's network, for each IP version that is on.
fn wishes(options: &Options) -> PerFamily<Option<Wishes>> {
    let mut is_on = PerFamily::from_fn(|family| options.wants(family));
    if let Some(mtu) = options.mtu().filter(|mtu| *mtu < MIN_IPV6_MTU && is_on.v6) {
        warn!("--mtu {mtu} is too small for IPv6, which needs {MIN_IPV6_MTU}");
        // The kernel would refuse the tap's IPv6 addresses.
        is_on.v6 = !options.container.configure;
    }
    if options.guest.netmask.is_some() && options.families.v4.address.is_none() {
        warn!("--netmask has no effect without an IPv4 --address");
    }
    PerFamily::from_fn(|family| {
        let chosen = &options.families[family];
        let mut wishes = Wishes::default();
        wishes.interface = (options.guest.template.clone()).or(chosen.outbound_interface.clone());
        wishes.address = chosen.address;
        wishes.gateway = chosen.gateway;
        is_on[family].then_some(wishes)
    })
}

fn engine(options: &Options, plan: &Plan, resolv_conf: &ResolvConf) -> Result<Config> {
    let Options {
        traffic, container, ..
    } = options;
    let mut config = Config::default();
    for family in Family::ALL {
        config.translation.aliases[family] = aliases(options, plan, family);
        config.outbound[family].address = options.families[family].source;
        config.outbound[family].interface = options.families[family].outbound_interface.clone();
    }
    dns::add_implicit_forwarding(options, resolv_conf, &mut config.translation);

    config.guest = guest(options, plan);
    config.guest.dns = dns::servers(options, resolv_conf, &config.translation);
    config.guest.search = dns::search(options, resolv_conf);

    config.policy = traffic.policy.clone();
    if traffic.isolate {
        dns::allow_resolvers(options, resolv_conf, &mut config.policy)?;
        config.policy.isolate();
    }
    let timeouts = passt_host::udp_timeouts();
    (config.udp_timeout, config.udp_stream_timeout) = (timeouts.once, timeouts.stream);
    config.tcp = !traffic.no_tcp;
    config.udp = !traffic.no_udp;
    config.icmp = !traffic.no_icmp;
    config.freebind = traffic.freebind;
    config.splice = options.mode == Mode::Pasta && !container.no_splice;
    config.host_lo_to_ns_lo = container.host_lo_to_ns_lo;

    Ok(config)
}

fn guest(options: &Options, plan: &Plan) -> passt_autoconf::Config {
    let chosen = &options.guest;
    let mut guest = passt_autoconf::Config::default();
    guest.mac = chosen.our_mac.unwrap_or(DEFAULT_MAC);
    guest.mtu = options.mtu();
    guest.families = plan.networks;
    guest.link_local = plan.link_local;
    guest.hostname.clone_from(&chosen.hostname);
    guest.fqdn.clone_from(&chosen.fqdn);
    guest.dhcp = !chosen.no_dhcp;
    guest.dhcpv6 = !chosen.no_dhcpv6;
    guest.ndp = !chosen.no_ndp;
    guest.ra = !chosen.no_ra;
    guest.unsolicited_ra = !chosen.no_ra && options.mode == Mode::Passt;
    guest
}

fn aliases(options: &Options, plan: &Plan, family: Family) -> Aliases {
    let mut aliases = Aliases::default();
    let Some(network) = plan.networks[family] else {
        return aliases;
    };
    let chosen = &options.families[family];
    let mapped_gateway = network.gateway.filter(|_| !options.traffic.no_map_gateway);
    aliases.guest = Some(network.address.addr());
    aliases.guest_is_fixed = chosen.address.is_some();
    aliases.ours = Some(match family {
        Family::V4 => network.gateway.unwrap_or(LOCAL_GATEWAY.v4),
        Family::V6 => plan.link_local,
    });
    aliases.host_loopback = chosen.host_loopback.or(mapped_gateway);
    aliases.host_address = chosen.host_address;
    aliases.dns_forward = chosen.dns_forward;
    // A resolver of the other IP version serves here, unless it has a forwarding address there.
    let other = &options.families[family.other()];
    let spare_resolver = other.dns_host.filter(|_| other.dns_forward.is_none());
    aliases.dns_host = chosen.dns_host.or(chosen.dns_forward.and(spare_resolver));
    aliases
}
