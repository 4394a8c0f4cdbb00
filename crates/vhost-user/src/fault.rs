//! Why a VMM is disconnected.

use std::io;

use nix::errno::Errno;

/// Something that the VMM or its guest did, after which the link cannot go on.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Fault {
    #[error("it closed the connection")]
    Closed,
    #[error("{0}")]
    Io(#[from] io::Error),
    #[error("request {0} is not supported")]
    Unsupported(u32),
    #[error("request {0} has the wrong version, size, values or descriptors")]
    Malformed(u32),
    #[error("it took features that were not offered: {0:#x}")]
    NotOffered(u64),
    #[error("it {0}")]
    Protocol(&'static str),
    #[error("cannot map its memory, which must be a shared file: {0}")]
    Map(Errno),
    #[error("address {0:#x} is misaligned or outside the shared memory")]
    Address(u64),
    #[error("the guest {0}")]
    Ring(&'static str),
}

impl From<Errno> for Fault {
    fn from(errno: Errno) -> Self {
        Self::Io(errno.into())
    }
}

pub(crate) type Result<T> = std::result::Result<T, Fault>;
