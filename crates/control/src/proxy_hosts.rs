//! The addresses of the proxies that rules name with `via`.

use std::collections::BTreeMap;
use std::net::{IpAddr, ToSocketAddrs};

use passt_rules::Policy;
use serde::{Deserialize, Serialize};

/// Names with their addresses. They are resolved outside the sandbox: at start-up, or by pesto.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ProxyHosts(BTreeMap<String, Vec<IpAddr>>);

impl ProxyHosts {
    /// Asks the system's resolver for each name in `policy`. An error is for the user.
    pub fn resolve(policy: &Policy) -> Result<Self, String> {
        let mut hosts = BTreeMap::new();
        for name in policy.proxy_hosts() {
            if !hosts.contains_key(name) {
                let found = (name, 0).to_socket_addrs().map_err(|error| {
                    format!("cannot resolve the proxy {name}: {error}; check the rule's \"via\", or give an address")
                })?;
                hosts.insert(name.to_owned(), found.map(|found| found.ip()).collect());
            }
        }
        Ok(Self(hosts))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Each name, with its addresses.
    pub fn iter(&self) -> impl Iterator<Item = (String, Vec<passt_inany::Addr>)> {
        let convert = |addresses: &[IpAddr]| addresses.iter().map(|addr| (*addr).into()).collect();
        (self.0.iter()).map(move |(name, addresses)| (name.clone(), convert(addresses)))
    }
}
