//! Passing the changes of the [`Host`] on to the flows' view.

use std::io;
use std::time::Instant;

use super::host::Change;
use super::{Engine, Event, Host};

impl Engine {
    pub(super) fn start_following(&mut self, mut host: Host) -> io::Result<()> {
        host.attach(&self.driver.host_watcher())?;
        host.take_initial()
            .into_iter()
            .for_each(|change| self.apply(change));
        self.host = Some(host);
        Ok(())
    }

    #[inline]
    pub(super) fn host_deadline(&self) -> Option<Instant> {
        self.host.as_ref()?.next_deadline()
    }

    /// Costs next to nothing unless the host has news.
    #[inline]
    pub(super) fn follow_host(&mut self) {
        let Some(host) = &mut self.host else { return };
        let now = self.worker.now();
        let is_due = host.next_deadline().is_some_and(|due| due <= now);
        if self.driver.take_host_readable() || is_due {
            for change in host.update(now, self.worker.gatekeeper().topology().translation()) {
                self.apply(change);
            }
        }
    }

    fn apply(&mut self, change: Change) {
        match change {
            Change::View(view) => self.set_host(view),
            Change::Neighbour(addr, mac) => self.set_neighbour(addr, mac),
            Change::DnsForward(addr) => self.set_dns_forward(addr.family(), Some(addr)),
            Change::Dns { servers, search } => self.set_dns(servers, search),
            Change::Routes(routes) => self.worker.gatekeeper_mut().set_routes(&routes),
            Change::HostsFile(hosts) => self.worker.gatekeeper_mut().set_hosts_file(hosts),
            Change::SearchList(search) => self.worker.gatekeeper_mut().set_search_list(search),
            Change::ResolvConf(conf) => self.worker.push_event(Event::ResolvConf(Box::new(conf))),
        }
    }
}
