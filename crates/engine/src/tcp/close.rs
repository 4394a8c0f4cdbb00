//! How a connection leaves the table, and what each side is told.

use passt_inany::Endpoint;

use super::open::Client;
use super::upload::Upload;
use super::{End, Fate, Kind, Resources, Stream, Streams};
use crate::api::CloseReason;
use crate::io::{Counter, EntryId, Env, Side, Socket};
use crate::link::{PROBE_TIMEOUT, Presence};
use crate::policy::{Context, Refusal, Review, Sent};

impl Streams {
    /// Carries out what a handler has returned.
    pub(crate) fn end(&mut self, id: EntryId, end: End, cx: &mut Context<'_>) {
        match end {
            End::Close(CloseReason::Finished) => self.finish(id, cx),
            End::Close(reason) => self.close(id, reason, cx),
            End::Unreachable(why) => {
                if let Some(relay) = self.relay_mut(id)
                    && let Some(syn) = relay.unanswered_syn()
                {
                    cx.link
                        .report_unreachable_syn(relay.key(), why, syn, cx.env);
                }
                self.close(id, CloseReason::Unreachable, cx);
            }
            End::Refused => self.fall_back(id, cx),
            End::Unanswered => self.on_unanswered(id, cx),
        }
    }

    /// Both sides have closed. A socket stays until its peer has the rest, so that a migration
    /// can take that along.
    fn finish(&mut self, id: EntryId, cx: &mut Context<'_>) {
        match self
            .relay_mut(id)
            .and_then(|relay| relay.await_delivery(cx.env.now()))
        {
            Some(deadline) => {
                // The guest may use the endpoints again. A new key is never taken.
                let _ = self.flows.rekey(id, cx.env.unique_key());
                self.flows.wake_by(id, deadline);
            }
            None => self.close(id, CloseReason::Finished, cx),
        }
    }

    fn on_unanswered(&mut self, id: EntryId, cx: &mut Context<'_>) {
        let Some(relay) = self.relay_mut(id) else {
            return;
        };
        match cx.link.on_unanswered(relay.key().guest.addr, cx.env) {
            Presence::Absent => return self.fall_back(id, cx),
            Presence::Unknown => relay.await_guest(cx.env.now() + PROBE_TIMEOUT),
            Presence::Present => {}
        }
        if let fate @ Fate::Keep(_) = relay.fate() {
            self.apply(id, fate);
        }
    }

    /// Starts again over the other IP version, if that is untried.
    #[cold]
    fn fall_back(&mut self, id: EntryId, cx: &mut Context<'_>) {
        let Some(origin) = self
            .flows
            .get(id)
            .and_then(|stream| stream.grant.origin().fallback())
        else {
            return self.close(id, CloseReason::Refused, cx);
        };
        let socket = match self
            .remove(id, CloseReason::Refused, cx)
            .map(|stream| stream.kind)
        {
            Some(Kind::Relay(relay)) => relay.into_socket(&mut self.resources, cx.env),
            Some(Kind::Splice(splice)) => splice.into_client(cx.env),
            _ => return,
        };
        self.open(origin, Client::Accepted(socket), cx);
    }

    /// Ends a connection. Unless it has finished, it is reset on both sides.
    pub(crate) fn close(&mut self, id: EntryId, reason: CloseReason, cx: &mut Context<'_>) {
        match self.remove(id, reason, cx).map(|stream| stream.kind) {
            Some(Kind::Relay(relay)) => relay.close(reason, &mut self.resources, cx.env),
            Some(Kind::Splice(splice)) => splice.close(reason, &mut self.resources, cx.env),
            Some(Kind::Undecided(client)) => client.refuse(Refusal::Denied, cx),
            Some(Kind::Away) | None => {}
        }
    }

    pub(super) fn close_all(&mut self, cx: &mut Context<'_>) {
        for id in self.ids_where(|_| true) {
            self.close(id, CloseReason::Ended, cx);
        }
    }

    /// Takes a connection out of the table without telling either side, so that a part of it can go on.
    pub(super) fn remove(
        &mut self,
        id: EntryId,
        mut reason: CloseReason,
        cx: &mut Context<'_>,
    ) -> Option<Stream> {
        let (stream, now) = (self.flows.remove(id)?, cx.env.now());
        if cx.env.limits().forget(id) {
            cx.gate.on_quota_exceeded(&stream.grant, cx.env);
            reason = CloseReason::Denied;
        }
        cx.gate
            .on_closed(&stream.grant, reason, || stream.status(id, now), cx.env);
        Some(stream)
    }

    /// Resets the guest's side of a connection, which then delivers what it has, and ends by itself.
    pub(super) fn dismiss_guest(&mut self, id: EntryId, env: &mut Env) {
        match self.flows.get_mut(id).map(|stream| &mut stream.kind) {
            Some(Kind::Relay(relay)) => relay.dismiss_guest(env),
            Some(Kind::Splice(splice)) => splice.dismiss_guest(),
            _ => {}
        }
        self.wake(id, env);
    }

    /// No guest will come back for the connections on the link. Their peers get the rest, and a reset.
    pub(crate) fn on_guest_lost(&mut self, env: &mut Env) {
        for id in self.ids_where(Stream::is_relay) {
            self.dismiss_guest(id, env);
        }
        // Those with something to send wait for room on a link that will have none.
        env.schedule().wake_blocked();
    }

    /// Has each connection judged again, after the rules have changed.
    pub(crate) fn review(&mut self, cx: &mut Context<'_>) {
        for id in self.ids_where(|_| true) {
            let Some(stream) = self.flows.get_mut(id) else {
                continue;
            };
            let review = match &mut stream.kind {
                Kind::Relay(relay) => relay.review(&mut stream.grant, cx.gate, cx.env),
                _ => cx.gate.review(&mut stream.grant, Sent::Nothing, cx.env),
            };
            cx.env.limits().set_quota(id, stream.grant.quota());
            if let Review::Close(reason) = review {
                self.close(id, reason, cx);
            }
        }
    }
}

impl Resources {
    /// Counts a connection that is reset. `upload` is only asked while the engine drains.
    pub(super) fn note_reset(&mut self, upload: impl FnOnce() -> Upload, env: &mut Env) {
        env.count(Counter::TcpResets, 1);
        if let Some(lost) = &mut self.lost {
            *lost += usize::from(upload().is_at_risk());
        }
    }

    /// Notes that `socket`, which we connected to `peer` and shut down first, has finished.
    pub(super) fn note_time_wait(
        &mut self,
        side: Side,
        socket: &dyn Socket,
        peer: Endpoint,
        env: &Env,
    ) {
        if let Ok(local) = socket.local() {
            self.time_waits.add(side, peer, local.port, env.now());
        }
    }
}
