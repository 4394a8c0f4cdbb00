//! TCP listeners, and taking their clients.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::time::Instant;

use passt_inany::Family;
use passt_linux::{ACCEPT_RETRY, Interest};
use passt_rules::{Forward, Protocol};
use slab::Slab;

use crate::io::{Counter, Env, ListenerId, Next, Owner, RESERVED_BY_FLOWS, Side, Socket, Task};
use crate::policy::{Arrival, Context, Origin};

/// What came of asking a listener for a client.
pub(crate) enum Accepted {
    Client(Origin, Box<dyn Socket>),
    /// There was one, and it has been reset.
    Refused,
    NoneLeft,
}

#[derive(Debug)]
struct Listener {
    socket: Box<dyn Socket>,
    side: Side,
    rule: Arc<Forward>,
    /// It is in one of the schedule's queues.
    queued: bool,
}

#[derive(Debug, Default)]
pub(crate) struct TcpListeners {
    open: Slab<Listener>,
    /// A descriptor to give up when there is none left to refuse a connection with.
    spare: Option<Box<dyn Socket>>,
    /// Listeners whose clients could not even be refused. No event will tell of those.
    stalled: BTreeSet<ListenerId>,
    retry: Option<Instant>,
}

impl TcpListeners {
    pub(super) fn add(
        &mut self,
        socket: Box<dyn Socket>,
        side: Side,
        rule: Arc<Forward>,
        env: &mut Env,
    ) -> io::Result<ListenerId> {
        let id = ListenerId(self.open.vacant_key() as u32);
        env.watch(&*socket, Owner::Listener(id), Interest::READ)?;
        self.open.insert(Listener {
            socket,
            side,
            rule,
            queued: false,
        });
        self.reserve_descriptor(env);
        Ok(id)
    }

    pub(super) fn set_rule(&mut self, id: ListenerId, rule: Arc<Forward>) {
        if let Some(listener) = self.open.get_mut(id.0 as usize) {
            listener.rule = rule;
        }
    }

    pub(super) fn close(&mut self, id: ListenerId) {
        self.open.try_remove(id.0 as usize);
        if self.open.is_empty() {
            *self = Self::default();
        }
    }

    /// The listeners in the guest's namespace.
    pub(crate) fn in_guest(&self) -> Vec<ListenerId> {
        let there = self
            .open
            .iter()
            .filter(|(_, listener)| listener.side == Side::Guest);
        there.map(|(index, _)| ListenerId(index as u32)).collect()
    }

    pub(crate) fn on_ready(&mut self, id: ListenerId, env: &mut Env) {
        if let Some(listener) = self.open.get_mut(id.0 as usize) {
            env.schedule()
                .wake(Task::Listener(id), &mut listener.queued);
        }
    }

    /// The listener's turn is over.
    pub(crate) fn requeue(&mut self, id: ListenerId, next: Next, env: &mut Env) {
        if let Some(listener) = self.open.get_mut(id.0 as usize) {
            env.schedule()
                .requeue(Task::Listener(id), &mut listener.queued, next);
        }
    }

    /// A socket that is dropped here resets its client, as it has learnt from its listener.
    pub(crate) fn accept(&mut self, id: ListenerId, cx: &mut Context<'_>) -> Accepted {
        let Some(listener) = self.open.get(id.0 as usize) else {
            return Accepted::NoneLeft;
        };
        let (socket, client) = match listener.socket.accept() {
            Ok(accepted) => accepted,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Accepted::NoneLeft,
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {
                return Accepted::Refused;
            }
            Err(error) => return self.refuse_next(id, &error, cx.env),
        };
        if let Err(error) = cx.env.check_headroom(&*socket, RESERVED_BY_FLOWS) {
            cx.env.note_no_socket(&error);
            return Accepted::Refused;
        }
        // The kernel hands out the lowest free descriptor, so its number tells how many are in use.
        let listeners = self.open.len();
        let [used, limit] = [socket.number() as usize, cx.env.descriptor_limit() as usize]
            .map(|count| count.saturating_sub(listeners));
        if listener.side == Side::Host && !cx.gate.has_descriptor_for_client(used, limit) {
            let message = format_args!(
                "refused a client: the remaining descriptors are for the guest's own flows; raise the limit on open files (ulimit -n)"
            );
            cx.env.note(Counter::NoSocket, message);
            return Accepted::Refused;
        }
        match socket.local() {
            Ok(asked) => Accepted::Client(
                Origin::Listener(Arrival::new(&listener.rule, listener.side, client, asked)),
                socket,
            ),
            Err(_) => Accepted::Refused,
        }
    }

    /// There is no descriptor or no memory to accept with. The next client is reset, as it would
    /// otherwise wait in vain.
    fn refuse_next(&mut self, id: ListenerId, cause: &io::Error, env: &mut Env) -> Accepted {
        self.spare = None;
        let refused = self.open[id.0 as usize].socket.accept().map(drop);
        self.reserve_descriptor(env);
        match refused {
            Ok(()) => {
                env.note_no_socket(cause);
                return Accepted::Refused;
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(_) => {
                self.stalled.insert(id);
                self.retry.get_or_insert(env.now() + ACCEPT_RETRY);
            }
        }
        Accepted::NoneLeft
    }

    fn reserve_descriptor(&mut self, env: &mut Env) {
        if self.spare.is_none() {
            self.spare = env
                .network()
                .socket(Side::Host, Family::V4, Protocol::Udp)
                .ok();
        }
    }

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        self.retry
    }

    #[inline]
    pub(crate) fn run_timers(&mut self, env: &mut Env) {
        if self.retry.take_if(|due| *due <= env.now()).is_some() {
            std::mem::take(&mut self.stalled)
                .into_iter()
                .for_each(|id| self.on_ready(id, env));
        }
    }
}
