//! Where an architecture has another call for the same job.

use libc::*;

use super::Call;

const LITTLE_ENDIAN: u32 = 0x4000_0000;
const BITS_64: u32 = 0x8000_0000;

/// How the kernel names our ABI to a filter: the ELF machine, its width and its byte order.
pub(crate) const AUDIT_ARCH: u32 = {
    let machine = elf_machine() as u32;
    let width = if cfg!(target_pointer_width = "64") {
        BITS_64
    } else {
        0
    };
    let order = if cfg!(target_endian = "little") {
        LITTLE_ENDIAN
    } else {
        0
    };
    machine | width | order
};

const fn elf_machine() -> u16 {
    match std::env::consts::ARCH.as_bytes() {
        b"x86_64" => EM_X86_64,
        b"aarch64" => EM_AARCH64,
        b"riscv64" => EM_RISCV,
        b"powerpc64" => EM_PPC64,
        b"s390x" => EM_S390,
        b"arm" => EM_ARM,
        #[allow(clippy::panic, reason = "this stops the build")]
        _ => panic!("there is no list of system calls for this architecture"),
    }
}

#[cfg(not(any(target_arch = "arm", target_arch = "s390x")))]
pub(super) const MMAP: Call = super::without(SYS_mmap, 2, PROT_EXEC);
#[cfg(target_arch = "arm")]
pub(super) const MMAP: Call = super::without(SYS_mmap2, 2, PROT_EXEC);
/// Its arguments are in memory, which a filter cannot read.
#[cfg(target_arch = "s390x")]
pub(super) const MMAP: Call = super::any(SYS_mmap);

#[cfg(target_arch = "arm")]
pub(super) use libc::{SYS_fstatat64 as FSTATAT, SYS_ugetrlimit as GETRLIMIT};
#[cfg(not(target_arch = "arm"))]
pub(super) use libc::{SYS_getrlimit as GETRLIMIT, SYS_newfstatat as FSTATAT};

/// A call, and another that is allowed with it, on the same condition.
const VARIANTS: &[(c_long, c_long)] = &[
    #[cfg(any(target_arch = "arm", target_arch = "powerpc64"))]
    (SYS_sendto, SYS_send),
    #[cfg(any(target_arch = "arm", target_arch = "powerpc64"))]
    (SYS_recvfrom, SYS_recv),
    #[cfg(any(target_arch = "arm", target_arch = "powerpc64"))]
    (SYS_lseek, SYS__llseek),
    #[cfg(any(target_arch = "arm", target_arch = "s390x"))]
    (SYS_rt_sigreturn, SYS_sigreturn),
    #[cfg(target_arch = "powerpc64")]
    (SYS_getrlimit, SYS_ugetrlimit),
    #[cfg(target_arch = "powerpc64")]
    (SYS_wait4, SYS_waitpid),
];

/// The same, for the wider offsets, IDs and times of a 32-bit machine.
#[cfg(target_arch = "arm")]
const WIDE_VARIANTS: &[(c_long, c_long)] = &[
    (SYS_fcntl, SYS_fcntl64),
    (SYS_ftruncate, SYS_ftruncate64),
    (SYS_stat, SYS_stat64),
    (SYS_lstat, SYS_lstat64),
    (SYS_fstat, SYS_fstat64),
    (SYS_getgroups, SYS_getgroups32),
    (SYS_setgroups, SYS_setgroups32),
    (SYS_setfsuid, SYS_setfsuid32),
    (SYS_setfsgid, SYS_setfsgid32),
    // libc does not name the `_time64` calls.
    (SYS_clock_gettime, 403),
    (SYS_clock_nanosleep, 407),
    (SYS_ppoll, 414),
    (SYS_recvmmsg, 417),
    (SYS_futex, 422),
];
#[cfg(not(target_arch = "arm"))]
const WIDE_VARIANTS: &[(c_long, c_long)] = &[];

/// Adds to `calls` what this architecture's C libraries may use in their place.
pub(super) fn with_variants(calls: Vec<Call>) -> Vec<Call> {
    let variants_of = |call: &Call| {
        let Call { number, arguments } = *call;
        let listed = VARIANTS.iter().chain(WIDE_VARIANTS);
        listed
            .filter(move |(of, _)| *of == number)
            .map(move |&(_, number)| Call { number, arguments })
    };
    let mut added: Vec<_> = calls.iter().flat_map(variants_of).collect();
    added.extend(socketcall(&calls));
    [calls, added].concat()
}

#[cfg(not(target_arch = "s390x"))]
fn socketcall(_: &[Call]) -> Option<Call> {
    None
}

/// glibc sends every socket call through this one. Its first argument says which is meant. The
/// others are in memory, so a filter cannot check a socket's family or an option's name.
#[cfg(target_arch = "s390x")]
fn socketcall(calls: &[Call]) -> Option<Call> {
    // The `SYS_*` numbers of `linux/net.h`, with `accept`, `send` and `recv` beside their kin.
    const SELECTORS: &[(c_long, &[u32])] = &[
        (SYS_socket, &[1]),
        (SYS_bind, &[2]),
        (SYS_connect, &[3]),
        (SYS_listen, &[4]),
        (SYS_accept4, &[5, 18]),
        (SYS_getsockname, &[6]),
        (SYS_getpeername, &[7]),
        (SYS_sendto, &[9, 11]),
        (SYS_recvfrom, &[10, 12]),
        (SYS_shutdown, &[13]),
        (SYS_setsockopt, &[14]),
        (SYS_getsockopt, &[15]),
        (SYS_sendmsg, &[16]),
        (SYS_recvmsg, &[17]),
        (SYS_recvmmsg, &[19]),
        (SYS_sendmmsg, &[20]),
    ];
    let is_listed = |number| calls.iter().any(|call| call.number == number);
    let listed = SELECTORS.iter().filter(|(number, _)| is_listed(*number));
    let selectors: Vec<_> = listed
        .flat_map(|(_, selectors)| *selectors)
        .copied()
        .collect();
    (!selectors.is_empty()).then(|| super::one_of(SYS_socketcall, 0, selectors.leak()))
}
