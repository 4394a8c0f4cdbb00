//! Forwarding allocates nothing per packet. The peers are on loopback.

#![cfg(test)]
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::io::{Read, Write};
use std::net::{TcpListener, UdpSocket};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use etherparse::{PacketBuilder, PacketBuilderStep, SlicedPacket, TransportSlice};
use passt_engine::autoconf::Network;
use passt_engine::tap::{StreamLink, Vmm};
use passt_engine::{Config, Engine};

const GUEST: [u8; 4] = [10, 0, 2, 15];
const GATEWAY: [u8; 4] = [10, 0, 2, 2];
const GUEST_PORT: u16 = 47001;
const PAYLOAD: [u8; 1400] = [7; 1400];

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: both calls are passed on unchanged; the trait's others are made of these.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are the same.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

struct Guest {
    engine: Engine,
    link: UnixStream,
    /// Those of the engine alone.
    allocations: usize,
}

impl Guest {
    fn new() -> Self {
        let mut config = Config::default();
        config.guest.families.v4 = Some(Network::new(
            "10.0.2.15/24".parse().unwrap(),
            Some(GATEWAY.into()),
        ));
        config.translation.aliases.v4.host_loopback = Some(GATEWAY.into());
        let (ours, link) = UnixStream::pair().unwrap();
        link.set_nonblocking(true).unwrap();
        let ours = Box::new(StreamLink::new(Vmm::connected(ours)));
        let engine = Engine::builder(config).link(ours).build().unwrap();
        Self {
            engine,
            link,
            allocations: 0,
        }
    }

    fn turn(&mut self) {
        let before = ALLOCATIONS.get();
        self.engine
            .turn(Some(Instant::now() + Duration::from_millis(1)))
            .unwrap();
        while self.engine.next_event().is_some() {}
        self.allocations += ALLOCATIONS.get() - before;
    }

    fn send(&mut self, write: impl FnOnce(PacketBuilderStep<etherparse::IpHeaders>, &mut Vec<u8>)) {
        let mut frame = Vec::new();
        write(
            PacketBuilder::ethernet2([2; 6], [4; 6]).ipv4(GUEST, GATEWAY, 64),
            &mut frame,
        );
        self.link
            .write_all(&[&(frame.len() as u32).to_be_bytes()[..], &frame].concat())
            .unwrap();
        self.turn();
    }

    /// The first frame for which `wanted` has a value.
    fn receive<T>(&mut self, wanted: impl Fn(TransportSlice<'_>) -> Option<T>) -> T {
        let found = (0..10_000).find_map(|_| {
            self.turn();
            let mut prefix = [0; 4];
            self.link.read_exact(&mut prefix).ok()?;
            let mut frame = vec![0; u32::from_be_bytes(prefix) as usize];
            self.link.read_exact(&mut frame).unwrap();
            wanted(SlicedPacket::from_ethernet(&frame).unwrap().transport?)
        });
        found.expect("a frame")
    }

    /// Queues grow to their working size first.
    fn assert_steady(&mut self, mut round: impl FnMut(&mut Self)) {
        (0..100).for_each(|_| round(self));
        assert!(
            std::mem::take(&mut self.allocations) > 0,
            "nothing is counted"
        );
        (0..500).for_each(|_| round(self));
        assert_eq!(self.allocations, 0);
    }
}

#[test]
fn udp_allocates_nothing() {
    let (mut guest, peer) = (Guest::new(), UdpSocket::bind("127.0.0.1:0").unwrap());
    let port = peer.local_addr().unwrap().port();
    peer.set_read_timeout(Some(Duration::from_secs(10)))
        .unwrap();
    guest.assert_steady(|guest| {
        guest.send(|ip, frame| ip.udp(GUEST_PORT, port).write(frame, &PAYLOAD).unwrap());
        let (_, source) = peer.recv_from(&mut [0; 1500]).unwrap();
        peer.send_to(&PAYLOAD, source).unwrap();
        guest.receive(|transport| {
            matches!(transport, TransportSlice::Udp(udp) if udp.payload() == PAYLOAD).then_some(())
        });
    });
}

#[test]
fn tcp_allocates_nothing() {
    let (mut guest, listener) = (Guest::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let port = listener.local_addr().unwrap().port();
    let end_of_segment = |transport: TransportSlice<'_>| match transport {
        TransportSlice::Tcp(tcp) if tcp.syn() || tcp.psh() => Some(
            tcp.sequence_number()
                .wrapping_add(tcp.payload().len().max(1) as u32),
        ),
        _ => None,
    };
    guest.send(|ip, frame| {
        ip.tcp(GUEST_PORT, port, 0, u16::MAX)
            .syn()
            .write(frame, &[])
            .unwrap()
    });
    let (mut seq, mut ack) = (1, guest.receive(end_of_segment));
    let (mut peer, _) = listener.accept().unwrap();
    peer.set_read_timeout(Some(Duration::from_secs(10)))
        .unwrap();
    guest.assert_steady(|guest| {
        guest.send(|ip, frame| {
            ip.tcp(GUEST_PORT, port, seq, u16::MAX)
                .ack(ack)
                .write(frame, &PAYLOAD)
                .unwrap()
        });
        seq += PAYLOAD.len() as u32;
        peer.read_exact(&mut [0; PAYLOAD.len()]).unwrap();
        peer.write_all(&PAYLOAD).unwrap();
        ack = ack.wrapping_add(PAYLOAD.len() as u32);
        guest.receive(|transport| end_of_segment(transport).filter(|end| *end == ack));
    });
}
