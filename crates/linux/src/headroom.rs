//! Keeping the last descriptors free.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use nix::sys::resource::{Resource, getrlimit, rlim_t};

/// Tells whether a new descriptor is one of the last few that the process may have.
#[derive(Clone, Copy, Debug)]
pub struct Headroom {
    reserved: u64,
    /// The limit on descriptors when it last seemed near.
    limit: rlim_t,
}

impl Headroom {
    /// Keeps `reserved` descriptors for other uses.
    pub const fn new(reserved: u64) -> Self {
        Self { reserved, limit: 0 }
    }

    /// Fails with `EMFILE` if `new` is one of the reserved. The kernel hands out the lowest.
    pub fn check(&mut self, new: &impl AsFd) -> io::Result<()> {
        let needed = new.as_fd().as_raw_fd() as rlim_t + self.reserved as rlim_t;
        if needed >= self.limit {
            (self.limit, _) = getrlimit(Resource::RLIMIT_NOFILE)?;
        }
        match needed < self.limit {
            true => Ok(()),
            false => Err(io::Error::from_raw_os_error(libc::EMFILE)),
        }
    }
}
