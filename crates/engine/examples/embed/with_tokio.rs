//! The same VMM as a task under tokio.

mod guest;

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use passt_engine::inany::Port;
use passt_engine::rules::{Forward, Protocol};
use passt_engine::wire::Batch;
use passt_engine::{Builder, Config, Copied, Event, HostOptions};
use tokio::io::unix::AsyncFd;
use tokio::net::UnixDatagram;
use tokio::time::sleep_until;

#[tokio::main(flavor = "current_thread")]
async fn main() -> guest::Result {
    let builder = Builder::from_host(Config::default(), HostOptions::default())?;
    let mut engine = builder.flow_events().build()?;
    engine.set_forwards(
        &[Forward::mapping(Protocol::Tcp, Port(8080), Port(8080))],
        &[],
    )?;
    let descriptor = engine.as_fd().try_clone_to_owned()?;
    #[allow(unsafe_code)]
    // SAFETY: it owns the descriptor, which thus stays open and the same.
    let sockets = unsafe { AsyncFd::register(descriptor) }.map_err(std::io::Error::from)?;

    // Each datagram of the card is a frame, and an empty one means that the guest has ended.
    let (card, guest) = guest::boot()?;
    let (card, mut frame, mut has_room) = (UnixDatagram::from_std(card)?, [0; 1514], true);
    loop {
        let deadline = engine
            .next_deadline()
            .unwrap_or(Instant::now() + Duration::from_secs(3600));
        tokio::select! {
            ready = sockets.readable() => ready?.clear_ready(),
            _ = sleep_until(deadline.into()) => {}
            _ = card.writable(), if !has_room => {}
            len = card.recv(&mut frame) => match len? {
                0 => engine.drain(),
                len => engine.receive(&Batch::of(&frame[..len]), Instant::now()),
            },
        }
        engine.poll()?;
        has_room = true;
        let mut send = Copied::new(|frame: &[u8]| {
            has_room = card.try_send(frame).is_ok();
            has_room
        });
        engine.transmit(&mut send, Instant::now());

        while let Some(event) = engine.next_event() {
            match event {
                Event::Opened(flow) => println!("{} {} flow", flow.direction, flow.protocol),
                Event::Drained { .. } => return guest.join().expect("the guest panicked"),
                _ => {}
            }
        }
    }
}
