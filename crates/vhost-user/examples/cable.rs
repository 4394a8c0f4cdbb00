//! A network back end that joins two VMs, as a cable would: `cable FIRST.socket SECOND.socket`.
//!
//! Each frame is copied once, from one guest's memory to the other's. Point each QEMU at a
//! socket with `-chardev socket,id=c,path=SOCKET -netdev vhost-user,id=n,chardev=c`.

use std::os::unix::net::UnixListener;
use std::time::Instant;
use std::{env, error::Error};

use passt_vhost_user::{Gso, Link, Offload, Offloads, Poller, Sink, VhostUserLink, Vmm};

fn main() -> Result<(), Box<dyn Error>> {
    let mut poller = Poller::new()?;
    let mut paths = env::args_os().skip(1);
    let mut listen = |class| -> Result<_, Box<dyn Error>> {
        let path = paths.next().ok_or("expected the paths of two sockets")?;
        let mut link = VhostUserLink::new(Vmm::listening(UnixListener::bind(path)?));
        link.attach(poller.watcher(class))?;
        Ok(link)
    };
    let mut links = [listen(0)?, listen(1)?];

    let mut has_more = false;
    loop {
        let now = Instant::now();
        let deadline = links
            .iter()
            .filter_map(Link::deadline)
            .chain(has_more.then_some(now))
            .min();
        for event in poller.wait(deadline.map(|due| due - now))? {
            links[usize::from(event.class)].on_ready(event.token, event.ready);
        }
        let is_due = |link: &&mut VhostUserLink| link.deadline().is_some_and(|due| due <= now);
        links.iter_mut().filter(is_due).for_each(Link::on_timer);
        let [first, second] = &mut links;
        has_more = carry(first, second) | carry(second, first);
        for (number, link) in links.iter_mut().enumerate() {
            link.flush();
            while let Some(event) = link.next_event() {
                println!("VM {number}: {event:?}");
            }
        }
    }
}

/// Moves one batch, and returns whether there may be more. What `to` cannot take is lost.
fn carry(from: &mut VhostUserLink, to: &mut VhostUserLink) -> bool {
    from.receive(&mut |batch| {
        for (frame, offload) in batch.iter() {
            if to.offloads().contains(needed_for(offload)) {
                let _ = to.send(frame, offload);
            }
        }
    })
}

/// The work that a sender left undone passes to the receiver, who must have agreed to it.
fn needed_for(offload: Offload) -> Offloads {
    match offload.gso() {
        Some(Gso::Tcp4(_)) => Offloads::TSO4,
        Some(Gso::Tcp6(_)) => Offloads::TSO6,
        Some(_) => Offloads::USO,
        None if offload == Offload::default() => Offloads::empty(),
        None => Offloads::CHECKSUM,
    }
}
