//! Sequence numbers.

use std::cmp::Ordering;
use std::ops::{Add, AddAssign, Sub};

/// A position in a byte stream, modulo 2³². Of two, the later is the one less than 2³¹ ahead.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Seq(pub u32);

impl Seq {
    /// How far this is past `earlier`; zero if it is not.
    #[inline]
    pub fn since(self, earlier: Self) -> usize {
        (self.0.wrapping_sub(earlier.0) as i32).max(0) as usize
    }

    pub(crate) fn max(self, other: Self) -> Self {
        if self < other { other } else { self }
    }

    pub(crate) fn min(self, other: Self) -> Self {
        if other < self { other } else { self }
    }
}

impl PartialOrd for Seq {
    /// Numbers exactly 2³¹ apart have no order.
    #[inline]
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        let distance = self.0.wrapping_sub(other.0) as i32;
        (distance != i32::MIN).then(|| distance.cmp(&0))
    }
}

impl Add<usize> for Seq {
    type Output = Self;

    #[inline]
    fn add(self, count: usize) -> Self {
        Self(self.0.wrapping_add(count as u32))
    }
}

impl AddAssign<usize> for Seq {
    #[inline]
    fn add_assign(&mut self, count: usize) {
        *self = *self + count;
    }
}

impl Sub<usize> for Seq {
    type Output = Self;

    #[inline]
    fn sub(self, count: usize) -> Self {
        Self(self.0.wrapping_sub(count as u32))
    }
}
