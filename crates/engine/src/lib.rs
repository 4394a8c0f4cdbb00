//! Joins a guest's Ethernet frames to host sockets.
//!
//! # Theory
//!
//! An [`Engine`] keeps tables of flows and their sockets. Each round of work has three steps:
//!
//! 1. Note which sockets have become ready.
//! 2. Take a batch of the guest's frames. They are sorted by flow, so that each
//!    flow's share goes to its socket in one call. Nothing is sent to the guest yet.
//! 3. Serve the flows that have something to send. Those that just woke go first,
//!    and bulk transfers take turns, so a request does not queue behind a download.
//!
//! Every new flow takes one way in: its address is translated, the rules and your [`Hook`]
//! judge it, and the limits are checked. TCP is then translated by [`passt_tcp`]. UDP and ping
//! go through unconnected sockets, each shared by the flows of one guest port. Between the
//! loopback interfaces of the host and a namespace, sockets are joined directly.
//!
//! Nothing that a guest or a peer sends makes a call fail: it costs a frame, a
//! flow or the link's connection, and shows in a [`Counter`].
//!
//! # Calling contract
//!
//! Make an engine with a [`Builder`], and run it in one of these ways. Take all of
//! [`Engine::next_event`] after each round.
//!
//! | Who waits | Who moves frames | Each round |
//! |---|---|---|
//! | The engine | A [`Link`](passt_tap::Link) | [`Engine::turn`]; add your own descriptors through [`Engine::watcher`] |
//! | You, for the engine's descriptor and [`Engine::next_deadline`] | A `Link` | [`Engine::poll`] |
//! | You, likewise | You | [`Engine::poll`], [`Engine::receive`], [`Engine::transmit`] |
//! | Your own [`Network`] | You | [`Engine::on_ready`], [`Engine::receive`], [`Engine::transmit`] |
//!
//! The engine needs a view of the host, which [`Builder::from_host`] keeps up to date. Without one, DNS
//! forwarding has no resolvers, and a rule that denies `host` or `lan` denies everything.
//!
//! End with [`Engine::drain`], [`Engine::stop`] or [`Engine::finish`]. Dropping an engine resets its connections.
//!
//! Every type in this interface can be named through this crate: those of other crates are in
//! the modules [`autoconf`], [`host`], [`inany`], [`linux`], [`rules`], [`tap`] and [`wire`].
//!
//! The engine has no global state and starts no thread; see [`Engine::take_workers`].
//! The process must ignore `SIGPIPE`, as Rust programs do by default.
//!
//! ```
//! use std::os::unix::net::UnixStream;
//! use std::time::Instant;
//!
//! use passt_engine::{Config, Engine, Event};
//! use passt_tap::{LinkEvent, StreamLink, Vmm};
//!
//! let (ours, _vmms) = UnixStream::pair()?;
//! let link = StreamLink::new(Vmm::connected(ours));
//! let mut engine = Engine::builder(Config::default()).link(Box::new(link)).build()?;
//! engine.turn(Some(Instant::now()))?;
//! assert!(matches!(engine.next_event(), Some(Event::Link(LinkEvent::Up))));
//! # Ok::<(), std::io::Error>(())
//! ```

#![forbid(unsafe_code)]
#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod api;
mod forward;
mod io;
mod link;
mod policy;
mod resolve;
mod state;
mod tcp;
mod udp;
mod worker;

pub use api::{
    Answer, Builder, CloseReason, Config, Copied, Engine, Event, FlowId, FlowState, FlowStatus,
    Hook, Host, HostOptions, Outbound, QuotaStatus, Request, RequestId, RequestKind, Verdict,
};
pub use forward::ForwardError;
pub use io::{Counter, GuestSockets, Network, Side, Socket, Token};
pub use passt_fence::proxy::{
    Credentials as ProxyCredentials, Scheme as ProxyScheme, Url as ProxyUrl,
};
pub use passt_fence::{Proxy, Reason};
pub use passt_host::Error as HostError;
pub use passt_linux::{Interest, Watcher};
pub use passt_tcp::ConnectionState;
pub use state::{MAX_STATE, StateError, TcpRepair};
pub use worker::QueueWorker;
pub use {
    passt_autoconf as autoconf, passt_host as host, passt_inany as inany, passt_linux as linux,
    passt_rules as rules, passt_tap as tap, passt_wire as wire,
};
