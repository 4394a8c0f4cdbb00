//! Completing a configuration with what the host has.

use passt_autoconf::LOCAL_GATEWAY;
use passt_host::{Plan, ResolvConf};
use passt_inany::{Addr, Family};
use passt_rules::Aliases;

use super::{HostOptions, dns};
use crate::api::Config;

/// However few ports the host has, some flows must work.
const MIN_DATAGRAM_SOCKETS: usize = 16;

/// Has what the caller has set in `config` count like a choice in `options`, unless that has its own.
pub(super) fn keep_choices(config: &Config, options: &mut HostOptions) {
    let guest = &config.guest;
    for family in Family::ALL {
        if let (Some(network), Some(overrides)) =
            (guest.families[family], &mut options.families[family])
        {
            overrides.address = overrides.address.or(Some(network.address));
            overrides.gateway = overrides.gateway.or(network.gateway);
        }
    }
    if !guest.dns.is_empty() {
        options.dns_servers.get_or_insert_with(|| guest.dns.clone());
    }
    if !guest.search.is_empty() {
        options
            .dns_search
            .get_or_insert_with(|| guest.search.clone());
    }
}

pub(super) fn complete(config: &mut Config, options: &HostOptions, plan: &Plan, conf: &ResolvConf) {
    config.guest.families = plan.networks;
    let default = Config::default();
    if config.guest.link_local == default.guest.link_local {
        config.guest.link_local = plan.link_local;
    }
    let link_local = config.guest.link_local;
    let chosen = config.translation.aliases;
    for family in Family::ALL {
        let (aliases, other) = (
            &mut config.translation.aliases[family],
            chosen[family.other()],
        );
        // A resolver of the other IP version serves here, unless it has a forwarding address there.
        if aliases.dns_forward.is_some() && other.dns_forward.is_none() {
            aliases.dns_host = aliases.dns_host.or(other.dns_host);
        }
        complete_aliases(aliases, options, plan, link_local, family);
    }
    dns::add_implicit_forwarding(options, conf, &mut config.translation);
    config.guest.dns = dns::servers(options, conf, &config.translation);
    config.guest.search = dns::search(options, conf);

    let timeouts = passt_host::udp_timeouts();
    if config.udp_timeout == default.udp_timeout {
        config.udp_timeout = timeouts.once;
    }
    if config.udp_stream_timeout == default.udp_stream_timeout {
        config.udp_stream_timeout = timeouts.stream;
    }
    let ephemeral = passt_host::ephemeral_ports();
    let count = usize::from(ephemeral.end().0.saturating_sub(ephemeral.start().0)) + 1;
    let share = (count / 4).max(MIN_DATAGRAM_SOCKETS);
    config.max_datagram_sockets = config.max_datagram_sockets.min(share);
}

fn complete_aliases(
    aliases: &mut Aliases,
    options: &HostOptions,
    plan: &Plan,
    link_local: Addr,
    family: Family,
) {
    let (Some(network), Some(overrides)) = (plan.networks[family], &options.families[family])
    else {
        *aliases = Aliases::default();
        return;
    };
    aliases.guest.get_or_insert(network.address.addr());
    aliases.guest_is_fixed = overrides.address.is_some();
    // Until the neighbour table says otherwise.
    aliases.guest_is_vacant = true;
    aliases.ours.get_or_insert(match family {
        Family::V4 => network.gateway.unwrap_or(LOCAL_GATEWAY.v4),
        Family::V6 => link_local,
    });
    let mapped_gateway = network.gateway.filter(|_| options.map_gateway);
    aliases.host_loopback = aliases.host_loopback.or(mapped_gateway);
}
