//! Reads the server names in a guest's TCP stream: the SNI, and the `Host` of every request.
//!
//! # Calling contract
//!
//! Do what [`Inspector::next`] says, until it needs bytes that have not come. Besides:
//!
//! - While [`Inspector::wants_response`], give the guest nothing more from the server. Peek at
//!   it, and show it to [`Inspector::read_response`]. Only a connection's first response is
//!   ever wanted, so an earlier response's body cannot be mistaken for it.
//! - Call [`Inspector::on_timer`] at [`Inspector::deadline`].
//! - When the guest has ended its stream, and `next` says `Read` or `Pass` with no bytes left,
//!   call [`Inspector::finish`]. Pass the end on at [`Next::Done`].
//!
//! # What passes
//!
//! | The stream holds | [`Mode::BlockList`] | [`Mode::AllowList`] |
//! |---|---|---|
//! | A name | It is judged | It is judged |
//! | TLS or HTTP that is ambiguous or too long | Its names are judged | Refused |
//! | SSH | Passes | Passes |
//! | No name, or another protocol | Passes | Passes, except on ports 80 and 443 |
//! | Another protocol after a request | Passes | Only after `Upgrade` or `CONNECT` |
//!
//! An `Upgrade` or a `CONNECT` in a connection's first request counts once the server has
//! accepted it. A tunnel is then read like a new connection to its target. After a later one we
//! cannot tell which response is whose. So a further request is judged as usual, and anything
//! else is copied through, and refused if a request line shows up in it.
//!
//! HTTP/2 without TLS compresses its names, and each of its streams may have another. It counts
//! as another protocol, so gRPC works on its own ports. On ports 80 and 443 an allow-list
//! refuses it, and removes an offer to upgrade to it, after which the client stays with HTTP/1.
//!
//! # Limits
//!
//! A ClientHello or a request head is held until it is judged, and may have [`MAX_HEAD_LEN`]
//! bytes. Where it could be refused for being incomplete, it may take 30 seconds. Elsewhere
//! the bytes so far go on after 200 ms, or at once if they look like neither, so a sender that
//! waits for a reply never hangs. Reading continues, and the last byte still awaits the verdict.

mod body;
mod claim;
mod explanation;
mod inspector;
mod reader;
mod request;
mod response;
mod rewrite;
mod scanner;
mod socks;
mod tls;
mod watch;

pub use claim::{Claim, Target};
pub use inspector::{Inspector, Mode, Next};

/// The most bytes in a ClientHello, a request head, or a line of a chunked body.
pub const MAX_HEAD_LEN: usize = 128 << 10;
/// The most bytes of a response that [`Inspector::read_response`] needs to see.
pub const MAX_RESPONSE_LEN: usize = 8 << 10;
