//! Safe wrappers for the Linux calls that user-mode networking needs.
//!
//! It is internal to passt and pasta, and may change in any release. Its event loop is supported
//! as `passt-tap` exports it.
//!
//! nix covers most system calls. This crate adds those that it lacks, or that
//! it cannot make without allocating. They take [`Span`] and [`SpanMut`], so
//! that safe code can pass memory shared with a guest to the kernel.
//!
//! Every socket made here is non-blocking and closed on `exec`. Moving data never
//! allocates.
//!
//! ```
//! use std::os::unix::net::UnixStream;
//!
//! use passt_linux::{Interest, Poller, Span, write_spans};
//!
//! let (writer, reader) = UnixStream::pair()?;
//! let mut poller = Poller::new()?;
//! poller.watcher(0).add(&reader, 7, Interest::READ)?;
//! write_spans(&writer, &[Span::from(&b"header"[..]), Span::from(&b"payload"[..])])?;
//! assert_eq!(poller.wait(None)?.next().map(|event| event.token), Some(7));
//! # Ok::<(), std::io::Error>(())
//! ```

#![allow(unsafe_code)]
#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod context;
mod datagram;
mod headroom;
mod io;
mod multicast;
mod namespace;
mod pages;
mod path;
mod poll;
mod repair;
mod rights;
mod socket;
mod stream;
mod tun;

pub use context::{Context, Failure};
pub use datagram::{Envelope, IcmpError, Inbox, Received};
pub use headroom::Headroom;
pub use io::{MAX_SPANS, random_bytes, write_spans};
pub use namespace::namespace_cookie;
pub use pages::release_pages;
pub use passt_wire::{Span, SpanMut};
pub use poll::{Event, Interest, Poller, Watcher, has_hung_up};
pub use repair::{Fin, TcpImage};
pub use rights::{MAX_FDS, recv_with_fds};
pub use socket::{ACCEPT_RETRY, Socket, SocketKind};
pub use tun::{create_persistent_tap, open_tap, open_tap_queue, set_tap_offloads};
