//! Kernel settings that we follow. They are read from `/proc/sys`, so before
//! the file system is given up; where that fails, the kernel's defaults stand.

use std::fs;
use std::ops::RangeInclusive;
use std::time::Duration;

use passt_inany::Port;

/// How long a quiet UDP flow is remembered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct UdpTimeouts {
    /// After a single exchange.
    pub once: Duration,
    /// Once it has become a conversation.
    pub stream: Duration,
}

/// The ports from which the kernel picks when a program names none.
pub fn ephemeral_ports() -> RangeInclusive<Port> {
    let [first, last] = read("ipv4/ip_local_port_range").unwrap_or([32768, 60999]);
    Port(first)..=Port(last)
}

/// The timeouts of the host's connection tracking.
pub fn udp_timeouts() -> UdpTimeouts {
    let seconds = |name, default| Duration::from_secs(read(name).map_or(default, |[value]| value));
    UdpTimeouts {
        once: seconds("netfilter/nf_conntrack_udp_timeout", 30),
        stream: seconds("netfilter/nf_conntrack_udp_timeout_stream", 120),
    }
}

fn read<T: std::str::FromStr, const N: usize>(name: &str) -> Option<[T; N]> {
    let text = fs::read_to_string(format!("/proc/sys/net/{name}")).ok()?;
    let values: Option<Vec<T>> = text
        .split_whitespace()
        .map(|word| word.parse().ok())
        .collect();
    values?.try_into().ok()
}
