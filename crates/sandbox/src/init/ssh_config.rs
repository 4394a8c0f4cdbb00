//! Making OpenSSH accept its system-wide settings in a user namespace.
//!
//! It refuses to start if a file that `ssh_config` includes belongs to neither root nor the user,
//! and the host's root is "nobody" here. So the command gets copies that are its own.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use nix::mount::{MsFlags, mount};

use crate::error::{Context, Result};
use crate::mounts::make_read_only;
use crate::root::stop_propagation;

/// The second is included on Fedora and its kin.
const FOLDERS: [&str; 2] = ["/etc/ssh/ssh_config.d", "/etc/crypto-policies/back-ends"];
/// A folder with a larger file is left as it is.
const MAX_FILE: u64 = 1 << 20;

pub(super) fn copy_included_files() -> Result<()> {
    for folder in FOLDERS {
        if let Some(files) = read_all(folder).filter(|files| !files.is_empty()) {
            stop_propagation(MsFlags::MS_SLAVE)?;
            cover(folder, &files).context(format!("cannot give the command a copy of {folder}"))?;
        }
    }
    Ok(())
}

/// `None` unless a copy would be complete. Links are followed.
fn read_all(folder: &str) -> Option<Vec<(PathBuf, Vec<u8>)>> {
    let read = |entry: io::Result<fs::DirEntry>| {
        let path = entry.ok()?.path();
        let found = fs::metadata(&path).ok()?;
        (found.is_file() && found.len() <= MAX_FILE).then_some(())?;
        fs::read(&path).ok().map(|contents| (path, contents))
    };
    fs::read_dir(folder).ok()?.map(read).collect()
}

fn cover(folder: &str, files: &[(PathBuf, Vec<u8>)]) -> io::Result<()> {
    let flags = MsFlags::MS_NODEV | MsFlags::MS_NOEXEC | MsFlags::MS_NOSUID;
    mount(
        Some("pasta"),
        folder,
        Some("tmpfs"),
        flags,
        Some("mode=755"),
    )?;
    for (path, contents) in files {
        fs::write(path, contents)?;
        fs::set_permissions(path, Permissions::from_mode(0o644))?;
    }
    Ok(make_read_only(folder.as_ref())?)
}
