//! The command's own versions of `/etc/resolv.conf` and `/etc/hosts`.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;

use nix::errno::Errno;
use nix::mount::MsFlags;

use super::own_file::{OwnFile, Version};
use crate::error::{Context, Error};
use crate::root::stop_propagation;

/// `DN_MODIFY`, `DN_CREATE`, `DN_DELETE`, `DN_RENAME` and `DN_MULTISHOT`.
const CHANGES: u32 = 0x2 | 0x4 | 0x8 | 0x10 | 0x8000_0000;

pub(super) struct Etc {
    resolv_conf: Option<OwnFile>,
    hosts: Option<Hosts>,
    mount_table: File,
    /// Raises `SIGIO` when an entry changes. Unlike inotify, this counts against no quota.
    _folder: File,
}

impl Etc {
    /// `SIGIO` must be blocked. What cannot be mounted is reported and left out.
    pub(super) fn mount(
        resolv_conf: Option<&[u8]>,
        hostname: &OsStr,
        report: fn(&Error),
    ) -> Option<Self> {
        let watch = || -> io::Result<_> {
            let folder = File::open("/etc")?;
            // SAFETY: this takes no pointer. Without dnotify, the periodic look remains.
            let _ =
                Errno::result(unsafe { libc::fcntl(folder.as_raw_fd(), libc::F_NOTIFY, CHANGES) });
            Ok((folder, File::open("/proc/self/mountinfo")?))
        };
        stop_propagation(MsFlags::MS_SLAVE)
            .inspect_err(report)
            .ok()?;
        let (folder, mount_table) = watch()
            .context("cannot watch /etc")
            .inspect_err(report)
            .ok()?;
        let resolv_conf = resolv_conf.and_then(|contents| {
            let file = OwnFile::mount("/etc/resolv.conf", contents);
            file.context("cannot give the command its own resolv.conf")
                .inspect_err(report)
                .ok()
        });
        let hosts =
            Hosts::mount(hostname).context("cannot add the command's host name to its /etc/hosts");
        Some(Self {
            resolv_conf,
            hosts: hosts.inspect_err(report).ok(),
            mount_table,
            _folder: folder,
        })
    }

    /// Reports `POLLPRI` when a mount has come or gone.
    pub(super) fn mount_table(&self) -> BorrowedFd<'_> {
        self.mount_table.as_fd()
    }

    pub(super) fn set_resolv_conf(&self, contents: &[u8]) {
        if let Some(file) = &self.resolv_conf {
            let _ = file.set(contents);
        }
    }

    /// Catches up with the host. A failure is tried again at the next call.
    pub(super) fn refresh(&mut self) {
        if let Some(file) = &mut self.resolv_conf {
            let _ = file.keep_in_place();
        }
        if let Some(hosts) = &mut self.hosts {
            let _ = hosts.refresh();
        }
    }
}

/// The host's file, and then the command's host name.
struct Hosts {
    file: OwnFile,
    own_lines: Vec<u8>,
    copied: Option<Version>,
}

impl Hosts {
    const PATH: &str = "/etc/hosts";

    fn mount(hostname: &OsStr) -> io::Result<Self> {
        // With only one IP version here, the C library would ask a resolver for the other.
        let name = hostname.as_bytes();
        let own_lines = [b"\n127.0.0.1\t", name, b"\n::1\t", name, b"\n"].concat();
        let mut hosts = Self {
            file: OwnFile::mount(Self::PATH, &own_lines)?,
            own_lines,
            copied: None,
        };
        hosts.refresh().map(|()| hosts)
    }

    fn refresh(&mut self) -> io::Result<()> {
        self.file.keep_in_place()?;
        if let Some(contents) = self.file.read_covered(&mut self.copied) {
            self.file.set(&[&contents[..], &self.own_lines].concat())?;
        }
        Ok(())
    }
}
