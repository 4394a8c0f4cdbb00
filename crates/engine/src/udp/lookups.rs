//! A flow to port 53: telling DNS from other traffic, and showing the gatekeeper its messages.

use std::time::Instant;

use passt_fence::QueryAction;
use passt_fence::dns::{PendingQueries, is_query};
use passt_wire::Bytes;

use crate::io::{Charge, Side};
use crate::policy::{Context, Gatekeeper, Grant};

/// What becomes of a message.
pub(super) enum Screened {
    /// This goes on in its place.
    Pass(Vec<u8>),
    /// This goes back to its sender.
    Reply(Vec<u8>),
    Drop,
}

#[derive(Debug)]
pub(super) struct Lookups {
    pending: PendingQueries,
    /// The guest has sent something that is no query.
    has_other_traffic: bool,
    charge: Charge,
}

pub(super) fn copy(datagram: Bytes<'_>) -> Vec<u8> {
    let mut message = vec![0; datagram.len()];
    datagram.copy_to(&mut message);
    message
}

impl Lookups {
    pub(super) fn for_grant(grant: &Grant, cx: &Context<'_>) -> Option<Self> {
        Some(Self {
            pending: cx.gate.pending_queries(grant)?,
            has_other_traffic: false,
            charge: cx.env.budget().charge(),
        })
    }

    /// Whether the flow may end soon after its last answer.
    pub(super) fn is_all_dns(&self) -> bool {
        !self.has_other_traffic
    }

    /// Whether datagrams from that side must go through [`Self::screen`].
    #[inline]
    pub(super) fn reads(&self, from: Side, gate: &Gatekeeper) -> bool {
        gate.reads_lookups() || (from == Side::Guest && !self.has_other_traffic)
    }

    pub(super) fn screen(
        &mut self,
        from: Side,
        datagram: Bytes<'_>,
        grant: &Grant,
        cx: &mut Context<'_>,
    ) -> Screened {
        let message = copy(datagram);
        if from == Side::Host {
            let answer = cx.gate.answer(&mut self.pending, message, cx.env);
            self.charge.resize(self.pending.memory());
            return answer.map_or(Screened::Drop, Screened::Pass);
        }
        self.has_other_traffic |= !is_query(&message);
        if !cx.gate.reads_lookups() {
            return Screened::Pass(message);
        }
        let action = cx.gate.lookup(grant, &mut self.pending, message, cx.env);
        if !self.charge.resize(self.pending.memory()) {
            // The client asks again, as after any loss.
            self.pending = PendingQueries::new(self.pending.server());
            self.charge.resize(0);
        }
        match action {
            QueryAction::Forward(query) => Screened::Pass(query),
            QueryAction::Reply(reply) => Screened::Reply(reply),
            QueryAction::Drop => Screened::Drop,
        }
    }

    /// When [`Self::overdue_answer`] has one.
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.pending.deadline()
    }

    pub(super) fn overdue_answer(&mut self, cx: &mut Context<'_>) -> Option<Vec<u8>> {
        cx.gate.answer_overdue(&mut self.pending, cx.env)
    }

    /// Our own answer, if we have one, to a query that no resolver can be asked.
    pub(super) fn answer_unreachable(
        &mut self,
        query: &[u8],
        cx: &mut Context<'_>,
    ) -> Option<Vec<u8>> {
        cx.gate.answer_unreachable(&mut self.pending, query, cx.env)
    }
}
