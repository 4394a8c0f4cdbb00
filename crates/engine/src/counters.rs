//! Counting what happens, and logging it at a bounded rate.

use std::fmt;
use std::time::{Duration, Instant};

macro_rules! counters {
    ($($variant:ident => $name:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Counter {
            $($variant,)*
        }

        const NAMES: &[&str] = &[$($name,)*];
    };
}

counters! {
    FramesFromGuest => "frames_from_guest",
    BytesFromGuest => "bytes_from_guest",
    BytesToGuest => "bytes_to_guest",
    TcpFlows => "tcp_flows",
    SplicedFlows => "spliced_tcp_flows",
    UdpFlows => "udp_flows",
    PingFlows => "ping_flows",
    TcpResets => "tcp_resets",
    IcmpErrors => "icmp_errors",
    DnsFailovers => "dns_failovers",
    Denied => "denied_by_policy",
    Malformed => "dropped_malformed",
    Unsupported => "dropped_unsupported",
    Disabled => "dropped_disabled",
    BadAddress => "dropped_bad_address",
    Fragments => "dropped_fragments",
    NoFlow => "dropped_no_flow",
    NoRoute => "dropped_no_route",
    SendFailed => "dropped_send_failed",
    TableFull => "refused_table_full",
    NoSocket => "refused_no_socket",
}

/// For each reason, at most this many lines are logged in one period.
const LINES: u8 = 5;
const PERIOD: Duration = Duration::from_secs(10);

#[derive(Debug, Default)]
pub(crate) struct Counters {
    counts: [u64; NAMES.len()],
    /// When each reason's period began, and the lines since.
    periods: [Option<(Instant, u8)>; NAMES.len()],
}

impl Counters {
    #[inline]
    pub(crate) fn add(&mut self, counter: Counter, count: u64) {
        self.counts[counter as usize] += count;
    }

    /// Counts one event and logs it, as a warning if the user can do something about it.
    #[cold]
    pub(crate) fn note(&mut self, counter: Counter, now: Instant, message: fmt::Arguments<'_>) {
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
            Counter::Denied | Counter::TableFull | Counter::NoSocket => {
                tracing::warn!("{message}{tail}")
            }
            _ => tracing::debug!("{message}{tail}"),
        }
    }

    /// The payload bytes moved so far, from the guest and to it.
    pub(crate) fn traffic(&self) -> [u64; 2] {
        [Counter::BytesFromGuest, Counter::BytesToGuest]
            .map(|counter| self.counts[counter as usize])
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
        NAMES.iter().copied().zip(self.counts)
    }
}
