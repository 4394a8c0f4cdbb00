//! A VMM that runs the engine in its own process and event loop, behind its own [`Link`].

mod guest;

use std::os::{fd::AsFd, unix::net::UnixDatagram};
use std::{io, time::Instant};

use nix::poll::{PollFd, PollFlags, ppoll};
use passt_engine::tap::{Batch, Bytes, Full, Interest, Link, MAX_FRAME, Offload, Watcher};
use passt_engine::{Config, Engine, autoconf::Network};

/// A network card that carries a frame in each datagram, and its buffer.
struct Card(UnixDatagram, Vec<u8>);

impl Link for Card {
    fn attach(&mut self, watcher: Watcher) -> io::Result<()> {
        self.0.set_nonblocking(true)?;
        // Writability tells the engine to retry a frame that was refused.
        let changes = Interest::READ | Interest::WRITE | Interest::EDGE;
        watcher.add(&self.0, 0, changes)
    }

    fn receive(&mut self, deliver: &mut dyn FnMut(&Batch<'_>)) -> bool {
        let received = self.0.recv(&mut self.1);
        let frame = received.map(|len| deliver(&Batch::of(&self.1[..len])));
        frame.is_ok()
    }

    fn send(&mut self, frame: Bytes<'_>, _: Offload) -> Result<(), Full> {
        self.0.send(frame.head(&mut self.1)).map(drop).or(Err(Full))
    }
}

fn main() -> guest::Result {
    let (mut config, gateway) = (Config::default(), Some("10.0.2.2".parse()?));
    config.guest.families.v4 = Some(Network::new("10.0.2.15/24".parse()?, gateway));
    config.translation.aliases.v4.host_loopback = gateway;

    let (ours, guests) = UnixDatagram::pair()?;
    let card = Box::new(Card(ours, vec![0; MAX_FRAME]));
    let mut engine = Engine::new(config, Some(card), None)?;
    let (guest, power_off) = guest::boot(guests)?;
    loop {
        let fds = [engine.as_fd(), power_off.as_fd()];
        let mut fds = fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        let timeout = engine.next_deadline().map(|due| due - Instant::now());
        ppoll(&mut fds, timeout.map(Into::into), None)?;
        if fds[1].any() == Some(true) {
            engine.finish();
            return guest.join().expect("the guest panicked");
        }
        engine.turn(Some(Instant::now()))?;
        while engine.next_event().is_some() {}
    }
}
