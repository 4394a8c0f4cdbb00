//! What the kernel knows of the path to a socket's peer.

use std::io;
use std::time::Duration;

use passt_inany::Family;

use crate::Socket;

/// Where `tcpi_last_data_recv` and `tcpi_last_ack_recv` are in `struct tcp_info`, in words.
const LAST_DATA_RECEIVED: usize = 13;
const LAST_ACK_RECEIVED: usize = 14;

impl Socket {
    /// The MTU of a connected socket's route.
    pub fn path_mtu(&self, family: Family) -> io::Result<u16> {
        let mtu: u32 = match family {
            Family::V4 => self.option(libc::SOL_IP, libc::IP_MTU)?,
            Family::V6 => self.option(libc::SOL_IPV6, libc::IPV6_MTU)?,
        };
        Ok(mtu.try_into().unwrap_or(u16::MAX))
    }

    /// The time since the peer last sent data or an acknowledgement.
    pub fn peer_silence(&self) -> Option<Duration> {
        let info: [u32; LAST_ACK_RECEIVED + 1] =
            self.option(libc::IPPROTO_TCP, libc::TCP_INFO).ok()?;
        let millis = info[LAST_DATA_RECEIVED].min(info[LAST_ACK_RECEIVED]);
        Some(Duration::from_millis(millis.into()))
    }
}
