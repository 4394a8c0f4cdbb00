//! The kernel for AArch64.

use core::arch::aarch64::{uint32x4_t, vaddvq_u64, vdupq_n_u64, vpadalq_u32};

use crate::blocks::Block;

/// Adds pairs of 32-bit words into 64-bit lanes, in four independent chains.
///
/// # Safety
///
/// `count` blocks at `blocks` must be readable.
#[target_feature(enable = "neon")]
pub(crate) unsafe fn sum(blocks: *const Block, count: usize) -> u64 {
    let mut sums = [vdupq_n_u64(0); 4];
    for index in 0..count {
        // SAFETY: the caller's promise; a block is four aligned vectors.
        let vectors = unsafe { blocks.add(index).cast::<[uint32x4_t; 4]>().read() };
        for (sum, words) in sums.iter_mut().zip(vectors) {
            *sum = vpadalq_u32(*sum, words);
        }
    }
    sums.into_iter().map(|sum| vaddvq_u64(sum)).sum()
}
