//! The tap device's ioctls.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;

use nix::errno::Errno;

/// Creates or attaches to the tap `name` in the calling thread's network namespace.
///
/// Each frame on it follows a virtio-net header of `header_len` bytes.
pub fn open_tap(name: &str, header_len: usize) -> io::Result<File> {
    open(name, header_len, 0)
}

/// As [`open_tap`], for a tap with several queues. Each call adds one.
pub fn open_tap_queue(name: &str, header_len: usize) -> io::Result<File> {
    open(name, header_len, libc::IFF_MULTI_QUEUE)
}

/// Creates the tap `name` for another process of our user to open. It lasts as its namespace does.
pub fn create_persistent_tap(name: &str) -> io::Result<()> {
    /// What a new tap has, and a VMM that sets none expects.
    const DEFAULT_HEADER_LEN: usize = 10;
    // The kernel would choose a name.
    if name.is_empty() || name.contains('%') {
        return Err(Errno::EINVAL.into());
    }
    let tap = open(name, DEFAULT_HEADER_LEN, libc::IFF_TUN_EXCL)?;
    let owner = libc::c_ulong::from(nix::unistd::geteuid().as_raw());
    for (request, value) in [(libc::TUNSETOWNER, owner), (libc::TUNSETPERSIST, 1)] {
        // SAFETY: both requests take their argument by value.
        Errno::result(unsafe { libc::ioctl(tap.as_raw_fd(), request, value) })?;
    }
    Ok(())
}

fn open(name: &str, header_len: usize, flags: libc::c_int) -> io::Result<File> {
    // SAFETY: all zeros is a valid `ifreq`.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    if name.len() >= request.ifr_name.len() {
        return Err(Errno::ENAMETOOLONG.into());
    }
    for (slot, byte) in request.ifr_name.iter_mut().zip(name.bytes()) {
        *slot = byte as libc::c_char;
    }
    request.ifr_ifru.ifru_flags =
        (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR | flags) as _;

    let mut options = OpenOptions::new();
    options
        .read(true)
        .write(true)
        .custom_flags(libc::O_NONBLOCK);
    let tap = options.open("/dev/net/tun")?;
    let header_len = header_len as libc::c_int;
    // SAFETY: the request takes an `ifreq`, which it may rewrite.
    Errno::result(unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETIFF, &raw mut request) })?;
    // SAFETY: the request reads an `int`.
    Errno::result(unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETVNETHDRSZ, &header_len) })?;
    Ok(tap)
}

/// Tells the kernel which `TUN_F_*` offloads the tap's reader takes.
pub fn set_tap_offloads(tap: &File, offloads: libc::c_uint) -> io::Result<()> {
    let offloads = libc::c_ulong::from(offloads);
    // SAFETY: the request takes its argument by value.
    Errno::result(unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETOFFLOAD, offloads) })?;
    Ok(())
}
