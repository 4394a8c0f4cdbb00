//! The pipes that spliced connections borrow while they have data on the way.

use std::os::fd::OwnedFd;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::unistd::pipe2;
use passt_linux::Headroom;

use crate::io::RESERVED_BY_FLOWS;

/// The most pipes. A connection that gets none copies its data instead.
const MAX_PIPES: usize = 32;
/// The most pipes kept while they are not needed.
const MAX_SPARE: usize = 2;
/// What a pipe is asked to hold: the most that needs no privilege.
pub(super) const CAPACITY: usize = 1 << 20;

#[derive(Debug)]
pub(super) struct Pipe {
    pub(super) exit: OwnedFd,
    pub(super) entry: OwnedFd,
    /// The bytes in it.
    pub(super) len: usize,
}

/// A quiet connection holds no pipe, and so only two descriptors.
#[derive(Debug)]
pub(crate) struct Pipes {
    spare: Vec<Pipe>,
    lent: usize,
    headroom: Headroom,
}

impl Default for Pipes {
    fn default() -> Self {
        Self {
            spare: Vec::new(),
            lent: 0,
            headroom: Headroom::new(RESERVED_BY_FLOWS),
        }
    }
}

impl Pipes {
    pub(super) fn lend(&mut self) -> Option<Pipe> {
        if self.lent >= MAX_PIPES {
            return None;
        }
        let pipe = self.spare.pop().or_else(|| {
            let (exit, entry) = pipe2(OFlag::O_NONBLOCK | OFlag::O_CLOEXEC).ok()?;
            self.headroom.check(&entry).ok()?;
            // A smaller pipe only takes more calls.
            let _ = fcntl(&entry, FcntlArg::F_SETPIPE_SZ(CAPACITY as _));
            Some(Pipe {
                exit,
                entry,
                len: 0,
            })
        })?;
        self.lent += 1;
        Some(pipe)
    }

    /// `count` pipes that were lent here will be given back to `other`.
    pub(crate) fn hand_over(&mut self, count: usize, other: &mut Self) {
        self.lent -= count;
        other.lent += count;
    }

    pub(super) fn take_back(&mut self, pipe: Pipe) {
        self.lent -= 1;
        // What is left in a pipe must never reach another connection.
        if pipe.len == 0 && self.spare.len() < MAX_SPARE {
            self.spare.push(pipe);
        }
    }
}
