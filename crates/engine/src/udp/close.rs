//! How datagram flows leave the table. Neither side is told.

use std::collections::BTreeSet;

use super::Datagrams;
use super::flow::Flow;
use crate::api::CloseReason;
use crate::io::{EntryId, SocketId};
use crate::policy::{Context, Review};

impl Datagrams {
    pub(crate) fn close(&mut self, id: EntryId, reason: CloseReason, cx: &mut Context<'_>) {
        self.remove(id, reason, cx);
    }

    pub(crate) fn close_all(&mut self, cx: &mut Context<'_>) {
        self.close_where(CloseReason::Ended, |_| true, cx);
    }

    pub(super) fn remove(
        &mut self,
        id: EntryId,
        reason: CloseReason,
        cx: &mut Context<'_>,
    ) -> Option<Flow> {
        let (flow, now) = (self.flows.remove(id)?, cx.env.now());
        let status = || flow.status(id, &self.sockets, now);
        cx.gate.on_closed(flow.grant(), reason, status, cx.env);
        flow.sockets()
            .for_each(|socket| self.sockets.release(socket));
        Some(flow)
    }

    fn close_where(
        &mut self,
        reason: CloseReason,
        is_wanted: impl Fn(&Flow) -> bool,
        cx: &mut Context<'_>,
    ) -> usize {
        let wanted = self.flows.iter().filter(|(_, flow)| is_wanted(flow));
        let ids: Vec<_> = wanted.map(|(id, _)| id).collect();
        ids.iter().for_each(|id| self.close(*id, reason, cx));
        ids.len()
    }

    /// Closes `sockets`, and ends the flows that use them. Returns the number of those.
    pub(super) fn close_sockets(
        &mut self,
        sockets: &BTreeSet<SocketId>,
        cx: &mut Context<'_>,
    ) -> usize {
        let is_in_use = |id: &SocketId| {
            self.sockets
                .get(*id)
                .is_some_and(|shared| shared.is_in_use())
        };
        let is_affected = |flow: &Flow| flow.sockets().any(|socket| sockets.contains(&socket));
        let count = match sockets.iter().any(is_in_use) {
            true => self.close_where(CloseReason::Evicted, is_affected, cx),
            false => 0,
        };
        sockets.iter().for_each(|id| self.sockets.close(*id));
        count
    }

    /// Has each flow judged again, after the rules have changed.
    pub(crate) fn review(&mut self, cx: &mut Context<'_>) {
        for id in self.flows.iter().map(|(id, _)| id).collect::<Vec<_>>() {
            if let Some(flow) = self.flows.get_mut(id)
                && let Review::Close(reason) = flow.review(cx)
            {
                self.close(id, reason, cx);
            }
        }
        self.stop_sharing(cx);
        self.groups.invalidate(cx.env.now());
    }
}
