//! A vhost-user network back end: the protocol, guest memory and virtqueues.
//!
//! A VMM connects to a Unix socket and shares its guest's memory. From then on
//! frames pass through two rings in that memory, without the VMM. This crate
//! serves such a VMM as a [`Link`], and copies nothing:
//!
//! - [`Link::receive`] delivers the guest's frames where they lie.
//! - [`Sink::send_burst`] lends the guest's empty buffers, so that a socket can be
//!   read straight into them.
//! - [`Link::flush`] interrupts the guest once for all that happened, and only if
//!   it asked for that. The guest is asked to report new empty buffers only after
//!   they ran out.
//!
//! It offers checksum, TCP and UDP segmentation offloads both ways, merged
//! buffers, indirect descriptors, event indices and what live migration needs.
//! A driver may take any of these, or none. The control queue is left to the VMM.
//!
//! With [`VhostUserLink::with_queue_pairs`], each further pair of rings is a link of
//! its own, for another thread. The first pair never takes a lock.
//!
//! # Trust
//!
//! Neither the guest nor the VMM is trusted. Each index and descriptor is read
//! once and checked. Whoever breaks the protocol is disconnected, with a warning
//! that says why, and the next VMM can connect.
//!
//! Touching a mapping whose file has shrunk raises `SIGBUS`, so
//! [`VhostUserLink::new`] installs a handler for it, once for the process. Faults
//! outside guest memory go to the handler that was there before.
//!
//! # Limits
//!
//! Up to 128 pairs of split rings with up to 32,768 entries, 509 memory regions, and
//! 1,024 descriptors in a chain. A kick descriptor must be an eventfd. A call descriptor
//! may also be a pipe or socket, so `SIGPIPE` must be ignored, as Rust programs do.
//! Frames wait in the first pair while it is disabled, and are discarded in the others.
//!
//! # Example
//!
//! A back end that returns every frame to its sender:
//!
//! ```
//! use std::os::unix::net::UnixStream;
//!
//! use passt_vhost_user::{Link, LinkEvent, Poller, Sink, VhostUserLink, Vmm};
//!
//! let (connection, vmm) = UnixStream::pair()?;
//! # drop(vmm);
//! let mut link = VhostUserLink::new(Vmm::connected(connection));
//! let mut poller = Poller::new()?;
//! link.attach(poller.watcher(0))?;
//!
//! while !matches!(link.next_event(), Some(LinkEvent::Disconnected)) {
//!     for event in poller.wait(None)? {
//!         link.on_ready(event.token, event.ready);
//!     }
//!     let mut frames = Vec::new();
//!     while link.receive(&mut |batch| {
//!         for (frame, offload) in batch.iter() {
//!             let mut copy = vec![0; frame.len()];
//!             frame.copy_to(&mut copy);
//!             frames.push((copy, offload));
//!         }
//!     }) {}
//!     for (frame, offload) in frames {
//!         let spans = [frame.as_slice().into()];
//!         if link.send(passt_vhost_user::Bytes::new(&spans), offload).is_err() {
//!             break;
//!         }
//!     }
//!     link.flush();
//! }
//! # Ok::<(), std::io::Error>(())
//! ```

#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod device;
mod dirty;
mod fault;
mod features;
mod further;
mod inbound;
mod link;
#[allow(unsafe_code)]
mod mapping;
mod memory;
mod message;
mod notify;
mod outbound;
mod pair;
mod queue;
mod session;
mod setup;
#[allow(unsafe_code)]
mod sigbus;
mod xdp;

pub use link::VhostUserLink;
pub use passt_tap::{
    Batch, Burst, Bytes, Event, Family, Full, Gso, Interest, Link, LinkEvent, Offload, Offloads,
    Poller, Shape, Sink, Span, SpanMut, Vmm, Watcher,
};
