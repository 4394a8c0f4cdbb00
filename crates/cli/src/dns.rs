//! Which resolvers the guest is told about, and how it reaches them.
//!
//! Some of the host's resolvers have an address that means something else to the
//! guest: loopback, its own address, or a gateway that stands for the host. They
//! are *hidden*, and the guest is given the DNS forwarding address instead.

use passt_host::ResolvConf;
use passt_inany::{Addr, Endpoint, Family, Port};
use passt_rules::{Action, Aliases, Policy, Translation};

use crate::error::Result;
use crate::options::Options;

const DNS_PORT: Port = Port(53);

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
    options: &Options,
    conf: &ResolvConf,
    translation: &mut Translation,
) {
    for family in Family::ALL {
        let aliases = &mut translation.aliases[family];
        if aliases.guest.is_none() || aliases.dns_forward.is_some() || options.dns.servers.is_some()
        {
            continue;
        }
        let visible = nameservers(conf, family).find(|addr| !is_hidden(*addr, aliases));
        let any_hidden = nameservers(conf, family).any(|addr| is_hidden(addr, aliases));
        aliases.dns_forward = match (options.traffic.isolate, any_hidden) {
            // Queries to the forwarding address pass the fence, wherever the resolvers are.
            (true, _) => visible.or(aliases.ours.filter(|_| any_hidden)),
            (false, true) => aliases.host_loopback,
            (false, false) => None,
        };
    }
}

/// The resolvers to advertise.
pub(crate) fn servers(
    options: &Options,
    conf: &ResolvConf,
    translation: &Translation,
) -> Vec<Addr> {
    if !options.dns.advertise_servers {
        return Vec::new();
    }
    if let Some(chosen) = &options.dns.servers {
        return chosen.clone();
    }
    let mut servers = Vec::new();
    for family in Family::ALL {
        let aliases = &translation.aliases[family];
        let is_unusable = |addr| options.traffic.isolate || is_hidden(addr, aliases);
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
pub(crate) fn search(options: &Options, conf: &ResolvConf) -> Vec<String> {
    match options.dns.advertise_search {
        true => options.dns.search.as_ref().unwrap_or(&conf.search).clone(),
        false => Vec::new(),
    }
}

/// Whether a change to `resolv.conf` would make a difference.
pub(crate) fn depends_on_resolv_conf(options: &Options, translation: &Translation) -> bool {
    let dns = &options.dns;
    let forwards_to_host = |family| {
        let aliases: &Aliases = &translation.aliases[family];
        aliases.dns_forward.is_some() && aliases.dns_host.is_none()
    };
    Family::ALL.into_iter().any(forwards_to_host)
        || (dns.advertise_servers && dns.servers.is_none())
        || (dns.advertise_search && dns.search.is_none())
}

/// The resolvers on loopback that a spawned command will ask, as it reads the host's own file.
pub(crate) fn shared_loopback_resolvers(
    options: &Options,
    conf: &ResolvConf,
) -> impl Iterator<Item = Addr> {
    let all = conf.nameservers.iter().map(|server| server.addr);
    all.filter(|addr| addr.is_loopback() && options.spawns())
}

/// Lets an isolated guest reach the resolvers that it asks by their own addresses.
pub(crate) fn allow_resolvers(options: &Options, conf: &ResolvConf, policy: &mut Policy) -> Result {
    let chosen = options.dns.servers.iter().flatten().copied();
    for addr in chosen.chain(shared_loopback_resolvers(options, conf)) {
        let resolver = Endpoint::new(addr, DNS_PORT);
        for protocol in ["udp", "tcp"] {
            policy.push(Action::Allow, format!("{protocol}:{resolver}").parse()?);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::options::tests::passt;

    /// What a guest at 192.0.2.2 behind 192.0.2.1 is told, and its forwarding address.
    fn told(args: &str, nameservers: &[&str]) -> String {
        let options = passt(args);
        let lines: Vec<_> = nameservers
            .iter()
            .map(|addr| format!("nameserver {addr}\n"))
            .collect();
        let conf = ResolvConf::parse(lines.concat().as_bytes());
        let mut translation = Translation::default();
        let aliases = &mut translation.aliases.v4;
        aliases.guest = "192.0.2.2".parse().ok();
        aliases.ours = "192.0.2.1".parse().ok();
        aliases.host_loopback = aliases.ours.filter(|_| !options.traffic.no_map_gateway);
        aliases.dns_forward = options.families.v4.dns_forward;
        add_implicit_forwarding(&options, &conf, &mut translation);
        let servers = servers(&options, &conf, &translation);
        format!("{servers:?} {:?}", translation.aliases.v4.dns_forward)
    }

    #[test]
    fn reachable_resolvers_are_advertised_as_they_are() {
        assert_eq!(
            told("", &["10.0.0.1", "10.0.0.2", "2001:db8::1"]),
            "[10.0.0.1, 10.0.0.2] None"
        );
        assert_eq!(told("--no-map-gw", &["192.0.2.1"]), "[192.0.2.1] None");
        assert_eq!(told("-D 127.0.0.1", &["127.0.0.53"]), "[127.0.0.1] None");
        assert_eq!(told("--no-dhcp-dns", &["10.0.0.1"]), "[] None");
    }

    #[test]
    fn hidden_resolvers_are_advertised_as_the_forwarding_address() {
        for hidden in ["127.0.0.53", "192.0.2.1", "192.0.2.2"] {
            assert_eq!(
                told("", &[hidden, "127.0.0.1"]),
                "[192.0.2.1] Some(192.0.2.1)"
            );
            assert_eq!(
                told("--dns-forward 10.9.9.9", &[hidden]),
                "[10.9.9.9] Some(10.9.9.9)"
            );
        }
        assert_eq!(told("--no-map-gw", &["127.0.0.53"]), "[] None");
        assert_eq!(
            told("--dns-forward 10.9.9.9", &["2001:db8::1"]),
            "[10.9.9.9] Some(10.9.9.9)"
        );
    }

    #[test]
    fn an_isolated_guest_always_has_a_forwarding_address() {
        assert_eq!(
            told("--isolate", &["10.0.0.1", "10.0.0.2"]),
            "[10.0.0.1] Some(10.0.0.1)"
        );
        assert_eq!(
            told("--isolate", &["127.0.0.53"]),
            "[192.0.2.1] Some(192.0.2.1)"
        );
    }
}
