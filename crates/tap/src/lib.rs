//! Ethernet links to a guest.
//!
//! # Theory
//!
//! A [`Link`] carries frames to and from one guest, over descriptors that its owner's
//! event loop watches. It copies no payload: from the guest it shows a [`Batch`] of
//! frames where they lie, and to the guest it lends its buffers to a [`Burst`].
//! The frames are those of [`passt_wire`], which also parses and builds them.
//!
//! Two links are here: [`TapLink`] and [`StreamLink`]. A [`Capture`] records any link.
//!
//! ```
//! use std::io::Read;
//! use std::os::unix::net::UnixStream;
//!
//! use passt_tap::{Bytes, Link, Offload, Poller, Sink, Span, StreamLink, Vmm};
//!
//! let (ours, mut vmm) = UnixStream::pair()?;
//! let poller = Poller::new()?;
//! let mut link = StreamLink::new(Vmm::connected(ours));
//! link.attach(poller.watcher(0))?;
//! link.send(Bytes::new(&[Span::from(&[0xff; 60][..])]), Offload::default())?;
//! link.flush();
//!
//! let mut length = [0; 4];
//! vmm.read_exact(&mut length)?;
//! assert_eq!(u32::from_be_bytes(length), 60);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod big_tcp;
mod device;
mod layout;
mod link;
mod pcap;
mod stream;
mod vmm;

pub use device::TapLink;
pub use link::{Link, LinkEvent};
// What a link's methods take and return, and what drives them.
pub use passt_inany::Family;
pub use passt_linux::{Event, Interest, Poller, Watcher};
pub use passt_wire::{
    Batch, Burst, Bytes, Full, Gso, MAX_FRAME, Mac, Offload, Offloads, Shape, Sink, Span, SpanMut,
};
pub use pcap::Capture;
pub use stream::StreamLink;
pub use vmm::Vmm;
