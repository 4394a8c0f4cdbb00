//! What an engine is told at the start.

use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::time::Duration;

use passt_fence::{Fence, Proxy};
use passt_inany::{Addr, Family, PerFamily};
use passt_rules::{Pattern, Policy, Translation};
use passt_tap::Mac;

/// An engine's settings. [`Config::default`] has no network, and so carries nothing until you
/// give it one, or let [`Host`](crate::Host) complete it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// What the guest is told about its network. An IP version without a network is off.
    pub guest: passt_autoconf::Config,
    /// The guest's MAC address, if that is known before it speaks.
    pub guest_mac: Option<Mac>,
    /// The tap's index in its namespace, to reach a link-local address past the link.
    pub guest_interface_index: u32,
    /// The addresses with a special meaning. The guest's and ours default to those in `guest`.
    pub translation: Translation,
    /// Where the guest may open flows to.
    pub policy: Policy,
    /// Nothing that `policy` denies is stopped, but it is reported as [audited](crate::Event::Audited).
    pub audit: bool,
    /// How long a flow waits for [`Engine::answer`](crate::Engine::answer) before it is denied.
    pub ask_timeout: Duration,
    /// How long it waits after [`Verdict::Later`](crate::Verdict::Later).
    pub verdict_timeout: Duration,
    /// Who may reach the forwarded ports, or anyone if it is empty. A port in a pattern is the host's.
    pub allow_from: Vec<Pattern>,
    /// The addresses of [`Policy::proxy_hosts`]. A flow via a name that is missing here is refused.
    pub proxy_hosts: BTreeMap<String, Vec<Addr>>,
    /// The most payload bytes in a second, in each direction, for all flows together. Connections
    /// are slowed, and stay on the first thread. Datagrams go first, and are dropped beyond it.
    pub max_rate: Option<NonZeroU64>,
    /// Where the guest's connections go in place of their destination.
    pub proxy: Option<Proxy>,
    /// Read DNS, and the SNI or first `Host` of each connection, even where no rule or proxy needs
    /// that, to name flows and to report lookups.
    pub follow_lookups: bool,
    /// Whether TCP is carried.
    pub tcp: bool,
    /// Whether UDP is carried.
    pub udp: bool,
    /// Whether ICMP echo is carried.
    pub icmp: bool,
    /// How the guest's flows leave the host.
    pub outbound: PerFamily<Outbound>,
    /// Forwards may listen on addresses that the host does not have yet.
    pub freebind: bool,
    /// Clients on the host's loopback bypass the link, given [`GuestSockets`](crate::GuestSockets).
    pub splice: bool,
    /// Those clients arrive on the namespace's loopback, not on its public address.
    pub host_lo_to_ns_lo: bool,
    /// How long a quiet UDP flow lasts.
    pub udp_timeout: Duration,
    /// The same, once it was answered and either side has sent twice.
    pub udp_stream_timeout: Duration,
    /// The most flows at once. More are refused.
    pub max_flows: usize,
    /// The most bytes held for sockets that cannot take them yet.
    pub max_held: usize,
    /// The most UDP and ping sockets that flows hold, each with a port of the host. Past it,
    /// the longest idle give way.
    pub max_datagram_sockets: usize,
    /// The most bytes for what names have resolved to. Past it, those used longest ago are forgotten.
    pub max_name_memory: usize,
}

impl Config {
    /// Lowers the limits so that the engine refuses work before it needs `bytes` of memory.
    pub fn fit_into(&mut self, bytes: usize) {
        // A flow takes a third of this, and up to twice that while the table grows.
        const PER_FLOW: usize = 2048;
        // The buffers whose limits are fixed.
        const FIXED: usize = 10 << 20;
        let bytes = bytes.saturating_sub(FIXED).max(2 << 20);
        self.max_flows = self.max_flows.min(bytes / PER_FLOW);
        self.max_held = self.max_held.min(bytes / 4);
        self.max_name_memory = self.max_name_memory.min(bytes / 8);
    }

    /// Takes the aliases that were left out from what the guest is told.
    pub(crate) fn completed(mut self) -> Self {
        for family in Family::ALL {
            let Some(network) = &self.guest.families[family] else {
                continue;
            };
            let aliases = &mut self.translation.aliases[family];
            aliases.guest.get_or_insert(network.address.addr());
            aliases.ours = aliases.ours.or(match family {
                Family::V4 => network.gateway,
                Family::V6 => Some(self.guest.link_local),
            });
        }
        self
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            guest: passt_autoconf::Config::default(),
            guest_mac: None,
            guest_interface_index: 0,
            translation: Translation::default(),
            policy: Policy::default(),
            proxy: None,
            audit: false,
            ask_timeout: Duration::from_secs(60),
            verdict_timeout: Duration::from_secs(30),
            allow_from: Vec::new(),
            proxy_hosts: BTreeMap::new(),
            max_rate: None,
            follow_lookups: false,
            tcp: true,
            udp: true,
            icmp: true,
            outbound: PerFamily::default(),
            freebind: false,
            splice: true,
            host_lo_to_ns_lo: false,
            udp_timeout: Duration::from_secs(30),
            udp_stream_timeout: Duration::from_secs(120),
            max_flows: 1 << 17,
            max_held: passt_tcp::Pool::DEFAULT_LIMIT,
            // A quarter of Linux's usual ephemeral ports.
            max_datagram_sockets: 7058,
            max_name_memory: Fence::DEFAULT_TABLE_LIMIT,
        }
    }
}

/// How flows of one IP version leave the host. Flows to its loopback ignore this.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Outbound {
    /// The source address, if not the kernel's choice.
    pub address: Option<Addr>,
    /// The interface, if not the routing table's choice.
    pub interface: Option<String>,
}
