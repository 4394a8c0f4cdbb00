//! Frames for the guest: the receive ring.

use std::ops::Range;

use arrayvec::ArrayVec;
use passt_linux::{Span, SpanMut};
use passt_tap::{Burst, Bytes, Full, Offload, Shape};
use passt_wire::{MAX_HEADER, MAX_ROOM_SPANS, MIN_FRAME, VirtioNetHeader};
use zerocopy::IntoBytes;

use crate::dirty::DirtyLog;
use crate::fault::Result;
use crate::features::Features;
use crate::memory::{Extent, GuestMemory, clip};
use crate::queue::{Chain, MAX_CHAIN, Queue};
use crate::xdp::{self, XdpDetector};

/// The most chains that one frame or burst takes.
const MAX_CHAINS: usize = 1024;
const MAX_EXTENTS: usize = 2 * MAX_CHAIN;
static PADDING: [u8; MIN_FRAME] = [0; MIN_FRAME];

/// The first waiting chains, as they were when we looked.
struct Buffers {
    chains: ArrayVec<Chain, MAX_CHAINS>,
    extents: ArrayVec<Extent, MAX_EXTENTS>,
}

impl Buffers {
    #[inline]
    const fn new() -> Self {
        Self {
            chains: ArrayVec::new_const(),
            extents: ArrayVec::new_const(),
        }
    }

    fn clear(&mut self) {
        self.chains.clear();
        self.extents.clear();
    }

    /// Whether one more chain might not fit.
    fn is_full(&self) -> bool {
        self.chains.is_full() || self.extents.remaining_capacity() < MAX_CHAIN
    }
}

/// The part of [`Buffers`] that is set aside for one frame.
struct Reservation {
    chains: Range<usize>,
    extents: Range<usize>,
    /// The longest frame that fits behind the virtio header.
    capacity: usize,
}

/// The guest's receive ring.
#[derive(Debug)]
pub(crate) struct Inbound {
    pub(crate) queue: Queue,
    header_len: usize,
    /// Whether a frame may take several chains.
    merges: bool,
    log: Option<DirtyLog>,
    xdp: XdpDetector,
}

impl Inbound {
    pub(crate) fn new(queue: Queue, features: Features, log: Option<DirtyLog>) -> Self {
        Self {
            queue,
            header_len: features.header_len(),
            merges: features.contains(Features::MRG_RXBUF),
            log,
            xdp: XdpDetector::default(),
        }
    }

    /// Whether the guest seems to run an XDP program, and so to drop offloaded frames.
    pub(crate) fn runs_xdp(&self) -> bool {
        self.xdp.is_detected()
    }

    /// Brings [`Inbound::runs_xdp`] up to date. Call it between bursts.
    #[inline]
    pub(crate) fn look_for_xdp(&mut self, memory: &GuestMemory) -> Result<()> {
        self.xdp.update(&mut self.queue, memory)
    }

    /// Copies a frame into the guest's buffers. The guest sees it once the queue is published.
    pub(crate) fn send(
        &mut self,
        memory: &GuestMemory,
        frame: Bytes<'_>,
        offload: Offload,
    ) -> Result<std::result::Result<(), Full>> {
        let len = frame.len().max(MIN_FRAME);
        let mut buffers = Buffers::new();
        let reserved = loop {
            let reserved = self.reserve(memory, &mut buffers, len)?;
            if reserved.capacity >= len {
                break reserved;
            } else if self.is_all_there_can_be(&buffers) {
                tracing::debug!(
                    "dropped a frame of {len} bytes: the guest's buffers are too small"
                );
                return Ok(Ok(()));
            } else if !self.queue.listen()? {
                return Ok(Err(Full));
            }
            buffers.clear();
        };
        self.finish(
            memory,
            &buffers,
            &reserved,
            offload,
            frame,
            Bytes::default(),
        )?;
        Ok(Ok(()))
    }

    /// Lends the guest's buffers to `burst`, and publishes the frames that it fills.
    pub(crate) fn send_burst(
        &mut self,
        memory: &GuestMemory,
        shape: Shape,
        burst: &mut dyn Burst,
    ) -> Result<std::result::Result<(), Full>> {
        let mut buffers = Buffers::new();
        let mut room = ArrayVec::<SpanMut<'_>, MAX_ROOM_SPANS>::new();
        let mut frames = ArrayVec::<(Reservation, usize), MAX_ROOM_SPANS>::new();
        let mut left = shape.total_payload;
        while left > 0 && !room.is_full() {
            let wanted = shape.frame_payload.min(left);
            let len = (shape.header_len + wanted).max(MIN_FRAME);
            let reserved = self.reserve(memory, &mut buffers, len)?;
            let payload = wanted.min(reserved.capacity.saturating_sub(shape.header_len));
            if payload > 0 && reserved.capacity >= MIN_FRAME {
                let extents = &buffers.extents[reserved.extents.clone()];
                let extents = clip(extents, self.header_len + shape.header_len, payload);
                let lent = lend(memory, extents, &mut room)?;
                frames.push((reserved, lent));
                left -= lent;
            } else if !frames.is_empty() {
                break;
            } else if self.queue.listen()? {
                buffers.clear();
            } else {
                return Ok(Err(Full));
            }
        }

        let filled = burst.fill(&room);
        let mut rest = Bytes::new(SpanMut::as_spans(&room)).take(filled);
        let mut header = [0; MAX_HEADER];
        let header = &mut header[..shape.header_len];
        for (reserved, lent) in &frames {
            if rest.is_empty() {
                break;
            }
            let payload = rest.take(*lent);
            let offload = burst.seal(header, payload);
            let header = [Span::from(&*header)];
            self.finish(
                memory,
                &buffers,
                reserved,
                offload,
                Bytes::new(&header),
                payload,
            )?;
            rest = rest.skip(*lent);
        }
        self.queue.publish();
        Ok(Ok(()))
    }

    /// Sets aside the next chains for a frame of `len` bytes, or as much of it as they hold.
    #[inline]
    fn reserve(
        &mut self,
        memory: &GuestMemory,
        buffers: &mut Buffers,
        len: usize,
    ) -> Result<Reservation> {
        let (first_chain, first_extent) = (buffers.chains.len(), buffers.extents.len());
        let mut found = 0_usize;
        while found < self.header_len + len
            && (self.merges || found == 0)
            && !buffers.is_full()
            && (buffers.chains.len() < self.queue.waiting() || self.queue.refresh()?)
        {
            let extents = &mut buffers.extents;
            // Drivers carve buffers out of large pages. Joined up again, they are copied faster.
            let join = |extent: Extent| match &mut extents[first_extent..] {
                [.., last] if last.end() == extent.address => {
                    last.len = last.len.saturating_add(extent.len);
                }
                _ => extents.push(extent),
            };
            let chain = self.queue.walk(buffers.chains.len(), memory, join)?;
            found = found.saturating_add(chain.len);
            buffers.chains.push(chain);
        }
        Ok(Reservation {
            chains: first_chain..buffers.chains.len(),
            extents: first_extent..buffers.extents.len(),
            capacity: found.saturating_sub(self.header_len),
        })
    }

    /// Whether waiting could not give one frame more room than `buffers`.
    fn is_all_there_can_be(&self, buffers: &Buffers) -> bool {
        let slots = |chain: &Chain| usize::from(chain.slots);
        buffers.chains.last().is_some_and(|last| {
            let with_another = buffers.chains.iter().map(slots).sum::<usize>() + slots(last);
            !self.merges || buffers.is_full() || with_another > self.queue.size().into()
        })
    }

    /// Completes a frame of which `start` is still to be written, and the rest is `in_place`.
    #[inline]
    fn finish(
        &mut self,
        memory: &GuestMemory,
        buffers: &Buffers,
        reserved: &Reservation,
        offload: Offload,
        start: Bytes<'_>,
        in_place: Bytes<'_>,
    ) -> Result<()> {
        let extents = &buffers.extents[reserved.extents.clone()];
        let len = self.header_len + start.len() + in_place.len();
        let padded = len.max(self.header_len + MIN_FRAME);
        let used = buffers.chains[reserved.chains.clone()]
            .iter()
            .scan(padded, |left, chain| {
                let written = chain.len.min(*left);
                *left -= written;
                (written > 0).then_some((chain.head, written))
            });

        let checksum = (len <= xdp::MAX_FRAME)
            .then(|| offload.missing_checksum(start, in_place))
            .flatten();
        let offload = checksum.map_or(offload, |_| Offload::CHECKSUM_VALID);
        self.xdp.on_frame(offload);
        let header = VirtioNetHeader::new(offload, used.clone().count() as u16);
        let header = Span::from(header.as_bytes()).take(self.header_len);
        let sources = [header].into_iter().chain(start.spans());
        memory.write(clip(extents, 0, len - in_place.len()), sources)?;
        if let Some((offset, checksum)) = checksum {
            let field = clip(extents, self.header_len + offset, checksum.len());
            memory.write(field, [Span::from(&checksum[..])])?;
        }
        if padded > len {
            memory.write(clip(extents, len, padded - len), [Span::from(&PADDING[..])])?;
        }
        if let Some(log) = &self.log {
            clip(extents, 0, padded).for_each(|extent| log.mark(extent));
        }
        used.for_each(|(head, written)| self.queue.complete(head, written));
        Ok(())
    }
}

/// Adds as much of `extents` to `room` as it takes, and returns the number of bytes.
#[inline]
fn lend<'a>(
    memory: &'a GuestMemory,
    extents: impl Iterator<Item = Extent>,
    room: &mut ArrayVec<SpanMut<'a>, MAX_ROOM_SPANS>,
) -> Result<usize> {
    let mut lent = 0;
    for extent in extents {
        memory.visit(extent, |span| {
            lent += room.try_push(span).map_or(0, |()| span.len());
        })?;
    }
    Ok(lent)
}
