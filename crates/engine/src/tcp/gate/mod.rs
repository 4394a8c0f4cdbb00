//! What stands between a connection and its socket while the fence reads it.
//!
//! To the connection, a gate is a socket with a small buffer. It copies what the guest sends,
//! so a guest that changes its memory afterwards changes nothing. On the flow's next turn the
//! copy is judged, and what passes goes to the real socket. A gate for an opening then goes
//! away, and the connection is an ordinary one.

mod host_socket;
mod lookups;
mod opening;

use std::io;
use std::time::Instant;

use passt_flow::FlowId;
use passt_tcp::HostSocket;

pub(super) use self::host_socket::Gated;
use self::lookups::Lookups;
use self::opening::{Outcome, Watch};
use super::TcpFlow;
use super::socket::Peer;
use crate::admit::Referee;
use crate::context::{Context, Fate};
use crate::kept::{Budget, Charge};
use crate::key::{Owner, Token};
use crate::label::Inspection;
use crate::side::Side;
use crate::status::CloseReason;

#[derive(Debug)]
pub(super) struct Gate {
    filter: Filter,
    queues: Queues,
    /// The connection holds data that we did not take, or waits for room.
    owes_room: bool,
    /// The connection has added or taken something since the gate was last attended to.
    has_changed: bool,
    charge: Charge,
}

#[derive(Debug)]
enum Filter {
    Opening(Watch),
    Lookups(Lookups),
    /// The opening has passed, but is not all in the socket yet.
    Open,
}

/// The guest's stream, on its way through.
#[derive(Debug, Default)]
struct Queues {
    /// Not judged, or not enough to judge.
    held: Vec<u8>,
    /// How much at the end of `held` has not been looked at.
    unseen: usize,
    passed: Vec<u8>,
    guest_end: StreamEnd,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum StreamEnd {
    #[default]
    Unseen,
    Held,
    Passed,
}

impl Queues {
    /// Writes what has passed, and then the end of the stream.
    fn flush(&mut self, peer: &mut Peer<'_>) -> io::Result<()> {
        if !self.passed.is_empty() {
            let sent = peer.send(&[self.passed[..].into()])?;
            self.passed.drain(..sent);
        }
        if self.guest_end == StreamEnd::Held && self.held.is_empty() && self.passed.is_empty() {
            self.guest_end = StreamEnd::Passed;
            peer.shutdown()?;
        }
        Ok(())
    }
}

impl Gate {
    fn new(inspection: Inspection, budget: &Budget) -> Self {
        let filter = match inspection {
            Inspection::Opening(real) => Filter::Opening(Watch::new(real)),
            Inspection::Lookups => Filter::Lookups(Lookups::with_server()),
            Inspection::StandIns => Filter::Lookups(Lookups::without_server()),
        };
        Self {
            filter,
            queues: Queues::default(),
            owes_room: false,
            has_changed: false,
            charge: budget.charge(),
        }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        match &self.filter {
            Filter::Opening(watch) => watch.deadline,
            Filter::Lookups(_) | Filter::Open => None,
        }
    }

    /// Whether it needs another turn, for which no event may come.
    pub(super) fn take_change(&mut self) -> bool {
        std::mem::take(&mut self.has_changed)
    }

    /// Whether it has bytes that the guest was told have arrived, and that the peer has yet to get.
    pub(super) fn holds_data(&self) -> bool {
        !(self.queues.held.is_empty() && self.queues.passed.is_empty())
    }

    /// Whether the connection cannot go on without it, as it would have to after a migration.
    pub(super) fn has_own_state(&self) -> bool {
        self.holds_data() || !matches!(self.filter, Filter::Open)
    }

    fn has_server(&self) -> bool {
        !matches!(&self.filter, Filter::Lookups(lookups) if !lookups.has_server())
    }

    /// Fails if all gates together hold too much.
    fn settle_charge(&mut self) -> io::Result<()> {
        let own = match &self.filter {
            Filter::Opening(watch) => watch.memory(),
            Filter::Lookups(lookups) => lookups.memory(),
            Filter::Open => 0,
        };
        let queues = self.queues.held.capacity() + self.queues.passed.capacity();
        let fits = self.charge.resize(own + queues);
        fits.then_some(()).ok_or(io::ErrorKind::OutOfMemory.into())
    }

    /// Judges what is held. Returns whether the connection may go on.
    fn judge(&mut self, referee: &mut Referee<'_>, context: &mut Context) -> bool {
        match &mut self.filter {
            Filter::Opening(watch) => match watch.judge(&mut self.queues, referee, context) {
                Outcome::Denied => return false,
                Outcome::Passed => self.filter = Filter::Open,
                Outcome::Watching => {}
            },
            Filter::Lookups(lookups) => lookups.judge(&mut self.queues, referee, context),
            Filter::Open => {}
        }
        true
    }

    /// Moves data to and from the socket.
    fn exchange(&mut self, peer: &mut Peer<'_>) -> io::Result<()> {
        if self.has_server() {
            let flushed = self.queues.flush(peer);
            if flushed.is_err() {
                self.queues.passed.clear();
            }
            if let Filter::Lookups(lookups) = &mut self.filter {
                lookups.read_from(peer)?;
            }
            flushed?;
        }
        Ok(())
    }
}

impl TcpFlow {
    /// Has the fence read the connection from here on.
    pub(crate) fn inspect(&mut self, inspection: Inspection, budget: &Budget) {
        self.gate = Some(Box::new(Gate::new(inspection, budget)));
    }

    pub(crate) fn is_inspected(&self) -> bool {
        self.gate.is_some()
    }

    /// Judges and passes on what the gate holds. Call it before each of the flow's turns.
    pub(crate) fn attend(
        &mut self,
        id: FlowId,
        referee: &mut Referee<'_>,
        context: &mut Context,
    ) -> Fate {
        if self.is_dialing() {
            return Fate::Keep(None);
        }
        while let Some(gate) = &mut self.gate {
            gate.has_changed = false;
            if !gate.judge(referee, context) {
                return Fate::Close(CloseReason::Denied);
            }
            let peer = &mut Peer {
                inner: &mut self.socket,
                scratch: &mut context.scratch,
                network: &mut *context.network,
                token: Token(Owner::Flow(id, Side::Host)),
            };
            if gate.exchange(peer).is_err() {
                self.connection.reset();
            }
            if let Filter::Lookups(lookups) = &mut gate.filter
                && lookups.release_answers(&gate.queues, referee, context)
            {
                self.connection.on_readable();
            }
            if let Err(error) = gate.settle_charge() {
                context.note_no_socket(&error);
                return Fate::Close(CloseReason::Reset);
            }
            if !self.make_room(id, context) {
                break;
            }
        }
        Fate::Keep(None)
    }

    /// Drops a gate that is done, and lets the connection write what it holds.
    /// Returns whether the gate has taken more.
    fn make_room(&mut self, id: FlowId, context: &mut Context) -> bool {
        let Some(gate) = &mut self.gate else {
            return false;
        };
        let is_done = matches!(gate.filter, Filter::Open) && !gate.holds_data();
        let is_due = gate.owes_room && (is_done || gate.room() > 0);
        gate.owes_room &= !is_due;
        if is_done {
            self.gate = None;
        }
        if is_due {
            self.with_host(id, context, |connection, host| connection.on_writable(host));
        }
        is_due && self.gate.is_some()
    }
}
