//! Where a log's lines go: a file with a size limit, or a stream. Both only ever get whole lines.

mod limited;
mod lock;
mod stream;

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::Duration;

use self::limited::Limited;
pub use self::limited::Retention;
pub use self::lock::Claim;
use self::stream::Stream;

/// A log that is appended to, and that several processes may share.
#[derive(Debug)]
pub struct LogFile(Kind);

#[derive(Debug)]
enum Kind {
    Limited(Limited),
    Stream(Stream),
}

impl LogFile {
    /// The most to [`append`](Self::append) at once. A pipe takes this much in one piece.
    pub const MAX_APPEND: usize = nix::libc::PIPE_BUF;
    /// The smallest limit that leaves room for an append after the older lines have gone.
    const MIN_LIMIT: u64 = 8 * Self::MAX_APPEND as u64;

    /// Opens or creates `path`, and changes nothing in it. A regular file stays within `limit`.
    pub fn open(path: &Path, limit: u64) -> io::Result<Self> {
        loop {
            // Opening a named pipe for reading too neither waits for a reader nor fails when
            // one leaves.
            let mut how = File::options();
            let file = how
                .read(true)
                .append(true)
                .create(true)
                .mode(0o600)
                .open(path)?;
            if !file.metadata()?.is_file() {
                return Ok(Self::stream(file.into()));
            }
            lock::mark_in_use(&file);
            // A process that failed to start may just have removed it.
            if file.metadata()?.nlink() > 0 || path.is_symlink() {
                let limit = limit.max(Self::MIN_LIMIT);
                return Ok(Self(Kind::Limited(Limited::new(file, limit))));
            }
        }
    }

    /// Writes to a descriptor that is somebody else's too. What it leads to is never cut.
    pub fn stream(fd: OwnedFd) -> Self {
        Self(Kind::Stream(Stream::new(fd.into())))
    }

    /// Whether this is a file that is kept within its limit.
    pub const fn is_limited(&self) -> bool {
        matches!(self.0, Kind::Limited(_))
    }

    /// A means to remove the file later, if nobody has come to use it. `None` for a stream.
    pub fn claim(&self) -> Option<Claim> {
        match &self.0 {
            Kind::Limited(limited) => Claim::new(limited.file()),
            Kind::Stream(_) => None,
        }
    }

    /// Adds whole lines, all or none. To make room, a file loses those of its older half that
    /// an `R` does not keep.
    ///
    /// Fails with [`io::ErrorKind::WouldBlock`] if a reader or another writer holds it up for
    /// longer than `timeout`.
    pub fn append<R: Retention>(&mut self, lines: &[u8], timeout: Duration) -> io::Result<()> {
        match &mut self.0 {
            Kind::Limited(limited) => limited.append::<R>(lines, timeout),
            Kind::Stream(stream) => stream.append(lines, timeout),
        }
    }

    /// Finishes the last append, if a stream took only a part of it.
    pub fn flush(&mut self, timeout: Duration) -> io::Result<()> {
        match &mut self.0 {
            Kind::Limited(_) => Ok(()),
            Kind::Stream(stream) => stream.flush(timeout),
        }
    }
}
