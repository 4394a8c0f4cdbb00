//! Synthetic addresses, for names whose lookups do not leave the host.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::ops::Range;
use std::time::{Duration, Instant};

use passt_inany::{Addr, Prefix};
use passt_rules::Name;

use crate::dns::secret::Secret;
use crate::dns::table::{AddressLease, NameTable};

/// `198.18.0.0/15` is for benchmarks (RFC 2544), so no public server has such an address.
const BENCHMARKING: Range<u32> = 0xc612_0000..0xc614_0000;
/// Most of the reserved `240.0.0.0/4`. It comes second, since Windows does not route it.
const RESERVED: Range<u32> = 0xf000_0000..0xff00_0000;
/// A shorter route is a default route, such as the two halves that VPNs install.
const MIN_ROUTE_LEN: u8 = 4;
/// The tries to find a start outside the host's routes.
const MAX_DRAWS: usize = 256;

/// A synthetic address for each name that the guest has looked up.
///
/// No address is given out twice, so one that a client has kept leads to its name or nowhere.
/// Each run starts at a random place, so after a restart the chance that a kept address is in
/// use again is the number of names looked up since, in 130,000.
#[derive(Debug)]
pub(crate) struct SyntheticAddresses {
    names: NameTable<Addr>,
    /// By a hash of the name. It may list addresses that `names` has forgotten.
    addresses: BTreeMap<u64, Ipv4Addr>,
    max_addresses: usize,
    /// What has not been given out, in order. Empty until the first is needed.
    unused: Vec<Range<u32>>,
    /// The parts of our ranges that the host has routes for.
    routed: Vec<Range<u32>>,
    secret: Secret,
}

impl SyntheticAddresses {
    /// What an entry of `addresses` takes, at most.
    const INDEX_COST: usize = 32;

    pub(crate) fn new(secret: Secret, limit: usize) -> Self {
        // The index has room for more than twice the names that fit.
        let index_limit = limit / 4;
        Self {
            names: NameTable::new(limit - index_limit),
            addresses: BTreeMap::new(),
            max_addresses: index_limit / Self::INDEX_COST,
            unused: Vec::new(),
            routed: Vec::new(),
            secret,
        }
    }

    pub(crate) fn set_routes(&mut self, routes: &[Prefix]) {
        let ranges = routes
            .iter()
            .filter(|route| route.prefix_len() >= MIN_ROUTE_LEN);
        let ranges = ranges.filter_map(|route| {
            let start = route.network().to_v4()?.to_bits();
            Some(start..start.saturating_add(1 << (32 - route.prefix_len())))
        });
        let overlaps = |route: &Range<u32>| {
            [BENCHMARKING, RESERVED]
                .iter()
                .any(|ours| route.start < ours.end && ours.start < route.end)
        };
        self.routed = ranges.filter(overlaps).collect();
    }

    /// Whether `addr` is ours: given out, or in our ranges with no route of the host's.
    pub(crate) fn covers(&self, addr: Addr) -> bool {
        addr.to_v4().map(Ipv4Addr::to_bits).is_some_and(|bits| {
            (BENCHMARKING.contains(&bits) || RESERVED.contains(&bits))
                && (self.route_of(bits).is_none() || self.name(addr).is_some())
        })
    }

    pub(crate) fn name(&self, addr: Addr) -> Option<Name> {
        self.names.latest(addr)
    }

    pub(crate) fn lease(&mut self, addr: Addr, name: &Name, now: Instant) -> Option<AddressLease> {
        self.names.lease(addr, name, now)
    }

    /// The address of `name`, which is given one if it has none. `None` if all are used up.
    pub(crate) fn address(&mut self, name: &Name, now: Instant) -> Option<Addr> {
        let hash = self.secret.hash(name.as_str());
        let known = self.addresses.get(&hash).copied().filter(|addr| {
            self.route_of(addr.to_bits()).is_none()
                && self.name((*addr).into()).as_ref() == Some(name)
        });
        let addr = known.or_else(|| self.next_unused())?;
        self.names.insert(addr.into(), name, Duration::ZERO, now);
        if self.addresses.len() >= self.max_addresses {
            self.addresses
                .retain(|_, addr| self.names.latest((*addr).into()).is_some());
        }
        self.addresses.insert(hash, addr);
        Some(addr.into())
    }

    pub(crate) fn memory(&self) -> usize {
        self.names.memory() + self.addresses.len() * Self::INDEX_COST
    }

    /// Starts each range at a random address that the host has no route for.
    fn choose_starts(&mut self) {
        for range in [BENCHMARKING, RESERVED] {
            let mut start = range.start;
            for _ in 0..MAX_DRAWS {
                start = range.start + (self.secret.random() % range.len() as u64) as u32;
                if self.route_of(start).is_none() {
                    break;
                }
            }
            self.unused.extend([start..range.end, range.start..start]);
        }
    }

    fn next_unused(&mut self) -> Option<Ipv4Addr> {
        if self.unused.is_empty() {
            self.choose_starts();
        }
        loop {
            let at = self.unused.iter().position(|range| !range.is_empty())?;
            let bits = self.unused[at].next()?;
            match self.route_of(bits) {
                Some(route) => self.unused[at].start = route.end,
                // Some programs take these endings for a network or a broadcast.
                None if matches!(bits as u8, 0 | 255) => {}
                None => return Some(Ipv4Addr::from_bits(bits)),
            }
        }
    }

    fn route_of(&self, bits: u32) -> Option<Range<u32>> {
        self.routed
            .iter()
            .find(|route| route.contains(&bits))
            .cloned()
    }
}

/// Whether `addr` is in the range from which tunnels on the host answer every name.
pub(crate) fn is_benchmarking(addr: Addr) -> bool {
    addr.to_v4()
        .is_some_and(|addr| BENCHMARKING.contains(&addr.to_bits()))
}
