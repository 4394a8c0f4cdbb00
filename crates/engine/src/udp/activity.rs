//! What a datagram flow has carried, and so how long it lasts.

use std::time::{Duration, Instant};

use passt_rules::Protocol;

use crate::api::{FlowState, FlowStatus};
use crate::io::pacing::SMALL;
use crate::io::{Env, PerSide, Side};
use crate::link::DatagramBatch;
use crate::policy::Topology;

/// How long a ping flow outlives its last message.
const PING_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a DNS flow outlives its last answer. A client's next query mostly has a new port.
const AFTER_LAST_ANSWER: Duration = Duration::from_millis(250);

#[derive(Debug)]
pub(super) struct Activity {
    /// By the side that sent them.
    datagrams: PerSide<u64>,
    bytes: PerSide<u64>,
    last: Instant,
}

impl Activity {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            datagrams: PerSide::default(),
            bytes: PerSide::default(),
            last: now,
        }
    }

    pub(super) fn last(&self) -> Instant {
        self.last
    }

    /// Counts datagrams that came from one side, and so prolongs the flow.
    #[inline]
    pub(super) fn record(&mut self, from: Side, batch: &DatagramBatch<'_>, env: &mut Env) {
        self.last = env.now();
        self.count(from, batch, env);
    }

    #[inline]
    pub(super) fn count(&mut self, from: Side, batch: &DatagramBatch<'_>, env: &mut Env) {
        let (len, now) = (batch.payload.len() as u64, env.now());
        self.datagrams[from] += batch.count() as u64;
        self.bytes[from] += len;
        env.count_datagrams(from, len);
        // The acknowledgements of an upload are no messages.
        let is_upload = self.bytes.guest > SMALL * self.datagrams.guest;
        match from {
            _ if len > SMALL || is_upload => {}
            Side::Host => env.interactive().on_message(now),
            // Nor are those of a download.
            Side::Guest if self.bytes.host > SMALL * self.datagrams.host => {}
            Side::Guest => env.interactive().download_pause().on_request(now),
        }
    }

    fn is_answered(&self) -> bool {
        self.datagrams.guest > 0 && self.datagrams.host > 0
    }

    /// Whether the guest has had an answer for each of its queries.
    fn is_all_answered(&self) -> bool {
        self.datagrams.guest > 0 && self.datagrams.host >= self.datagrams.guest
    }

    /// `is_dns` if the guest has sent nothing but queries.
    pub(super) fn expiry(&self, protocol: Protocol, is_dns: bool, topology: &Topology) -> Instant {
        let is_stream = self.is_answered() && self.datagrams.guest + self.datagrams.host > 2;
        let timeout = match protocol {
            Protocol::Icmp => PING_TIMEOUT,
            _ if is_dns && self.is_all_answered() => AFTER_LAST_ANSWER,
            _ => topology.udp_timeout(is_stream && !is_dns),
        };
        self.last + timeout
    }

    pub(super) fn describe(&self, status: &mut FlowStatus) {
        status.state = match self.is_answered() {
            true => FlowState::Answered,
            false => FlowState::Unanswered,
        };
        status.bytes_from_guest = self.bytes.guest;
        status.bytes_to_guest = self.bytes.host;
    }
}
