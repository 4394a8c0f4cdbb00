//! Storage in numbered slots that grows and shrinks by pages.

use std::iter;

/// The slots of a page: one for each bit of its mask.
const PAGE_LEN: usize = u32::BITS as usize;

#[derive(Debug)]
struct Page<T> {
    used: u32,
    /// Empty while the page has no memory.
    slots: Box<[Option<T>]>,
}

/// Values that keep their slot number, packed towards slot 0.
#[derive(Debug)]
pub(crate) struct Slab<T> {
    pages: Vec<Page<T>>,
    /// Every page before this one is full.
    first_with_room: usize,
    /// The last page that fell empty, so that a flow that comes and goes allocates nothing.
    spare: Option<Box<[Option<T>]>>,
}

impl<T> Slab<T> {
    pub(crate) const fn new() -> Self {
        Self {
            pages: Vec::new(),
            first_with_room: 0,
            spare: None,
        }
    }

    /// Puts `value` in the lowest free slot.
    pub(crate) fn insert(&mut self, value: T) -> u32 {
        let is_full = |page: &Page<T>| page.used == u32::MAX;
        while self.pages.get(self.first_with_room).is_some_and(is_full) {
            self.first_with_room += 1;
        }
        if self.first_with_room == self.pages.len() {
            self.pages.push(Page {
                used: 0,
                slots: Box::default(),
            });
        }
        let page = &mut self.pages[self.first_with_room];
        if page.used == 0 {
            let fresh = || iter::repeat_with(|| None).take(PAGE_LEN).collect();
            page.slots = self.spare.take().unwrap_or_else(fresh);
        }
        let offset = page.used.trailing_ones() as usize;
        page.used |= 1 << offset;
        page.slots[offset] = Some(value);
        (self.first_with_room * PAGE_LEN + offset) as u32
    }

    pub(crate) fn remove(&mut self, slot: u32) -> Option<T> {
        let (number, offset) = locate(slot);
        let page = self.pages.get_mut(number)?;
        let value = page.slots.get_mut(offset)?.take()?;
        page.used &= !(1 << offset);
        if page.used == 0 {
            self.spare = Some(std::mem::take(&mut page.slots));
        }
        self.first_with_room = self.first_with_room.min(number);
        Some(value)
    }

    #[inline]
    pub(crate) fn get(&self, slot: u32) -> Option<&T> {
        let (number, offset) = locate(slot);
        self.pages.get(number)?.slots.get(offset)?.as_ref()
    }

    #[inline]
    pub(crate) fn get_mut(&mut self, slot: u32) -> Option<&mut T> {
        let (number, offset) = locate(slot);
        self.pages.get_mut(number)?.slots.get_mut(offset)?.as_mut()
    }

    /// The values in slot `first` and later ones, with their slots.
    pub(crate) fn iter_from(&self, first: u32) -> impl Iterator<Item = (u32, &T)> {
        let pages = self.pages.iter().enumerate().skip(locate(first).0);
        pages
            .flat_map(|(number, page)| ((number * PAGE_LEN) as u32..).zip(&page.slots))
            .filter(move |(slot, _)| *slot >= first)
            .filter_map(|(slot, value)| Some((slot, value.as_ref()?)))
    }

    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = (u32, &mut T)> {
        let pages = self.pages.iter_mut().enumerate();
        pages
            .flat_map(|(number, page)| ((number * PAGE_LEN) as u32..).zip(&mut page.slots))
            .filter_map(|(slot, value)| Some((slot, value.as_mut()?)))
    }
}

/// The page that holds `slot`, and the place in it.
#[inline]
const fn locate(slot: u32) -> (usize, usize) {
    (slot as usize / PAGE_LEN, slot as usize % PAGE_LEN)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn empty_pages_are_freed_around_a_survivor() {
        let mut slab = Slab::new();
        let slots: Vec<u32> = (0..1000).map(|value| slab.insert(value)).collect();
        for slot in slots.into_iter().filter(|slot| *slot != 900) {
            slab.remove(slot);
        }
        let held: usize = slab.pages.iter().map(|page| page.slots.len()).sum();
        assert_eq!(held, PAGE_LEN);
        assert_eq!(slab.get(900), Some(&900));
        assert_eq!(slab.insert(7), 0);
    }
}
