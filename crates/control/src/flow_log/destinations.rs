//! Which destinations have had their first line.
//!
//! A destination is an event with its protocol, direction, address, port, name, rule and
//! reason. The guest chooses these, so the table is divided in a way that leaves one kind of
//! flood no means to hide another kind of event: denials have half of it, half of each half
//! is reserved for new addresses, and one address gets an eighth of a half.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;

use passt_rules::Direction;

use super::{FlowEvent, FlowRecord};

/// The most that is worth remembering for one destination: a record with the longest name
/// and rule, as a line or in memory.
pub(super) const DESTINATION_SIZE: usize = 1024;
/// The most destinations, however much room there is.
const MAX_DESTINATIONS: usize = 8192;

/// A keyed hash, so that a guest cannot make two of them alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Destination(u64);

/// The other end's address. Its denials are counted apart from its other events.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Peer {
    pub(super) address: IpAddr,
    is_denied: bool,
}

/// What the table knows about a record.
#[derive(Clone, Copy, Debug)]
pub(super) enum Seen {
    First(Peer, Destination),
    Again(Peer, Destination),
    /// There is no room for its destination.
    OnlyPeer(Peer),
    /// There is no room for its address.
    Nothing,
}

#[derive(Debug)]
pub(super) struct Destinations {
    /// The most for denials, and the most for all else.
    half: usize,
    hasher: RandomState,
    known: HashSet<Destination>,
    /// How many destinations each has.
    peers: HashMap<Peer, usize>,
    /// By `is_denied`.
    used: [Used; 2],
}

#[derive(Clone, Copy, Debug, Default)]
struct Used {
    peers: usize,
    /// Destinations after each peer's first.
    further: usize,
}

impl Destinations {
    /// As many as fit in `bytes`.
    pub(super) fn within(bytes: usize) -> Self {
        Self {
            half: (bytes / DESTINATION_SIZE).min(MAX_DESTINATIONS) / 2,
            hasher: RandomState::new(),
            known: HashSet::new(),
            peers: HashMap::new(),
            used: Default::default(),
        }
    }

    pub(super) fn note(&mut self, record: &FlowRecord) -> Seen {
        let peer = Peer {
            address: record.flow.guest_peer.ip(),
            is_denied: matches!(record.event, FlowEvent::Deny | FlowEvent::Audit),
        };
        let destination = self.destination(record);
        if self.known.contains(&destination) {
            return Seen::Again(peer, destination);
        }
        let used = &mut self.used[usize::from(peer.is_denied)];
        match self.peers.get_mut(&peer) {
            Some(count) if *count < self.half / 8 && used.further < self.half / 2 => {
                *count += 1;
                used.further += 1;
            }
            Some(_) => return Seen::OnlyPeer(peer),
            None if used.peers < self.half / 2 => {
                self.peers.insert(peer, 1);
                used.peers += 1;
            }
            None => return Seen::Nothing,
        }
        self.known.insert(destination);
        Seen::First(peer, destination)
    }

    fn destination(&self, record: &FlowRecord) -> Destination {
        let flow = &record.flow;
        // The client's port says nothing.
        let server = match flow.direction {
            Direction::Outbound => flow.guest_peer,
            Direction::Inbound => flow.guest,
        };
        Destination(self.hasher.hash_one((
            (record.event, flow.protocol, flow.direction),
            (flow.guest_peer.ip(), server.port(), &flow.name),
            (&record.rule, &record.reason),
        )))
    }
}
