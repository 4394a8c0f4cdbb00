//! The link to a network namespace: a tap device with offloads.

use std::fs::File;
use std::io::{self, Read, Write};

use arrayvec::ArrayVec;
use passt_linux::{Interest, Watcher, open_tap, release_pages, set_tap_offloads, write_spans};
use zerocopy::{FromBytes, IntoBytes};

use crate::layout::fill_frames;
use crate::{Batch, Burst, Bytes, Full, Link, LinkEvent, MIN_FRAME, Offload, Offloads};
use crate::{Shape, Span, VirtioNetHeader};

/// The longest read: a header, and an Ethernet frame around the largest IPv6 packet.
const MAX_READ: usize = VirtioNetHeader::LEN + 18 + 40 + 65535;
/// Both directions share one buffer, small enough to stay in a core's cache.
const BUFFER: usize = 5 * MAX_READ;
/// The most frames read in a row.
const MAX_READS: usize = 64;
/// A first frame up to this size is taken to be a request that someone waits on.
const INTERACTIVE: usize = 1024;

/// A tap device whose frames carry a virtio-net header.
///
/// Both sides leave checksums and segmentation to the other, so neither is ever
/// done: 64 KiB cross in one call at any MTU.
#[derive(Debug)]
pub struct TapLink {
    tap: File,
    offloads: Offloads,
    buffer: Box<[u8]>,
    /// The last read found nothing.
    drained: bool,
    announced: bool,
}

impl TapLink {
    /// Creates or attaches to the tap `name` in the calling thread's network namespace.
    pub fn open(name: &str) -> io::Result<Self> {
        let tap = open_tap(name, VirtioNetHeader::LEN)?;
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
            drained: true,
            announced: false,
        })
    }
}

/// A write fails when the guest's interface is down. That is loss, as on a wire.
fn note_loss(result: io::Result<usize>) {
    if let Err(error) = result {
        tracing::trace!("the tap refused a frame: {error}");
    }
}

impl Link for TapLink {
    fn attach(&mut self, watcher: Watcher) -> io::Result<()> {
        watcher.add(&self.tap, 0, Interest::READ | Interest::EDGE)
    }

    fn receive(&mut self, deliver: &mut dyn FnMut(&Batch<'_>)) -> bool {
        let was_drained = std::mem::take(&mut self.drained);
        let (mut batch, mut free) = (Batch::new(), &mut self.buffer[..]);
        for _ in 0..MAX_READS {
            let Ok(len) = self.tap.read(free) else {
                self.drained = true;
                break;
            };
            let (read, rest) = free.split_at_mut(len.min(free.len()));
            if let Ok((header, frame)) = VirtioNetHeader::read_from_prefix(read) {
                // A batch holds more than `MAX_READS` frames.
                let _ = batch.push(header.offload(), [frame.into()]);
            }
            // The read that finds nothing can wait until a lone request is on its way.
            if rest.len() < MAX_READ || (was_drained && batch.len() == 1 && len <= INTERACTIVE) {
                break;
            }
            free = rest;
        }
        if !batch.is_empty() {
            deliver(&batch);
        }
        !self.drained
    }

    fn offloads(&self) -> Offloads {
        self.offloads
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
        fill_frames(
            &mut self.buffer,
            VirtioNetHeader::LEN,
            shape,
            burst,
            |frame, offload| {
                let header = VirtioNetHeader::new(offload, 1);
                frame[..VirtioNetHeader::LEN].copy_from_slice(header.as_bytes());
                note_loss(self.tap.write(frame));
            },
        )
    }

    fn shrink_to_fit(&mut self) {
        release_pages(&mut self.buffer);
    }

    fn next_event(&mut self) -> Option<LinkEvent> {
        (!std::mem::replace(&mut self.announced, true)).then_some(LinkEvent::Up)
    }
}
