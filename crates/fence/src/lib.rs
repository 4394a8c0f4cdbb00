//! Judges a guest's lookups and flows by name, and says which go through a proxy.
//!
//! Packets carry addresses, so a rule about a name is enforced in three steps, all by one
//! [`Fence`] for each guest. It makes no system call: the host and the time are arguments.
//!
//! 1. Show [`Fence::judge_query`] every DNS query, and [`Fence::learn`] every answer before
//!    the guest gets it. A denied name never leaves the host, so it cannot carry data out.
//! 2. Ask [`Fence::judge`] about each new flow. An address is judged by the names that led
//!    to it. The [`Ruling`] also says whether the flow takes the [`Proxy`].
//! 3. One address serves many names. If the ruling says so, keep the guest's first bytes in an
//!    [`Opening`] until [`Fence::judge_opening`] has passed the name in them.
//!
//! ```
//! use passt_fence::{Fence, Opening};
//! use passt_inany::{Endpoint, Port};
//! use passt_rules::{HostView, Policy};
//!
//! let mut policy = Policy::default();
//! policy.push_lines(b"allow pypi.org\ndeny any")?;
//! let fence = Fence::new(policy, None);
//!
//! let shared = Endpoint::new("203.0.113.1".parse()?, Port(80));
//! let reading = Opening::default().push(b"GET / HTTP/1.1\r\nHost: example.org\r\n\r\n");
//! let verdict = fence.judge_opening(shared, &reading, &HostView::default());
//! assert_eq!(verdict.map(|verdict| verdict.rule), Some(Some(1)));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]
#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

pub mod dns;
mod fence;
mod opening;
pub mod proxy;

pub use fence::{Fence, Lookup, Route, Ruling};
pub use opening::{Opening, Reading};
pub use proxy::Proxy;
