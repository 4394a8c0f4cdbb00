//! The system calls that each kind of process may make, and why.
//!
//! A C library may serve one function with any call of a family, and a new version may choose
//! another: musl 1.2.6 writes at an offset with `pwritev2`. So whole families are listed.

use libc::*;

/// A kind of process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Profile {
    /// passt on a stream socket.
    Passt,
    /// passt as a vhost-user back end.
    VhostUser,
    /// pasta.
    Pasta,
    /// The helper that follows `resolv.conf`.
    Follower,
    /// passt-repair, once it is connected.
    Repair,
    /// The follower while it may still join another control group, and then [`Self::Follower`].
    MovingFollower,
    /// The first process of a command's namespaces.
    Init,
    /// The helper that binds ports below 1024.
    Binder,
}

impl Profile {
    pub(crate) fn allowed(self) -> impl Iterator<Item = &'static Call> {
        let groups: &[&[Call]] = match self {
            Self::Passt => &[RUNTIME, SERVICE, EPOLL, FILE_OFFSETS],
            Self::VhostUser => &[RUNTIME, SERVICE, EPOLL, FILE_OFFSETS, STAT, GUEST_MEMORY],
            Self::Pasta => &[RUNTIME, SERVICE, EPOLL, FILE_OFFSETS, NAMESPACE],
            Self::Follower => &[RUNTIME, FOLLOWER, EPOLL, READ_FILES, STAT],
            Self::Repair => &[RUNTIME, REPAIR],
            Self::MovingFollower => &[RUNTIME, FOLLOWER, EPOLL, READ_FILES, STAT, MOVING],
            Self::Init => &[RUNTIME, INIT, FILE_OFFSETS, READ_FILES, STAT],
            Self::Binder => &[RUNTIME, BINDER],
        };
        groups.iter().copied().flatten()
    }

    /// The calls that fail, rather than kill.
    pub(crate) fn refused(self) -> impl Iterator<Item = &'static Call> {
        let is_allowed = move |call: &Call| self.allowed().any(|own| own.number == call.number);
        OPTIONAL.iter().filter(move |call| !is_allowed(call))
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Call {
    pub(crate) number: c_long,
    pub(crate) arguments: Arguments,
}

/// A condition on the low 32 bits of one argument.
#[derive(Clone, Copy)]
pub(crate) enum Arguments {
    Any,
    OneOf { index: u8, values: &'static [u32] },
    Without { index: u8, bits: u32 },
}

pub(crate) const fn any(number: c_long) -> Call {
    let arguments = Arguments::Any;
    Call { number, arguments }
}

pub(crate) const fn one_of(number: c_long, index: u8, values: &'static [u32]) -> Call {
    let arguments = Arguments::OneOf { index, values };
    Call { number, arguments }
}

const fn without(number: c_long, index: u8, bits: c_int) -> Call {
    let bits = bits as u32;
    let arguments = Arguments::Without { index, bits };
    Call { number, arguments }
}

const FCNTLS: &[u32] = &[
    F_GETFD as u32,
    F_GETFL as u32,
    F_SETFL as u32,
    F_DUPFD_CLOEXEC as u32,
    F_SETPIPE_SZ as u32,
    // Taking turns with other writers of a log.
    F_OFD_SETLK as u32,
    // musl repeats `O_CLOEXEC` with this.
    F_SETFD as u32,
];
const IOCTLS: &[u32] = &[
    FIONBIO as u32,
    FIONREAD as u32,
    TIOCOUTQ as u32,
    SIOCOUTQNSD as u32,
];
const WRITING: c_int = O_WRONLY | O_RDWR | O_CREAT | O_TRUNC;
const IP: &[u32] = &[AF_INET as u32, AF_INET6 as u32];

/// What any Rust program needs.
const RUNTIME: &[Call] = &[
    // The heap. No memory can be made executable.
    any(SYS_brk),
    without(SYS_mmap, 2, PROT_EXEC),
    any(SYS_mremap),
    any(SYS_munmap),
    without(SYS_mprotect, 2, PROT_EXEC),
    any(SYS_madvise),
    // Descriptors that are open already.
    any(SYS_read),
    any(SYS_readv),
    any(SYS_preadv2),
    any(SYS_write),
    any(SYS_writev),
    any(SYS_pwritev2),
    any(SYS_close),
    one_of(SYS_fcntl, 1, FCNTLS),
    // Waiting, and resuming a wait after SIGSTOP.
    #[cfg(target_arch = "x86_64")]
    any(SYS_poll),
    any(SYS_ppoll),
    any(SYS_restart_syscall),
    // The time, where the vDSO cannot tell it.
    any(SYS_clock_gettime),
    any(SYS_gettimeofday),
    // Keys for hash tables and sequence numbers.
    any(SYS_getrandom),
    // Locks, and the thread's number in the standard library's messages.
    any(SYS_futex),
    any(SYS_gettid),
    // C libraries block signals while a thread ends, or the keys of its values change.
    any(SYS_rt_sigprocmask),
    // Exiting: the standard library first removes its stack overflow handler.
    any(SYS_sigaltstack),
    any(SYS_exit_group),
];

/// What some versions of malloc try, and do without.
const OPTIONAL: &[Call] = &[
    // Settings for huge pages and overcommit, in /sys and /proc.
    #[cfg(target_arch = "x86_64")]
    any(SYS_open),
    any(SYS_openat),
    // The number of processors and the amount of memory.
    any(SYS_sched_getaffinity),
    any(SYS_sysinfo),
    // Naming a mapping.
    one_of(SYS_prctl, 0, &[PR_SET_VMA as u32]),
];

/// What the engine and its main loop need, on any link.
const SERVICE: &[Call] = &[
    // Polling briefly before the event loop sleeps, and batching.
    any(SYS_sched_yield),
    any(SYS_clock_nanosleep),
    any(SYS_nanosleep),
    // A socket for each flow and forwarded port. No new Unix, netlink or packet sockets.
    one_of(SYS_socket, 0, IP),
    any(SYS_bind),
    any(SYS_listen),
    any(SYS_accept),
    any(SYS_accept4),
    any(SYS_connect),
    any(SYS_shutdown),
    any(SYS_getsockname),
    any(SYS_getsockopt),
    any(SYS_setsockopt),
    // Non-blocking mode, and the lengths of a socket's queues.
    one_of(SYS_ioctl, 1, IOCTLS),
    // Traffic, netlink, the control socket and syslog.
    any(SYS_recvfrom),
    any(SYS_recvmsg),
    any(SYS_recvmmsg),
    any(SYS_sendto),
    any(SYS_sendmsg),
    any(SYS_sendmmsg),
    // Reading our own limit on descriptors, to keep the last free and say how many are missing.
    one_of(SYS_prlimit64, 0, &[0]),
    any(SYS_getrlimit),
    // Releasing the standard streams when ready.
    any(SYS_dup3),
    #[cfg(target_arch = "x86_64")]
    any(SYS_dup2),
    // Letting a thread end.
    any(SYS_exit),
    // Collecting the helper, and the command's status.
    any(SYS_wait4),
    any(SYS_waitid),
];

/// Waiting for many descriptors.
const EPOLL: &[Call] = &[
    any(SYS_epoll_ctl),
    #[cfg(target_arch = "x86_64")]
    any(SYS_epoll_wait),
    any(SYS_epoll_pwait),
    any(SYS_epoll_pwait2),
];

/// Rewriting files that are open: the logs, the capture, and a command's files in `/etc`.
const FILE_OFFSETS: &[Call] = &[
    any(SYS_pread64),
    any(SYS_preadv),
    any(SYS_pwrite64),
    any(SYS_pwritev),
    any(SYS_lseek),
    any(SYS_ftruncate),
];

/// A file's kind and size, and the page size of guest memory.
const STAT: &[Call] = &[
    any(SYS_fstat),
    any(SYS_newfstatat),
    any(SYS_statx),
    #[cfg(target_arch = "x86_64")]
    any(SYS_stat),
    #[cfg(target_arch = "x86_64")]
    any(SYS_lstat),
];

/// Reading, never writing, files and the links that lead to them.
const READ_FILES: &[Call] = &[
    without(SYS_openat, 2, WRITING),
    #[cfg(target_arch = "x86_64")]
    without(SYS_open, 1, WRITING),
    #[cfg(target_arch = "x86_64")]
    any(SYS_readlink),
    any(SYS_readlinkat),
    any(SYS_lseek),
];

/// What a vhost-user back end adds.
const GUEST_MEMORY: &[Call] = &[
    // Surviving SIGBUS when a file that holds guest memory shrinks.
    any(SYS_rt_sigaction),
    any(SYS_rt_sigreturn),
];

/// What pasta adds.
const NAMESPACE: &[Call] = &[
    // The loopback bypass.
    #[cfg(target_arch = "x86_64")]
    any(SYS_pipe),
    any(SYS_pipe2),
    any(SYS_splice),
    // Whether the namespace's file still exists, where nothing can notify us.
    #[cfg(target_arch = "x86_64")]
    any(SYS_access),
    any(SYS_faccessat),
    any(SYS_faccessat2),
];

/// What the follower of `resolv.conf` adds.
const FOLLOWER: &[Call] = &[
    // Learning of changes.
    #[cfg(target_arch = "x86_64")]
    any(SYS_inotify_init),
    any(SYS_inotify_init1),
    any(SYS_inotify_add_watch),
    any(SYS_inotify_rm_watch),
    #[cfg(target_arch = "x86_64")]
    any(SYS_epoll_create),
    any(SYS_epoll_create1),
    // Passing them on.
    any(SYS_sendto),
    any(SYS_sendmsg),
];

/// What the follower adds until it has joined the daemon's control group, or given up.
const MOVING: &[Call] = &[
    // Writing to a group's `cgroup.procs`.
    without(SYS_openat, 2, O_CREAT | O_TRUNC),
    #[cfg(target_arch = "x86_64")]
    without(SYS_open, 1, O_CREAT | O_TRUNC),
    // Giving that up.
    one_of(
        SYS_prctl,
        0,
        &[PR_SET_DUMPABLE as u32, PR_SET_NO_NEW_PRIVS as u32],
    ),
    any(SYS_seccomp),
];

/// What a command's init adds.
const INIT: &[Call] = &[
    // Taking requests, passing signals on, and collecting children.
    any(SYS_recvfrom),
    any(SYS_recvmsg),
    any(SYS_getpgid),
    any(SYS_kill),
    any(SYS_wait4),
    any(SYS_waitid),
    // Keeping the command's files in /etc in place.
    one_of(SYS_mount, 3, &[MS_BIND as u32]),
];

/// What the helper that binds low ports adds.
const BINDER: &[Call] = &[
    any(SYS_recvmsg),
    any(SYS_bind),
    any(SYS_sendto),
    any(SYS_sendmsg),
];

/// What passt-repair adds.
const REPAIR: &[Call] = &[
    // Taking sockets, switching TCP_REPAIR, and answering.
    any(SYS_recvmsg),
    one_of(SYS_setsockopt, 2, &[TCP_REPAIR as u32]),
    any(SYS_sendto),
    any(SYS_sendmsg),
];
