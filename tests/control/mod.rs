//! The control socket.

pub(crate) mod pesto;
