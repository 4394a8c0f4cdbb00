//! A bounded table of two-sided flows, with a keyed hash and deadlines.
//!
//! A translator sees each flow under two names, one on either side. A [`Table`]
//! stores the flow's state once and finds it by either key, or by a [`FlowId`]
//! that fits in an epoll token. Ids are generational: the id of a removed flow
//! finds nothing, even when another flow has taken its place.
//!
//! Keys are chosen by untrusted peers, so they are hashed with SipHash-1-3 under
//! a secret that the caller supplies. Each flow has at most one deadline, kept
//! in a heap. Time is an argument: the table never reads a clock.
//!
//! Memory follows the number of flows, not the limit. Flows are stored in pages
//! that never move, new flows fill the lowest page that has room, and pages
//! that fall empty are freed. Only [`Table::insert`] and [`Table::remove`]
//! call the allocator.
//!
//! ```
//! use std::time::{Duration, Instant};
//!
//! let secret = [7; 16]; // Use random bytes.
//! let mut table = passt_flow::Table::new(131_072, secret);
//! let id = table.insert("guest side", Some("host side"), 0_u64)?;
//! assert_eq!(table.find(&"host side"), Some(id));
//!
//! let expiry = Instant::now() + Duration::from_secs(30);
//! table.wake_by(id, expiry);
//! assert_eq!(table.next_deadline(), Some(expiry));
//! while let Some(due) = table.pop_due(expiry) {
//!     table.remove(due);
//! }
//! assert!(table.get(id).is_none());
//! # Ok::<(), passt_flow::InsertError>(())
//! ```

#![forbid(unsafe_code)]
#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod deadlines;
mod id;
mod slab;
mod table;

pub use id::FlowId;
pub use table::{InsertError, Table};
