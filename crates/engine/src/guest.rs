//! What exists once for each guest: its addresses, autoconfiguration, forwarded ports and rules.

use std::time::{Duration, Instant};

use passt_fence::dns::Health;
use passt_rules::Resolver;
use passt_tcp::{Connection, IsnGenerator, Segment, max_segment_size};

use crate::admit::Admission;
use crate::context::Context;
use crate::dial::Dialer;
use crate::forward::Forwarding;
use crate::groups::Groups;
use crate::key::LinkKey;
use crate::shared::SharedSockets;
use crate::view::View;

/// The least time between two attempts to make a silent guest speak.
const GREETING_INTERVAL: Duration = Duration::from_millis(50);

pub(crate) struct Guest {
    pub(crate) view: View,
    pub(crate) admission: Admission,
    pub(crate) forwarding: Forwarding,
    pub(crate) resolvers: Health<Resolver>,
    pub(crate) groups: Groups,
    isn: IsnGenerator,
    /// Where the TCP timestamps of all connections start.
    epoch: Instant,
    greeted: Option<Instant>,
}

impl Guest {
    pub(crate) fn new(view: View, isn_secret: [u8; 16], now: Instant) -> Self {
        Self {
            groups: Groups::new(&view),
            admission: Admission::new(&view.config),
            view,
            forwarding: Forwarding::default(),
            resolvers: Health::default(),
            isn: IsnGenerator::new(isn_secret, now),
            epoch: now,
            greeted: None,
        }
    }

    #[inline]
    pub(crate) fn dialer<'a>(
        &'a mut self,
        sockets: &'a mut SharedSockets,
        context: &'a mut Context,
    ) -> Dialer<'a> {
        Dialer {
            view: &self.view,
            resolvers: &mut self.resolvers,
            traffic_class: 0,
            fence: &mut self.admission.fence,
            sockets,
            context,
        }
    }

    /// Our end of a new connection on the link, which the guest opens if there is a `syn`.
    pub(crate) fn new_connection(
        &self,
        key: &LinkKey,
        syn: Option<&Segment<'_>>,
        now: Instant,
    ) -> Connection {
        let mss = max_segment_size(key.guest.addr.family(), self.view.config.guest.mtu);
        let isn = self.isn.generate(key.guest, key.peer, now);
        let connection = match syn {
            Some(syn) => Connection::from_guest(syn, isn, mss, now),
            None => Connection::to_guest(isn, mss, now),
        };
        connection.with_timestamps(self.epoch)
    }

    /// Whether the guest has yet to be greeted, as on a link that never reports being up.
    pub(crate) fn awaits_greeting(&self) -> bool {
        self.greeted.is_none() && self.view.has_link
    }

    /// Asks the guest for its MAC address.
    pub(crate) fn greet(&mut self, context: &mut Context) {
        self.greeted = Some(context.now);
        self.groups.on_link_up(context.now);
        self.view
            .addresses
            .responder
            .greet(context.now, &mut |frame| context.outbox.push(frame));
    }

    /// The VMM has gone, and with it the guest's groups.
    pub(crate) fn on_disconnected(&mut self, now: Instant) {
        self.view.addresses.responder.stop();
        self.groups.on_link_gone(now);
    }

    /// A guest ignores TCP that is sent to the broadcast address, so ask again.
    pub(crate) fn greet_if_unknown(&mut self, context: &mut Context) {
        let is_due = self
            .greeted
            .is_some_and(|greeted| context.now >= greeted + GREETING_INTERVAL);
        if !context.guest_mac.is_unicast() && is_due && context.outbox.is_empty() {
            self.greet(context);
        }
    }

    pub(crate) fn next_deadline(&self) -> Option<Instant> {
        let deadlines = [
            self.view.addresses.responder.next_deadline(),
            self.groups.next_deadline(),
            self.forwarding.overflow.deadline(),
        ];
        deadlines.into_iter().flatten().min()
    }

    pub(crate) fn run_timers(&mut self, sockets: &SharedSockets, context: &mut Context) {
        if self.awaits_greeting() {
            self.greet(context);
        }
        let responder = &mut self.view.addresses.responder;
        if responder
            .next_deadline()
            .is_some_and(|due| due <= context.now)
        {
            responder.on_timer(context.now, &mut |frame| context.outbox.push(frame));
        }
        self.groups.run(&self.view, sockets, context);
    }
}
