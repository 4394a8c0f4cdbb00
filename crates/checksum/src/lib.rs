//! The Internet checksum over scattered buffers.

#![no_std]
#![allow(unsafe_code)]

/// A running sum.
#[derive(Clone, Copy, Debug, Default)]
pub struct Checksum {
    sum: u64,
    odd: bool,
}

impl Checksum {
    /// The sum of nothing.
    pub const fn new() -> Self {
        Self { sum: 0, odd: false }
    }

    /// Adds bytes that follow those already added.
    pub fn add(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            self.sum += u64::from(byte) << if self.odd { 0 } else { 8 };
            self.odd = !self.odd;
        }
    }

    /// As [`Checksum::add`], for memory that may change meanwhile.
    ///
    /// # Safety
    ///
    /// `len` bytes at `start` must be readable.
    pub unsafe fn add_raw(&mut self, start: *const u8, len: usize) {
        for index in 0..len {
            // SAFETY: the caller's promise.
            self.add(&[unsafe { start.add(index).read() }]);
        }
    }

    /// The folded sum, not complemented, as a number to be written big-endian.
    pub fn partial(self) -> u16 {
        let mut sum = self.sum;
        while sum > 0xffff {
            sum = (sum & 0xffff) + (sum >> 16);
        }
        sum as u16
    }

    /// The checksum, as a number to be written big-endian.
    pub fn finish(self) -> u16 {
        !self.partial()
    }
}
