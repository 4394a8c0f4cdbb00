//! The addresses, routes and ports that the guest and the host see of each other.

pub(crate) mod addresses;
pub(crate) mod forwarding;
mod host_routes;
pub(crate) mod large_host;
pub(crate) mod leases;
pub(crate) mod mapping;
pub(crate) mod netboot;
pub(crate) mod roaming;
pub(crate) mod sharing;
pub(crate) mod templates;
