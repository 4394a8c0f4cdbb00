//! The guest's link: frames in, reassembly, autoconfiguration, and which addresses the guest has.

mod batch;
pub(crate) mod icmp;
mod input;
pub(crate) mod parse;

use std::collections::HashMap;
use std::time::{Duration, Instant};

use passt_autoconf::Responder;
use passt_inany::{Addr, Family, PerFamily};
use passt_wire::{Mac, Reassembly};

pub(crate) use self::batch::{Coalescer, DatagramBatch, Fragmentation, MAX_TRACED_HOPS, Marks};
pub(crate) use self::input::Input;
use crate::api::Config;
use crate::io::Env;

/// The most host neighbours whose MAC address is passed on. Others get ours.
const MAX_NEIGHBOURS: usize = 1024;
/// The least time between two attempts to make a silent guest speak.
const GREETING_INTERVAL: Duration = Duration::from_millis(50);
/// How long a guest that is up gets to show that it has an address.
pub(crate) const PROBE_TIMEOUT: Duration = Duration::from_millis(200);

/// Whether the guest has an address that we gave it. Many VMs use only one IP version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Presence {
    /// It has said so by ARP or neighbour discovery, or cannot be asked.
    Present,
    Unknown,
    /// It did not answer for this address while it did for one of the other IP version.
    Absent,
}

/// The protocols that are carried.
#[derive(Clone, Copy, Debug)]
struct Carried {
    tcp: bool,
    udp: bool,
    icmp: bool,
}

#[derive(Debug)]
pub(crate) struct GuestLink {
    /// Without a link, only traffic that bypasses it flows.
    exists: bool,
    carried: Carried,
    /// It tells the guest its addresses, and learns which ones the guest has.
    responder: Responder,
    /// Where our ICMP errors come from.
    router: PerFamily<Option<Addr>>,
    neighbours: HashMap<Addr, Mac>,
    reassembly: Reassembly,
    greeted: Option<Instant>,
    probed: PerFamily<Option<Instant>>,
    absent: PerFamily<Option<Addr>>,
    /// Claimed addresses that the guest must use again, since it has left a connection unanswered.
    doubted: PerFamily<Option<Addr>>,
}

impl GuestLink {
    pub(crate) fn new(config: &Config, exists: bool, seed: u64) -> Self {
        let (mut told, aliases) = (config.guest.clone(), &config.translation.aliases);
        for family in Family::ALL {
            if let Some(network) = &mut told.families[family] {
                network.is_fixed |= aliases[family].guest_is_fixed;
            }
        }
        Self {
            exists,
            carried: Carried {
                tcp: config.tcp,
                udp: config.udp,
                icmp: config.icmp,
            },
            responder: Responder::new(told, seed),
            router: PerFamily::from_fn(|family| aliases[family].ours),
            neighbours: HashMap::new(),
            reassembly: Reassembly::default(),
            greeted: None,
            probed: PerFamily::default(),
            absent: PerFamily::default(),
            doubted: PerFamily::default(),
        }
    }

    pub(crate) fn exists(&self) -> bool {
        self.exists
    }

    /// The link is closed for good.
    pub(crate) fn close(&mut self) {
        self.exists = false;
    }

    /// The VMM has gone.
    pub(crate) fn on_disconnected(&mut self) {
        self.responder.stop();
    }

    /// The MTU that the guest was told, if any.
    pub(crate) fn mtu(&self) -> Option<u16> {
        self.responder.config().mtu
    }

    /// Changes the resolvers and the search list that the guest is told from now on.
    pub(crate) fn set_dns(&mut self, servers: Vec<Addr>, search: Vec<String>) {
        self.responder.set_dns(servers, search);
    }

    /// Whether the guest has yet to be greeted, as on a link that never reports being up.
    pub(crate) fn awaits_greeting(&self) -> bool {
        self.greeted.is_none() && self.exists
    }

    /// Asks the guest for its MAC address.
    pub(crate) fn greet(&mut self, env: &mut Env) {
        self.greeted = Some(env.now());
        self.absent = PerFamily::default();
        self.responder
            .greet(env.now(), &mut |frame| env.outbox().push(frame));
    }

    /// A guest ignores TCP that is sent to the broadcast address, so ask again.
    pub(crate) fn greet_if_unknown(&mut self, env: &mut Env) {
        let is_due = self
            .greeted
            .is_some_and(|greeted| env.now() >= greeted + GREETING_INTERVAL);
        if !env.guest_mac().is_unicast() && is_due && env.outbox().is_empty() {
            self.greet(env);
        }
    }

    pub(crate) fn next_deadline(&self) -> Option<Instant> {
        self.responder.next_deadline()
    }

    #[inline]
    pub(crate) fn run_timers(&mut self, env: &mut Env) {
        if self.next_deadline().is_some_and(|due| due <= env.now()) {
            self.responder
                .on_timer(env.now(), &mut |frame| env.outbox().push(frame));
        }
    }
}

/// The guest's addresses.
impl GuestLink {
    /// The address that the guest uses, unless that IP version is off.
    #[inline]
    pub(crate) fn guest_address(&self, family: Family) -> Option<Addr> {
        self.responder.guest_address(family)
    }

    pub(crate) fn guest_link_local(&self) -> Option<Addr> {
        self.responder.guest_link_local()
    }

    /// Whether the guest was given `addr`, or has shown that it has it.
    pub(crate) fn guest_has(&self, addr: Addr) -> bool {
        self.responder.guest_has(addr)
    }

    /// Where a flow from `source` finds the guest.
    pub(crate) fn address_for(&self, source: Addr) -> Option<Addr> {
        let usual = self.guest_address(source.family());
        let wants_link_local = is_link_local_v6(source) || usual.is_some_and(is_link_local_v6);
        self.guest_link_local()
            .filter(|_| wants_link_local)
            .or(usual)
    }

    /// The guest used `addr` on the host from which it has migrated.
    pub(crate) fn on_migration(&mut self, addr: Addr) {
        self.responder.on_migration(addr);
    }

    pub(crate) fn presence(&self, addr: Addr) -> Presence {
        if self.is_claimed(addr) || !self.responder.can_ask(addr.family()) {
            Presence::Present
        } else if self.absent[addr.family()] == Some(addr) {
            Presence::Absent
        } else {
            Presence::Unknown
        }
    }

    fn is_claimed(&self, addr: Addr) -> bool {
        self.responder.has_claimed(addr) && self.doubted[addr.family()] != Some(addr)
    }

    /// The guest is silent at `addr`, and may have dropped it since it claimed it. Both IP versions are
    /// asked again, to tell that from a guest that is stalled. Returns the presence of `addr`.
    pub(crate) fn on_unanswered(&mut self, addr: Addr, env: &mut Env) -> Presence {
        if !self.is_claimed(addr) {
            return self.on_probe_timeout(addr, env);
        }
        // A probe is for the address that the guest was given, and another IPv4 address would get none.
        let given =
            self.responder.config().families[addr.family()].map(|network| network.address.addr());
        if self.guest_address(addr.family()) == Some(addr)
            && (given == Some(addr) || addr.family() == Family::V6)
        {
            self.doubted = PerFamily::from_fn(|family| self.guest_address(family));
            self.absent[addr.family()] = None;
            Family::ALL
                .into_iter()
                .for_each(|family| self.probe(family, env));
        }
        self.presence(addr)
    }

    /// Asks the guest for its address of `family`, unless it has shown that or was asked just now.
    pub(crate) fn probe(&mut self, family: Family, env: &mut Env) {
        let is_in_doubt = self
            .guest_address(family)
            .is_some_and(|addr| self.presence(addr) != Presence::Present);
        let is_due = self.probed[family].is_none_or(|last| env.now() >= last + PROBE_TIMEOUT / 2);
        if self.exists && is_in_doubt && is_due {
            self.probed[family] = Some(env.now());
            self.responder
                .look_for_guest(family, &mut |frame| env.outbox().push(frame));
        }
    }

    /// A [`probe`](Self::probe) for `addr` is [`PROBE_TIMEOUT`] old. A guest that has shown no
    /// address at all may be starting, so it is asked again.
    pub(crate) fn on_probe_timeout(&mut self, addr: Addr, env: &mut Env) -> Presence {
        let other = self.guest_address(addr.family().other());
        if other.is_some_and(|other| self.is_claimed(other)) {
            self.absent[addr.family()] = Some(addr);
        } else {
            Family::ALL
                .into_iter()
                .for_each(|family| self.probe(family, env));
        }
        self.presence(addr)
    }
}

/// The host's neighbours.
impl GuestLink {
    pub(crate) fn our_mac(&self) -> Mac {
        self.responder.config().mac
    }

    /// The MAC address that the guest sees for `addr`.
    pub(crate) fn mac_of(&self, addr: Addr) -> Mac {
        self.neighbours
            .get(&addr)
            .copied()
            .unwrap_or(self.our_mac())
    }

    /// Shows the guest a neighbour's own MAC address or, with `None`, ours again.
    pub(crate) fn set_neighbour(&mut self, addr: Addr, mac: Option<Mac>, env: &mut Env) {
        if !self.exists || self.guest_address(addr.family()).is_none() {
            return;
        }
        let previous = self.neighbours.remove(&addr);
        let Some(mac) = mac.filter(|_| self.neighbours.len() < MAX_NEIGHBOURS) else {
            return;
        };
        self.neighbours.insert(addr, mac);
        if previous != Some(mac) && env.guest_mac().is_unicast() {
            self.responder
                .announce(addr, mac, &mut |frame| env.outbox().push(frame));
        }
    }
}

pub(crate) fn is_link_local_v6(addr: Addr) -> bool {
    addr.family() == Family::V6 && addr.is_link_local()
}
