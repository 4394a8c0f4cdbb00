//! Taking connections out of the table for a migration, and putting them back.

use std::io;

use passt_inany::Endpoint;
use passt_tcp::{Connection, Reset, Seq, Snapshot};

use super::dial::Dialed;
use super::inspect::Filter;
use super::relay::{Relay, send_reset};
use super::{Kind, Stream, Streams};
use crate::api::CloseReason;
use crate::io::{Counter, EntryId, Env, Key, LinkKey, Socket};
use crate::policy::{Context, Grant, Origin};

/// What a connection needs to go on in this engine, beside its socket and its snapshot.
#[derive(Debug)]
pub(crate) struct Suspended {
    grant: Grant,
    filter: Option<Box<Filter>>,
}

impl From<Grant> for Suspended {
    fn from(grant: Grant) -> Self {
        Self {
            grant,
            filter: None,
        }
    }
}

impl Streams {
    /// The guest's side of each connection that can go on elsewhere. They stay usable.
    pub(crate) fn snapshots(&mut self, env: &mut Env) -> Vec<(EntryId, Origin, LinkKey, Snapshot)> {
        let ids = self.ids_where(Stream::is_relay).into_iter();
        let snapshots = ids.filter_map(|id| {
            let Stream {
                grant,
                kind: Kind::Relay(relay),
                ..
            } = self.flows.get_mut(id)?
            else {
                return None;
            };
            let snapshot = relay.snapshot(id, &mut self.resources, env)?;
            Some((id, *grant.origin(), *relay.key(), snapshot))
        });
        snapshots.collect()
    }

    /// The socket of a connection over the link.
    pub(crate) fn socket(&self, id: EntryId) -> Option<&dyn Socket> {
        self.flows
            .get(id)?
            .kind
            .sockets()
            .next()
            .map(|(_, socket)| socket)
    }

    /// Takes a connection out without a word to either side. Returns its socket's peer too.
    pub(crate) fn suspend(
        &mut self,
        id: EntryId,
        cx: &mut Context<'_>,
    ) -> Option<(Suspended, Box<dyn Socket>, Endpoint)> {
        let Stream {
            grant,
            kind: Kind::Relay(mut relay),
            ..
        } = self.remove(id, CloseReason::Migrated, cx)?
        else {
            return None;
        };
        let (filter, peer) = (relay.take_filter(), relay.peer());
        Some((
            Suspended { grant, filter },
            relay.into_socket(&mut self.resources, cx.env),
            peer,
        ))
    }

    /// Lets a connection go on from `saved`, through `socket`, whose peer is `peer`.
    pub(crate) fn resume(
        &mut self,
        suspended: Suspended,
        key: LinkKey,
        saved: &Snapshot,
        (socket, peer): (Box<dyn Socket>, Endpoint),
        cx: &mut Context<'_>,
    ) -> io::Result<()> {
        // The guest may have a newer connection with the endpoints of one that it is done with.
        let table_key = match saved.guest_closed && saved.peer_close_acked {
            true => cx.env.unique_key(),
            false => Key::Link(key),
        };
        if let Some(stale) = self.flows.find(&table_key) {
            self.close(stale, CloseReason::Reset, cx);
        }
        // A connection needs its place in the table to be restored.
        let placeholder = Connection::to_guest(Seq(0), saved.receive_mss, cx.env.now());
        let kind = Kind::Relay(Relay::new(
            key,
            placeholder,
            Dialed::new(socket, peer),
            cx.link,
        ));
        let id = self
            .insert_as(table_key, suspended.grant, kind, cx)
            .ok_or(io::Error::other("there is no room for it"))?;
        if let Some(Kind::Relay(relay)) = self.flows.get_mut(id).map(|stream| &mut stream.kind)
            && relay.restore(id, saved, suspended.filter, &mut self.resources, cx.env)
        {
            self.wake(id, cx.env);
            return Ok(());
        }
        self.close(id, CloseReason::Reset, cx);
        Err(io::Error::other(
            "its state is impossible, or holds too much data",
        ))
    }

    /// Tells the guest that a saved connection cannot go on.
    pub(crate) fn reset_saved(key: &LinkKey, reset: Reset, cx: &mut Context<'_>) {
        send_reset(key, cx.link.our_mac(), reset, cx.env);
        cx.env.count(Counter::TcpResets, 1);
    }

    /// The guest runs elsewhere. Each connection over the link delivers what it has, and is reset.
    pub(crate) fn abandon(&mut self, env: &mut Env) {
        for id in self.ids_where(Stream::is_relay) {
            self.dismiss_guest(id, env);
        }
    }
}
