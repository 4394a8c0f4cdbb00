//! Descriptors that arrive over a Unix socket.

use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};

use nix::errno::Errno;

/// The most descriptors that the kernel passes in one message.
pub const MAX_FDS: usize = 253;

/// The only control message of a Unix socket on which no other was asked for.
#[repr(C)]
struct Rights {
    header: libc::cmsghdr,
    fds: [RawFd; MAX_FDS],
}

/// Reads from a Unix socket, and appends the descriptors that came along to `fds`.
///
/// Fails with `EMFILE` if some of them could not be received. Those that could
/// are in `fds` even then, where nix would leak them.
pub fn recv_with_fds(
    socket: &impl AsFd,
    buffer: &mut [u8],
    fds: &mut impl Extend<OwnedFd>,
) -> io::Result<usize> {
    let mut data = libc::iovec {
        iov_base: buffer.as_mut_ptr().cast(),
        iov_len: buffer.len(),
    };
    // SAFETY: both are plain C structures, valid when zeroed.
    let (mut message, mut rights): (libc::msghdr, Rights) = unsafe { std::mem::zeroed() };
    message.msg_iov = &raw mut data;
    message.msg_iovlen = 1;
    message.msg_control = (&raw mut rights).cast();
    message.msg_controllen = size_of::<Rights>() as _;
    let socket = socket.as_fd().as_raw_fd();
    // SAFETY: `message` points at buffers of the stated lengths, which outlive the call.
    let len =
        Errno::result(unsafe { libc::recvmsg(socket, &mut message, libc::MSG_CMSG_CLOEXEC) })?;

    let header = rights.header;
    if (header.cmsg_level, header.cmsg_type) == (libc::SOL_SOCKET, libc::SCM_RIGHTS) {
        let len: usize = header.cmsg_len as _;
        let count = len.saturating_sub(size_of::<libc::cmsghdr>()) / size_of::<RawFd>();
        let received = rights.fds.into_iter().take(count);
        // SAFETY: the kernel has just opened these descriptors for us.
        fds.extend(received.map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }));
    }
    if message.msg_flags & libc::MSG_CTRUNC != 0 {
        return Err(Errno::EMFILE.into());
    }
    Ok(len as usize)
}
