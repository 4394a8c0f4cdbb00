//! Moving a relay to another thread or another host.

use passt_inany::Endpoint;
use passt_tcp::{Connection, Snapshot};

use super::Relay;
use crate::io::{EntryId, Env};
use crate::tcp::Resources;
use crate::tcp::inspect::Filter;

impl Relay {
    /// The bytes that it has carried, if a thread without the gatekeeper can carry it on.
    pub(in crate::tcp) fn bytes_if_movable(&self) -> Option<u64> {
        let connection = &self.connection;
        // Once it is over for the guest, its endpoints may be another connection's.
        let stays = self.filter.is_some()
            || self.waiting.is_some()
            || connection.is_opening()
            || connection.is_over_for_guest();
        (!stays).then(|| connection.bytes_from_guest() + connection.bytes_to_guest())
    }

    pub(in crate::tcp) fn change_thread(&mut self, from: &mut Resources, to: &mut Resources) {
        self.connection.change_pool(&mut from.pool, &mut to.pool);
    }

    pub(in crate::tcp) fn peer(&self) -> Endpoint {
        self.peer
    }

    /// The guest's side of the connection, if that can go on elsewhere.
    pub(in crate::tcp) fn snapshot(
        &mut self,
        id: EntryId,
        resources: &mut Resources,
        env: &mut Env,
    ) -> Option<Snapshot> {
        if self.filter.as_deref().is_some_and(Filter::is_needed) {
            return None;
        }
        self.with_host(id, resources, env, |connection, host| {
            connection.snapshot(host.socket)
        })
    }

    pub(in crate::tcp) fn take_filter(&mut self) -> Option<Box<Filter>> {
        self.filter.take()
    }

    /// Goes on from `saved`. Returns whether that makes sense, and there is room for its data.
    pub(in crate::tcp) fn restore(
        &mut self,
        id: EntryId,
        saved: &Snapshot,
        filter: Option<Box<Filter>>,
        resources: &mut Resources,
        env: &mut Env,
    ) -> bool {
        self.filter = filter;
        if saved.shut_down {
            self.socket.note_shut_down();
        }
        let restored = self.with_host(id, resources, env, |_, host| {
            Connection::restore(saved, host)
        });
        restored
            .map(|restored| self.connection = restored)
            .is_some()
    }
}
