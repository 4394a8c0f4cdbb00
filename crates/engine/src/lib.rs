//! Joins a guest's Ethernet frames to host sockets.
//!
//! # Theory
//!
//! An [`Engine`] keeps a table of flows and their sockets. Each round of work has three steps:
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
//! let mut engine = Engine::new(Config::default(), Some(Box::new(link)), None)?;
//! engine.turn(Some(Instant::now()))?;
//! assert!(matches!(engine.next_event(), Some(Event::Link(LinkEvent::Up))));
//! # Ok::<(), std::io::Error>(())
//! ```

#![forbid(unsafe_code)]
#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod accept;
mod activity;
mod addresses;
mod admit;
mod close;
mod config;
mod context;
mod copied;
mod counters;
mod datagrams;
mod dial;
mod discovery;
mod dispatch;
mod dns;
mod drain;
mod driver;
mod engine;
mod event;
mod evict;
mod flow;
mod forward;
mod groups;
mod guest;
mod hold;
mod hook;
mod host;
mod icmp;
mod ingress;
mod inspect;
mod interactive;
mod kept;
mod key;
mod label;
mod leg;
mod migrate;
mod network;
mod open;
mod outbox;
mod plan;
mod receive;
mod schedule;
mod shared;
mod side;
mod splice;
mod status;
mod tcp;
mod threads;
mod time_wait;
mod udp;
mod upload;
mod view;
mod worker;

pub use config::{Config, Outbound};
pub use copied::Copied;
pub use counters::Counter;
pub use engine::{Builder, Engine};
pub use event::Event;
pub use forward::ForwardError;
pub use hook::{Hook, Request, RequestId, Verdict};
pub use host::{Host, HostOptions};
pub use key::Token;
pub use migrate::{MAX_STATE, StateError, TcpRepair};
pub use network::{GuestSockets, Network, Socket};
pub use passt_fence::Proxy;
pub use passt_flow::FlowId;
pub use passt_tcp::ConnectionState;
pub use side::Side;
pub use status::{CloseReason, FlowState, FlowStatus};
pub use threads::QueueWorker;
pub use {
    passt_autoconf as autoconf, passt_inany as inany, passt_rules as rules, passt_tap as tap,
    passt_wire as wire,
};
