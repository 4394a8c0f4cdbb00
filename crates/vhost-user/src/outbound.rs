//! Frames from the guest: the transmit ring.

use arrayvec::ArrayVec;
use passt_linux::Span;
use passt_tap::Batch;
use passt_wire::{MAX_FRAME, VirtioNetHeader};
use zerocopy::IntoBytes;

use crate::fault::{Fault, Result};
use crate::memory::{Extent, GuestMemory, clip};
use crate::queue::{MAX_CHAIN, Queue};

/// From a bare Ethernet header to the largest IPv6 packet behind two VLAN tags.
const FRAME_LEN: std::ops::RangeInclusive<usize> = 14..=22 + 40 + MAX_FRAME;
/// A batch ends at this size, so that the guest gets its buffers back and others their turn.
const BATCH_BYTES: usize = 1 << 20;

/// The guest's transmit ring.
#[derive(Debug)]
pub(crate) struct Outbound {
    pub(crate) queue: Queue,
    pub(crate) header_len: usize,
}

impl Outbound {
    /// Delivers one batch, and returns whether more is waiting. If not, the guest will kick.
    pub(crate) fn receive(
        &mut self,
        memory: &GuestMemory,
        deliver: &mut dyn FnMut(&Batch<'_>),
    ) -> Result<bool> {
        self.queue.refresh()?;
        if self.queue.waiting() > 0 {
            self.queue.stop_listening();
            self.deliver_batch(memory, deliver)?;
        }
        Ok(self.queue.waiting() > 0 || self.queue.refresh()? || self.queue.listen()?)
    }

    fn deliver_batch(
        &mut self,
        memory: &GuestMemory,
        deliver: &mut dyn FnMut(&Batch<'_>),
    ) -> Result<()> {
        let mut batch = Batch::new();
        let mut heads = ArrayVec::<u16, { Batch::MAX_FRAMES }>::new();
        let mut extents = ArrayVec::<Extent, MAX_CHAIN>::new();
        let mut bytes = 0;
        while heads.len() < self.queue.waiting() && !heads.is_full() && bytes < BATCH_BYTES {
            extents.clear();
            let collect = |extent| extents.push(extent);
            let chain = self.queue.walk(heads.len(), memory, collect)?;
            let len = chain.len.saturating_sub(self.header_len);
            if FRAME_LEN.contains(&len) {
                if !self.add(memory, &extents, len, &mut batch)? {
                    break;
                }
                bytes += len;
            }
            heads.push(chain.head);
        }
        if heads.is_empty() {
            return Err(Fault::Ring("cut a frame into over 1,024 pieces"));
        }
        if !batch.is_empty() {
            deliver(&batch);
        }
        for &head in &heads {
            self.queue.complete(head, 0);
        }
        self.queue.publish();
        Ok(())
    }

    /// Adds the frame in `extents` to `batch`, and returns whether there was room.
    #[inline]
    fn add<'a>(
        &self,
        memory: &'a GuestMemory,
        extents: &[Extent],
        len: usize,
        batch: &mut Batch<'a>,
    ) -> Result<bool> {
        let mut header = VirtioNetHeader::default();
        memory.read(clip(extents, 0, self.header_len), header.as_mut_bytes())?;
        let mut spans = ArrayVec::<Span<'a>, { Batch::MAX_SPANS }>::new();
        let mut fits = true;
        for extent in clip(extents, self.header_len, len) {
            memory.visit(extent, |span| {
                fits &= spans.try_push(span.as_span()).is_ok()
            })?;
        }
        Ok(fits && batch.push(header.offload(), spans.iter().copied()).is_ok())
    }
}
