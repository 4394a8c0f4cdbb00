//! Plugs a VM into a tap device, and can record its frames: `plug TAP SOCKET [FILE.pcap]`.
//!
//! The VMM then needs no right to the tap. Point QEMU at the socket with
//! `-netdev stream,id=n,addr.type=unix,addr.path=SOCKET`.

use std::fs::File;
use std::os::unix::net::UnixListener;
use std::time::Instant;
use std::{env, error::Error};

use passt_tap::{Capture, Link, Poller, StreamLink, TapLink, Vmm};

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = env::args().skip(1);
    let (name, socket) = (arguments.next().zip(arguments.next()))
        .ok_or("expected a tap's name and a socket's path")?;
    // A stream socket carries only finished packets.
    let tap = TapLink::open(&name)?.without_offloads()?;
    let mut vm: Box<dyn Link> =
        Box::new(StreamLink::new(Vmm::listening(UnixListener::bind(socket)?)));
    if let Some(path) = arguments.next() {
        vm = Capture::new(File::create(path)?).wrap(vm);
    }
    let mut links = [Box::new(tap), vm];
    let mut poller = Poller::new()?;
    for (class, link) in (0..).zip(&mut links) {
        link.attach(poller.watcher(class))?;
    }

    let mut has_more = false;
    loop {
        let now = Instant::now();
        let deadlines = links.iter().filter_map(|link| link.deadline());
        let deadline = deadlines.chain(has_more.then_some(now)).min();
        for event in poller.wait(deadline.map(|due| due - now))? {
            links[usize::from(event.class)].on_ready(event.token, event.ready);
        }
        let [tap, vm] = &mut links;
        has_more = carry(&mut **tap, &mut **vm) | carry(&mut **vm, &mut **tap);
        for link in &mut links {
            if link.deadline().is_some_and(|due| due <= now) {
                link.on_timer();
            }
            link.flush();
            while link.next_event().is_some() {}
        }
    }
}

/// Moves one batch, and returns whether there may be more. What `to` cannot take is lost.
fn carry(from: &mut dyn Link, to: &mut dyn Link) -> bool {
    from.receive(&mut |batch| {
        for (frame, offload) in batch.iter() {
            let _ = to.send(frame, offload);
        }
    })
}
