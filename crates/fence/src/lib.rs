//! Judges a guest's lookups and flows by name, and says which go through a proxy.
//!
//! **This crate is internal to passt, and may change in any release.** Embedders get [`Proxy`]
//! from `passt-engine`.
//!
//! Packets carry addresses, so a rule about a name is enforced in three steps, all by one
//! [`Fence`] for each guest. It makes no system call: the host and the time are arguments.
//!
//! 1. Show [`Fence::judge_query`] every DNS query, and [`Fence::take_answer`] every answer before
//!    the guest gets it. A denied name never leaves the host, so it cannot carry data out.
//! 2. Ask [`Fence::judge`] about each new flow. An address is judged by the names that led to
//!    it. The flow keeps the [`Decision`], which says how it is carried, until
//!    [`Fence::release`].
//! 3. One address serves many names. If there is an [`Fence::inspector`] for a connection, move
//!    the guest's bytes as it says, and have [`Fence::judge_claim`] judge each name that it
//!    finds. The [`inspect`] module has the details.
//!
//! ```
//! use std::time::Instant;
//!
//! use passt_fence::inspect::Next;
//! use passt_fence::{Fence, NewFlow, Reason};
//! use passt_inany::{Endpoint, Port};
//! use passt_rules::{HostView, Policy, Protocol};
//!
//! let mut policy = Policy::default();
//! policy.push_lines(b"deny ads.example.org")?;
//! let mut fence = Fence::new(policy, None, 0x5eed, Fence::DEFAULT_TABLE_LIMIT);
//! let (host, now) = (HostView::default(), Instant::now());
//!
//! let shared = Endpoint::new("203.0.113.1".parse()?, Port(80));
//! let flow = fence.judge(NewFlow::new(Protocol::Tcp, shared), &host, now);
//! let mut inspector = fence.inspector(&flow, false).unwrap();
//! inspector.push(b"GET / HTTP/1.1\r\nHost: ads.example.org\r\n\r\n", now);
//! let Next::Judge(claim) = inspector.next() else { unreachable!() };
//! assert_eq!(fence.judge_claim(&flow, claim, &host, now).reason, Some(Reason::Rule));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]
#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

pub mod dns;
mod fence;
pub mod inspect;
pub mod proxy;
mod reason;

pub use fence::{Decision, Fence, Lookup, NewFlow, QueryAction, Route, Topic};
pub use proxy::Proxy;
pub use reason::Reason;
