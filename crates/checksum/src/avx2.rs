//! The kernel for x86-64 with AVX2.

use core::arch::x86_64::{
    __m256i, _mm256_add_epi64, _mm256_setzero_si256, _mm256_slli_epi64, _mm256_srli_epi64,
    _mm256_sub_epi64,
};

use crate::blocks::Block;

cpufeatures::new!(detected, "avx2");

#[inline]
pub(crate) fn is_present() -> bool {
    detected::get()
}

/// Vectors have no carry flag, so each lane keeps two sums: of its words, which
/// wraps, and of their upper halves, which doesn't. Their difference is the sum
/// of the lower halves. That takes three operations for 32 bytes.
///
/// # Safety
///
/// `count` blocks at `blocks` must be readable, and the processor must have AVX2.
#[target_feature(enable = "avx2")]
pub(crate) unsafe fn sum(blocks: *const Block, count: usize) -> u64 {
    let mut whole = [_mm256_setzero_si256(); 2];
    let mut upper = whole;
    for index in 0..count {
        // SAFETY: the caller's promise; a block is two aligned vectors.
        let vectors = unsafe { blocks.add(index).cast::<[__m256i; 2]>().read() };
        // An array's iterator is not inlined here in every build, and then costs five times the sum.
        for half in 0..2 {
            let words = vectors[half];
            whole[half] = _mm256_add_epi64(whole[half], words);
            upper[half] = _mm256_add_epi64(upper[half], _mm256_srli_epi64::<32>(words));
        }
    }
    let [whole, upper] = [whole, upper].map(|[a, b]| _mm256_add_epi64(a, b));
    let lower = _mm256_sub_epi64(whole, _mm256_slli_epi64::<32>(upper));
    // SAFETY: any 32 bytes are four integers.
    let lanes: [u64; 4] = unsafe { core::mem::transmute(_mm256_add_epi64(lower, upper)) };
    lanes.iter().sum()
}
