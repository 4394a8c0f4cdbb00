//! A relay's part in inspection: giving its filter turns, and acting on the outcome.

use std::io;

use passt_rules::Protocol;

use super::Relay;
use crate::api::CloseReason;
use crate::io::{EntryId, Env, Owner, Side};
use crate::policy::{Gatekeeper, Grant, Review, Sent};
use crate::tcp::Resources;
use crate::tcp::dial::STREAM_INTEREST;
use crate::tcp::inspect::Filter;
use crate::tcp::socket::PeerSocket;

impl Relay {
    /// Has the connection inspected from here on, if its grant says so.
    pub(in crate::tcp) fn start_inspection(&mut self, grant: &Grant, gate: &Gatekeeper, env: &Env) {
        self.filter = Filter::for_grant(grant, gate, env.budget()).map(Box::new);
    }

    /// What new rules mean for the connection.
    pub(in crate::tcp) fn review(
        &mut self,
        grant: &mut Grant,
        gate: &mut Gatekeeper,
        env: &mut Env,
    ) -> Review {
        let has_sent = self.connection.bytes_from_guest() > 0;
        let sent = match self.filter {
            _ if !has_sent => Sent::Nothing,
            Some(_) => Sent::Inspected,
            None => Sent::Unread,
        };
        let review = gate.review(grant, sent, env);
        let is_untouched = self.filter.as_deref().is_none_or(Filter::is_untouched);
        if !has_sent && is_untouched {
            self.start_inspection(grant, gate, env);
        }
        review
    }

    /// Resets the server at once. A connection needs a socket, so one that is not connected takes its place.
    fn drop_server(&mut self, id: EntryId, env: &mut Env) -> io::Result<()> {
        let socket = env.socket(Side::Host, self.peer.addr.family(), Protocol::Tcp)?;
        env.watch(&*socket, Owner::Stream(id, Side::Host), STREAM_INTEREST)?;
        self.socket = PeerSocket::new(socket);
        Ok(())
    }

    /// Judges and passes on what the filter holds. Returns why the connection must end, if it must.
    pub(super) fn inspect(
        &mut self,
        id: EntryId,
        grant: &mut Grant,
        resources: &mut Resources,
        gate: &mut Gatekeeper,
        env: &mut Env,
    ) -> Option<CloseReason> {
        if self.is_dialing() {
            return None;
        }
        while let Some(filter) = &mut self.filter {
            let peer = &mut self.socket.lend(id, &mut resources.scratch, env);
            let outcome = match filter.run(peer, grant, gate) {
                Ok(outcome) => outcome,
                Err(reason) => return Some(reason),
            };
            if outcome.is_refused && self.drop_server(id, env).is_err() {
                return Some(CloseReason::Denied);
            }
            if outcome.socket_failed {
                self.connection.reset();
            }
            if outcome.has_data_for_guest {
                self.connection.on_readable();
            }
            if outcome.is_done {
                self.filter = None;
            }
            if !outcome.has_room {
                break;
            }
            self.with_host(id, resources, env, |connection, host| {
                connection.on_writable(host)
            });
        }
        None
    }
}
