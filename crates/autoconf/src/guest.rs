//! Which addresses the guest has, and at which one it is to be found.
//!
//! The source of a packet proves nothing, since a guest that routes also sends packets of other
//! machines. A guest *claims* an address only by ARP or neighbour discovery. We therefore ask
//! about an unknown source, and follow it when the guest answers.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use passt_inany::{Addr, Family, PerFamily, Prefix};

use crate::{Config, Network, ndp};

/// The most claims that are remembered. The oldest makes room, and is asked about again.
const MAX_CLAIMS: usize = 64;
/// The most addresses that are asked about in [`PROBE_INTERVAL`].
const MAX_PROBES: usize = 8;
const PROBE_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(crate) struct GuestAddresses {
    networks: PerFamily<Option<Network>>,
    /// The prefix from which the guest may form addresses by SLAAC.
    autonomous: Option<Prefix>,
    /// Where forwarded flows go.
    current: PerFamily<Option<Addr>>,
    link_local: Option<Addr>,
    /// The addresses that it had on the host from which it migrated.
    migrated: PerFamily<Option<Addr>>,
    claims: VecDeque<Addr>,
    /// The guest has made a claim of that IP version, so it can be expected to answer a probe.
    makes_claims: PerFamily<bool>,
    may_ask_v6: bool,
    /// The latest sources that we asked about, and when.
    probes: VecDeque<(Addr, Instant)>,
}

impl GuestAddresses {
    pub(crate) fn new(config: &Config) -> Self {
        let networks = config.families;
        Self {
            networks,
            autonomous: ndp::autonomous_prefix(config),
            current: PerFamily::from_fn(|family| Some(networks[family]?.address.addr())),
            link_local: None,
            migrated: PerFamily::default(),
            claims: VecDeque::new(),
            makes_claims: PerFamily::default(),
            may_ask_v6: config.ndp,
            probes: VecDeque::new(),
        }
    }

    #[inline]
    pub(crate) fn current(&self, family: Family) -> Option<Addr> {
        self.current[family]
    }

    pub(crate) fn link_local(&self) -> Option<Addr> {
        self.link_local
    }

    pub(crate) fn has(&self, addr: Addr) -> bool {
        let family = addr.family();
        [self.current[family], self.assigned(family), self.link_local].contains(&Some(addr))
            || self.claims.contains(&addr)
    }

    pub(crate) fn has_claimed(&self, addr: Addr) -> bool {
        self.link_local == Some(addr) || self.claims.contains(&addr)
    }

    /// Whether a lease for `addr` is extended. A guest that has come from another host keeps
    /// the address that its connections use, although we did not give it out.
    pub(crate) fn may_keep(&self, addr: Addr) -> bool {
        let family = addr.family();
        [self.assigned(family), self.migrated[family]].contains(&Some(addr))
            || (!self.is_fixed(family) && self.has(addr))
    }

    /// Whether the guest has shown that it has the address we gave it.
    pub(crate) fn has_claimed_assigned(&self, family: Family) -> bool {
        self.assigned(family)
            .is_some_and(|addr| self.claims.contains(&addr))
    }

    /// The guest has sent a packet from `addr`. Returns whether to ask it about that address.
    pub(crate) fn on_source(&mut self, addr: Addr, now: Instant) -> bool {
        let family = addr.family();
        if is_link_local_v6(addr) {
            // No router forwards such a packet.
            self.link_local = Some(addr);
            return false;
        }
        if !self.may_follow(addr) {
            return false;
        }
        if self.has(addr) {
            self.current[family] = Some(addr);
            return false;
        }
        // A guest that cannot be asked is taken at its word.
        let can_ask = self.makes_claims[family] && (family == Family::V4 || self.may_ask_v6);
        if !can_ask && !self.is_fixed(family) {
            self.current[family] = Some(addr);
        }
        self.may_probe(addr, now)
    }

    /// The guest has said that it has `addr`.
    pub(crate) fn on_claim(&mut self, addr: Addr) {
        let family = addr.family();
        if !addr.is_unicast() || addr.is_loopback() || self.networks[family].is_none() {
            return;
        }
        self.makes_claims[family] = true;
        if is_link_local_v6(addr) {
            self.link_local = Some(addr);
            return;
        }
        if self.claims.contains(&addr) {
            return;
        }
        let is_found = self.current[family].is_some_and(|now| self.claims.contains(&now));
        let was_source = self.probes.iter().any(|(probed, _)| *probed == addr);
        let is_assigned = self.assigned(family) == Some(addr);
        if (is_assigned || was_source || !is_found) && self.may_follow(addr) {
            self.current[family] = Some(addr);
        }
        self.remember(addr);
    }

    /// The guest has arrived from another host, where it used `addr`.
    pub(crate) fn on_migration(&mut self, addr: Addr) {
        self.on_claim(addr);
        if self.claims.contains(&addr) {
            self.migrated[addr.family()] = Some(addr);
            if self.may_follow(addr) {
                self.current[addr.family()] = Some(addr);
            }
        }
    }

    /// The guest's interface has started anew, so what it claimed may no longer hold.
    pub(crate) fn forget_claims(&mut self, family: Family) {
        self.claims.retain(|claim| claim.family() != family);
    }

    fn assigned(&self, family: Family) -> Option<Addr> {
        Some(self.networks[family]?.address.addr())
    }

    pub(crate) fn is_fixed(&self, family: Family) -> bool {
        self.networks[family].is_some_and(|network| network.is_fixed)
    }

    /// A fixed address yields only to SLAAC, by which a guest cannot learn it.
    fn may_follow(&self, addr: Addr) -> bool {
        let Some(network) = self.networks[addr.family()] else {
            return false;
        };
        let is_slaac = self.autonomous.is_some_and(|prefix| prefix.contains(addr));
        !network.is_fixed
            || addr == network.address.addr()
            || (is_slaac && !self.has_claimed_assigned(Family::V6))
    }

    fn remember(&mut self, addr: Addr) {
        if self.claims.len() == MAX_CLAIMS {
            let is_spare = |claim: &Addr| self.current[claim.family()] != Some(*claim);
            let oldest = self.claims.iter().position(is_spare);
            self.claims.remove(oldest.unwrap_or(0));
        }
        self.claims.push_back(addr);
    }

    fn may_probe(&mut self, addr: Addr, now: Instant) -> bool {
        self.probes.retain(|(_, at)| now < *at + PROBE_INTERVAL);
        let is_asked = self.probes.iter().any(|(probed, _)| *probed == addr);
        if is_asked || self.probes.len() == MAX_PROBES {
            return false;
        }
        self.probes.push_back((addr, now));
        true
    }
}

pub(crate) fn is_link_local_v6(addr: Addr) -> bool {
    addr.family() == Family::V6 && addr.is_link_local()
}
