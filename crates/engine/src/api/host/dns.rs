//! Which resolvers the guest is told about, and how it reaches them.
//!
//! Some of the host's resolvers have an address that means something else to the
//! guest: loopback, its own address, or a gateway that stands for the host. They
//! are *hidden*, and the guest is given the DNS forwarding address instead.

use std::net::{Ipv4Addr, Ipv6Addr};

use passt_fence::dns::SearchList;
use passt_host::ResolvConf;
use passt_inany::{Addr, Family};
use passt_rules::{Aliases, Translation};

use super::HostOptions;

fn nameservers(conf: &ResolvConf, family: Family) -> impl Iterator<Item = Addr> {
    let all = conf.nameservers.iter().map(|server| server.addr);
    all.filter(move |addr| addr.family() == family)
}

fn is_hidden(addr: Addr, aliases: &Aliases) -> bool {
    let taken = [aliases.guest, aliases.host_loopback, aliases.host_address];
    addr.is_loopback() || addr.is_unspecified() || taken.contains(&Some(addr))
}

/// Chooses a forwarding address where the guest needs one and the user gave none.
pub(crate) fn add_implicit_forwarding(
    options: &HostOptions,
    conf: &ResolvConf,
    translation: &mut Translation,
) {
    for family in Family::ALL {
        let aliases = &mut translation.aliases[family];
        if aliases.guest.is_none() || aliases.dns_forward.is_some() || options.dns_servers.is_some()
        {
            continue;
        }
        let visible = nameservers(conf, family).find(|addr| !is_hidden(*addr, aliases));
        let any_hidden = nameservers(conf, family).any(|addr| is_hidden(addr, aliases));
        aliases.dns_forward = match (options.forward_all_dns, any_hidden) {
            // Queries to the forwarding address pass the fence, wherever the resolvers are.
            (true, _) => visible.or(aliases.ours.filter(|_| any_hidden)),
            (false, true) => aliases.host_loopback,
            (false, false) => None,
        };
    }
    let first = Family::ALL
        .into_iter()
        .find(|family| translation.aliases[*family].guest.is_some());
    // A second address would lead past the resolver that the user has pinned.
    let is_pinned = |family| {
        let aliases: &Aliases = &translation.aliases[family];
        aliases.dns_forward.is_some() && aliases.dns_host.is_some()
    };
    let is_needed = options.ensure_dns_forward && !Family::ALL.into_iter().any(is_pinned);
    if let Some(family) = first.filter(|_| is_needed) {
        translation.aliases[family]
            .dns_forward
            .get_or_insert(spare_address(family));
    }
}

/// An address that hides no real machine. The one for IPv4 is also Podman's choice.
fn spare_address(family: Family) -> Addr {
    match family {
        Family::V4 => Ipv4Addr::new(169, 254, 1, 1).into(),
        Family::V6 => Ipv6Addr::new(0xfd70, 0x6173, 0x7461, 0, 0, 0, 0, 0x53).into(),
    }
}

/// The resolvers to advertise.
pub(crate) fn servers(
    options: &HostOptions,
    conf: &ResolvConf,
    translation: &Translation,
) -> Vec<Addr> {
    if !options.advertise_servers {
        return Vec::new();
    }
    if let Some(chosen) = &options.dns_servers {
        return chosen.clone();
    }
    let mut servers = Vec::new();
    for family in Family::ALL {
        let aliases = &translation.aliases[family];
        let is_unusable = |addr| options.forward_all_dns || is_hidden(addr, aliases);
        let shown = |addr| {
            if is_unusable(addr) {
                aliases.dns_forward
            } else {
                Some(addr)
            }
        };
        let mut shown: Vec<_> = nameservers(conf, family).filter_map(shown).collect();
        if shown.is_empty() {
            // It also leads to resolvers of the other IP version.
            shown.extend(aliases.dns_forward);
        }
        for addr in shown {
            if aliases.guest.is_some() && !servers.contains(&addr) {
                servers.push(addr);
            }
        }
    }
    servers
}

/// The search domains to advertise.
pub(crate) fn search(options: &HostOptions, conf: &ResolvConf) -> Vec<String> {
    match options.advertise_search {
        true => options.dns_search.as_ref().unwrap_or(&conf.search).clone(),
        false => Vec::new(),
    }
}

/// How the guest is thought to complete short names.
pub(crate) fn search_list(options: &HostOptions, conf: &ResolvConf) -> SearchList {
    let ndots = conf
        .options
        .iter()
        .rev()
        .find_map(|option| option.strip_prefix("ndots:")?.parse().ok());
    SearchList::new(
        options.dns_search.iter().flatten().chain(&conf.search),
        ndots.unwrap_or(1),
    )
}

/// Whether a change to `resolv.conf` would make a difference.
pub(crate) fn depends_on_resolv_conf(options: &HostOptions, translation: &Translation) -> bool {
    let forwards_to_host = |family| {
        let aliases: &Aliases = &translation.aliases[family];
        aliases.dns_forward.is_some() && aliases.dns_host.is_none()
    };
    Family::ALL.into_iter().any(forwards_to_host)
        || options.ensure_dns_forward
        || (options.advertise_servers && options.dns_servers.is_none())
        || (options.advertise_search && options.dns_search.is_none())
}

#[cfg(test)]
mod tests {
    use super::*;

    const NO_MAP: fn(&mut HostOptions, &mut Aliases) = |_, aliases| aliases.host_loopback = None;
    const FORWARD: fn(&mut HostOptions, &mut Aliases) =
        |_, aliases| aliases.dns_forward = "10.9.9.9".parse().ok();
    const FENCED: fn(&mut HostOptions, &mut Aliases) = |options, aliases| {
        options.forward_all_dns = true;
        aliases.host_loopback = None;
    };

    /// What a guest at 192.0.2.2 behind 192.0.2.1 is told, and its forwarding address.
    fn told(choose: fn(&mut HostOptions, &mut Aliases), nameservers: &[&str]) -> String {
        let mut options = HostOptions::default();
        let lines: Vec<_> = nameservers
            .iter()
            .map(|addr| format!("nameserver {addr}\n"))
            .collect();
        let conf = ResolvConf::parse(lines.concat().as_bytes());
        let mut translation = Translation::default();
        let aliases = &mut translation.aliases.v4;
        aliases.guest = "192.0.2.2".parse().ok();
        aliases.ours = "192.0.2.1".parse().ok();
        aliases.host_loopback = aliases.ours;
        choose(&mut options, aliases);
        add_implicit_forwarding(&options, &conf, &mut translation);
        let servers = servers(&options, &conf, &translation);
        format!("{servers:?} {:?}", translation.aliases.v4.dns_forward)
    }

    #[test]
    fn reachable_resolvers_are_advertised_as_they_are() {
        assert_eq!(
            told(|_, _| (), &["10.0.0.1", "10.0.0.2", "2001:db8::1"]),
            "[10.0.0.1, 10.0.0.2] None"
        );
        assert_eq!(told(NO_MAP, &["192.0.2.1"]), "[192.0.2.1] None");
        assert_eq!(
            told(
                |options, _| options.dns_servers = Some(vec![Addr::loopback(Family::V4)]),
                &["127.0.0.53"]
            ),
            "[127.0.0.1] None"
        );
        assert_eq!(
            told(
                |options, _| options.advertise_servers = false,
                &["10.0.0.1"]
            ),
            "[] None"
        );
    }

    #[test]
    fn hidden_resolvers_are_advertised_as_the_forwarding_address() {
        for hidden in ["127.0.0.53", "192.0.2.1", "192.0.2.2"] {
            assert_eq!(
                told(|_, _| (), &[hidden, "127.0.0.1"]),
                "[192.0.2.1] Some(192.0.2.1)"
            );
            assert_eq!(told(FORWARD, &[hidden]), "[10.9.9.9] Some(10.9.9.9)");
        }
        assert_eq!(told(NO_MAP, &["127.0.0.53"]), "[] None");
        assert_eq!(told(FORWARD, &["2001:db8::1"]), "[10.9.9.9] Some(10.9.9.9)");
    }

    #[test]
    fn an_isolated_guest_always_has_a_forwarding_address() {
        assert_eq!(
            told(FENCED, &["10.0.0.1", "10.0.0.2"]),
            "[10.0.0.1] Some(10.0.0.1)"
        );
        assert_eq!(told(FENCED, &["127.0.0.53"]), "[192.0.2.1] Some(192.0.2.1)");
    }
}
