//! Why start-up cannot go on.

use std::io;

use passt_inany::Addr;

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
    #[error("cannot {action}: {cause}")]
    Kernel {
        /// What was asked, to follow "cannot".
        action: String,
        /// The kernel's answer.
        cause: io::Error,
    },
}

/// For `map_err`: says what was being done.
pub(crate) fn cannot(action: impl Into<String>) -> impl FnOnce(io::Error) -> Error {
    |cause| Error::Kernel {
        action: action.into(),
        cause,
    }
}
