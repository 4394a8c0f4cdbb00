//! The last descriptors are for no flow, so that a VMM or a control client can always connect.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use nix::sys::resource::{Resource, getrlimit};

const RESERVED: u64 = 16;

#[derive(Debug, Default)]
pub(crate) struct Headroom {
    /// The limit on descriptors when it last seemed near.
    limit: u64,
}

impl Headroom {
    /// Fails if `new` is one of the last descriptors. The kernel hands out the lowest.
    pub(crate) fn check(&mut self, new: &impl AsFd) -> io::Result<()> {
        let needed = new.as_fd().as_raw_fd() as u64 + RESERVED;
        if needed >= self.limit {
            (self.limit, _) = getrlimit(Resource::RLIMIT_NOFILE)?;
        }
        match needed < self.limit {
            true => Ok(()),
            false => Err(io::Error::from_raw_os_error(libc::EMFILE)),
        }
    }
}
