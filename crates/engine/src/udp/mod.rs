//! UDP and ping: flows that relay datagrams between two ends.
//!
//! Sockets are unconnected, and one serves all flows of a client's port. Its peers thus see one
//! source port, which hole punching needs, and yet the port is bound exclusively, so that no other
//! process can get the replies. What arrives from anyone else is dropped, unless it may be an
//! answer; see `multicast::receive`.
//!
//! All of this stays with the first thread: a port has one socket, and its flows must agree on
//! lookups, groups and forwards.

mod activity;
mod asked;
mod bind;
mod close;
mod ends;
mod evict;
mod flow;
mod listen;
mod lookups;
mod multicast;
mod open;
mod receive;
mod resolvers;
mod sockets;

use std::time::Instant;

use passt_flow::Table;
use passt_linux::{Inbox, Interest};
use passt_wire::{Packet, Sink};

use self::flow::{Fate, Flow};
use self::multicast::Groups;
use self::sockets::{SharedSocket, Sockets};
use crate::api::{Config, FlowStatus};
use crate::io::{EntryId, Env, Key, LinkKey, Side, SocketId};
use crate::link::DatagramBatch;
use crate::link::icmp::GuestError;
use crate::policy::Context;

/// The guest's UDP and ping flows, their sockets, and its multicast groups.
pub(crate) struct Datagrams {
    flows: Table<Key, Flow>,
    sockets: Sockets,
    groups: Groups,
    /// It is taken out while its messages are relayed.
    inbox: Option<Inbox>,
    has_warned_about_ping: bool,
}

impl Datagrams {
    pub(crate) fn new(config: &Config, hash_key: [u8; 16]) -> Self {
        Self {
            flows: Table::new(config.max_flows, hash_key),
            sockets: Sockets::new(config.max_datagram_sockets),
            groups: Groups::new(&config.guest),
            inbox: None,
            has_warned_about_ping: false,
        }
    }

    #[inline]
    pub(crate) fn find(&self, key: &LinkKey) -> Option<EntryId> {
        self.flows.find(&Key::Link(*key))
    }

    pub(crate) fn contains(&self, id: EntryId) -> bool {
        self.flows.get(id).is_some()
    }

    /// Gives a flow datagrams that came from one side. Without `link`, frames wait in the outbox.
    #[inline]
    pub(crate) fn relay(
        &mut self,
        id: EntryId,
        from: Side,
        batch: DatagramBatch<'_>,
        link: Option<&mut dyn Sink>,
        cx: &mut Context<'_>,
    ) {
        if let Some(flow) = self.flows.get_mut(id) {
            flow.relay(id, from, batch, link, &mut self.sockets, cx);
            let deadline = flow.deadline(cx.gate.topology());
            self.flows.wake_by(id, deadline);
        }
    }

    pub(crate) fn on_guest_error(&mut self, id: EntryId, error: GuestError, cx: &mut Context<'_>) {
        self.handle(id, cx, |flow, _, _| flow.on_guest_error(error));
    }

    /// Takes an IGMP or MLD packet of the guest's.
    pub(crate) fn on_membership(&mut self, packet: &Packet<'_>, env: &mut Env) {
        self.groups.on_message(packet, env);
    }

    pub(crate) fn on_ready(&mut self, id: SocketId, ready: Interest, env: &mut Env) {
        if let Some(shared) = self.sockets.get_mut(id) {
            shared.on_ready(id, ready, env);
        }
    }

    pub(crate) fn next_deadline(&self) -> Option<Instant> {
        self.flows
            .next_deadline()
            .into_iter()
            .chain(self.groups.next_deadline())
            .min()
    }

    #[inline]
    pub(crate) fn run_timers(&mut self, cx: &mut Context<'_>) {
        while let Some(id) = self.flows.pop_due(cx.env.now()) {
            self.handle(id, cx, |flow, sockets, cx| flow.on_timer(id, sockets, cx));
        }
        self.groups.run(&self.sockets, cx);
    }

    /// Calls a flow's handler, and does what that asks for.
    fn handle(
        &mut self,
        id: EntryId,
        cx: &mut Context<'_>,
        handler: impl FnOnce(&mut Flow, &mut Sockets, &mut Context<'_>) -> Fate,
    ) {
        let Some(flow) = self.flows.get_mut(id) else {
            return;
        };
        match handler(flow, &mut self.sockets, cx) {
            Fate::Keep => {
                let deadline = flow.deadline(cx.gate.topology());
                self.flows.wake_by(id, deadline);
            }
            Fate::Close(reason) => self.close(id, reason, cx),
            Fate::FallBack => self.fall_back(id, cx),
        }
    }

    /// A guest has attached, which is yet to be asked for its groups.
    pub(crate) fn on_link_up(&mut self, now: Instant) {
        self.groups.on_link_up(now);
    }

    pub(crate) fn on_link_gone(&mut self, now: Instant) {
        self.groups.on_link_gone(now);
    }

    /// The host's interfaces may have changed, on which it joins groups.
    pub(crate) fn on_host_changed(&mut self, now: Instant) {
        self.groups.invalidate(now);
    }

    /// Whether datagrams wait for room in a socket.
    pub(crate) fn has_backlog(&self) -> bool {
        self.sockets.iter().any(|(_, shared)| shared.has_backlog())
    }

    pub(crate) fn has_socket(&self, id: SocketId) -> bool {
        self.sockets.get(id).is_some()
    }

    pub(crate) fn socket_count(&self) -> usize {
        self.sockets.len()
    }

    pub(crate) fn statuses_after(
        &self,
        last: Option<EntryId>,
        now: Instant,
    ) -> impl Iterator<Item = FlowStatus> {
        self.flows
            .iter_after(last)
            .map(move |(id, flow)| flow.status(id, &self.sockets, now))
    }

    pub(crate) fn memory_in_use(&self) -> usize {
        self.flows.len() * size_of::<Flow>() + self.sockets.len() * size_of::<SharedSocket>()
    }

    pub(crate) fn shrink_to_fit(&mut self) {
        self.inbox.iter_mut().for_each(Inbox::shrink_to_fit);
        self.sockets.shrink_to_fit();
    }
}
