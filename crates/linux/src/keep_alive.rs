//! When a TCP socket last heard from its peer.

use std::time::Duration;

use crate::Socket;

/// Where `tcpi_last_data_recv` and `tcpi_last_ack_recv` are in `struct tcp_info`, in words.
const LAST_DATA_RECEIVED: usize = 13;
const LAST_ACK_RECEIVED: usize = 14;

impl Socket {
    /// The time since the peer last sent data or an acknowledgement.
    pub fn peer_silence(&self) -> Option<Duration> {
        let info: [u32; LAST_ACK_RECEIVED + 1] =
            self.option(libc::IPPROTO_TCP, libc::TCP_INFO).ok()?;
        let millis = info[LAST_DATA_RECEIVED].min(info[LAST_ACK_RECEIVED]);
        Some(Duration::from_millis(millis.into()))
    }
}
