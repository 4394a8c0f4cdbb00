//! Our own lookups, for flows to a synthetic address whose name has come to be allowed.
//!
//! Each asks the host's resolvers in turn, over UDP and from a fresh port: for an IPv4 address,
//! and if the name has none, for an IPv6 one.

use std::io;
use std::time::{Duration, Instant};

use passt_fence::dns::{Found, OwnQuery};
use passt_inany::{Addr, Endpoint, Family, Port};
use passt_linux::{Envelope, Inbox, Interest};
use passt_rules::Protocol;
use slab::Slab;

use crate::api::RequestId;
use crate::io::{Env, Owner, Socket};
use crate::policy::{Gatekeeper, Settled};

/// How long one resolver gets, and how many tries there are in all.
const ATTEMPT: Duration = Duration::from_secs(2);
const MAX_ATTEMPTS: usize = 6;

/// The gatekeeper bounds how many flows wait for these.
#[derive(Default)]
pub(crate) struct OwnLookups {
    open: Slab<Lookup>,
    inbox: Option<Inbox>,
}

struct Lookup {
    request: RequestId,
    query: OwnQuery,
    attempts: usize,
    /// The socket of the latest attempt, and whom that has asked.
    asked: Option<(Box<dyn Socket>, Endpoint)>,
    found: Option<Found>,
    due: Instant,
}

impl OwnLookups {
    #[inline]
    pub(crate) fn next_deadline(&self) -> Option<Instant> {
        (!self.open.is_empty()).then(|| self.open.iter().map(|(_, lookup)| lookup.due).min())?
    }

    pub(crate) fn on_ready(&mut self, id: u32, now: Instant) {
        let Some(Lookup {
            asked: Some((socket, resolver)),
            query,
            found,
            due,
            ..
        }) = self.open.get_mut(id as usize)
        else {
            return;
        };
        // What a flood pushes out of this batch is asked for again.
        let _ = socket.receive(self.inbox.get_or_insert_default(), &mut |message| {
            if message.from == *resolver && found.is_none() {
                *found = query.read_reply(message.payload);
            }
        });
        if found.is_some() {
            *due = now;
        }
    }

    /// Starts the lookups that flows wait for, goes on with those that are due, and returns the results.
    pub(crate) fn run(&mut self, gate: &mut Gatekeeper, env: &mut Env) -> Vec<Settled> {
        let (mut settled, now) = (Vec::new(), env.now());
        for request in gate.take_unresolved() {
            if let Some(addr) = gate.listed_address(request) {
                settled.extend(gate.on_resolved(request, Some(addr)));
            } else if let Some(query) = gate.own_query(request, Family::V4) {
                self.open.insert(Lookup {
                    request,
                    query,
                    attempts: 0,
                    asked: None,
                    found: None,
                    due: now,
                });
            }
        }
        self.open.retain(|id, lookup| {
            if gate.name_to_resolve(lookup.request).is_none() {
                return false;
            }
            let result = (lookup.due <= now)
                .then(|| lookup.advance(id as u32, gate, env))
                .flatten();
            settled.extend(result.and_then(|addr| gate.on_resolved(lookup.request, addr)));
            result.is_none()
        });
        if self.open.is_empty() {
            *self = Self::default();
        }
        settled
    }
}

impl Lookup {
    /// Sends the next query, or returns the result.
    fn advance(&mut self, id: u32, gate: &mut Gatekeeper, env: &mut Env) -> Option<Option<Addr>> {
        match self.found.take() {
            Some(Found::Address(addr)) => return Some(Some(addr)),
            Some(Found::Nothing)
                if self.query.family() == Family::V4 && gate.topology().is_on(Family::V6) =>
            {
                self.query = gate.own_query(self.request, Family::V6)?;
                // The same resolver is asked first.
                self.attempts -= 1;
            }
            Some(Found::Nothing) => return Some(None),
            Some(Found::Failure) | None => {}
        }
        while self.attempts < MAX_ATTEMPTS {
            self.asked = self.ask(id, gate, env).ok();
            self.attempts += 1;
            if self.asked.is_some() {
                self.due = env.now() + ATTEMPT;
                return None;
            }
        }
        Some(None)
    }

    fn ask(
        &self,
        id: u32,
        gate: &Gatekeeper,
        env: &mut Env,
    ) -> io::Result<(Box<dyn Socket>, Endpoint)> {
        let (topology, resolvers) = (gate.topology(), gate.topology().resolvers());
        let target = resolvers
            .iter()
            .cycle()
            .nth(self.attempts)
            .ok_or(io::ErrorKind::NotFound)?;
        let socket = topology.socket_for(target, Protocol::Udp, env)?;
        let source = topology
            .source_for(target)
            .unwrap_or(Addr::unspecified(target.to.addr.family()));
        socket.bind(Endpoint::new(source, Port::ANY), target.scope)?;
        env.watch(&*socket, Owner::Lookup(id), Interest::READ)?;
        socket.send_to(
            &Envelope::new(target.to, target.scope),
            &[self.query.message().into()],
        )?;
        Ok((socket, target.to))
    }
}
