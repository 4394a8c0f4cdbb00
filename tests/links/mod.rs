//! The tap, the stream socket and vhost-user, with one queue or several.

pub(crate) mod framing;
pub(crate) mod offloads;
pub(crate) mod threads;
pub(crate) mod vhost_user;
