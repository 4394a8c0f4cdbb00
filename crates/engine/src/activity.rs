//! What a datagram flow has carried, and so how long it lasts.

use std::time::{Duration, Instant};

use passt_rules::Protocol;

use crate::config::Config;
use crate::context::Context;
use crate::datagrams::Datagrams;
use crate::interactive::SMALL;
use crate::side::{PerSide, Side};
use crate::status::{FlowState, FlowStatus};

/// How long a ping flow outlives its last message.
const PING_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a DNS flow outlives its last answer. A client's next query mostly has a new port.
pub(crate) const AFTER_LAST_ANSWER: Duration = Duration::from_millis(250);

#[derive(Debug)]
pub(crate) struct Activity {
    /// By the side that sent them.
    datagrams: PerSide<u64>,
    bytes: PerSide<u64>,
    pub(crate) last: Instant,
}

impl Activity {
    pub(crate) fn new(now: Instant) -> Self {
        Self {
            datagrams: PerSide::default(),
            bytes: PerSide::default(),
            last: now,
        }
    }

    #[inline]
    pub(crate) fn record(&mut self, from: Side, datagrams: &Datagrams<'_>, context: &mut Context) {
        let len = datagrams.payload.len() as u64;
        self.datagrams[from] += datagrams.count() as u64;
        self.bytes[from] += len;
        self.last = context.now;
        context.counters.add_traffic(from, len);
        context.interactive.on_datagram(context.now);
        // The acknowledgements of an upload are no messages.
        let is_upload = self.bytes.guest > SMALL * self.datagrams.guest;
        match from {
            _ if len > SMALL || is_upload => {}
            Side::Host => context.interactive.on_message(context.now),
            // Nor are those of a download.
            Side::Guest if self.bytes.host > SMALL * self.datagrams.host => {}
            Side::Guest => context.interactive.hold.on_request(context.now),
        }
    }

    fn is_answered(&self) -> bool {
        self.datagrams.guest > 0 && self.datagrams.host > 0
    }

    /// Whether the guest has had an answer for each of its queries.
    pub(crate) fn is_all_answered(&self) -> bool {
        self.datagrams.guest > 0 && self.datagrams.host >= self.datagrams.guest
    }

    pub(crate) fn expiry(&self, protocol: Protocol, config: &Config) -> Instant {
        let is_stream = self.is_answered() && self.datagrams.guest + self.datagrams.host > 2;
        let timeout = match protocol {
            Protocol::Icmp => PING_TIMEOUT,
            _ if is_stream => config.udp_stream_timeout,
            _ => config.udp_timeout,
        };
        self.last + timeout
    }

    pub(crate) fn describe(&self, status: &mut FlowStatus) {
        status.phase = match self.is_answered() {
            true => FlowState::Answered,
            false => FlowState::Unanswered,
        };
        status.bytes_from_guest = self.bytes.guest;
        status.bytes_to_guest = self.bytes.host;
    }
}
