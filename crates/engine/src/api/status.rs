//! Describing flows to the caller.

use std::sync::Arc;
use std::time::Duration;

use crate::io::EntryId;
use passt_inany::Endpoint;
use passt_rules::{Direction, Name, Protocol, Rule};
use passt_tcp::ConnectionState;

/// Names a flow while it lasts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FlowId(Table, EntryId);

/// Which table a flow is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Table {
    Streams,
    Datagrams,
}

impl FlowId {
    /// The id as a number, to be kept outside of the process.
    pub const fn to_bits(self) -> u64 {
        self.1.to_bits() << 1 | self.0 as u64
    }

    /// The reverse of [`FlowId::to_bits`].
    pub const fn from_bits(bits: u64) -> Self {
        let table = if bits & 1 == 0 {
            Table::Streams
        } else {
            Table::Datagrams
        };
        Self(table, EntryId::from_bits(bits >> 1))
    }

    pub(crate) fn stream(id: EntryId) -> Self {
        Self(Table::Streams, id)
    }

    pub(crate) fn datagrams(id: EntryId) -> Self {
        Self(Table::Datagrams, id)
    }

    pub(crate) fn entry(self) -> (Table, EntryId) {
        (self.0, self.1)
    }
}

/// One flow at one moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FlowStatus {
    /// Its identity while it lasts.
    pub id: FlowId,
    /// What it carries.
    pub protocol: Protocol,
    /// Who opened it.
    pub direction: Direction,
    /// It bypasses the link.
    pub spliced: bool,
    /// The guest's end. For ping, the port is the identifier.
    pub guest: Endpoint,
    /// The other end, as the guest sees it.
    pub guest_peer: Endpoint,
    /// Our socket on the host, if there is one now.
    pub host: Option<Endpoint>,
    /// The other end, as it really is.
    pub host_peer: Option<Endpoint>,

    /// How far it has come.
    pub state: FlowState,
    /// How long ago it was opened.
    pub age: Duration,
    /// The payload bytes that the guest has sent.
    pub bytes_from_guest: u64,
    /// The payload bytes that the guest was sent.
    pub bytes_to_guest: u64,
    /// Its SNI or latest `Host`, or else one that resolved to its address.
    pub name: Option<Arc<Name>>,
    /// The rule that allows it, if any does.
    pub rule: Option<Arc<Rule>>,
}

/// How far a flow has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FlowState {
    /// It waits for [`Engine::decide`](crate::Engine::decide), for an answer, or for its name to be resolved.
    Undecided,
    /// A TCP connection.
    Tcp(ConnectionState),
    /// Datagrams have gone one way only.
    Unanswered,
    /// Datagrams have gone both ways.
    Answered,
}

impl FlowState {
    /// A word to show to people.
    pub fn name(self) -> &'static str {
        match self {
            Self::Undecided => "undecided",
            Self::Tcp(state) => state.name(),
            Self::Unanswered => "unanswered",
            Self::Answered => "answered",
        }
    }
}

/// Why a flow has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CloseReason {
    /// Both sides closed, and everything arrived.
    Finished,
    /// A side reset it, or went silent.
    Reset,
    /// Nothing listens at its destination.
    Refused,
    /// Its destination cannot be reached.
    Unreachable,
    /// Datagrams stopped for long enough, or every query was answered.
    Expired,
    /// It was idle, and descriptors or ports were short; or its port was needed for a forward.
    Evicted,
    /// New rules deny it, the rules deny a name in its stream, or its quota is used up.
    Denied,
    /// The caller ended it, or the engine.
    Ended,
    /// It has left with the saved state.
    Migrated,
}

/// How much of a rule's `upload` is left.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QuotaStatus {
    /// The rule.
    pub rule: Rule,
    /// The bytes that its flows may send in all.
    pub limit: u64,
    /// The bytes that they may still send.
    pub left: u64,
}
