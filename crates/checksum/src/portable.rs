//! The sum in plain integer arithmetic.

/// Adds modulo 2⁶⁴ − 1: the carry wraps round.
#[inline(always)]
pub(crate) const fn add(a: u64, b: u64) -> u64 {
    let (sum, carry) = a.overflowing_add(b);
    sum + carry as u64
}

/// Sums any bytes. With a constant `len`, only the additions are left.
///
/// # Safety
///
/// `len` bytes at `start` must be readable.
#[inline(always)]
pub(crate) unsafe fn sum(mut start: *const u8, len: usize) -> u64 {
    let mut sum = 0_u128;
    let wide = |words: &[u64]| words.iter().map(|word| u128::from(*word)).sum::<u128>();
    // SAFETY: each bit of `len` stands for the bytes that one `take` reads.
    unsafe {
        for _ in 0..len / 32 {
            sum += wide(&take::<[u64; 4]>(&mut start));
        }
        if !len.is_multiple_of(32) {
            if len & 16 != 0 {
                sum += wide(&take::<[u64; 2]>(&mut start));
            }
            if len & 8 != 0 {
                sum += u128::from(take::<u64>(&mut start));
            }
            if len & 4 != 0 {
                sum += u128::from(take::<u32>(&mut start));
            }
            if len & 2 != 0 {
                sum += u128::from(take::<u16>(&mut start));
            }
            if len & 1 != 0 {
                sum += u128::from(u16::from_ne_bytes([take(&mut start), 0]));
            }
        }
    }
    add(sum as u64, (sum >> 64) as u64)
}

/// The kernel for processors without vectors.
///
/// # Safety
///
/// `count` blocks at `blocks` must be readable.
#[cfg(any(test, not(all(target_arch = "aarch64", target_feature = "neon"))))]
pub(crate) unsafe fn sum_blocks(blocks: *const crate::blocks::Block, count: usize) -> u64 {
    // SAFETY: the caller's promise.
    unsafe { sum(blocks.cast(), count * size_of::<crate::blocks::Block>()) }
}

/// Reads the integers at `next`, and moves it past them.
///
/// # Safety
///
/// They must be readable.
#[inline(always)]
unsafe fn take<T>(next: &mut *const u8) -> T {
    // SAFETY: the caller's promise.
    unsafe {
        let value = next.cast::<T>().read_unaligned();
        *next = next.add(size_of::<T>());
        value
    }
}
