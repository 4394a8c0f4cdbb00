//! The driver's side of a split virtqueue.

use std::io;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64, fence};

use nix::sys::eventfd::{EfdFlags, EventFd};

use super::{Features, HEADER, MAX_READ, Memory, Profile};

const PAGE: usize = 4096;
/// Linux takes this many receive buffers in a row from one allocation.
const ADJACENT_BUFFERS: usize = 8;
/// Room for each indirect table.
const TABLE_LEN: usize = 16 * 16;
const QUIET: u16 = 1;

/// A ring and its buffers. Each buffer has its own place and its own descriptors.
#[derive(Debug)]
pub struct Ring {
    /// The number of entries.
    pub size: u16,
    /// The address of the descriptor table.
    pub descriptors: usize,
    /// The address of the available ring.
    pub available: usize,
    /// The address of the used ring.
    pub used: usize,
    /// Signalled by us.
    pub kick: EventFd,
    /// Signalled by the back end.
    pub call: EventFd,
    /// How often we have kicked.
    pub kicks: usize,
    /// Where the back end is to start.
    pub(super) base: u16,
    pub(super) memory: Memory,
    tables: usize,
    buffers: usize,
    /// The length of each descriptor of a buffer.
    pieces: &'static [usize],
    receives: bool,
    merges: bool,
    indirect: bool,
    event_index: bool,
    /// Buffers that we hold, the most recently used last.
    free: Vec<u16>,
    offered: u16,
    published: u16,
    taken: u16,
}

impl Ring {
    /// A descriptor's flag: the chain goes on.
    pub const NEXT: u16 = 1;
    /// A descriptor's flag: the device writes the buffer.
    pub const WRITE: u16 = 2;
    /// A descriptor's flag: the buffer is a table of descriptors.
    pub const INDIRECT: u16 = 4;

    /// The most memory that a ring of `size` entries takes.
    pub(super) fn footprint(size: u16) -> usize {
        usize::from(size) * (MAX_READ + 4 * PAGE).next_multiple_of(PAGE) + 8 * PAGE
    }

    /// A ring at `start`, for a `profile` of negotiated features.
    pub(super) fn new(
        memory: Memory,
        start: usize,
        profile: &Profile,
        receives: bool,
    ) -> io::Result<Self> {
        let size = usize::from(profile.queue_size);
        let mut end = start;
        let mut take = |len: usize| {
            let next = end + len.next_multiple_of(PAGE);
            std::mem::replace(&mut end, next)
        };
        let eventfd = || EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC);
        let pieces = if receives {
            profile.receive
        } else {
            profile.transmit
        };
        let mut ring = Self {
            size: profile.queue_size,
            descriptors: take(16 * size),
            available: take(6 + 2 * size),
            used: take(6 + 8 * size),
            tables: take(TABLE_LEN * size),
            buffers: take(0),
            kick: eventfd()?,
            call: eventfd()?,
            kicks: 0,
            base: 0,
            memory,
            pieces,
            receives,
            merges: profile.features.contains(Features::MRG_RXBUF),
            indirect: profile.features.contains(Features::INDIRECT_DESC) && pieces.len() > 1,
            event_index: profile.features.contains(Features::EVENT_IDX),
            free: Vec::new(),
            offered: 0,
            published: 0,
            taken: 0,
        };
        ring.free = (0..ring.size / ring.slots_per_buffer()).collect();
        Ok(ring)
    }

    fn slots_per_buffer(&self) -> u16 {
        if self.indirect {
            1
        } else {
            self.pieces.len() as u16
        }
    }

    /// The address and length of each piece of the first `len` bytes of a buffer.
    fn parts(&self, buffer: u16, len: usize) -> impl Iterator<Item = (usize, usize)> + use<> {
        // Gaps catch a back end that runs over the end of a piece.
        let gap = if self.receives && self.pieces.len() > 1 {
            64
        } else {
            0
        };
        let stride: usize = self.pieces.iter().map(|piece| piece + gap).sum();
        let buffer = usize::from(buffer);
        let start =
            self.buffers + buffer * stride.next_multiple_of(64) + buffer / ADJACENT_BUFFERS * PAGE;
        self.pieces
            .iter()
            .scan((start, len), move |(address, left), &piece| {
                let part = (*address, piece.min(*left));
                *address += piece + gap;
                *left -= part.1;
                (part.1 > 0).then_some(part)
            })
    }

    /// The address of the buffer that [`Ring::offer`] would offer.
    pub fn next_buffer(&self) -> Option<usize> {
        let (address, _) = self.parts(*self.free.last()?, 1).next()?;
        Some(address)
    }

    /// Adds up to `len` bytes of the next buffer to the ring, unpublished.
    pub fn offer(&mut self, len: usize) {
        let buffer = self.free.pop().expect("every buffer is in the ring");
        let head = buffer * self.slots_per_buffer();
        let own_table = self.tables + usize::from(buffer) * TABLE_LEN;
        let (table, first) = if self.indirect {
            (own_table, 0)
        } else {
            (self.descriptors, head)
        };
        let count = self.parts(buffer, len).count();
        for (index, part) in (first..).zip(self.parts(buffer, len)) {
            let goes_on = usize::from(index - first) + 1 < count;
            let flags = u16::from(self.receives) * Self::WRITE + u16::from(goes_on) * Self::NEXT;
            self.describe(table, index, part, flags, index + 1);
        }
        if self.indirect {
            self.describe(
                self.descriptors,
                head,
                (table, 16 * count),
                Self::INDIRECT,
                0,
            );
        }
        self.offer_head(head);
    }

    /// A descriptor's two words, each as its bytes in memory.
    pub fn descriptor(address: u64, len: u32, flags: u16, next: u16) -> [[u8; 8]; 2] {
        let rest = u64::from(len) | u64::from(flags) << 32 | u64::from(next) << 48;
        [address, rest].map(u64::to_le_bytes)
    }

    /// Writes descriptor `index` of the table at `table`, for a buffer's address and length.
    pub fn describe(
        &self,
        table: usize,
        index: u16,
        buffer: (usize, usize),
        flags: u16,
        next: u16,
    ) {
        let [address, rest] =
            Self::descriptor(buffer.0 as u64, buffer.1 as u32, flags, next).map(u64::from_ne_bytes);
        let at = table + 16 * usize::from(index);
        self.memory.word::<AtomicU64>(at).store(address, Relaxed);
        self.memory.word::<AtomicU64>(at + 8).store(rest, Relaxed);
    }

    /// Adds the chain that starts at `head` to the ring, unpublished.
    pub fn offer_head(&mut self, head: u16) {
        self.store(
            self.available + 4 + 2 * usize::from(self.offered % self.size),
            head,
        );
        self.offered = self.offered.wrapping_add(1);
    }

    /// Shows the back end what was offered, and kicks it if it wants that.
    pub fn publish(&mut self) {
        let first = std::mem::replace(&mut self.published, self.offered);
        if first == self.offered {
            return;
        }
        self.store(self.available + 2, self.offered);
        fence(SeqCst);
        let wanted = if self.event_index {
            let kick_at = self.load(self.used + 4 + 8 * usize::from(self.size));
            kick_at.wrapping_sub(first) < self.offered.wrapping_sub(first)
        } else {
            self.load(self.used) & QUIET == 0
        };
        if wanted {
            self.kicks += 1;
            self.kick.write(1).expect("the counter is not full");
        }
    }

    /// Whether the back end has published buffers that we have not taken.
    pub fn has_used(&self) -> bool {
        self.load(self.used + 2) != self.taken
    }

    /// Takes back the next used buffer. Returns it and the number of bytes written to it.
    fn take_used(&mut self) -> Option<(u16, usize)> {
        if !self.has_used() {
            return None;
        }
        if !self.event_index && self.load(self.available) != QUIET {
            self.store(self.available, QUIET);
        }
        let entry = self.used + 4 + 8 * usize::from(self.taken % self.size);
        let [head, len] =
            [entry, entry + 4].map(|at| self.memory.word::<AtomicU32>(at).load(Relaxed));
        let buffer = u32::from_le(head) as u16 / self.slots_per_buffer();
        self.taken = self.taken.wrapping_add(1);
        self.free.push(buffer);
        Some((buffer, u32::from_le(len) as usize))
    }

    /// Offers a frame, which starts with its virtio header, without publishing it.
    pub fn enqueue(&mut self, frame: &[u8]) {
        let address = self.next_buffer().expect("the ring is full");
        self.memory.write(address, frame);
        self.offer(frame.len());
    }

    /// A copy of the next frame that was received, with its virtio header.
    pub fn dequeue(&mut self) -> Option<Vec<u8>> {
        let mut parts = Vec::new();
        self.next_frame(&mut parts).then(|| {
            let copies = parts
                .iter()
                .map(|&(address, len)| self.memory.read(address, len));
            copies.collect::<Vec<_>>().concat()
        })
    }

    /// Takes the next frame, if there is one, and lists its parts. They last until offered again.
    pub fn next_frame(&mut self, parts: &mut Vec<(usize, usize)>) -> bool {
        parts.clear();
        let Some((buffer, len)) = self.take_used() else {
            return false;
        };
        parts.extend(self.parts(buffer, len));
        let mut count = [1, 0];
        if self.merges {
            self.memory
                .span(parts[0].0 + HEADER - 2, 2)
                .copy_to(&mut count);
        }
        for _ in 1..u16::from_le_bytes(count) {
            let (buffer, len) = self.take_used().expect("a frame was published in part");
            parts.extend(self.parts(buffer, len));
        }
        true
    }

    /// Takes back all used buffers, and returns their number.
    pub fn reclaim(&mut self) -> usize {
        std::iter::from_fn(|| self.take_used()).count()
    }

    /// Offers and publishes every buffer that we hold, in the order in which they came back.
    pub(super) fn offer_all(&mut self) {
        self.free.reverse();
        while !self.free.is_empty() {
            self.offer(usize::MAX);
        }
        self.publish();
    }

    /// Asks for a call with the next used buffer. Returns whether there is one already.
    pub fn ask_for_call(&mut self) -> bool {
        if self.event_index {
            self.store(self.available + 4 + 2 * usize::from(self.size), self.taken);
        } else {
            self.store(self.available, 0);
        }
        fence(SeqCst);
        self.has_used()
    }

    /// The number of calls since this was last asked.
    pub fn calls(&self) -> u64 {
        self.call.read().unwrap_or(0)
    }

    fn load(&self, address: usize) -> u16 {
        u16::from_le(self.memory.word::<AtomicU16>(address).load(Acquire))
    }

    fn store(&self, address: usize, value: u16) {
        self.memory
            .word::<AtomicU16>(address)
            .store(value.to_le(), Release);
    }
}
