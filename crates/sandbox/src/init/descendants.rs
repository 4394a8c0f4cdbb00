//! Ending all that a command has started, where no PID namespace does.

use std::fs::File;
use std::io::{self, Read, Seek};

use nix::errno::Errno;
use nix::sys::prctl;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::process::reap;

/// Kills them when it is dropped.
pub(super) struct Descendants {
    /// The kernel's list of our children. The command could cover its path.
    children: File,
}

impl Descendants {
    /// Makes every orphan among them a child of ours.
    pub(super) fn adopt() -> io::Result<Self> {
        prctl::set_child_subreaper(true)?;
        let children = File::open("/proc/thread-self/children")?;
        Ok(Self { children })
    }

    /// A child's number cannot pass to another process until we have collected it.
    fn kill_children(&mut self) -> io::Result<()> {
        let mut list = String::new();
        self.children.rewind()?;
        self.children.read_to_string(&mut list)?;
        for child in list.split_whitespace().flat_map(str::parse) {
            kill(Pid::from_raw(child), Signal::SIGKILL)?;
        }
        Ok(())
    }
}

impl Drop for Descendants {
    /// Each round makes the next generation our children.
    fn drop(&mut self) {
        while self.kill_children().is_ok() {
            // SAFETY: no status is asked for.
            let ended = unsafe { libc::waitpid(-1, std::ptr::null_mut(), libc::__WALL) };
            if Errno::result(ended) == Err(Errno::ECHILD) {
                return;
            }
            while reap().is_some() {}
        }
    }
}
