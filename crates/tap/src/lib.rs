//! Ethernet links to a guest.
//!
//! # Theory
//!
//! A [`Link`] carries frames to and from one guest, over descriptors that its owner's
//! event loop watches. It copies no payload: from the guest it shows a [`Batch`] of
//! frames where they lie, and to the guest it lends its buffers to a [`Burst`].
//! The frames are those of [`passt_wire`], whose types are also exported here.
//!
//! Two links are here: [`TapLink`] and [`StreamLink`]. A [`Capture`] records any link.
//!
//! ```
//! use std::io::Read;
//! use std::os::unix::net::UnixStream;
//!
//! use passt_tap::{Bytes, Link, Offload, Sink, Span, StreamLink, Vmm};
//!
//! let (ours, mut vmm) = UnixStream::pair()?;
//! let poller = passt_linux::Poller::new()?;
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
pub use passt_linux::{Interest, Watcher};
pub use passt_wire::{
    Addressing, Batch, Burst, Bytes, ETHERNET_HEADER, Fragment, Frame, Full, Gso, MAX_FRAME,
    MAX_HEADER, MAX_ROOM_SPANS, MIN_FRAME, Mac, Offload, Offloads, Packet, ParseError,
    ParseMacError, Reassembly, Shape, Sink, Span, SpanMut, Transport, UDP_HEADER, VirtioNetHeader,
};
pub use pcap::Capture;
pub use stream::StreamLink;
pub use vmm::Vmm;
