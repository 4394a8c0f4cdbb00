//! The groups of system calls that profiles are made of, with the reason for each call.

use libc::*;

use super::arch::{FSTATAT, GETRLIMIT, MMAP};
use super::{Call, any, one_of, without};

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
pub(super) const RUNTIME: &[Call] = &[
    // The heap. No memory can be made executable.
    any(SYS_brk),
    MMAP,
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
    #[cfg(legacy_calls)]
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
pub(super) const OPTIONAL: &[Call] = &[
    // Settings for huge pages and overcommit, in /sys and /proc.
    #[cfg(legacy_calls)]
    any(SYS_open),
    any(SYS_openat),
    // The number of processors and the amount of memory.
    any(SYS_sched_getaffinity),
    any(SYS_sysinfo),
    // Naming a mapping.
    one_of(SYS_prctl, 0, &[PR_SET_VMA as u32]),
];

/// What the engine and its main loop need, on any link.
pub(super) const SERVICE: &[Call] = &[
    // Polling briefly before the event loop sleeps, and batching.
    any(SYS_sched_yield),
    any(SYS_clock_nanosleep),
    any(SYS_nanosleep),
    // A socket for each flow and forwarded port. No new Unix, netlink or packet sockets.
    one_of(SYS_socket, 0, IP),
    any(SYS_bind),
    any(SYS_listen),
    #[cfg(not(target_arch = "s390x"))]
    any(SYS_accept),
    any(SYS_accept4),
    any(SYS_connect),
    any(SYS_shutdown),
    any(SYS_getsockname),
    any(SYS_getpeername),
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
    any(GETRLIMIT),
    // Releasing the standard streams when ready.
    any(SYS_dup3),
    #[cfg(legacy_calls)]
    any(SYS_dup2),
    // Letting a thread end.
    any(SYS_exit),
    // Collecting the helper, and the command's status.
    any(SYS_wait4),
    any(SYS_waitid),
];

/// Waiting for many descriptors.
pub(super) const EPOLL: &[Call] = &[
    any(SYS_epoll_ctl),
    #[cfg(legacy_calls)]
    any(SYS_epoll_wait),
    any(SYS_epoll_pwait),
    any(SYS_epoll_pwait2),
];

/// Rewriting files that are open: the logs, the capture, and a command's files in `/etc`.
pub(super) const FILE_OFFSETS: &[Call] = &[
    any(SYS_pread64),
    any(SYS_preadv),
    any(SYS_pwrite64),
    any(SYS_pwritev),
    any(SYS_lseek),
    any(SYS_ftruncate),
];

/// A file's kind and size, and the page size of guest memory.
pub(super) const STAT: &[Call] = &[
    any(SYS_fstat),
    any(FSTATAT),
    any(SYS_statx),
    #[cfg(legacy_calls)]
    any(SYS_stat),
    #[cfg(legacy_calls)]
    any(SYS_lstat),
];

/// Reading, never writing, files and the links that lead to them.
pub(super) const READ_FILES: &[Call] = &[
    without(SYS_openat, 2, WRITING),
    #[cfg(legacy_calls)]
    without(SYS_open, 1, WRITING),
    #[cfg(legacy_calls)]
    any(SYS_readlink),
    any(SYS_readlinkat),
    any(SYS_lseek),
];

/// What a vhost-user back end adds.
pub(super) const GUEST_MEMORY: &[Call] = &[
    // Surviving SIGBUS when a file that holds guest memory shrinks.
    any(SYS_rt_sigaction),
    any(SYS_rt_sigreturn),
];

/// What pasta adds.
pub(super) const NAMESPACE: &[Call] = &[
    // The loopback bypass.
    #[cfg(legacy_calls)]
    any(SYS_pipe),
    any(SYS_pipe2),
    any(SYS_splice),
    // Whether the namespace's file still exists, where nothing can notify us.
    #[cfg(legacy_calls)]
    any(SYS_access),
    any(SYS_faccessat),
    any(SYS_faccessat2),
];

/// What the follower of `resolv.conf` adds.
pub(super) const FOLLOWER: &[Call] = &[
    // Learning of changes.
    #[cfg(legacy_calls)]
    any(SYS_inotify_init),
    any(SYS_inotify_init1),
    any(SYS_inotify_add_watch),
    any(SYS_inotify_rm_watch),
    #[cfg(legacy_calls)]
    any(SYS_epoll_create),
    any(SYS_epoll_create1),
    // Passing them on.
    any(SYS_sendto),
    any(SYS_sendmsg),
];

/// What the follower adds until it has joined the daemon's control group, or given up.
pub(super) const MOVING: &[Call] = &[
    // Writing to a group's `cgroup.procs`.
    without(SYS_openat, 2, O_CREAT | O_TRUNC),
    #[cfg(legacy_calls)]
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
pub(super) const INIT: &[Call] = &[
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
pub(super) const BINDER: &[Call] = &[
    any(SYS_recvmsg),
    any(SYS_bind),
    any(SYS_sendto),
    any(SYS_sendmsg),
];

/// What the broker adds to the calls that it makes for a command. It stays in the host's network
/// namespace, so it can make no socket, run no program, and write to no file.
pub(super) const BROKER: &[Call] = &[
    // Taking the listener, and calls from it.
    any(SYS_recvmsg),
    any(SYS_ioctl),
    any(SYS_process_vm_readv),
    any(SYS_prlimit64),
    any(GETRLIMIT),
    any(SYS_setrlimit),
    any(SYS_getpid),
    // A process for each call.
    one_of(SYS_unshare, 0, &[CLONE_THREAD as u32]),
    any(SYS_clone),
    #[cfg(legacy_calls)]
    any(SYS_fork),
    any(SYS_set_robust_list),
    any(SYS_set_tid_address),
    any(SYS_rt_sigaction),
    any(SYS_wait4),
    // Becoming like the caller.
    any(SYS_pidfd_open),
    any(SYS_pidfd_getfd),
    any(SYS_setns),
    any(SYS_capget),
    any(SYS_capset),
    any(SYS_getgroups),
    any(SYS_setgroups),
    any(SYS_setfsuid),
    any(SYS_setfsgid),
    any(SYS_fchdir),
    any(SYS_chroot),
    any(SYS_fcntl),
    any(SYS_dup3),
    any(SYS_close_range),
];

/// A helper's socket pair to the main process.
pub(super) const CHANNEL: &[Call] = &[
    any(SYS_recvfrom),
    any(SYS_recvmsg),
    any(SYS_sendto),
    any(SYS_sendmsg),
];

/// What the helper that connects to Unix sockets adds.
pub(super) const SOCKET_BROKER: &[Call] =
    &[one_of(SYS_socket, 0, &[AF_UNIX as u32]), any(SYS_connect)];

/// Writing a file beside an old one, and renaming it over that.
pub(super) const REPLACE_FILES: &[Call] = &[
    any(SYS_openat),
    #[cfg(legacy_calls)]
    any(SYS_open),
    any(SYS_fsync),
    any(SYS_fdatasync),
    any(SYS_fchmod),
    any(SYS_flock),
    #[cfg(legacy_calls)]
    any(SYS_rename),
    #[cfg(not(target_arch = "riscv64"))]
    any(SYS_renameat),
    any(SYS_renameat2),
    #[cfg(legacy_calls)]
    any(SYS_unlink),
    any(SYS_unlinkat),
];

/// What passt-repair adds.
pub(super) const REPAIR: &[Call] = &[
    // Taking sockets, switching TCP_REPAIR, and answering.
    any(SYS_recvmsg),
    one_of(SYS_setsockopt, 2, &[TCP_REPAIR as u32]),
    any(SYS_sendto),
    any(SYS_sendmsg),
];
