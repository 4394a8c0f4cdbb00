//! Sets of sequence numbers, as SACK describes them.

use crate::Seq;

/// The numbers from `start` up to, but without, `end`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Range {
    pub(crate) start: Seq,
    pub(crate) end: Seq,
}

impl Range {
    pub(crate) fn len(self) -> usize {
        self.end.since(self.start)
    }
}

/// Sorted ranges with gaps between them, all within one window.
#[derive(Debug, Default)]
pub(crate) struct Ranges(Vec<Range>);

impl Ranges {
    /// The most ranges kept. What is not kept is sent again.
    const MAX: usize = 64;

    pub(crate) fn as_slice(&self) -> &[Range] {
        &self.0
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn clear(&mut self) {
        self.0.clear();
    }

    /// Adds `new`, unless that would take one range too many.
    pub(crate) fn insert(&mut self, mut new: Range) {
        let first = self.0.partition_point(|range| range.end < new.start);
        let after = self
            .0
            .partition_point(|range| range.start <= new.end)
            .max(first);
        if first == after && self.0.len() == Self::MAX {
            return;
        }
        for range in self.0.drain(first..after) {
            new = Range {
                start: new.start.min(range.start),
                end: new.end.max(range.end),
            };
        }
        self.0.insert(first, new);
    }

    /// Removes the ranges that start by `seq`, and returns how far past it they reach.
    pub(crate) fn absorb(&mut self, seq: Seq) -> Seq {
        let count = self.0.partition_point(|range| range.start <= seq);
        self.0
            .drain(..count)
            .fold(seq, |seq, range| seq.max(range.end))
    }

    /// How many numbers of `within` are in the set.
    pub(crate) fn covered(&self, within: Range) -> usize {
        let overlap = |range: &Range| {
            range
                .end
                .min(within.end)
                .since(range.start.max(within.start))
        };
        self.0.iter().map(overlap).sum()
    }

    /// The first stretch of `within` that is not in the set.
    pub(crate) fn first_gap(&self, mut within: Range) -> Option<Range> {
        for range in &self.0 {
            if range.start > within.start {
                within.end = within.end.min(range.start);
                break;
            }
            within.start = within.start.max(range.end);
        }
        (within.len() > 0).then_some(within)
    }
}
