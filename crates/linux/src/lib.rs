//! Safe wrappers for the Linux calls that user-mode networking needs.
//!
//! nix covers most system calls. This crate adds those that it lacks, or that
//! it cannot make without allocating, and the types that let safe code pass
//! memory shared with a guest to the kernel: [`Span`] and [`SpanMut`].
//!
//! Every descriptor made here is non-blocking and closed on `exec`. No function
//! allocates.

#![allow(unsafe_code)]
#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod poll;
mod span;

pub use poll::{Event, Interest, Poller, Watcher};
pub use span::{Span, SpanMut};
