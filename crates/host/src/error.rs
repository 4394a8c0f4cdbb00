//! Why start-up cannot go on.

use passt_inany::Addr;
use passt_linux::Failure;

/// A failure to learn about the host or to configure a namespace.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The user named an interface that does not exist.
    #[error("there is no interface named '{0}'; `ip link` lists those that exist")]
    NoSuchInterface(String),
    /// The user gave an IPv6 address, and the kernel has no IPv6.
    #[error("cannot use {0}: this kernel has no IPv6; leave the address out, or enable IPv6")]
    NoIpv6(Addr),
    /// The kernel refused a request.
    #[error(transparent)]
    Kernel(#[from] Failure),
}
