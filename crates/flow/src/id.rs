//! Names for flows.

use std::fmt;

const SLOT_BITS: u32 = 24;

/// How many slots ids can tell apart.
pub(crate) const MAX_SLOTS: usize = 1 << SLOT_BITS;

/// Names one flow of a [`Table`](crate::Table). Ids sort in the table's order.
///
/// An id comes round again only after 2³² more flows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FlowId {
    pub(crate) slot: u32,
    pub(crate) generation: u32,
}

impl FlowId {
    /// The id as a number of at most 56 bits.
    #[inline]
    pub const fn to_bits(self) -> u64 {
        (self.generation as u64) << SLOT_BITS | self.slot as u64
    }

    /// The reverse of [`FlowId::to_bits`]. Bits above the 56th are ignored.
    #[inline]
    pub const fn from_bits(bits: u64) -> Self {
        Self {
            slot: (bits % MAX_SLOTS as u64) as u32,
            generation: (bits >> SLOT_BITS) as u32,
        }
    }
}

/// The flow's serial number in its table.
impl fmt::Display for FlowId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.generation.fmt(f)
    }
}
