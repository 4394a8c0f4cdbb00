//! Cuts a long buffer into aligned blocks for a vector kernel.

use crate::{Checksum, portable};

/// A cache line. Loads that straddle two are slow.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub(crate) struct Block([u8; BLOCK_LEN]);

const BLOCK_LEN: usize = 64;

/// The most blocks for one call of a kernel, far too few to overflow its lanes.
const MAX_BLOCKS: usize = 1 << 14;

/// Sums a number of readable blocks, which is at most `MAX_BLOCKS`.
pub(crate) type Kernel = unsafe fn(*const Block, usize) -> u64;

/// Sums the whole blocks with `kernel`, and the two ends without.
///
/// # Safety
///
/// `len` bytes at `start` must be readable, and the processor must run `kernel`.
#[inline(always)]
pub(crate) unsafe fn sum(kernel: Kernel, start: *const u8, len: usize) -> u64 {
    let head = (start.addr().wrapping_neg() % BLOCK_LEN).min(len);
    let (mut count, tail) = ((len - head) / BLOCK_LEN, (len - head) % BLOCK_LEN);
    let mut total = Checksum::new();
    // SAFETY: the head, the blocks and the tail lie end to end and make up `len`.
    unsafe {
        total.append(portable::sum(start, head), head);
        let mut next = start.add(head).cast::<Block>();
        while count > 0 {
            let step = count.min(MAX_BLOCKS);
            total.append(kernel(next, step), step * BLOCK_LEN);
            next = next.add(step);
            count -= step;
        }
        total.append(portable::sum(next.cast(), tail), tail);
    }
    total.sum
}
