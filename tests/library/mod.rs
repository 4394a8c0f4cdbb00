//! The engine as a library, and the lab itself.

pub(crate) mod embedding;
pub(crate) mod lab;
