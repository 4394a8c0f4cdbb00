//! The ways out of a command's namespaces that only a filter of system calls can close.
//!
//! `TIOCSTI` and `TIOCLINUX` type into the terminal, where the user's shell reads on after the
//! command. `AF_VSOCK` reaches the hypervisor and its guests from any network namespace.

use std::io;
use std::path::Path;

use libc::c_long;

use crate::syscalls::{AUDIT_ARCH, Call, any, one_of};
use crate::{bpf, seccomp};

const TYPING: &[u32] = &[libc::TIOCSTI as u32, libc::TIOCLINUX as u32];
const VSOCK: &[u32] = &[libc::AF_VSOCK as u32];
/// The operation of `socketcall` that makes a socket. Its arguments are hidden from a filter.
const MAKE_SOCKET: &[u32] = &[1];

/// A way to call the kernel, with its numbers.
struct Abi {
    arch: u32,
    ioctl: c_long,
    socket: c_long,
    io_uring_setup: c_long,
    socketcall: Option<c_long>,
}

const ABIS: &[Abi] = &[
    Abi {
        arch: AUDIT_ARCH,
        ioctl: libc::SYS_ioctl,
        socket: libc::SYS_socket,
        io_uring_setup: libc::SYS_io_uring_setup,
        socketcall: if cfg!(any(target_arch = "s390x", target_arch = "powerpc64")) {
            Some(102)
        } else {
            None
        },
    },
    // x32
    #[cfg(target_arch = "x86_64")]
    Abi {
        arch: AUDIT_ARCH,
        ioctl: 0x4000_0000 + 514,
        socket: 0x4000_0000 + 41,
        io_uring_setup: 0x4000_0000 + 425,
        socketcall: None,
    },
    // i386
    #[cfg(target_arch = "x86_64")]
    Abi {
        arch: 0x4000_0003,
        ioctl: 54,
        socket: 359,
        io_uring_setup: 425,
        socketcall: Some(102),
    },
    // 32-bit Arm
    #[cfg(target_arch = "aarch64")]
    Abi {
        arch: 0x4000_0028,
        ioctl: 54,
        socket: 281,
        io_uring_setup: 425,
        socketcall: None,
    },
];

impl Abi {
    fn refused(&self, has_vsock: bool) -> Vec<Call> {
        let mut calls = vec![one_of(self.ioctl, 1, TYPING), one_of(self.socket, 0, VSOCK)];
        // Honest programs use these too, so they are closed only where they would lead out.
        if has_vsock {
            calls.push(any(self.io_uring_setup));
            calls.extend(self.socketcall.map(|number| one_of(number, 0, MAKE_SOCKET)));
        }
        calls
    }
}

/// Makes those calls fail with `EPERM`, in the calling thread and all that it starts.
pub(super) fn refuse() -> io::Result<()> {
    let has_vsock = Path::new("/dev/vsock").exists();
    for abi in ABIS {
        let filter = bpf::compile_refusing(abi.arch, abi.refused(has_vsock).into_iter())?;
        seccomp::install(&filter, libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW)?;
    }
    Ok(())
}
