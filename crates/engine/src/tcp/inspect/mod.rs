//! What stands between a connection and its socket while the stream is inspected.
//!
//! To the connection, a filter is a socket that sometimes takes less than it is offered. It copies
//! what is to be judged, so a guest that changes its memory afterwards changes nothing. On the
//! flow's next turn the gatekeeper judges the copy, and what passes goes to the real socket. Once
//! nothing more has to be read the filter goes away, and the connection is an ordinary one.

mod filtered;
mod lookups;
mod names;
mod refusal;

use std::io;
use std::time::Instant;

use passt_wire::SpanMut;

pub(super) use self::filtered::Filtered;
use self::lookups::LookupFilter;
use self::names::NameFilter;
use self::refusal::Refusal;
use super::socket::Peer;
use crate::api::CloseReason;
use crate::io::{Budget, Charge};
use crate::policy::{Gatekeeper, Grant, Inspection};

/// The most bytes that are copied for reading at a time.
const READ_SIZE: usize = 4096;

#[derive(Debug)]
pub(super) struct Filter {
    kind: Kind,
    guest_end: StreamEnd,
    /// The connection holds data that we did not take, or waits for room.
    owes_room: bool,
    /// The connection has added or taken something since the filter last ran.
    has_changed: bool,
    charge: Charge,
}

#[expect(
    clippy::large_enum_variant,
    reason = "the largest is also the most common"
)]
#[derive(Debug)]
enum Kind {
    Names(NameFilter),
    Lookups(LookupFilter),
    Refusal(Refusal),
}

/// How far the end of the guest's stream has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum StreamEnd {
    Unseen,
    Held,
    Passed,
}

/// What the connection has to do after the filter has run.
#[derive(Debug, Default)]
pub(super) struct Outcome {
    pub(super) socket_failed: bool,
    pub(super) has_data_for_guest: bool,
    /// The filter takes data again, or has gone.
    pub(super) has_room: bool,
    /// The filter stands in for the server from here on.
    pub(super) is_refused: bool,
    /// The filter is to be dropped.
    pub(super) is_done: bool,
}

/// Why a filter has stopped.
enum Stop {
    Close(CloseReason),
    /// The connection is denied, and this is for the guest.
    Refuse(Vec<u8>),
    SocketFailed,
}

impl From<io::Error> for Stop {
    fn from(_: io::Error) -> Self {
        Self::SocketFailed
    }
}

impl Filter {
    pub(super) fn for_grant(grant: &Grant, gate: &Gatekeeper, budget: &Budget) -> Option<Self> {
        let kind = match gate.inspection(grant)? {
            Inspection::Names {
                inspector,
                is_required,
            } => Kind::Names(NameFilter::new(inspector, is_required)),
            Inspection::Lookups {
                pending,
                has_server,
            } => Kind::Lookups(LookupFilter::new(pending, has_server)),
        };
        Some(Self {
            kind,
            guest_end: StreamEnd::Unseen,
            owes_room: false,
            has_changed: false,
            charge: budget.charge(),
        })
    }

    /// Has what is held judged, and moves data to and from the socket. An error ends the connection.
    pub(super) fn run(
        &mut self,
        peer: &mut Peer<'_>,
        grant: &mut Grant,
        gate: &mut Gatekeeper,
    ) -> Result<Outcome, CloseReason> {
        self.has_changed = false;
        let mut outcome = Outcome::default();
        let result = match &mut self.kind {
            Kind::Names(names) => names.run(peer, &mut self.guest_end, grant, gate, &mut outcome),
            Kind::Lookups(lookups) => {
                lookups.run(peer, &mut self.guest_end, grant, gate, &mut outcome)
            }
            Kind::Refusal(refusal) if refusal.deadline() <= peer.env().now() => {
                Err(Stop::Close(CloseReason::Denied))
            }
            Kind::Refusal(_) => Ok(()),
        };
        match result {
            Ok(()) => {}
            Err(Stop::SocketFailed) => outcome.socket_failed = true,
            Err(Stop::Close(reason)) => return Err(reason),
            Err(Stop::Refuse(reply)) => {
                outcome.is_refused = true;
                self.kind = Kind::Refusal(Refusal::new(reply, peer.env().now()));
                outcome.has_data_for_guest = true;
            }
        }
        if let Err(error) = self.update_charge() {
            peer.env().note_no_socket(&error);
            return Err(CloseReason::Reset);
        }
        outcome.has_room =
            self.owes_room && !outcome.socket_failed && (outcome.is_done || self.takes_data());
        self.owes_room &= !outcome.has_room;
        Ok(outcome)
    }

    fn takes_data(&self) -> bool {
        match &self.kind {
            Kind::Names(names) => names.takes_data(),
            Kind::Lookups(lookups) => lookups.room() > 0,
            Kind::Refusal(_) => true,
        }
    }

    /// Fails if all filters together hold too much.
    fn update_charge(&mut self) -> io::Result<()> {
        let memory = match &self.kind {
            Kind::Names(names) => names.memory(),
            Kind::Lookups(lookups) => lookups.memory(),
            Kind::Refusal(refusal) => refusal.memory(),
        };
        self.charge
            .resize(memory)
            .then_some(())
            .ok_or(io::ErrorKind::OutOfMemory.into())
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        match &self.kind {
            Kind::Names(names) => names.deadline(),
            Kind::Lookups(lookups) => lookups.deadline(),
            Kind::Refusal(refusal) => Some(refusal.deadline()),
        }
    }

    /// Whether it needs another turn, for which no event may come.
    pub(super) fn take_change(&mut self) -> bool {
        std::mem::take(&mut self.has_changed)
    }

    /// Whether it has bytes that the guest was told have arrived, and that the peer has yet to get.
    pub(super) fn holds_data(&self) -> bool {
        match &self.kind {
            Kind::Names(names) => names.holds_data(),
            Kind::Lookups(lookups) => lookups.holds_data(),
            Kind::Refusal(_) => false,
        }
    }

    /// Whether such bytes are worth waiting for once the guest has gone.
    fn has_deliverable_data(&self) -> bool {
        self.holds_data() && !matches!(&self.kind, Kind::Names(names) if names.awaits_rest())
    }

    /// Whether the connection is denied, and the guest is being told why.
    pub(super) fn is_refusing(&self) -> bool {
        matches!(self.kind, Kind::Refusal(_))
    }

    /// Whether another filter may take its place, as long as the guest has sent no data.
    pub(super) fn is_untouched(&self) -> bool {
        self.guest_end == StreamEnd::Unseen && matches!(self.kind, Kind::Names(_))
    }

    /// Whether the connection cannot go on without it, as it would have to after a migration.
    pub(super) fn is_needed(&self) -> bool {
        let is_optional = matches!(&self.kind, Kind::Names(names) if names.is_optional());
        !is_optional || self.guest_end == StreamEnd::Held
    }
}

/// Copies as much of `bytes` as fits, and returns how much that is.
fn copy_into(room: &[SpanMut<'_>], bytes: &[u8]) -> usize {
    room.iter().fold(0, |len, span| {
        let piece = &bytes[len..bytes.len().min(len + span.len())];
        span.copy_from(piece);
        len + piece.len()
    })
}
