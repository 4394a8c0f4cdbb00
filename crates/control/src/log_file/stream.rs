//! A log that cannot be cut back: a pipe, a terminal, a socket, or the caller's own file.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

#[derive(Debug)]
pub(super) struct Stream {
    file: File,
    /// The rest of lines that were written in part. It goes first, so that none is torn.
    unsent: Vec<u8>,
}

impl Stream {
    pub(super) const fn new(file: File) -> Self {
        let unsent = Vec::new();
        Self { file, unsent }
    }

    pub(super) fn append(&mut self, lines: &[u8], timeout: Duration) -> io::Result<()> {
        self.flush(timeout)?;
        let written = self.write(lines, timeout)?;
        self.unsent.extend(&lines[written..]);
        // The lines are under way now. A failure shows in the next call.
        let _ = self.flush(timeout);
        Ok(())
    }

    pub(super) fn flush(&mut self, timeout: Duration) -> io::Result<()> {
        while !self.unsent.is_empty() {
            let written = self.write(&self.unsent, timeout)?;
            self.unsent.drain(..written);
        }
        Ok(())
    }

    /// Polls first, since non-blocking mode would also apply to all who share the descriptor.
    fn write(&self, bytes: &[u8], timeout: Duration) -> io::Result<usize> {
        let timeout = PollTimeout::try_from(timeout).unwrap_or(PollTimeout::MAX);
        if poll(
            &mut [PollFd::new(self.file.as_fd(), PollFlags::POLLOUT)],
            timeout,
        )? == 0
        {
            return Err(ErrorKind::WouldBlock.into());
        }
        match (&self.file).write(bytes)? {
            0 => Err(ErrorKind::WriteZero.into()),
            written => Ok(written),
        }
    }
}
