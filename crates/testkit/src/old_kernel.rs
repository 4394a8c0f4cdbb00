//! Making this kernel look older than it is.

use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

/// A system call, and the arguments with which it fails: their index, a mask and a value.
type Refusal = (libc::c_long, &'static [(u8, u32, u32)]);

const ALL: u32 = u32::MAX;
const PEEK_OFFSET: Refusal = (
    libc::SYS_setsockopt,
    &[
        (1, ALL, libc::SOL_SOCKET as u32),
        (2, ALL, libc::SO_PEEK_OFF as u32),
    ],
);
const UDP_GRO: Refusal = (
    libc::SYS_setsockopt,
    &[
        (1, ALL, libc::SOL_UDP as u32),
        (2, ALL, libc::UDP_GRO as u32),
    ],
);
const TAP_USO: Refusal = (
    libc::SYS_ioctl,
    &[
        (1, ALL, libc::TUNSETOFFLOAD as u32),
        (2, libc::TUN_F_USO4, libc::TUN_F_USO4),
    ],
);
const SOCK_DIAG: Refusal = (
    libc::SYS_socket,
    &[
        (0, ALL, libc::AF_NETLINK as u32),
        (2, ALL, libc::NETLINK_SOCK_DIAG as u32),
    ],
);
const IPV6: Refusal = (libc::SYS_socket, &[(0, ALL, libc::AF_INET6 as u32)]);
const NEWER_CALLS: [Refusal; 5] = [
    (libc::SYS_landlock_create_ruleset, &[]),
    (libc::SYS_pidfd_open, &[]),
    (libc::SYS_clone3, &[]),
    (libc::SYS_faccessat2, &[]),
    (libc::SYS_close_range, &[]),
];

/// Runs `start` so that, in every process it starts, setting `SO_PEEK_OFF` fails
/// as it does for TCP before Linux 6.9: `without_peek_offset(|| Guest::pasta(""))`.
pub fn without_peek_offset<T: Send>(start: impl FnOnce() -> T + Send) -> T {
    refusing(&[PEEK_OFFSET], libc::EOPNOTSUPP, start)
}

/// Like [`without_peek_offset`], but without anything that the oldest supported kernel may lack.
pub fn as_oldest_kernel<T: Send>(start: impl FnOnce() -> T + Send) -> T {
    let options = [PEEK_OFFSET, UDP_GRO, TAP_USO, SOCK_DIAG];
    refusing(&options, libc::EOPNOTSUPP, || {
        refusing(&NEWER_CALLS, libc::ENOSYS, start)
    })
}

/// Like [`without_peek_offset`], but as on a kernel that was built or booted without IPv6.
pub fn without_ipv6<T: Send>(start: impl FnOnce() -> T + Send) -> T {
    refusing(&[IPV6], libc::EAFNOSUPPORT, start)
}

/// Like [`without_peek_offset`], but a write of 128 to 512 KiB fails, as it does on a tap when
/// memory is fragmented.
pub fn without_large_pages<T: Send>(start: impl FnOnce() -> T + Send) -> T {
    const LARGE_WRITES: [Refusal; 2] = [
        (libc::SYS_write, &[(2, 128 << 10, 128 << 10)]),
        (libc::SYS_write, &[(2, 256 << 10, 256 << 10)]),
    ];
    refusing(&LARGE_WRITES, libc::ENOBUFS, start)
}

fn refusing<T: Send>(refusals: &[Refusal], errno: i32, start: impl FnOnce() -> T + Send) -> T {
    // A filter is for ever, but binds only one thread and what that starts.
    std::thread::scope(|scope| {
        let filtered = scope.spawn(|| {
            for &refusal in refusals {
                let filter = filter(refusal, errno).expect("a valid filter");
                seccompiler::apply_filter(&filter).expect("this kernel has no seccomp");
            }
            start()
        });
        filtered
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

fn filter((call, arguments): Refusal, errno: i32) -> Result<BpfProgram, seccompiler::BackendError> {
    let conditions = arguments.iter().map(|&(index, mask, value)| {
        let equal = SeccompCmpOp::MaskedEq(mask.into());
        SeccompCondition::new(index, SeccompCmpArgLen::Dword, equal, value.into())
    });
    let rules = match arguments {
        [] => Vec::new(),
        _ => vec![SeccompRule::new(conditions.collect::<Result<_, _>>()?)?],
    };
    SeccompFilter::new(
        [(call, rules)].into(),
        SeccompAction::Allow,
        SeccompAction::Errno(errno as u32),
        std::env::consts::ARCH.try_into()?,
    )?
    .try_into()
}
