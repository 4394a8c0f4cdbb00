//! Ethernet links to a guest.

#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod batch;
mod bytes;
mod link;
mod mac;
mod offload;

pub use batch::Batch;
pub use bytes::Bytes;
pub use link::{
    Burst, Full, Link, LinkEvent, MAX_FRAME, MAX_HEADER, MAX_ROOM_SPANS, MIN_FRAME, Shape,
};
pub use mac::{Mac, ParseMacError};
pub use offload::{Gso, Offload, Offloads, VirtioNetHeader};
pub use passt_linux::{Interest, Span, SpanMut, Watcher};
