//! Moving a connection between the first thread and another.

use super::dial::STREAM_INTEREST;
use super::{Kind, Stream, Streams};
use crate::io::{EntryId, Env, Key, Owner};

impl Streams {
    /// Has [`Self::take_active`] report from now on.
    pub(crate) fn track_activity(&mut self) {
        self.active = Some(Vec::new());
    }

    #[inline]
    pub(crate) fn note_active(&mut self, id: EntryId) {
        if let Some(active) = &mut self.active {
            active.push(id);
        }
    }

    /// A connection that has had a turn, or a frame on another queue.
    pub(crate) fn take_active(&mut self) -> Option<EntryId> {
        self.active.as_mut()?.pop()
    }

    /// A connection that must come back, since segments for it were reassembled here.
    pub(crate) fn take_missed(&mut self) -> Option<EntryId> {
        self.missed.pop()
    }

    /// The bytes that a connection has carried, if another thread can carry it on.
    pub(crate) fn bytes_if_movable(&self, id: EntryId) -> Option<u64> {
        match &self.flows.get(id)?.kind {
            Kind::Relay(relay) => relay.bytes_if_movable(),
            Kind::Splice(splice) => Some(splice.bytes_carried()),
            Kind::Undecided(_) | Kind::Away => None,
        }
    }

    /// Gives connection `id` to `other`, and keeps its place here. Returns its id there.
    pub(crate) fn lend_to(
        &mut self,
        id: EntryId,
        env: &mut Env,
        other: &mut Self,
        other_env: &mut Env,
    ) -> Option<EntryId> {
        // A move takes its data along whatever the pool's limit, so moves must not add up.
        if self.resources.pool.is_crowded() || other.resources.pool.is_crowded() {
            return None;
        }
        self.bytes_if_movable(id)
            .filter(|_| !env.limits().applies_to(id))?;
        let stream = self.flows.get(id)?;
        let key = match &stream.kind {
            Kind::Relay(relay) => Key::Link(*relay.key()),
            _ => other_env.unique_key(),
        };
        let place = Stream {
            grant: stream.grant.clone(),
            queued: false,
            kind: Kind::Away,
        };
        let there = other.flows.insert(key, None, place).ok()?;
        other_env.set_guest_mac(env.guest_mac());
        self.move_to(id, env, other, there, other_env);
        Some(there)
    }

    /// Puts the connection that is `there` back into its place, `id`.
    pub(crate) fn take_back(
        &mut self,
        id: EntryId,
        env: &mut Env,
        other: &mut Self,
        there: EntryId,
        other_env: &mut Env,
    ) {
        other.move_to(there, other_env, self, id, env);
        other.flows.remove(there);
    }

    /// Swaps a connection with the [`Kind::Away`] at its destination.
    fn move_to(
        &mut self,
        id: EntryId,
        env: &mut Env,
        to: &mut Self,
        to_id: EntryId,
        to_env: &mut Env,
    ) {
        let (Some(old), Some(new)) = (self.flows.get_mut(id), to.flows.get_mut(to_id)) else {
            return;
        };
        std::mem::swap(&mut old.kind, &mut new.kind);
        match &mut new.kind {
            Kind::Relay(relay) => relay.change_thread(&mut self.resources, &mut to.resources),
            Kind::Splice(splice) => self
                .resources
                .pipes
                .hand_over(splice.pipes_held(), &mut to.resources.pipes),
            Kind::Undecided(_) | Kind::Away => {}
        }
        for (side, socket) in new.kind.sockets() {
            env.network().unwatch(socket);
            // This takes the place in the kernel that was just given up.
            if let Err(error) = to_env.watch(socket, Owner::Stream(to_id, side), STREAM_INTEREST) {
                to_env.note_no_socket(&error);
            }
        }
        to_env.advance_to(env.now());
        to.wake(to_id, to_env);
    }
}
