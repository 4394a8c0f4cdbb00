//! TCP translation between a guest's segments and a host socket.
//!
//! # Theory
//!
//! A [`Connection`] is the far end of a guest's TCP connection. It is not a second
//! TCP stack: the host's kernel talks to the real peer, and holds the data.
//!
//! **To the guest.** Data is peeked from the socket straight into the link's
//! buffers, and stays in the socket until the guest acknowledges it. Sending again
//! is peeking again. A guest that reads slowly thus closes the host's own window.
//! Loss is repaired from SACK blocks or duplicate acknowledgements, else after a
//! measured timeout. There is no congestion window until the first loss, since a
//! local link has back-pressure.
//!
//! **From the guest.** All that a batch of segments carries goes to the socket in
//! one call, and is acknowledged at once. What the socket does not take, and what
//! arrives out of order, waits in a [`Pool`] shared by all connections. The window
//! offered is the socket's free space, or, if that is less, a *credit* reserved in
//! the pool. So every byte inside the window has a place, and the socket can still
//! fill up, which is what makes the kernel enlarge it. The credit doubles while the
//! socket keeps up and halves when it does not, so the pool is mostly empty.
//!
//! **Endings.** Acknowledged bytes are delivered, and a side sees a FIN only if the
//! other side closed its stream and all of that has arrived. When the socket fails, the
//! guest first gets what the socket had received; when the guest resets or forgets the
//! connection, the peer first gets what the guest was told has arrived. The reset follows.
//! It comes early only for a side that takes no more, and soonest for one that is writing.
//!
//! # Calling contract
//!
//! A connection makes no system call and reads no clock. The host socket is a
//! [`HostSocket`], the guest a [`Sink`], and time an argument. The default feature `linux` adds
//! `KernelSocket`, a ready host socket; `examples/funnel.rs` is a whole translator on that.
//!
//! 1. Open with [`Connection::from_guest`] or [`Connection::to_guest`]. Answer
//!    segments of no connection with [`Reset::answering`].
//! 2. Report what happens through the `on_*` methods. None of them sends.
//! 3. After those, call [`Connection::transmit`], again as its [`Progress`] says.
//! 4. Call [`Connection::on_timer`] at [`Connection::deadline`]. Early is harmless.
//! 5. Once there is a [`Connection::ending`], close the socket as it says, and give
//!    the connection to [`Connection::release`].
//!
//! That is all that a translator needs. [`Snapshot`] is for migration, [`Linger`] for callers that
//! also join two sockets directly, and [`Connection::change_pool`] for those with several threads.
//!
//! ```
//! use std::time::Instant;
//! use passt_tcp::{Connection, ConnectionState, Pool, Seq};
//!
//! let (now, mut pool) = (Instant::now(), Pool::default());
//! let connection = Connection::to_guest(Seq(1000), 1460, now);
//! assert_eq!(connection.state(), ConnectionState::SynSent);
//! connection.release(&mut pool);
//! ```

#![forbid(unsafe_code)]
#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod backlog;
mod connection;
mod guest_sink;
mod isn;
#[cfg(feature = "linux")]
mod kernel;
mod linger;
mod pool;
mod ranges;
mod receiver;
mod recovery;
mod rtt;
mod segment;
mod sender;
mod seq;
mod snapshot;
mod socket;
mod state;
mod timestamps;
mod window;

pub use connection::Connection;
pub use guest_sink::{GuestSink, Reset};
pub use isn::IsnGenerator;
#[cfg(feature = "linux")]
pub use kernel::KernelSocket;
pub use linger::{Linger, Remainder};
pub use pool::Pool;
pub use segment::{Segment, max_segment_size};
pub use seq::Seq;
pub use snapshot::Snapshot;
pub use socket::{HostSide, HostSocket, Peeked, Rest};
pub use state::{ConnectionState, Ending, Progress};

// The types in this crate's signatures, and the crate that parses the frames around segments.
pub use passt_inany::{Addr, Endpoint, Family, Port};
#[cfg(feature = "linux")]
pub use passt_linux::{Event, Interest, Poller, Watcher};
pub use passt_wire::{self as wire, Addressing, Bytes, Full, Sink, Span, SpanMut};
