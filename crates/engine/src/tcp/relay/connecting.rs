//! A relay whose one side waits for the other to connect.

use std::io;
use std::time::Instant;

use passt_linux::Interest;

use super::{Relay, Waiting};
use crate::api::CloseReason;
use crate::io::{Counter, EntryId, Env, Owner, Side, was_accepted};
use crate::link::icmp::Unreachable;
use crate::policy::Gatekeeper;
use crate::tcp::dial::{Dialer, Retry, STREAM_INTEREST};
use crate::tcp::proxy::ProxyError;
use crate::tcp::socket::PeerSocket;
use crate::tcp::{End, Fate, Resources};

impl Relay {
    /// Whether the guest waits for the socket to connect.
    pub(in crate::tcp) fn is_dialing(&self) -> bool {
        self.connection.unanswered_syn().is_some()
    }

    /// Has the connection end as [`End::Unanswered`], unless the guest answers by `deadline`.
    pub(in crate::tcp) fn await_guest(&mut self, deadline: Instant) {
        self.waiting = Some(Box::new(Waiting::Guest(deadline)));
    }

    fn retry(&mut self) -> Option<&mut Retry> {
        match self.waiting.as_deref_mut()? {
            Waiting::Server(retry) => Some(retry),
            _ => None,
        }
    }

    pub(in crate::tcp) fn on_dial_ready(
        &mut self,
        id: EntryId,
        mut ready: Interest,
        resources: &mut Resources,
        gate: &mut Gatekeeper,
        env: &mut Env,
    ) -> Fate {
        let error = ready
            .contains(Interest::ERROR)
            .then(|| self.socket().take_error());
        if let Some(error) = error.flatten().filter(|error| !was_accepted(error)) {
            return self.on_dial_failed(id, &error, resources, gate, env);
        }
        match self.waiting.as_deref_mut() {
            Some(Waiting::Server(Retry::Proxy(dial))) => {
                match dial.advance(self.socket.get(), gate) {
                    // The socket has room, and the server may have spoken already.
                    Ok(true) => ready |= Interest::READ | Interest::WRITE,
                    Ok(false) => return Fate::Keep(None),
                    Err(error) => return Fate::End(dial.fail(&error, env)),
                }
            }
            Some(Waiting::Server(Retry::Resolvers(dial))) => dial.on_connected(gate),
            _ => {}
        }
        self.waiting = None;
        self.on_ready(id, ready, resources, env);
        Fate::Keep(None)
    }

    fn on_dial_failed(
        &mut self,
        id: EntryId,
        error: &io::Error,
        resources: &mut Resources,
        gate: &mut Gatekeeper,
        env: &mut Env,
    ) -> Fate {
        self.retry().map(Retry::on_error);
        if self.dial_again(id, resources, gate, env) {
            return self.fate();
        }
        Fate::End(match (self.retry(), Unreachable::from_error(error)) {
            (Some(Retry::Proxy(dial)), _) => dial.fail(&ProxyError::Unreachable(error.kind()), env),
            (_, Some(why)) => End::Unreachable(why),
            (_, None) => End::Close(CloseReason::Refused),
        })
    }

    /// Goes on to the next server if its turn has come, or gives up on one that stalls.
    pub(super) fn on_connect_timer(
        &mut self,
        id: EntryId,
        resources: &mut Resources,
        gate: &mut Gatekeeper,
        env: &mut Env,
    ) -> Option<End> {
        match self.waiting.as_deref()? {
            Waiting::Server(Retry::Proxy(dial)) if dial.has_expired(env.now()) => {
                return Some(dial.fail(&ProxyError::Stalled, env));
            }
            Waiting::Server(_) => _ = self.dial_again(id, resources, gate, env),
            Waiting::Guest(deadline) if *deadline <= env.now() => {
                self.waiting = None;
                return self.connection.is_opening().then_some(End::Unanswered);
            }
            Waiting::Guest(_) | Waiting::Delivery { .. } => {}
        }
        None
    }

    /// Replaces the socket by one to the next address, if there is one and its turn has come.
    fn dial_again(
        &mut self,
        id: EntryId,
        resources: &mut Resources,
        gate: &mut Gatekeeper,
        env: &mut Env,
    ) -> bool {
        let dialer = &mut Dialer::new(self.traffic_class, resources, gate, env);
        let Some(Ok(dialed)) = self.retry().and_then(|retry| retry.next(dialer)) else {
            return false;
        };
        if let Err(error) = env.watch(
            &*dialed.socket,
            Owner::Stream(id, Side::Host),
            STREAM_INTEREST,
        ) {
            env.note_no_socket(&error);
            return false;
        }
        if matches!(self.retry(), Some(Retry::Resolvers(_))) {
            env.count(Counter::DnsFailovers, 1);
        }
        self.socket = PeerSocket::new(dialed.socket);
        self.peer = dialed.peer;
        true
    }
}
