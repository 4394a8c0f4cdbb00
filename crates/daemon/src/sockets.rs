//! Sockets in the guest's namespace, for the loopback bypass.

use std::io;
use std::os::fd::OwnedFd;

use passt_engine::GuestSockets;
use passt_inany::{Family, PerFamily};
use passt_linux::{Headroom, Socket, SocketKind};
use passt_rules::Protocol;
use passt_sandbox::NamespaceThread;

/// Waking the thread costs as much as several sockets, so it makes this many at a time.
const BATCH: usize = 16;
/// No spare socket is made this near the limit on descriptors, where the engine would refuse it.
const MARGIN: u64 = 64;

/// Unused sockets, refilled by the thread in the namespace.
pub(crate) struct SpareSockets {
    thread: NamespaceThread,
    streams: PerFamily<Vec<OwnedFd>>,
    datagrams: PerFamily<Vec<OwnedFd>>,
}

impl SpareSockets {
    pub(crate) fn new(thread: NamespaceThread) -> Self {
        Self {
            thread,
            streams: PerFamily::default(),
            datagrams: PerFamily::default(),
        }
    }
}

impl GuestSockets for SpareSockets {
    fn socket(&mut self, family: Family, protocol: Protocol) -> io::Result<OwnedFd> {
        let (spares, kind) = match protocol {
            Protocol::Tcp => (&mut self.streams[family], SocketKind::Stream),
            Protocol::Udp => (&mut self.datagrams[family], SocketKind::Datagram),
            Protocol::Icmp => return Err(io::ErrorKind::Unsupported.into()),
        };
        if let Some(socket) = spares.pop() {
            return Ok(socket);
        }
        let make = move || Socket::new(family, kind).map(OwnedFd::from);
        let mut headroom = Headroom::new(MARGIN);
        let spare = move |_| make().ok().filter(|fd| headroom.check(fd).is_ok());
        let batch = move || (make(), (1..BATCH).map_while(spare).collect());
        let (first, rest) = self.thread.run(batch)?;
        *spares = rest;
        first
    }
}
