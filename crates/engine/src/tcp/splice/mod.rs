//! TCP from socket to socket, between the loopback interfaces of the host and a namespace.

mod half;
mod pipes;

use std::time::Instant;

use passt_inany::Endpoint;
use passt_linux::Interest;
use passt_tcp::{ConnectionState, Linger, Remainder};

use self::half::{Failure, Half};
pub(super) use self::pipes::Pipes;
use super::dial::Dialed;
use super::time_wait::allow_reuse;
use super::upload::{Stage, Upload};
use super::{End, Fate, Resources};
use crate::api::{CloseReason, FlowState, FlowStatus};
use crate::io::{EntryId, Env, Next, PerSide, Side, Socket, was_accepted};
use crate::policy::Origin;

#[derive(Debug)]
pub(super) struct Splice {
    sockets: PerSide<Box<dyn Socket>>,
    /// The stream from each side.
    halves: PerSide<Half>,
    /// Whom each socket talks to.
    peers: PerSide<Endpoint>,
    server: Side,
    connected: bool,
    /// A side is gone once its socket has failed, or the guest is dismissed. The other
    /// gets what had come from it, and then a reset.
    gone: PerSide<bool>,
    linger: Option<Box<Linger>>,
    /// The side that is left has everything, or takes no more.
    is_over: bool,
    /// The client ended its stream before the server did.
    client_closed_first: bool,
}

impl Splice {
    pub(super) fn new(origin: &Origin, client: Box<dyn Socket>, server: Dialed) -> Self {
        Self {
            sockets: PerSide::with(origin.side(), client, server.socket),
            halves: PerSide::default(),
            peers: PerSide::with(origin.side(), origin.client(), server.peer),
            server: origin.side().other(),
            connected: false,
            gone: PerSide::default(),
            linger: None,
            is_over: false,
            client_closed_first: false,
        }
    }

    pub(super) fn socket(&self, side: Side) -> &dyn Socket {
        &*self.sockets[side]
    }

    pub(super) fn on_ready(&mut self, side: Side, ready: Interest) {
        self.halves[side].on_source_ready(ready);
        self.halves[side.other()].on_destination_ready(ready);
        let has_failed = ready.contains(Interest::ERROR);
        if side == self.server && !self.connected {
            let error = || self.sockets[side].take_error();
            self.connected = !has_failed || error().is_some_and(|error| was_accepted(&error));
        }
        if has_failed {
            self.on_gone(side);
        }
    }

    fn on_gone(&mut self, side: Side) {
        if !std::mem::replace(&mut self.gone[side], true) {
            self.halves[side].end_at_received(&*self.sockets[side]);
        }
    }

    /// Takes nothing more from the guest. The peer still gets what the guest was told has arrived.
    pub(super) fn dismiss_guest(&mut self) {
        self.on_gone(Side::Guest);
    }

    /// Moves what can be moved, and returns when the flow needs its next turn.
    pub(super) fn serve(&mut self, id: EntryId, resources: &mut Resources, env: &mut Env) -> Next {
        if !self.connected {
            return Next::Event;
        }
        for from in Side::BOTH {
            self.pump(id, from, resources, env);
        }
        for from in Side::BOTH {
            self.pass_on_end(from);
        }
        if self.has_work() {
            return Next::Turn;
        }
        if let Some(gone) = Side::BOTH.into_iter().find(|side| self.gone[*side]) {
            self.is_over = self.gone[gone.other()] || !self.waits_after(gone, env.now());
        }
        Next::Event
    }

    fn pump(&mut self, id: EntryId, from: Side, resources: &mut Resources, env: &mut Env) {
        let (half, to) = (&mut self.halves[from], from.other());
        if self.gone[to] {
            return half.abandon(&mut resources.pipes);
        }
        let is_limited = half.has_work() && env.limits().applies_to(id);
        let now = env.now();
        let most = match is_limited.then(|| half.waiting(&*self.sockets[from])) {
            None => usize::MAX,
            // The end of a stream needs no allowance.
            Some(0) => 0,
            Some(_) => match env.limits().allowance(id, from, now) {
                Some(0) => {
                    env.limits().wait(id, from);
                    return half.hold(from);
                }
                Some(most) => most,
                None => {
                    half.abandon(&mut resources.pipes);
                    return self.on_gone(from);
                }
            },
        };
        let before = half.total;
        let moved = half.pump(
            &*self.sockets[from],
            &*self.sockets[to],
            &mut resources.pipes,
            &mut resources.scratch,
            most,
        );
        if is_limited {
            env.limits()
                .charge(id, from, (half.total - before) as usize);
        }
        env.count_traffic(from, half.total - before);
        match moved {
            Ok(()) => {}
            Err(Failure::Source) => self.on_gone(from),
            Err(Failure::Destination) => {
                half.abandon(&mut resources.pipes);
                self.on_gone(to);
            }
        }
    }

    fn pass_on_end(&mut self, from: Side) {
        let (half, to) = (&self.halves[from], from.other());
        // With both streams over, closing the sockets says the same.
        if !half.is_delivered() || half.shut_down || self.gone[to] || self.is_finished() {
            return;
        }
        self.halves[from].shut_down = true;
        let socket = &*self.sockets[to];
        if to == self.server {
            self.client_closed_first = true;
            allow_reuse(socket);
        }
        // The stream is whole, so the kernel may deliver it even if we are killed.
        socket.finish_on_close();
        if socket.shutdown().is_err() {
            self.on_gone(to);
        }
    }

    /// Whether the other side has yet to take what came from `gone`, and is worth the wait.
    fn waits_after(&mut self, gone: Side, now: Instant) -> bool {
        let mut remainder = Remainder::default();
        remainder.undelivered = self.undelivered(gone);
        remainder.unread = self.sockets[gone.other()].unread().unwrap_or(0);
        remainder.is_complete = !self.halves[gone].is_cut();
        let linger = self
            .linger
            .get_or_insert_with(|| Box::new(Linger::new(now)));
        linger.waits_for(remainder, now)
    }

    /// What we have acknowledged to `from`, and the other side has yet to. A FIN counts as one.
    fn undelivered(&self, from: Side) -> usize {
        let queued = self.sockets[from.other()].unacknowledged().unwrap_or(0);
        self.halves[from].waiting(&*self.sockets[from]) + queued
    }

    fn is_finished(&self) -> bool {
        let is_done = |side| self.halves[side].is_delivered() && !self.gone[side];
        Side::BOTH.into_iter().all(is_done)
    }

    fn has_work(&self) -> bool {
        self.halves.host.has_work() || self.halves.guest.has_work()
    }

    pub(super) fn bytes_carried(&self) -> u64 {
        self.halves.host.total + self.halves.guest.total
    }

    pub(super) fn pipes_held(&self) -> usize {
        Side::BOTH
            .into_iter()
            .filter(|side| self.halves[*side].has_pipe())
            .count()
    }

    pub(super) fn upload(&self) -> Upload {
        let half = &self.halves.guest;
        let stage = if self.gone.host {
            Stage::Failed
        } else if half.shut_down && self.sockets.host.unread().is_ok_and(|unread| unread == 0) {
            // Closing a socket that has unread data would reset it.
            Stage::WithKernel
        } else if self.gone.guest {
            Stage::Ending
        } else {
            Stage::Open
        };
        Upload {
            written: half.total,
            undelivered: self
                .undelivered(Side::Guest)
                .saturating_sub(half.shut_down.into()),
            stage,
        }
    }

    pub(super) fn fate(&self) -> Fate {
        if !self.connected && self.gone[self.server] {
            Fate::End(End::Refused)
        } else if self.is_over {
            Fate::close(CloseReason::Reset)
        } else if self.is_finished() {
            Fate::close(CloseReason::Finished)
        } else {
            Fate::Keep(self.linger.as_deref().map(Linger::deadline))
        }
    }

    /// Tells each side how the connection has ended.
    pub(super) fn close(mut self, reason: CloseReason, resources: &mut Resources, env: &mut Env) {
        let is_finished = reason == CloseReason::Finished;
        if !is_finished {
            resources.note_reset(|| self.upload(), env);
        } else if self.client_closed_first {
            let server = self.server;
            resources.note_time_wait(server, &*self.sockets[server], self.peers[server], env);
        }
        for from in Side::BOTH {
            let (half, socket) = (&mut self.halves[from], &self.sockets[from.other()]);
            // When the engine drains, one stream may have finished without the other.
            match (is_finished && half.is_delivered(), half.shut_down) {
                (true, false) => socket.finish_on_close(),
                (false, true) => socket.reset_on_close(),
                _ => {}
            }
            half.abandon(&mut resources.pipes);
        }
    }

    /// Gives up the client's socket, no longer watched, of a flow that never connected.
    pub(super) fn into_client(self, env: &mut Env) -> Box<dyn Socket> {
        let (_server, client) = self.sockets.take(self.server);
        env.network().unwatch(&*client);
        client
    }

    pub(super) fn describe(&self, status: &mut FlowStatus) {
        status.spliced = true;
        status.guest = self.peers.guest;
        status.guest_peer = self.sockets.guest.local().unwrap_or(status.guest_peer);
        status.host = self.sockets.host.local().ok();
        status.host_peer = Some(self.peers.host);
        status.bytes_from_guest = self.halves.guest.total;
        status.bytes_to_guest = self.halves.host.total;
        status.state = FlowState::Tcp(self.state());
    }

    fn state(&self) -> ConnectionState {
        match (
            self.connected,
            self.halves.guest.ended,
            self.halves.host.ended,
        ) {
            (false, ..) => ConnectionState::Connecting,
            (_, false, false) => ConnectionState::Established,
            (_, true, false) => ConnectionState::GuestClosed,
            (_, false, true) => ConnectionState::PeerClosed,
            (_, true, true) => ConnectionState::Closing,
        }
    }
}
