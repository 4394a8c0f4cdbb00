//! A VMM that runs the engine in its own event loop, and keeps its own queue of frames.

mod guest;

use std::os::fd::AsFd;
use std::time::Instant;

use nix::poll::{PollFd, PollFlags, ppoll};
use passt_engine::inany::Port;
use passt_engine::rules::{Forward, Protocol};
use passt_engine::wire::Batch;
use passt_engine::{Builder, Config, Copied, Event, HostOptions};

fn main() -> guest::Result {
    let builder = Builder::from_host(Config::default(), HostOptions::default())?;
    let mut engine = builder.flow_events().build()?;
    engine.set_forwards(
        &[Forward::mapping(Protocol::Tcp, Port(8080), Port(8080))],
        &[],
    )?;

    // Each datagram of the card is a frame, and an empty one means that the guest has ended.
    let (card, guest) = guest::boot()?;
    let (mut frame, mut card_events) = ([0; 1514], PollFlags::POLLIN);
    loop {
        let mut fds = [
            PollFd::new(engine.as_fd(), PollFlags::POLLIN),
            PollFd::new(card.as_fd(), card_events),
        ];
        let timeout = engine.next_deadline().map(|due| due - Instant::now());
        ppoll(&mut fds, timeout.map(Into::into), None)?;

        engine.poll()?;
        while let Ok(len) = card.recv(&mut frame) {
            match len {
                0 => engine.drain(),
                _ => engine.receive(&Batch::of(&frame[..len]), Instant::now()),
            }
        }
        let mut has_room = true;
        let mut send = Copied::new(|frame: &[u8]| {
            has_room = card.send(frame).is_ok();
            has_room
        });
        engine.transmit(&mut send, Instant::now());
        card_events.set(PollFlags::POLLOUT, !has_room);

        while let Some(event) = engine.next_event() {
            match event {
                Event::Opened(flow) => println!("{} {} flow", flow.direction, flow.protocol),
                Event::Drained { .. } => return guest.join().expect("the guest panicked"),
                _ => {}
            }
        }
    }
}
