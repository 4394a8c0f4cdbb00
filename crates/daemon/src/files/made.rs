//! Making sockets and files in such a way that a start that fails leaves none behind.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use passt_control::{Claim, LogFile};

use crate::error::Result;
use crate::retry::retry_while_busy;

/// The paths that start-up has made. They are removed unless it gets as far as [`Made::keep`].
///
/// Each has mode 0600, whatever the umask allows.
#[derive(Default)]
pub(crate) struct Made {
    paths: Vec<PathBuf>,
    /// Another instance may have come to share one of these.
    logs: Vec<(PathBuf, Claim)>,
}

impl Made {
    pub(super) fn listen(&mut self, path: &Path) -> Result<UnixListener> {
        let is_busy = |error: &io::Error| error.kind() == io::ErrorKind::AddrInUse;
        let listener = retry_while_busy(|| self.listen_if_free(path), is_busy);
        listener.map_err(|error| match is_busy(&error) {
            true => format!("cannot listen on {path:?}: it is in use; choose another path").into(),
            false => format!("cannot listen on {path:?}: {error}").into(),
        })
    }

    pub(super) fn listen_if_free(&mut self, path: &Path) -> io::Result<UnixListener> {
        passt_control::listen(path).inspect(|_| self.paths.push(path.to_owned()))
    }

    /// Leaves a file that exists as it is for now: it may be a running instance's.
    pub(super) fn create(&mut self, path: &Path) -> io::Result<File> {
        let is_new = fs::symlink_metadata(path).is_err();
        let mut how = File::options();
        let file = how
            .write(true)
            .create(true)
            .truncate(false)
            .mode(0o600)
            .open(path)?;
        self.paths.extend(is_new.then(|| path.to_owned()));
        Ok(file)
    }

    pub(super) fn open_log(&mut self, path: &Path, limit: u64) -> io::Result<LogFile> {
        let is_new = fs::symlink_metadata(path).is_err();
        let log = LogFile::open(path, limit)?;
        let claim = is_new.then(|| log.claim()).flatten();
        self.logs
            .extend(claim.map(|claim| (path.to_owned(), claim)));
        Ok(log)
    }

    pub(crate) fn keep(&mut self) {
        self.paths.clear();
        self.logs.clear();
    }
}

impl Drop for Made {
    fn drop(&mut self) {
        for path in &self.paths {
            let _ = fs::remove_file(path);
        }
        for (path, claim) in &self.logs {
            let _ = claim.remove_if_unused(path);
        }
    }
}
