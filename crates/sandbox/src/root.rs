//! An empty file system.

use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::unistd::{chdir, chroot, pivot_root};

use crate::error::{Policed, Result};

/// Where the empty file system is first mounted. Only we see it there.
const MOUNT_POINT: &str = "/tmp";
pub(crate) const NONE: Option<&str> = None;

/// Replaces the file system with an empty, read-only one. Leave the shared mounts first.
pub(crate) fn empty_root(chroot_fallback: bool) -> Result<()> {
    stop_propagation(MsFlags::MS_PRIVATE)?;
    let flags = MsFlags::MS_RDONLY | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC | MsFlags::MS_NOSUID;
    mount(
        Some("empty"),
        MOUNT_POINT,
        Some("tmpfs"),
        flags,
        Some("nr_inodes=2,size=4k"),
    )
    .and_then(|()| chdir(MOUNT_POINT))
    .policed_context(format!(
        "cannot mount an empty file system on {MOUNT_POINT}"
    ))?;
    match pivot_root(".", ".") {
        Ok(()) => umount2(".", MntFlags::MNT_DETACH).policed_context("cannot remove the old root"),
        Err(_) if chroot_fallback => {
            chroot(".").policed_context("cannot chroot to the empty file system")
        }
        error => error
            .policed_context("cannot pivot to the empty file system")
            .map_err(|error| {
                let advice = "The root cannot be moved, as on an initramfs: use --chroot-fallback";
                error.advise(&[libc::EINVAL], advice)
            }),
    }
}

/// Keeps our mounts from reaching the namespace that ours was copied from.
pub(crate) fn stop_propagation(kind: MsFlags) -> Result<()> {
    mount(NONE, "/", NONE, MsFlags::MS_REC | kind, NONE)
        .policed_context("cannot make our mounts private")
        .map_err(|error| {
            error.advise(
                &[libc::EINVAL],
                "In a chroot, bind-mount its root on itself",
            )
        })
}
