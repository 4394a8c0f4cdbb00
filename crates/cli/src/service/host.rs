//! Following the host: its addresses, its neighbours and its resolvers.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use passt_engine::Engine;
use passt_host::{Change, Monitor, Updates};
use passt_inany::Family;
use passt_rules::Translation;
use tracing::{debug, warn};

use crate::dns;
use crate::options::Options;

pub(super) fn follow_network(monitor: &mut Monitor, engine: &mut Engine, now: Instant) {
    monitor.update(now, &mut |change| match change {
        Change::View(host) => engine.set_host(host.clone()),
        Change::Neighbour(addr, mac) => engine.set_neighbour(addr, mac),
        _ => {}
    });
}

/// News of `resolv.conf`, from the helper that can see it.
pub(crate) struct Resolvers {
    updates: Updates,
    translation: Translation,
}

impl Resolvers {
    pub(crate) fn new(updates: Updates, translation: Translation) -> Self {
        Self {
            updates,
            translation,
        }
    }

    /// Returns whether the helper is still there.
    pub(super) fn serve(
        &mut self,
        options: &Options,
        monitor: &mut Monitor,
        engine: &mut Engine,
    ) -> bool {
        match self.updates.receive() {
            Ok(Some(conf)) => {
                monitor.set_resolvers(&conf);
                debug!(
                    "the host's resolvers are now {:?}",
                    monitor.view().resolvers
                );
                engine.set_host(monitor.view().clone());
                // An address that the guest was told earlier keeps forwarding.
                dns::add_implicit_forwarding(options, &conf, &mut self.translation);
                for family in Family::ALL {
                    engine.set_dns_forward(family, self.translation.aliases[family].dns_forward);
                }
                let servers = dns::servers(options, &conf, &self.translation);
                engine.set_dns(servers, dns::search(options, &conf));
            }
            Ok(None) => {}
            Err(_) => {
                warn!(
                    "the helper that follows resolv.conf has ended; keeping the present resolvers"
                );
                return false;
            }
        }
        true
    }
}

impl AsFd for Resolvers {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.updates.as_fd()
    }
}
