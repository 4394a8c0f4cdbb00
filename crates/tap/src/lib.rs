//! Ethernet links to a guest, and the framing that they share.
//!
//! # Theory
//!
//! A [`Link`] carries frames to and from one guest. Protocol code is written once
//! against it, and copies no payload:
//!
//! - From the guest, a link shows a [`Batch`] of frames where they lie. Headers
//!   are copied out and checked ([`Frame::parse`]); the payload stays as [`Bytes`],
//!   which can be handed to the kernel.
//! - To the guest, a link lends its buffers to a [`Burst`], a socket read fills
//!   them, and headers are written last ([`Route::seal`]), when lengths are known.
//!
//! Either way a frame comes with an [`Offload`]: the checksum or segmentation
//! that is left to its receiver. Checksums from the guest are never verified,
//! since some VMMs drop the header that says they are unfinished.
//!
//! Two links are here: [`TapLink`] and [`StreamLink`]. [`Captured`] records any link.
//!
//! ```
//! use passt_inany::{Endpoint, Port};
//! use passt_tap::{Bytes, Frame, Mac, Offloads, Route, Span, Transport};
//!
//! let from = Endpoint::new("192.0.2.1".parse()?, Port(53));
//! let to = Endpoint::new("192.0.2.2".parse()?, Port(4000));
//! let route = Route::new((Mac([2, 0, 0, 0, 0, 1]), from), (Mac::BROADCAST, to));
//! let payload = [Span::from(&b"answer"[..])];
//! let mut header = vec![0; route.header_len() + 8];
//! route.seal(&mut header, Transport::Udp { segment: 1400 }, Bytes::new(&payload), Offloads::empty());
//!
//! let frame = [Span::from(&header[..]), payload[0]];
//! let Frame::Ip(packet) = Frame::parse(Bytes::new(&frame))?.1 else { unreachable!() };
//! assert_eq!((packet.from, packet.payload.len()), (route.from.addr, 8 + 6));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod batch;
mod bytes;
mod device;
mod layout;
mod link;
mod mac;
mod offload;
mod packet;
mod pcap;
mod reassembly;
mod route;
mod stream;
mod vmm;

pub use batch::Batch;
pub use bytes::Bytes;
pub use device::TapLink;
pub use link::{
    Burst, Full, Link, LinkEvent, MAX_FRAME, MAX_HEADER, MAX_ROOM_SPANS, MIN_FRAME, Shape,
};
pub use mac::{Mac, ParseMacError};
pub use offload::{Gso, Offload, Offloads, VirtioNetHeader};
pub use packet::{Fragment, Frame, Packet, ParseError};
pub use passt_linux::{Interest, Span, SpanMut, Watcher};
pub use pcap::Captured;
pub use reassembly::Reassembly;
pub use route::{ETHERNET_HEADER, Route, Transport, UDP_HEADER};
pub use stream::StreamLink;
pub use vmm::Vmm;
