//! A VMM that runs the engine in its own process and event loop, behind its own [`Link`].
//!
//! The network card is a socket pair that carries a frame in each datagram. The guest sends
//! one UDP datagram to its gateway, which leads to a server on the host's loopback.

use std::net::{Ipv4Addr, UdpSocket};
use std::os::fd::AsFd;
use std::os::unix::net::UnixDatagram;
use std::time::Instant;
use std::{error::Error, io, thread};

use etherparse::{PacketBuilder, SlicedPacket, TransportSlice};
use nix::poll::{PollFd, PollFlags, ppoll};
use passt_engine::autoconf::{DEFAULT_MAC, Network};
use passt_engine::tap::{Batch, Bytes, Full, Interest, Link, MAX_FRAME, Offload, Watcher};
use passt_engine::{Config, Engine};

type Result<T = ()> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const GUEST: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 15);
const GATEWAY: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 2);

struct Card {
    socket: UnixDatagram,
    buffer: Vec<u8>,
}

impl Link for Card {
    fn attach(&mut self, watcher: Watcher) -> io::Result<()> {
        self.socket.set_nonblocking(true)?;
        // Writability tells the engine to retry a frame that was refused.
        let changes = Interest::READ | Interest::WRITE | Interest::EDGE;
        watcher.add(&self.socket, 0, changes)
    }

    fn receive(&mut self, deliver: &mut dyn FnMut(&Batch<'_>)) -> bool {
        let Ok(len) = self.socket.recv(&mut self.buffer) else {
            return false;
        };
        let (mut batch, frame) = (Batch::new(), &self.buffer[..len]);
        if batch.push(Offload::default(), [frame.into()]).is_ok() {
            deliver(&batch);
        }
        true
    }

    fn send(&mut self, frame: Bytes<'_>, _: Offload) -> std::result::Result<(), Full> {
        let sent = self.socket.send(frame.head(&mut self.buffer));
        sent.map(drop).or(Err(Full))
    }
}

fn main() -> Result {
    let mut config = Config::default();
    config.guest.families.v4 = Some(Network {
        address: format!("{GUEST}/24").parse()?,
        gateway: Some(GATEWAY.into()),
    });
    config.translation.aliases.v4.host_loopback = Some(GATEWAY.into());

    let (socket, guest_end) = UnixDatagram::pair()?;
    let buffer = vec![0; MAX_FRAME];
    let mut engine = Engine::new(config, Some(Box::new(Card { socket, buffer })), None)?;

    let (power_off, power) = io::pipe()?;
    let guest = thread::spawn(move || run_guest(&guest_end, power));
    loop {
        let now = Instant::now();
        let timeout = engine.next_deadline().map(|due| (due - now).into());
        let mut fds =
            [engine.as_fd(), power_off.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        ppoll(&mut fds, timeout, None)?;
        if fds[1].any() == Some(true) {
            return guest.join().expect("the guest panicked");
        }
        engine.turn(Some(now))?;
    }
}

/// Stands in for a VM, and for the server that it talks to. Returning closes `_power`.
fn run_guest(card: &UnixDatagram, _power: io::PipeWriter) -> Result {
    let server = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?;
    let mut frame = Vec::new();
    PacketBuilder::ethernet2([2, 0, 0, 0, 0, 1], DEFAULT_MAC.0)
        .ipv4(GUEST.octets(), GATEWAY.octets(), 64)
        .udp(4000, server.local_addr()?.port())
        .write(&mut frame, b"hello")?;
    card.send(&frame)?;

    let mut buffer = [0; 1500];
    let (len, client) = server.recv_from(&mut buffer)?;
    server.send_to(&buffer[..len].to_ascii_uppercase(), client)?;
    loop {
        let len = card.recv(&mut buffer)?;
        let packet = SlicedPacket::from_ethernet(&buffer[..len])?;
        if let Some(TransportSlice::Udp(udp)) = packet.transport {
            println!("the guest received {}", udp.payload().escape_ascii());
            return Ok(());
        }
    }
}
