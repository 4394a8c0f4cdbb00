//! The resolvers that a guest uses.

pub(crate) mod lookups;
pub(crate) mod resolvers;
