//! The last descriptors are for no flow, so that a VMM or a control client can always connect.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use nix::sys::resource::{Resource, getrlimit};

/// The descriptors that flows leave.
const BEYOND_FLOWS: u64 = 16;
/// The descriptors that listeners leave.
pub(crate) const BEYOND_LISTENERS: u64 = 64;

#[derive(Debug, Default)]
pub(crate) struct Headroom {
    /// The limit on descriptors when it last seemed near.
    limit: u64,
}

impl Headroom {
    /// Fails if `new` is one of the last descriptors. The kernel hands out the lowest.
    pub(crate) fn check(&mut self, new: &impl AsFd) -> io::Result<()> {
        self.leave(BEYOND_FLOWS, new)
    }

    /// The same for a listener.
    pub(crate) fn check_listener(&mut self, new: &impl AsFd) -> io::Result<()> {
        self.leave(BEYOND_LISTENERS, new)
    }

    fn leave(&mut self, reserved: u64, new: &impl AsFd) -> io::Result<()> {
        let needed = new.as_fd().as_raw_fd() as u64 + reserved;
        if needed >= self.limit {
            (self.limit, _) = getrlimit(Resource::RLIMIT_NOFILE)?;
        }
        match needed < self.limit {
            true => Ok(()),
            false => Err(io::Error::from_raw_os_error(libc::EMFILE)),
        }
    }
}
