//! A binary heap of deadlines that knows where each slot's is.

use std::time::Instant;

const NOT_IN_HEAP: u32 = u32::MAX;

#[derive(Clone, Copy, Debug)]
struct Entry {
    deadline: Instant,
    slot: u32,
}

/// At most one deadline for each slot, the earliest on top.
#[derive(Debug, Default)]
pub(crate) struct Deadlines {
    heap: Vec<Entry>,
    /// Each slot's index in the heap.
    places: Vec<u32>,
}

impl Deadlines {
    /// Makes room for `slot`, and for `count` deadlines, so that setting one never allocates.
    pub(crate) fn admit(&mut self, slot: u32, count: usize) {
        if self.places.len() <= slot as usize {
            self.places.resize(slot as usize + 1, NOT_IN_HEAP);
        }
        self.heap.reserve(count - self.heap.len());
    }

    pub(crate) fn shrink_to(&mut self, count: usize) {
        self.heap.shrink_to(count);
    }

    /// The earliest deadline, and its slot.
    #[inline]
    pub(crate) fn first(&self) -> Option<(Instant, u32)> {
        self.heap.first().map(|entry| (entry.deadline, entry.slot))
    }

    /// Gives an admitted slot `deadline`, unless it has an earlier one.
    #[inline]
    pub(crate) fn advance(&mut self, slot: u32, deadline: Instant) {
        let entry = Entry { deadline, slot };
        match self.places[slot as usize] {
            NOT_IN_HEAP => {
                self.heap.push(entry);
                self.rise(self.heap.len() - 1, entry);
            }
            place if deadline < self.heap[place as usize].deadline => {
                self.rise(place as usize, entry);
            }
            _ => {}
        }
    }

    /// Takes away an admitted slot's deadline, if it has one.
    pub(crate) fn clear(&mut self, slot: u32) {
        let place = std::mem::replace(&mut self.places[slot as usize], NOT_IN_HEAP);
        if place != NOT_IN_HEAP
            && let Some(last) = self.heap.pop()
            && last.slot != slot
        {
            let hole = self.sink_hole(place as usize);
            self.rise(hole, last);
        }
    }

    /// Fills `hole` from below, again and again, and returns the leaf where the hole ends up.
    fn sink_hole(&mut self, mut hole: usize) -> usize {
        loop {
            let children = 2 * hole + 1..self.heap.len().min(2 * hole + 3);
            let Some(child) = children.min_by_key(|child| self.heap[*child].deadline) else {
                return hole;
            };
            self.put(hole, self.heap[child]);
            hole = child;
        }
    }

    /// Puts `entry` at `hole`, or as far above it as it belongs.
    fn rise(&mut self, mut hole: usize, entry: Entry) {
        while hole > 0 {
            let parent = (hole - 1) / 2;
            if self.heap[parent].deadline <= entry.deadline {
                break;
            }
            self.put(hole, self.heap[parent]);
            hole = parent;
        }
        self.put(hole, entry);
    }

    fn put(&mut self, place: usize, entry: Entry) {
        self.heap[place] = entry;
        self.places[entry.slot as usize] = place as u32;
    }
}
