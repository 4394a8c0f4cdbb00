//! Making this kernel look older than it is.

use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

/// Runs `start` so that, in every process it starts, setting `SO_PEEK_OFF` fails
/// as it does for TCP before Linux 6.9: `without_peek_offset(|| Guest::pasta(""))`.
pub fn without_peek_offset<T: Send>(start: impl FnOnce() -> T + Send) -> T {
    let filter = refuse_peek_offset().expect("a valid filter");
    // A filter is for ever, but binds only one thread and what that starts.
    std::thread::scope(|scope| {
        let filtered = scope.spawn(|| {
            seccompiler::apply_filter(&filter).expect("this kernel has no seccomp");
            start()
        });
        filtered
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

fn refuse_peek_offset() -> Result<BpfProgram, seccompiler::BackendError> {
    let argument = |index, value: i32| {
        SeccompCondition::new(
            index,
            SeccompCmpArgLen::Dword,
            SeccompCmpOp::Eq,
            value as u64,
        )
    };
    let rule = SeccompRule::new(vec![
        argument(1, libc::SOL_SOCKET)?,
        argument(2, libc::SO_PEEK_OFF)?,
    ])?;
    SeccompFilter::new(
        [(libc::SYS_setsockopt, vec![rule])].into(),
        SeccompAction::Allow,
        SeccompAction::Errno(libc::EOPNOTSUPP as u32),
        std::env::consts::ARCH.try_into()?,
    )?
    .try_into()
}
