//! Our turns on the processor.

/// Long enough for a batch of frames.
const SLICE_NS: u64 = 300_000;

/// Asks for short, frequent turns instead of the usual milliseconds. Our share stays the same.
///
/// A woken relay then runs at once, and on a busy processor makes way for a receiver
/// before that one's socket overflows. Kernels before Linux 6.12 ignore it.
pub fn prefer_short_turns() {
    // SAFETY: all zeros is a valid `sched_attr`.
    let mut attributes: libc::sched_attr = unsafe { std::mem::zeroed() };
    let size = size_of_val(&attributes);
    // SAFETY: the attributes are writable for the size given.
    let is_known =
        unsafe { libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0) } == 0;
    // Any other policy is somebody's choice.
    if is_known && attributes.sched_policy == libc::SCHED_OTHER as u32 {
        attributes.sched_runtime = SLICE_NS;
        // SAFETY: the attributes are readable, and hold their own size. A refusal changes nothing.
        unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0) };
    }
}
