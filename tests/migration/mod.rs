//! Moving a VM with its connections.

pub(crate) mod handover;
pub(crate) mod upstream;
