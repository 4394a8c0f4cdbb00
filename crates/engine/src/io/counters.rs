//! Counting what happens, and logging it at a bounded rate.

use std::fmt;
use std::time::{Duration, Instant};

use super::{PerSide, Side};

macro_rules! counters {
    ($($variant:ident => $name:literal, $meaning:literal;)*) => {
        /// A total that the engine keeps; see [`Engine::counter`](crate::Engine::counter).
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Counter {
            $(#[doc = $meaning] $variant,)*
        }

        impl Counter {
            /// Every counter.
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            /// Its name in the status.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

counters! {
    FramesFromGuest => "frames_from_guest", "Frames that the guest has sent.";
    BytesFromGuest => "bytes_from_guest", "Payload bytes from the guest.";
    BytesToGuest => "bytes_to_guest", "Payload bytes to the guest.";
    TcpFlows => "tcp_flows", "TCP connections opened over the link.";
    SplicedFlows => "spliced_tcp_flows", "TCP connections opened past the link.";
    UdpFlows => "udp_flows", "UDP flows opened.";
    PingFlows => "ping_flows", "Ping flows opened.";
    TcpResets => "tcp_resets", "TCP connections that ended with a reset.";
    IcmpErrors => "icmp_errors", "ICMP errors sent to the guest.";
    DnsFailovers => "dns_failovers", "Queries and connections that went on to another resolver.";
    Denied => "denied_by_policy", "Flows and lookups that a rule or the hook denied.";
    ProxyFailed => "proxy_failures", "Connections that the proxy did not make.";
    Malformed => "dropped_malformed", "Frames with a bad header.";
    Unsupported => "dropped_unsupported", "Frames of a protocol that is not carried.";
    Disabled => "dropped_disabled", "Frames of a protocol or IP version that is off.";
    BadAddress => "dropped_bad_address", "Frames with an impossible address or port.";
    Fragments => "dropped_fragments", "Packets whose fragments never came together.";
    NoFlow => "dropped_no_flow", "Segments and datagrams of no flow.";
    NoRoute => "dropped_no_route", "Flows whose destination cannot be reached.";
    SendFailed => "dropped_send_failed", "Datagrams that a socket did not take.";
    TableFull => "refused_table_full", "Flows refused at the limit on flows.";
    NoSocket => "refused_no_socket", "Flows refused for want of a socket.";
    GroupsRefused => "refused_groups", "Multicast memberships that were past the limit, or that the host could not take.";
    LinkFull => "dropped_link_full", "Frames for which neither the link nor its queue had room.";
    RateLimited => "rate_limited", "Datagrams that were dropped to keep the rate limit.";
    PoolFull => "dropped_pool_full", "Segments left unacknowledged, because the pool was full.";
    Evicted => "evicted_flows", "Idle datagram flows that gave way to new flows.";
    WorkerBusy => "dropped_worker_busy", "Frames that came on another worker's queue, while too many waited for their own.";
    EventsDropped => "dropped_events", "Flow events that the caller did not take in time.";
}

const COUNT: usize = Counter::ALL.len();
/// For each reason, at most this many lines are logged in one period.
const LINES: u8 = 5;
const PERIOD: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub(super) struct Counters {
    counts: [u64; COUNT],
    /// When each reason's period began, and the lines since.
    periods: [Option<(Instant, u8)>; COUNT],
}

impl Counters {
    pub(super) fn new() -> Self {
        Self {
            counts: [0; COUNT],
            periods: [None; COUNT],
        }
    }

    #[inline]
    pub(super) fn add(&mut self, counter: Counter, count: u64) {
        self.counts[counter as usize] += count;
    }

    /// Counts one event and logs it, as a warning if the user can do something about it.
    #[cold]
    pub(super) fn note(&mut self, counter: Counter, now: Instant, message: fmt::Arguments<'_>) {
        self.add(counter, 1);
        let period = &mut self.periods[counter as usize];
        period.take_if(|(start, _)| now >= *start + PERIOD);
        let (_, lines) = period.get_or_insert((now, 0));
        if *lines == LINES {
            return;
        }
        *lines += 1;
        let tail = if *lines == LINES {
            " (more like this are only counted for a while)"
        } else {
            ""
        };
        match counter {
            Counter::Denied
            | Counter::GroupsRefused
            | Counter::ProxyFailed
            | Counter::TableFull
            | Counter::NoSocket => {
                tracing::warn!("{message}{tail}")
            }
            _ => tracing::debug!("{message}{tail}"),
        }
    }

    pub(super) fn get(&self, counter: Counter) -> u64 {
        self.counts[counter as usize]
    }

    /// Counts payload that came from `side`.
    #[inline]
    pub(super) fn add_traffic(&mut self, side: Side, bytes: u64) {
        match side {
            Side::Guest => self.add(Counter::BytesFromGuest, bytes),
            Side::Host => self.add(Counter::BytesToGuest, bytes),
        }
    }

    /// The payload bytes that have come from each side.
    pub(super) fn traffic(&self) -> PerSide<u64> {
        PerSide {
            guest: self.get(Counter::BytesFromGuest),
            host: self.get(Counter::BytesToGuest),
        }
    }
}
