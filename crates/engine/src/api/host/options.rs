//! What a caller chooses when the rest is taken from the host.

use std::path::PathBuf;

use passt_host::{Overrides, ResolvConf};
use passt_inany::{Addr, PerFamily};

/// How the guest's network follows the host's. The default is what passt does without options.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct HostOptions {
    /// For each IP version, what is not to be copied from the host. `None` turns it off.
    pub families: PerFamily<Option<Overrides>>,
    /// The gateway's address leads to the host's loopback, unless another address does.
    pub map_gateway: bool,
    /// The file that names the host's resolvers.
    pub resolv_conf: PathBuf,
    /// The resolvers to advertise, instead of the host's.
    pub dns_servers: Option<Vec<Addr>>,
    /// The search domains to advertise, instead of the host's.
    pub dns_search: Option<Vec<String>>,
    /// Whether DHCP, DHCPv6 and router advertisements name any resolver.
    pub advertise_servers: bool,
    /// Whether they name any search domain.
    pub advertise_search: bool,
    /// Advertise only the DNS forwarding address, which works where the policy
    /// keeps the guest from the resolvers themselves. An isolating policy implies it.
    pub forward_all_dns: bool,
    /// Have a DNS forwarding address even if nothing needs one yet: `169.254.1.1`, or without
    /// IPv4 `fd70:6173:7461::53`. It is for a guest whose `resolv.conf` the caller writes.
    pub ensure_dns_forward: bool,
}

impl Default for HostOptions {
    fn default() -> Self {
        Self {
            families: PerFamily::from_fn(|_| Some(Overrides::default())),
            map_gateway: true,
            resolv_conf: ResolvConf::PATH.into(),
            dns_servers: None,
            dns_search: None,
            advertise_servers: true,
            advertise_search: true,
            forward_all_dns: false,
            ensure_dns_forward: false,
        }
    }
}
