//! A new datagram flow's way: the gatekeeper's decision, a socket, and a place in the table.

use std::io;

use passt_fence::dns::is_query;
use passt_rules::Protocol;
use passt_wire::Bytes;

use super::ends::{End, LinkEnd};
use super::flow::Flow;
use super::{Datagrams, lookups};
use crate::api::{CloseReason, FlowId, Verdict};
use crate::io::{Counter, EntryId, Env, HeldDatagram, Key, LinkKey, Side};
use crate::link::DatagramBatch;
use crate::link::icmp::Unreachable;
use crate::policy::{Context, Decision, Origin, Question, Refusal, Route};

impl Datagrams {
    /// Opens a flow of the guest's, or tells the guest why not, quoting its `first` datagram.
    pub(crate) fn open_from_guest(
        &mut self,
        key: &LinkKey,
        first: Bytes<'_>,
        cx: &mut Context<'_>,
    ) -> Option<EntryId> {
        self.open(
            Origin::Link(*key),
            End::Link(LinkEnd::new(*key, cx.link)),
            first,
            cx,
        )
    }

    pub(super) fn open(
        &mut self,
        origin: Origin,
        client: End,
        first: Bytes<'_>,
        cx: &mut Context<'_>,
    ) -> Option<EntryId> {
        self.make_room(cx);
        let is_other_protocol =
            origin.carries_lookups() && !first.is_empty() && !is_query(&lookups::copy(first));
        let decision = cx.connect(&origin, is_other_protocol, &|key| self.find(key).is_some());
        self.carry_out(origin, client, decision, first, cx)
    }

    /// Goes on with a flow that has waited for `verdict`.
    pub(crate) fn on_verdict(
        &mut self,
        id: EntryId,
        question: Question,
        verdict: Verdict,
        cx: &mut Context<'_>,
    ) {
        let Some(flow) = self.remove(id, CloseReason::Ended, cx) else {
            return;
        };
        let (grant, client, held) = flow.into_start();
        self.make_room(cx);
        let decision = cx.gate.resume(
            &grant,
            question,
            verdict,
            cx.link,
            &|key| self.find(key).is_some(),
            cx.env,
        );
        let first = held
            .first()
            .map_or([[].as_slice().into()], HeldDatagram::spans);
        if let Some(id) = self.carry_out(*grant.origin(), client, decision, Bytes::new(&first), cx)
        {
            self.replay(id, grant.origin().side(), &held, cx);
        }
    }

    /// Starts a flow again over the other IP version, if that is untried.
    #[cold]
    pub(super) fn fall_back(&mut self, id: EntryId, cx: &mut Context<'_>) {
        let Some(flow) = self.remove(id, CloseReason::Refused, cx) else {
            return;
        };
        let (grant, client, held) = flow.into_start();
        if let Some(origin) = grant.origin().fallback()
            && let Some(id) = self.open(origin, client, Bytes::default(), cx)
        {
            self.replay(id, origin.side(), &held, cx);
        }
    }

    fn replay(&mut self, id: EntryId, from: Side, held: &[HeldDatagram], cx: &mut Context<'_>) {
        for datagram in held {
            self.relay(
                id,
                from,
                DatagramBatch::one(Bytes::new(&datagram.spans())),
                None,
                cx,
            );
        }
    }

    fn carry_out(
        &mut self,
        origin: Origin,
        client: End,
        decision: Decision,
        first: Bytes<'_>,
        cx: &mut Context<'_>,
    ) -> Option<EntryId> {
        let refusal = match decision {
            Decision::Allow(grant, route) => match self.server_end(&origin, route, cx) {
                Ok(server) => return self.insert(Flow::new(grant, client, server, cx), cx),
                Err(error) => self.refusal_for(&origin, &error, cx.env),
            },
            Decision::Ask(grant) => {
                return self.insert(Flow::new(grant, client, End::None, cx), cx);
            }
            Decision::Deny(refusal) => refusal,
        };
        if let Some(other) = origin.fallback().filter(|_| refusal.allows_fallback()) {
            return self.open(other, client, first, cx);
        }
        match refusal {
            Refusal::Unreachable(why) => client.report_unreachable(why, first, cx),
            Refusal::Denied => client.report_unreachable(Unreachable::Prohibited, first, cx),
            Refusal::Full | Refusal::NoSocket => {}
        }
        None
    }

    /// The end that leads where `route` says.
    fn server_end(
        &mut self,
        origin: &Origin,
        route: Route,
        cx: &mut Context<'_>,
    ) -> io::Result<End> {
        let is_taken = |key: &_| self.flows.find(&Key::Socket(*key)).is_some();
        Ok(match route {
            Route::Link(key) => End::Link(LinkEnd::new(key, cx.link)),
            Route::Direct(target) => {
                End::Socket(self.sockets.end_for(origin, &target, &is_taken, cx)?)
            }
            Route::Given(socket, target) => {
                End::Socket(self.sockets.adopt(socket, origin.protocol(), target, cx)?)
            }
            Route::Resolvers(port) => End::Resolvers(Box::new(port.into())),
            Route::Nowhere => End::None,
            Route::Proxy(_) => return Err(io::ErrorKind::InvalidInput.into()),
        })
    }

    fn refusal_for(&mut self, origin: &Origin, error: &io::Error, env: &mut Env) -> Refusal {
        if origin.protocol() != Protocol::Icmp || error.kind() != io::ErrorKind::PermissionDenied {
            return Refusal::of_error(origin.asked(), error, env);
        }
        env.count(Counter::NoSocket, 1);
        if !std::mem::replace(&mut self.has_warned_about_ping, true) {
            tracing::warn!(
                "ping is not allowed for this user; to allow it, run on the host: \
                 sysctl net.ipv4.ping_group_range='0 2147483647'"
            );
        }
        Refusal::NoSocket
    }

    /// Puts a flow into the table, records it, and sets its timer.
    fn insert(&mut self, flow: Flow, cx: &mut Context<'_>) -> Option<EntryId> {
        let (key, other_key) = flow.keys()?;
        let sockets: arrayvec::ArrayVec<_, 2> = flow.sockets().collect();
        sockets
            .iter()
            .for_each(|socket| self.sockets.retain(*socket));
        let Ok(id) = self.flows.insert(key, other_key, flow) else {
            sockets
                .iter()
                .for_each(|socket| self.sockets.release(*socket));
            return None;
        };
        let (flow, now) = (self.flows.get(id)?, cx.env.now());
        let (grant, status) = (flow.grant(), || flow.status(id, &self.sockets, now));
        cx.gate
            .on_opened(FlowId::datagrams(id), grant, status, cx.env);
        match grant.origin().protocol() {
            _ if grant.is_undecided() => {}
            Protocol::Icmp => cx.env.count(Counter::PingFlows, 1),
            _ => cx.env.count(Counter::UdpFlows, 1),
        }
        if grant.origin().side() == Side::Host && matches!(other_key, Some(Key::Link(_))) {
            cx.link.greet_if_unknown(cx.env);
        }
        let deadline = flow.deadline(cx.gate.topology());
        self.flows.wake_by(id, deadline);
        Some(id)
    }
}
