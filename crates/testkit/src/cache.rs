//! Where `cargo xtask` keeps what it installs and builds for labs.

use std::path::PathBuf;

/// The variable that moves the cache. Every user must be able to read that folder.
pub const VARIABLE: &str = "PASST_LAB_CACHE";

/// The cache itself.
pub fn folder() -> PathBuf {
    std::env::var_os(VARIABLE).map_or_else(|| "/var/cache/passt-lab".into(), PathBuf::from)
}

/// The conda environment with Podman and upstream passt.
pub fn peers() -> PathBuf {
    folder().join("peers")
}

/// The programs of [`peers`]. They come last in a lab's `PATH`.
pub fn tools() -> PathBuf {
    peers().join("bin")
}

/// The files of the Debian packages that [`servers`](crate::servers) runs.
pub fn servers() -> PathBuf {
    folder().join("servers")
}

/// The kernel of the QEMU guest.
pub fn kernel() -> PathBuf {
    folder().join("vmlinuz")
}

/// The root file system of the QEMU guest.
pub fn initrd() -> PathBuf {
    folder().join("initrd")
}

/// The root file system of Podman's containers.
pub fn container_image() -> PathBuf {
    folder().join("image.tar")
}
