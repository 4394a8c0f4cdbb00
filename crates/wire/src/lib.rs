//! A guest's Ethernet frames, read and written without a system call.
//!
//! # Theory
//!
//! Protocol code is written once for every kind of link, and copies no payload. Memory
//! that a guest may be changing is a [`Span`], which never hands out a reference.
//!
//! - From the guest, a link shows a [`Batch`] of frames where they lie. Headers
//!   are copied out and checked ([`Frame::parse`]); the payload stays as [`Bytes`],
//!   which can be handed to the kernel.
//! - To the guest, a [`Sink`] lends its buffers to a [`Burst`], a socket read fills
//!   them, and headers are written last ([`Addressing::seal`]), when lengths are known.
//!
//! Either way a frame comes with an [`Offload`]: the checksum or segmentation
//! that is left to its receiver. Checksums from the guest are never verified,
//! since some VMMs drop the header that says they are unfinished.
//!
//! ```
//! use passt_wire::{Addressing, Bytes, Endpoint, Frame, Mac, Offloads, Port, Span, Transport};
//!
//! let from = Endpoint::new("192.0.2.1".parse()?, Port(53));
//! let to = Endpoint::new("192.0.2.2".parse()?, Port(4000));
//! let addressing = Addressing::new((Mac([2, 0, 0, 0, 0, 1]), from), (Mac::BROADCAST, to));
//! let payload = [Span::from(&b"answer"[..])];
//! let mut header = vec![0; addressing.header_len() + 8];
//! addressing.seal(&mut header, Transport::Udp { segment: 1400 }, Bytes::new(&payload), Offloads::empty());
//!
//! let frame = [Span::from(&header[..]), payload[0]];
//! let Frame::Ip(packet) = Frame::parse(Bytes::new(&frame))?.1 else { unreachable!() };
//! assert_eq!((packet.from, packet.payload.len()), (addressing.from.addr, 8 + 6));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod addressing;
mod batch;
mod bytes;
mod mac;
mod offload;
mod packet;
mod reassembly;
mod sink;
mod span;

pub use addressing::{Addressing, ETHERNET_HEADER, Transport, UDP_HEADER};
pub use batch::Batch;
pub use bytes::Bytes;
pub use mac::{Mac, ParseMacError};
pub use offload::{Gso, Offload, Offloads, VirtioNetHeader};
pub use packet::{Fragment, Frame, Packet, ParseError};
// The types of other crates in our signatures.
pub use passt_checksum::Checksum;
pub use passt_inany::{Addr, Endpoint, Family, Port};
pub use reassembly::Reassembly;
pub use sink::{Burst, Full, MAX_FRAME, MAX_HEADER, MAX_ROOM_SPANS, MIN_FRAME, Shape, Sink};
pub use span::{Span, SpanMut};
