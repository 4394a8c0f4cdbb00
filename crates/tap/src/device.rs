//! The link to a network namespace: a tap device with offloads.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use arrayvec::ArrayVec;
use passt_inany::Family;
use passt_linux::{
    Interest, Watcher, open_tap, open_tap_queue, release_pages, set_tap_offloads, write_spans,
};
use passt_wire::{MAX_FRAME, MIN_FRAME, VirtioNetHeader};
use zerocopy::{FromBytes, IntoBytes};

use crate::big_tcp::{BigTcp, MAX_BIG_FRAME};
use crate::layout::fill_frames;
use crate::{Batch, Burst, Bytes, Full, Link, LinkEvent, Offload, Offloads};
use crate::{Shape, Sink, Span};

/// The longest read: a header, and an Ethernet frame around the largest IPv6 packet.
const MAX_READ: usize = VirtioNetHeader::LEN + 18 + 40 + 65535;
/// Both directions share one buffer. They use this much of it, which stays in a core's
/// cache. Only a big frame uses more.
const BATCH_BYTES: usize = 5 * MAX_READ;
const BUFFER: usize = VirtioNetHeader::LEN + MAX_BIG_FRAME;
const _: () = assert!(BUFFER >= BATCH_BYTES);
/// The most frames read in a row.
const MAX_READS: usize = 64;

/// A tap device whose frames carry a virtio-net header.
///
/// Both sides leave checksums and segmentation to the other, so neither is ever
/// done: 64 KiB cross in one call at any MTU. If the kernel has BIG TCP, a burst's
/// frames may hold up to 480 KiB.
#[derive(Debug)]
pub struct TapLink {
    tap: File,
    offloads: Offloads,
    buffer: Box<[u8]>,
    announced: bool,
    big_tcp: BigTcp,
    /// The further queues, until they are taken.
    queues: Vec<Self>,
}

impl TapLink {
    /// Creates or attaches to the tap `name` in the calling thread's network namespace.
    pub fn open(name: &str) -> io::Result<Self> {
        Self::new(open_tap(name, VirtioNetHeader::LEN)?, BigTcp::probe())
    }

    /// As [`TapLink::open`], with `count` queues, at most 256; see [`Link::take_queues`].
    ///
    /// The kernel sends a flow's frames to the queue on which it last got one of that flow.
    /// A tap that exists already must be `multi_queue` exactly if `count` is above 1.
    pub fn open_queues(name: &str, count: usize) -> io::Result<Self> {
        if count <= 1 {
            return Self::open(name);
        }
        let big_tcp = BigTcp::probe();
        let open = || Self::new(open_tap_queue(name, VirtioNetHeader::LEN)?, big_tcp);
        let mut first = open()?;
        first.queues = (1..count).map(|_| open()).collect::<io::Result<_>>()?;
        Ok(first)
    }

    /// Switches offloads off: in both directions, each frame is one finished packet.
    pub fn without_offloads(mut self) -> io::Result<Self> {
        set_tap_offloads(&self.tap, 0)?;
        self.offloads = Offloads::empty();
        self.big_tcp = BigTcp::default();
        let queues = self.queues.into_iter().map(Self::without_offloads);
        self.queues = queues.collect::<io::Result<_>>()?;
        Ok(self)
    }

    fn new(tap: File, big_tcp: BigTcp) -> io::Result<Self> {
        let tcp = libc::TUN_F_CSUM | libc::TUN_F_TSO4 | libc::TUN_F_TSO6 | libc::TUN_F_TSO_ECN;
        let mut offloads = Offloads::all();
        // UDP segmentation came with Linux 6.2.
        if set_tap_offloads(&tap, tcp | libc::TUN_F_USO4 | libc::TUN_F_USO6).is_err() {
            set_tap_offloads(&tap, tcp)?;
            offloads.remove(Offloads::USO);
        }
        Ok(Self {
            tap,
            offloads,
            buffer: vec![0; BUFFER].into(),
            announced: false,
            big_tcp,
            queues: Vec::new(),
        })
    }

    /// Sends one frame above 64 KiB. If the kernel refuses it, the data goes back to `burst`.
    fn send_big(&mut self, shape: Shape, burst: &mut dyn Burst) -> Result<(), Full> {
        let shape = Shape::new(
            shape.header_len,
            shape.frame_payload,
            shape.frame_payload.min(shape.total_payload),
        );
        let mut refused = None;
        fill_frames(
            &mut self.buffer,
            VirtioNetHeader::LEN,
            shape,
            burst,
            |slot, offload| {
                let frame_len = slot.len() - VirtioNetHeader::LEN;
                match write_slot(&self.tap, slot, offload) {
                    Err(error)
                        if frame_len > MAX_FRAME && error.raw_os_error() != Some(libc::EIO) =>
                    {
                        tracing::debug!("the tap refused a frame of {frame_len} bytes: {error}");
                        refused = Some(frame_len - shape.header_len);
                    }
                    result => note_loss(result),
                }
            },
        )?;
        let Some(payload_len) = refused else {
            return Ok(());
        };
        burst.take_back(payload_len);
        self.big_tcp.on_refused();
        Err(Full)
    }
}

/// Writes a frame that has room for its virtio header before it.
fn write_slot(mut tap: &File, slot: &mut [u8], offload: Offload) -> io::Result<usize> {
    let header = VirtioNetHeader::new(offload, 1);
    slot[..VirtioNetHeader::LEN].copy_from_slice(header.as_bytes());
    tap.write(slot)
}

/// A write fails, with `EIO`, when the guest's interface is down. That is loss, as on a wire.
fn note_loss(result: io::Result<usize>) {
    if let Err(error) = result {
        tracing::trace!("the tap refused a frame: {error}");
    }
}

/// For an event loop other than a [`Poller`](crate::Poller), in place of [`Link::attach`]: when
/// this is readable, call [`Link::receive`] until that returns `false`.
impl AsFd for TapLink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.tap.as_fd()
    }
}

impl Link for TapLink {
    fn attach(&mut self, watcher: Watcher) -> io::Result<()> {
        // The kernel steers flows to every queue that is open, even if nobody reads it.
        self.queues.clear();
        watcher.add(&self.tap, 0, Interest::READ | Interest::EDGE)
    }

    fn take_queues(&mut self) -> Vec<Box<dyn Link>> {
        let queues = self.queues.drain(..);
        queues.map(|queue| Box::new(queue) as _).collect()
    }

    fn deadline(&self) -> Option<Instant> {
        self.big_tcp.retry
    }

    fn on_timer(&mut self) {
        self.big_tcp.retry = None;
    }

    fn receive(&mut self, deliver: &mut dyn FnMut(&Batch<'_>)) -> bool {
        let mut has_more = true;
        let (mut batch, mut free) = (Batch::new(), &mut self.buffer[..BATCH_BYTES]);
        for _ in 0..MAX_READS {
            let Ok(len) = self.tap.read(free) else {
                has_more = false;
                break;
            };
            let (read, rest) = free.split_at_mut(len.min(free.len()));
            if let Ok((header, frame)) = VirtioNetHeader::read_from_prefix(read) {
                // A batch holds more than `MAX_READS` frames.
                let _ = batch.push(header.offload(), [frame.into()]);
            }
            if rest.len() < MAX_READ {
                break;
            }
            free = rest;
        }
        if !batch.is_empty() {
            deliver(&batch);
        }
        has_more
    }

    fn shrink_to_fit(&mut self) {
        release_pages(&mut self.buffer);
    }

    fn next_event(&mut self) -> Option<LinkEvent> {
        (!std::mem::replace(&mut self.announced, true)).then_some(LinkEvent::Up)
    }
}

impl Sink for TapLink {
    fn offloads(&self) -> Offloads {
        self.offloads
    }

    fn max_frame(&self, family: Family) -> usize {
        self.big_tcp.max_frame(family)
    }

    fn send(&mut self, frame: Bytes<'_>, offload: Offload) -> Result<(), Full> {
        let header = VirtioNetHeader::new(offload, 1);
        let padding = &[0; MIN_FRAME][frame.len().min(MIN_FRAME)..];
        let mut spans = ArrayVec::<Span, { Batch::MAX_SPANS }>::new();
        spans.push(header.as_bytes().into());
        let mut rest = frame.spans().chain([padding.into()]);
        if rest.all(|span| spans.try_push(span).is_ok()) {
            note_loss(write_spans(&self.tap, &spans));
        }
        Ok(())
    }

    fn send_burst(&mut self, shape: Shape, burst: &mut dyn Burst) -> Result<(), Full> {
        if shape.header_len + shape.frame_payload.min(shape.total_payload) > MAX_FRAME {
            return self.send_big(shape, burst);
        }
        self.big_tcp.on_burst();
        let buffer = &mut self.buffer[..BATCH_BYTES];
        fill_frames(
            buffer,
            VirtioNetHeader::LEN,
            shape,
            burst,
            |slot, offload| {
                note_loss(write_slot(&self.tap, slot, offload));
            },
        )
    }
}
