//! Every option: its spelling, its help and its effect.

use std::path::PathBuf;
use std::time::Duration;

use passt_control::RuleSource;
use passt_inany::Family;
use passt_rules::Direction::{Inbound, Outbound};
use passt_rules::Protocol::{Tcp, Udp};
use passt_rules::{Action, Exemptions, Format};
use tracing::Level;

use super::values::{self, domain, interface, mac, number, on_link, unicast};
use super::{Mode, Options};
use crate::Logging;
use crate::error::Result;

/// One option.
pub(super) struct Definition {
    /// As the help shows it: `-s --socket --socket-path PATH`.
    pub(super) synopsis: &'static str,
    pub(super) help: &'static str,
    pub(super) effect: Effect,
    pub(super) scope: Scope,
}

#[derive(Clone, Copy)]
pub(super) enum Effect {
    Flag(fn(&mut Options)),
    Text(fn(&mut Options, &str) -> Result),
    Path(fn(&mut Options, PathBuf)),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Scope {
    Both,
    /// An error in the other mode.
    Only(Mode),
    /// Accepted in the other mode, but left out of its help.
    Mainly(Mode),
    /// In neither help.
    Obsolete,
}

const fn define(synopsis: &'static str, help: &'static str, effect: Effect) -> Definition {
    Definition {
        synopsis,
        help,
        effect,
        scope: Scope::Both,
    }
}

const fn flag(synopsis: &'static str, help: &'static str, effect: fn(&mut Options)) -> Definition {
    define(synopsis, help, Effect::Flag(effect))
}

const fn text(
    synopsis: &'static str,
    help: &'static str,
    effect: fn(&mut Options, &str) -> Result,
) -> Definition {
    define(synopsis, help, Effect::Text(effect))
}

const fn path(
    synopsis: &'static str,
    help: &'static str,
    effect: fn(&mut Options, PathBuf),
) -> Definition {
    define(synopsis, help, Effect::Path(effect))
}

impl Definition {
    const fn scope(self, scope: Scope) -> Self {
        Self { scope, ..self }
    }

    const fn passt(self) -> Self {
        self.scope(Scope::Only(Mode::Passt))
    }

    const fn pasta(self) -> Self {
        self.scope(Scope::Only(Mode::Pasta))
    }
}

fn store<T>(slot: &mut Option<T>, value: Result<T>) -> Result {
    *slot = Some(value?);
    Ok(())
}

/// The options under their headings, in the order of the help.
pub(super) const GROUPS: &[(&str, &[Definition])] = &[
    ("The virtual machine", VM),
    ("The namespace", NAMESPACE),
    ("The guest's addresses", ADDRESSES),
    ("Names", NAMES),
    ("Forwarding ports", FORWARDING),
    ("Where the guest can go", OUTBOUND),
    ("Switching protocols off", PROTOCOLS),
    ("The process", PROCESS),
    ("Seeing what happens", LOGGING),
];

#[rustfmt::skip]
const VM: &[Definition] = &[
    path("-s --socket --socket-path PATH", "Where the VMM connects [default: the first free /tmp/passt_N.socket]",
        |o, path| { o.vm.socket = Some(path); o.vm.fd = None }).passt(),
    text("-F --fd N", "Use this listening or connected socket instead; the latter implies --one-off",
        |o, text| store(&mut o.vm.fd, number(text, 0..=i32::MAX))).scope(Scope::Mainly(Mode::Passt)),
    flag("-1 --one-off", "Quit when the VMM disconnects",
        |o| o.vm.one_off = true).passt(),
    flag("--vhost-user", "Speak vhost-user, which is faster than the stream protocol",
        |o| o.vm.vhost_user = true).passt(),
    flag("--print-capabilities", "Describe the vhost-user back end in JSON, and exit",
        |o| o.print_capabilities = true).scope(Scope::Mainly(Mode::Passt)),
    path("--repair-path PATH|none", "Where passt-repair connects for a migration [default: SOCKET.repair]",
        |o, path| {
            o.vm.no_repair = path.as_os_str() == "none";
            o.vm.repair_socket = (!o.vm.no_repair).then_some(path);
        }).scope(Scope::Mainly(Mode::Passt)),
    flag("--migrate-exit", "Quit once the VM has migrated away",
        |o| o.vm.migrate_exit = true).passt(),
    flag("--migrate-no-linger", "Close migrated connections rather than keep them silent",
        |o| o.vm.migrate_no_linger = true).passt(),
];

#[rustfmt::skip]
const NAMESPACE: &[Definition] = &[
    flag("--config-net", "Bring the tap up with addresses and routes, without DHCP",
        |o| o.container.configure = true).pasta(),
    flag("--no-copy-addrs", "With --config-net: one address, not all of the host interface's",
        |o| o.container.no_copy_addresses = true).pasta(),
    flag("--no-copy-routes", "With --config-net: one default route, not all of the host interface's",
        |o| o.container.no_copy_routes = true).pasta(),
    text("-I --ns-ifname NAME", "The tap's name [default: the host interface's]",
        |o, text| store(&mut o.container.tap_name, interface(text))).pasta(),
    text("--ns-mac-addr MAC", "The tap's MAC address [default: random]",
        |o, text| store(&mut o.container.tap_mac, mac(text))).pasta(),
    path("--netns PATH|NAME", "Join this network namespace; a name is looked up in /run/netns",
        |o, path| o.container.netns = Some(values::namespace(path))).pasta(),
    path("--userns PATH", "Join this user namespace",
        |o, path| { o.container.userns = Some(path); o.container.netns_only = false }).pasta(),
    flag("--netns-only", "Neither join nor create a user namespace",
        |o| { o.container.userns = None; o.container.netns_only = true }).pasta(),
    flag("--no-netns-quit", "Stay when the namespace's file or process is gone",
        |o| o.container.no_netns_quit = true).pasta(),
    flag("--keep-id", "Run the command as your own user, not as root; implies --config-net",
        |o| o.container.keep_id = true).pasta(),
    flag("--no-pidns", "Leave the command among the host's processes",
        |o| o.container.no_pidns = true).pasta(),
    text("--vm-tap NAME", "The command is a VMM that opens this tap, and its VM is the guest",
        |o, text| store(&mut o.container.vm_tap, interface(text))).pasta(),
];

#[rustfmt::skip]
const ADDRESSES: &[Definition] = &[
    text("-i --interface NAME", "Copy this host interface [default: that of the default route]",
        |o, text| store(&mut o.guest.template, interface(text))),
    text("-a --address ADDR[/LEN]", "The guest's address, for each IP version [default: the host's]",
        Options::set_address),
    text("-n --netmask MASK|BITS", "The netmask of the IPv4 --address [default: by its class]",
        |o, text| store(&mut o.guest.netmask, values::netmask(text))),
    text("-g --gateway ADDR", "The guest's gateway, for each IP version [default: the host's]",
        |o, text| o.set_per_family(on_link(text)?, |f| &mut f.gateway)),
    text("-m --mtu BYTES", "The guest's MTU; 0 leaves it alone [default: 65520]",
        |o, text| store(&mut o.guest.mtu, values::mtu(text))),
    text("-M --mac-addr MAC", "Our own MAC address on the link [default: 9a:55:9a:55:9a:55]",
        |o, text| store(&mut o.guest.our_mac, mac(text))),
    text("--dhcp-boot FILE[,SERVER]|URL", "What to boot from the network [default server: the gateway]",
        |o, text| Ok(text.parse().map(|boot| o.guest.boot.push(boot))?)),
];

#[rustfmt::skip]
const NAMES: &[Definition] = &[
    text("-D --dns ADDR|none", "A resolver to advertise; repeatable [default: from resolv.conf]",
        Options::add_dns_server),
    text("-S --search LIST|none", "Search domains to advertise, between spaces [default: from resolv.conf]",
        Options::add_search_domains),
    text("--dns-forward ADDR", "Ports 53 and 853 of this address lead to the host's resolvers",
        |o, text| o.set_per_family(on_link(text)?, |f| &mut f.dns_forward)),
    text("--dns-host ADDR", "Make --dns-forward lead to this resolver only",
        |o, text| o.set_per_family(unicast(text)?, |f| &mut f.dns_host)),
    flag("--no-dhcp-dns", "Advertise no resolvers by DHCP, DHCPv6 or NDP",
        |o| o.dns.advertise_servers = false).passt(),
    flag("--no-dhcp-search", "Advertise no search domains",
        |o| o.dns.advertise_search = false).passt(),
    flag("--dhcp-dns", "Advertise resolvers by DHCP, DHCPv6 and NDP",
        |o| o.dns.advertise_servers = true).pasta(),
    flag("--dhcp-search", "Advertise search domains",
        |o| o.dns.advertise_search = true).pasta(),
    text("-H --hostname NAME", "The guest's host name",
        |o, text| store(&mut o.guest.hostname, domain(text))),
    text("--fqdn NAME", "The guest's fully qualified name, by DHCP and DHCPv6",
        |o, text| store(&mut o.guest.fqdn, domain(text))),
];

#[rustfmt::skip]
const FORWARDING: &[Definition] = &[
    text("-t --tcp-ports SPEC", "Forward TCP ports of the host to the guest; repeatable",
        |o, text| o.add_ports(Inbound, Tcp, text)),
    text("-u --udp-ports SPEC", "The same for UDP",
        |o, text| o.add_ports(Inbound, Udp, text)),
    text("-T --tcp-ns SPEC", "Forward TCP ports of the namespace's loopback to the host's",
        |o, text| o.add_ports(Outbound, Tcp, text)).pasta(),
    text("-U --udp-ns SPEC", "The same for UDP",
        |o, text| o.add_ports(Outbound, Udp, text)).pasta(),
    text("--unix-port PATH:PORT", "Lead this Unix socket of the host to a TCP port of the guest; repeatable",
        Options::add_unix_port),
    text("--allow-from RULE", "Only these clients reach the ports of -t and -u; repeatable",
        Options::add_clients),
    flag("--freebind", "Let -t and -u name addresses that the host does not have yet",
        |o| o.traffic.freebind = true),
    flag("--host-lo-to-ns-lo", "Let the host's loopback reach services on the namespace's loopback",
        |o| o.traffic.host_lo_to_ns_lo = true).pasta(),
    flag("--no-splice", "Send inbound loopback traffic through the tap too",
        |o| o.traffic.no_splice = true).scope(Scope::Mainly(Mode::Pasta)),
    flag("--no-offloads", "Carry each packet in a frame of its own, with its checksum; slower",
        |o| o.traffic.no_offloads = true),
    text("--threads N", "Spread busy TCP connections over N queues of the tap or of vhost-user, each with a thread (default: 1)",
        |o, text| values::number(text, 1..=64).map(|count| o.traffic.threads = count)),
    flag("--splice-only", "Make no tap: only forward loopback traffic",
        |o| o.container.splice_only = true).pasta(),
    path("-c --conf-path PATH", "A socket for pesto, which changes forwarding and rules, and shows the status",
        |o, path| o.process.control_socket = Some(path)),
];

#[rustfmt::skip]
const OUTBOUND: &[Definition] = &[
    flag("--isolate", "The internet only: neither the host nor its local networks",
        |o| o.traffic.isolate = true),
    text("--allow RULE|@FILE", "Allow only these flows and lookups, or except them from a later --deny",
        |o, text| o.add_rule(Action::Allow, text)),
    text("--deny RULE|@FILE", "Refuse these; the first rule that matches decides",
        |o, text| o.add_rule(Action::Deny, text)),
    text("--ask RULE|@FILE", "Hold these until pesto --prompt has asked you; needs --conf-path",
        |o, text| o.add_rule(Action::Ask, text)),
    text("--ask-timeout SECONDS", "Deny what has had no answer for this long [default: 60]",
        |o, text| store(&mut o.traffic.ask_timeout, number(text, 1..=3600).map(Duration::from_secs))),
    path("--rules FILE", "Read such rules, as lines of \"allow RULE\", \"deny RULE\" and \"ask RULE\"",
        |o, path| o.traffic.rules.push(RuleSource::File(Format::Rules, path))),
    flag("--audit", "Stop nothing, and only report what the rules would deny",
        |o| o.traffic.audit = true),
    path("--learn FILE", "Stop nothing, and add the rules that allow this run to FILE, for --rules",
        |o, path| o.traffic.learn = Some(path)),
    flag("--fail-on-deny", "Exit with status 1 instead of 0 if anything was denied",
        |o| o.traffic.fail_on_deny = true),
    text("--max-rate BYTES", "Limit each direction to this many bytes a second, such as 10M",
        |o, text| store(&mut o.traffic.max_rate, values::rate(text))),
    text("--max-flows N", "Refuse flows beyond this many at once [default: 131072]",
        |o, text| store(&mut o.traffic.max_flows, values::max_flows(text))),
    text("--proxy URL", "Send all TCP but the host's through socks5://, socks5h:// or http://HOST:PORT",
        |o, text| store(&mut o.proxy.url, Ok(text.into()))),
    path("--proxy-auth FILE", "The proxy's credentials, as one line USER:PASSWORD",
        |o, path| o.proxy.auth_file = Some(path)),
    text("--no-proxy LIST", "Let these go past the proxy: rules, or the value of NO_PROXY",
        |o, text| { o.proxy.exemptions.extend(Exemptions::parse_list(text)?); Ok(()) }),
    text("--map-host-loopback ADDR|none", "This address leads to the host's loopback [default: the gateway]",
        Options::set_host_loopback),
    flag("--no-map-gw", "The gateway's address leads to the real gateway; -T and -U default to none",
        |o| o.traffic.no_map_gateway = true),
    text("--map-guest-addr ADDR|none", "This address leads to the host's own, which the guest shadows",
        |o, text| o.set_alias(text, |f| &mut f.host_address)),
    text("-o --outbound ADDR", "The source address of outbound traffic, for each IP version",
        |o, text| o.set_per_family(unicast(text)?, |f| &mut f.source)),
    text("--outbound-if4 NAME", "Send IPv4 through this interface; also the default for -i",
        |o, text| store(&mut o.families.v4.outbound_interface, interface(text))),
    text("--outbound-if6 NAME", "The same for IPv6",
        |o, text| store(&mut o.families.v6.outbound_interface, interface(text))),
];

#[rustfmt::skip]
const PROTOCOLS: &[Definition] = &[
    flag("-4 --ipv4-only", "No IPv6", |o| o.traffic.only_family = Some(Family::V4)),
    flag("-6 --ipv6-only", "No IPv4", |o| o.traffic.only_family = Some(Family::V6)),
    flag("--no-tcp", "Drop TCP", |o| o.traffic.no_tcp = true),
    flag("--no-udp", "Drop UDP", |o| o.traffic.no_udp = true),
    flag("--no-icmp", "Drop ICMP and ICMPv6; implies --no-ndp", |o| o.traffic.no_icmp = true),
    flag("--no-dhcp", "Don't answer DHCP", |o| o.guest.no_dhcp = true),
    flag("--no-dhcpv6", "Don't answer DHCPv6", |o| o.guest.no_dhcpv6 = true),
    flag("--no-ndp", "Don't answer neighbour discovery", |o| o.guest.no_ndp = true),
    flag("--no-ra", "Send no router advertisements", |o| o.guest.no_ra = true),
];

#[rustfmt::skip]
const PROCESS: &[Definition] = &[
    flag("-f --foreground", "Don't go to the background when ready",
        |o| o.process.foreground = true),
    path("-P --pid FILE", "Write the PID here when ready",
        |o, path| o.process.pid_file = Some(path)),
    text("--ready-fd N", "Write a line to this descriptor, and close it, when ready",
        |o, text| store(&mut o.process.ready_fd, number(text, 0..=i32::MAX))),
    text("--sandbox namespaces|landlock", "The weakest sandbox to start in; pasta always has namespaces [default: landlock]",
        Options::set_sandbox),
    text("--runas USER[:GROUP]", "Become this user, by name or number [default for root: nobody]",
        |o, text| store(&mut o.process.run_as, Ok(text.parse()?))),
    flag("--chroot-fallback", "Use chroot where pivot_root is impossible",
        |o| o.process.chroot_fallback = true),
];

#[rustfmt::skip]
const LOGGING: &[Definition] = &[
    flag("-q --quiet", "Log only warnings and errors", |o| o.log.level = Some(Level::WARN)),
    flag("-d --debug", "Log more, but not to syslog",
        |o| o.log.level = o.log.level.max(Some(Level::DEBUG))),
    flag("--trace", "Log most", |o| o.log.level = Some(Level::TRACE)),
    path("-l --log-file PATH", "Log here instead of to syslog",
        |o, path| o.log.file = Some(path)),
    text("--log-size BYTES", "The log file's limit; the oldest entries make room [default: 1048576]",
        |o, text| store(&mut o.log.file_limit, values::log_size(text))),
    path("--flow-log FILE", "Record each flow, denial and lookup as a line of JSON",
        |o, path| o.log.flows = Some(path)),
    text("--flow-log-size BYTES", "The flow log's limit; older lines make room [default: 67108864]",
        |o, text| store(&mut o.log.flows_limit, number(text, Logging::FLOWS_LIMITS))),
    text("--stats SECONDS", "In the foreground, print counters that changed, at most this often",
        |o, text| number(text, 0..=u32::MAX).map(|seconds| o.log.stats_seconds = seconds)),
    path("-p --pcap FILE", "Capture the guest's link, for tcpdump or Wireshark",
        |o, path| o.log.capture = Some(path)),
    flag("-e --stderr", "No effect", |_| ()).scope(Scope::Obsolete),
];
