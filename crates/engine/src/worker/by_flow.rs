//! Grouping the items of a batch by flow.

use crate::io::EntryId;
use arrayvec::ArrayVec;
use passt_wire::Batch;

/// Items of a batch, to be handled flow by flow.
pub(super) struct ByFlow<T> {
    items: ArrayVec<T, { Batch::MAX_FRAMES }>,
    order: ArrayVec<(EntryId, u16), { Batch::MAX_FRAMES }>,
}

impl<T> ByFlow<T> {
    #[inline]
    pub(super) fn new() -> Self {
        Self {
            items: ArrayVec::new(),
            order: ArrayVec::new(),
        }
    }

    #[inline]
    pub(super) fn push(&mut self, id: EntryId, item: T) {
        self.order.push((id, self.items.len() as u16));
        self.items.push(item);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    /// Hands over each flow's items, in order of arrival.
    pub(super) fn drain(&mut self, mut handle: impl FnMut(EntryId, &mut dyn Iterator<Item = &T>)) {
        self.order.sort_unstable();
        for group in self.order.chunk_by(|a, b| a.0 == b.0) {
            handle(
                group[0].0,
                &mut group
                    .iter()
                    .map(|&(_, index)| &self.items[usize::from(index)]),
            );
        }
        self.order.clear();
        self.items.clear();
    }
}
