//! The Internet checksum (RFC 1071) over scattered buffers.
//!
//! The checksum is a sum of 16-bit words modulo 2¹⁶ − 1. That number divides
//! 2⁶⁴ − 1, so wider words may be summed instead, in any order and in the
//! machine's own byte order, and folded at the end. A buffer that starts at an
//! odd position has its bytes in the other halves of their words, which is its
//! sum rotated by eight bits. So a [`Checksum`] takes buffers of any length and
//! alignment, one after the other, and never copies or pads them.
//!
//! Short buffers are summed inline, so a header costs a few additions. Long
//! ones use AVX2 if the processor turns out to have it, NEON on AArch64, where
//! it is always present, and otherwise portable code.
//!
//! ```
//! use passt_checksum::Checksum;
//!
//! // A frame in three parts, of which the first two bytes are not summed.
//! let parts: [&[u8]; 3] = [&[0xaa], &[0xbb, 0x00, 0x01, 0xf2], &[0x03, 0xf4, 0xf5, 0xf6, 0xf7]];
//! let mut sum = Checksum::new();
//! sum.add_vectored(&parts, 2);
//! assert_eq!(sum.finish(), 0x220d);
//! ```

#![no_std]
#![allow(unsafe_code)]
#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

use core::net::{Ipv4Addr, Ipv6Addr};
use core::ops::Deref;

#[cfg(target_arch = "x86_64")]
mod avx2;
mod blocks;
#[cfg(all(target_arch = "aarch64", target_feature = "neon"))]
mod neon;
mod portable;
#[cfg(test)]
mod tests;

/// From this length on, vectors repay the call.
const LONG: usize = 384;

/// A running sum.
#[derive(Clone, Copy, Debug, Default)]
pub struct Checksum {
    /// In the machine's byte order.
    sum: u64,
    /// Whether the number of bytes so far is odd.
    odd: bool,
}

impl Checksum {
    /// The sum of nothing.
    #[inline]
    pub const fn new() -> Self {
        Self { sum: 0, odd: false }
    }

    /// The sum of the pseudo-header for `len` bytes of TCP or UDP, header included, over IPv4.
    #[inline]
    pub fn pseudo_header_v4(from: Ipv4Addr, to: Ipv4Addr, protocol: u8, len: u16) -> Self {
        Self::pseudo_header(&from.octets(), &to.octets(), protocol, len.into())
    }

    /// The same over IPv6, where ICMPv6 has one too.
    #[inline]
    pub fn pseudo_header_v6(from: Ipv6Addr, to: Ipv6Addr, protocol: u8, len: u32) -> Self {
        Self::pseudo_header(&from.octets(), &to.octets(), protocol, len)
    }

    #[inline(always)]
    fn pseudo_header(from: &[u8], to: &[u8], protocol: u8, len: u32) -> Self {
        let mut sum = Self::new();
        for part in [from, to, &[0, protocol], &len.to_be_bytes()] {
            sum.add(part);
        }
        sum
    }

    /// Adds bytes that follow those already added.
    #[inline(always)]
    pub fn add(&mut self, bytes: &[u8]) {
        // SAFETY: a slice is readable.
        unsafe { self.add_raw(bytes.as_ptr(), bytes.len()) }
    }

    /// Adds what follows the first `offset` bytes of `parts`, such as a list of `IoSlice`.
    pub fn add_vectored(&mut self, parts: &[impl Deref<Target = [u8]>], mut offset: usize) {
        for part in parts {
            self.add(part.get(offset..).unwrap_or_default());
            offset = offset.saturating_sub(part.len());
        }
    }

    /// As [`Checksum::add`], for memory that may change meanwhile, such as a guest's.
    ///
    /// No reference to it is made, and its contents affect nothing but the sum.
    ///
    /// # Safety
    ///
    /// `len` bytes at `start` must be readable.
    #[inline(always)]
    pub unsafe fn add_raw(&mut self, start: *const u8, len: usize) {
        // SAFETY: the caller's promise.
        let sum = unsafe {
            if len < LONG {
                portable::sum(start, len)
            } else {
                sum_long(start, len)
            }
        };
        self.append(sum, len);
    }

    /// The folded sum, not complemented, as a number to be written big-endian.
    ///
    /// For a pseudo-header, this is what a device that finishes checksums expects.
    #[inline]
    pub const fn partial(self) -> u16 {
        // Adding a number to itself with its halves swapped leaves their sum, with
        // the carry wrapped round, in the upper half.
        let sum = (self.sum.wrapping_add(self.sum.rotate_left(32)) >> 32) as u32;
        u16::from_be((sum.wrapping_add(sum.rotate_left(16)) >> 16) as u16)
    }

    /// The checksum, as a number to be written big-endian. UDP sends 0 as `0xffff`.
    #[inline]
    pub const fn finish(self) -> u16 {
        !self.partial()
    }

    /// Adds the sum of the next `len` bytes.
    #[inline(always)]
    const fn append(&mut self, sum: u64, len: usize) {
        let sum = if self.odd { sum.rotate_left(8) } else { sum };
        self.sum = portable::add(self.sum, sum);
        self.odd ^= len % 2 == 1;
    }
}

/// What `checksum` becomes when the bytes `old`, at an even offset, change to `new` (RFC 1624).
///
/// UDP sends a result of 0 as `0xffff`, and its checksum of 0 stands for none.
pub fn update<const N: usize>(checksum: u16, old: &[u8; N], new: &[u8; N]) -> u16 {
    let mut removed = Checksum::new();
    removed.add(old);
    let mut sum = Checksum::new();
    sum.add(&(!checksum).to_be_bytes());
    sum.add(&removed.finish().to_be_bytes());
    sum.add(new);
    sum.finish()
}

/// Sums with the fastest code that this processor runs.
///
/// # Safety
///
/// `len` bytes at `start` must be readable.
#[inline(never)]
unsafe fn sum_long(start: *const u8, len: usize) -> u64 {
    #[cfg(target_arch = "x86_64")]
    if avx2::is_present() {
        // SAFETY: the caller's promise, and the processor has AVX2.
        return unsafe { blocks::sum(avx2::sum, start, len) };
    }
    #[cfg(all(target_arch = "aarch64", target_feature = "neon"))]
    let kernel = neon::sum;
    #[cfg(not(all(target_arch = "aarch64", target_feature = "neon")))]
    let kernel = portable::sum_blocks;
    // SAFETY: the caller's promise, and every processor of this target runs the kernel.
    unsafe { blocks::sum(kernel, start, len) }
}
