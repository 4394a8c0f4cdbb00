//! Aligned blocks of ports, as in a segment tree.
//!
//! A range is a few blocks, and a port lies in 17, however many ranges there are.

use std::iter::{from_fn, successors};

use passt_inany::Port;

use crate::ports::PortRange;

const PORTS: u32 = 1 << 16;

/// Block 1 holds every port, and block `n` is split into `2n` and `2n + 1`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Block(pub(super) u32);

impl Block {
    pub(super) fn containing(port: Port) -> impl Iterator<Item = Self> {
        let parent = |block: &u32| (*block > 1).then_some(block / 2);
        successors(Some(PORTS + u32::from(port.0)), parent).map(Self)
    }

    /// The fewest blocks that make up `ports`, or all ports.
    pub(super) fn covering(ports: Option<PortRange>) -> impl Iterator<Item = Self> {
        let bounds = |ports: PortRange| (ports.first.0.into(), u32::from(ports.last.0) + 1);
        let (mut start, end) = ports.map_or((0, PORTS), bounds);
        from_fn(move || {
            let order = (end - start).checked_ilog2()?.min(start.trailing_zeros());
            let block = (PORTS + start) >> order;
            start += 1 << order;
            Some(Self(block))
        })
    }
}
