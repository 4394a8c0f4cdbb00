//! One connection, driven by the crate's calling contract as an engine would.

use std::time::{Duration, Instant};

use passt_inany::{Endpoint, Family, Port};
use passt_tcp::{
    Connection, Ending, GuestSink, HostSide, Pool, Progress, Reset, Segment, Seq, max_segment_size,
};
use passt_wire::{Addressing, Bytes, Mac, Sink, Span};

use super::link::{FakeLink, Packet, Plain};
use super::socket::FakeSocket;

pub(crate) const GUEST_PORT: u16 = 40000;
pub(crate) const PEER_PORT: u16 = 80;

pub(crate) struct Rig {
    pub(crate) connection: Option<Connection>,
    /// How the connection ended, once it has been released.
    pub(crate) ending: Option<Ending>,
    pub(crate) socket: FakeSocket,
    pub(crate) link: FakeLink,
    pub(crate) pool: Pool,
    pub(crate) now: Instant,
    pub(crate) addressing: Addressing,
    /// Our initial sequence number, and the segment size that we offer.
    pub(crate) isn: Seq,
    pub(crate) mss: u16,
    /// When the clock for timestamps started, if they are offered.
    pub(crate) epoch: Option<Instant>,
}

impl Rig {
    pub(crate) fn new(family: Family, mtu: u16) -> Self {
        let (peer, guest) = match family {
            Family::V4 => ("192.0.2.1", "192.0.2.2"),
            Family::V6 => ("2001:db8::1", "2001:db8::2"),
        };
        let end = |addr: &str, port| Endpoint::new(addr.parse().expect("an address"), Port(port));
        Self {
            connection: None,
            ending: None,
            socket: FakeSocket {
                capacity: 4 << 20,
                ..FakeSocket::default()
            },
            link: FakeLink::default(),
            pool: Pool::default(),
            now: Instant::now(),
            addressing: Addressing::new(
                (Mac([2; 6]), end(peer, PEER_PORT)),
                (Mac([4; 6]), end(guest, GUEST_PORT)),
            ),
            isn: Seq(5000),
            mss: max_segment_size(family, Some(mtu)),
            epoch: None,
        }
    }

    /// Reports an event to the connection, if there is one, and lets it send.
    pub(crate) fn event(
        &mut self,
        report: impl FnOnce(&mut Connection, &mut HostSide<'_, FakeSocket>),
    ) {
        let Some(connection) = &mut self.connection else {
            return;
        };
        let host = &mut HostSide::new(&mut self.socket, &mut self.pool, self.now);
        let sink: &mut dyn Sink = match self.link.is_plain {
            true => &mut Plain(&mut self.link),
            false => &mut self.link,
        };
        let wire = &mut GuestSink::new(sink, &self.addressing);
        report(connection, host);
        let settles = (0..10_000).any(|_| connection.transmit(wire, host) != Progress::More);
        assert!(settles, "the connection spins");
        self.ending = connection.ending();
        if let Some(connection) = self.connection.take_if(|_| self.ending.is_some()) {
            connection.release(&mut self.pool);
        }
    }

    /// One batch from the guest. A SYN opens the connection, which then awaits its socket.
    pub(crate) fn guest_sends(&mut self, packets: &[Packet]) {
        let headers: Vec<_> = packets
            .iter()
            .map(|packet| packet.header.to_bytes())
            .collect();
        let spans: Vec<[Span; 2]> = (headers.iter().zip(packets))
            .map(|(header, packet)| [header[..].into(), packet.payload[..].into()])
            .collect();
        let segments: Vec<_> = spans
            .iter()
            .filter_map(|spans| Segment::parse(Bytes::new(spans)))
            .collect();
        let mut segments = &segments[..];
        while let (None, [first, rest @ ..]) = (&self.connection, segments) {
            if first.is_opening() && self.ending.is_none() {
                self.open(Connection::from_guest(first, self.isn, self.mss, self.now));
            } else if let Some(reset) = Reset::answering(first) {
                self.send_reset(reset);
            }
            segments = rest;
        }
        self.event(|connection, host| connection.on_segments(segments, host));
    }

    fn open(&mut self, connection: Connection) {
        self.connection = Some(match self.epoch {
            Some(epoch) => connection.with_timestamps(epoch),
            None => connection,
        });
    }

    /// On a full link it is lost.
    pub(crate) fn send_reset(&mut self, reset: Reset) {
        let _ = reset.send(&mut GuestSink::new(&mut self.link, &self.addressing));
    }

    pub(crate) fn peer_connects(&mut self) {
        self.open(Connection::to_guest(self.isn, self.mss, self.now));
        self.event(|_, _| {});
    }

    pub(crate) fn peer_accepts(&mut self) {
        self.event(|connection, host| connection.on_writable(host));
    }

    pub(crate) fn peer_sends(&mut self, data: &[u8]) {
        self.socket.incoming.extend(data);
        self.event(|connection, _| connection.on_readable());
    }

    pub(crate) fn peer_closes(&mut self) {
        self.socket.peer_closed = true;
        self.peer_sends(&[]);
    }

    /// The peer's reset arrives, after whatever is in the socket.
    pub(crate) fn peer_resets(&mut self) {
        self.socket.fail();
        self.event(|connection, _| connection.reset());
    }

    pub(crate) fn peer_reads(&mut self, count: usize) {
        if self.socket.drain(count) {
            self.event(|connection, host| connection.on_writable(host));
        }
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.connection.as_ref()?.deadline()
    }

    /// Lets time pass, and returns how often the connection needed waking.
    pub(crate) fn wait(&mut self, duration: Duration) -> usize {
        let (end, mut wakes) = (self.now + duration, 0);
        while let Some(deadline) = self.deadline().filter(|deadline| *deadline <= end) {
            self.now = self.now.max(deadline);
            self.event(|connection, host| connection.on_timer(host.pool, host.now));
            assert!(
                self.deadline().is_none_or(|next| next > self.now),
                "a timer is stuck"
            );
            wakes += 1;
        }
        self.now = end;
        wakes
    }

    /// What the guest was sent since the last call.
    pub(crate) fn take(&mut self) -> Vec<Packet> {
        std::mem::take(&mut self.link.sent)
    }
}
