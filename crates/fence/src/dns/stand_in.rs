//! Addresses that stand for names which only a proxy resolves.

use std::collections::{BTreeMap, HashMap};
use std::net::Ipv4Addr;
use std::sync::Arc;

use passt_inany::Addr;
use passt_rules::Name;

/// `198.18.0.0/15` is for benchmarks (RFC 2544), so no real server has such an address.
const FIRST: u32 = Ipv4Addr::new(198, 18, 0, 0).to_bits();
const RANGE_LEN: u32 = 1 << 17;

/// A stand-in address for each name that the guest has looked up.
///
/// A name keeps its address until it is the least recently asked for of too many. Addresses
/// are given out in turn, so that a stale one leads nowhere for long before it is reused.
#[derive(Debug, Default)]
pub struct StandIns {
    by_name: HashMap<Arc<Name>, Lease>,
    by_address: HashMap<Ipv4Addr, Arc<Name>>,
    by_age: BTreeMap<u64, Ipv4Addr>,
    lookups: u64,
    last_offset: u32,
}

#[derive(Clone, Copy, Debug)]
struct Lease {
    address: Ipv4Addr,
    last_lookup: u64,
}

impl StandIns {
    /// The most names that have an address at once.
    pub const MAX_NAMES: usize = 16_384;

    /// Whether `addr` is in the range of stand-ins, given out or not.
    pub fn covers(addr: Addr) -> bool {
        addr.to_v4()
            .is_some_and(|addr| addr.to_bits().wrapping_sub(FIRST) < RANGE_LEN)
    }

    /// The address of `name`, which is given one if it has none.
    pub fn address(&mut self, name: &Name) -> Ipv4Addr {
        self.lookups += 1;
        let address = match self.by_name.get_mut(name) {
            Some(lease) => {
                self.by_age.remove(&lease.last_lookup);
                lease.last_lookup = self.lookups;
                lease.address
            }
            None => self.assign(Arc::new(*name)),
        };
        self.by_age.insert(self.lookups, address);
        address
    }

    /// The name that `addr` stands for.
    pub fn name(&self, addr: Addr) -> Option<&Arc<Name>> {
        self.by_address.get(&addr.to_v4()?)
    }

    fn assign(&mut self, name: Arc<Name>) -> Ipv4Addr {
        if self.by_name.len() >= Self::MAX_NAMES
            && let Some((_, oldest)) = self.by_age.pop_first()
            && let Some(name) = self.by_address.remove(&oldest)
        {
            self.by_name.remove(&name);
        }
        let lease = Lease {
            address: self.next_free(),
            last_lookup: self.lookups,
        };
        self.by_name.insert(name.clone(), lease);
        self.by_address.insert(lease.address, name);
        lease.address
    }

    /// The range is several times larger than the table, so this ends.
    fn next_free(&mut self) -> Ipv4Addr {
        loop {
            self.last_offset = (self.last_offset + 1) % RANGE_LEN;
            let address = Ipv4Addr::from_bits(FIRST + self.last_offset);
            // Some programs take these endings for a network or a broadcast.
            let looks_ordinary = !matches!(address.octets(), [.., 0 | 255]);
            if looks_ordinary && !self.by_address.contains_key(&address) {
                return address;
            }
        }
    }
}
