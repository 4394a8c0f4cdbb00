//! Frames that wait for the link: replies made while it was being read, and what it had no room for.

use std::collections::VecDeque;

use passt_wire::{Burst, Bytes, Full, Offload, Offloads, Shape, Sink};

/// The most bytes that wait. More frames are dropped.
const LIMIT: usize = 1 << 20;

/// A queue of frames. It is a [`Sink`], so that the same code fills it and the link.
#[derive(Debug, Default)]
pub(crate) struct Outbox {
    bytes: Vec<u8>,
    /// Where the first frame starts.
    head: usize,
    frames: VecDeque<(usize, Offload)>,
    dropped: u64,
}

impl Outbox {
    pub(crate) fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    pub(super) fn dropped(&self) -> u64 {
        self.dropped
    }

    pub(crate) fn clear(&mut self) {
        self.bytes.clear();
        self.frames.clear();
        self.head = 0;
    }

    pub(crate) fn shrink_to_fit(&mut self) {
        self.bytes.shrink_to_fit();
        self.frames.shrink_to_fit();
    }

    /// Adds a finished frame, or counts it as dropped.
    pub(crate) fn push(&mut self, frame: &[u8]) {
        let _ = self.send(Bytes::new(&[frame.into()]), Offload::default());
    }

    /// Moves frames to `link` while it has room.
    pub(crate) fn drain_into(&mut self, link: &mut dyn Sink) -> Result<(), Full> {
        while let Some(&(len, offload)) = self.frames.front() {
            link.send(
                Bytes::new(&[self.bytes[self.head..][..len].into()]),
                offload,
            )?;
            self.frames.pop_front();
            self.head += len;
        }
        self.clear();
        Ok(())
    }
}

impl Sink for Outbox {
    fn send(&mut self, frame: Bytes<'_>, offload: Offload) -> Result<(), Full> {
        let start = self.bytes.len();
        if start + frame.len() > LIMIT {
            self.dropped += 1;
            return Err(Full);
        }
        self.bytes.resize(start + frame.len(), 0);
        frame.copy_to(&mut self.bytes[start..]);
        self.frames.push_back((frame.len(), offload));
        Ok(())
    }
}

/// A link whose overflow goes to an outbox, in order.
pub(crate) struct Spill<'a> {
    /// `None` while the link is being read.
    pub(crate) link: Option<&'a mut dyn Sink>,
    pub(crate) outbox: &'a mut Outbox,
}

impl Sink for Spill<'_> {
    fn offloads(&self) -> Offloads {
        self.link
            .as_ref()
            .map_or(Offloads::empty(), |link| link.offloads())
    }

    fn send(&mut self, frame: Bytes<'_>, offload: Offload) -> Result<(), Full> {
        let direct = self
            .link
            .as_mut()
            .filter(|_| self.outbox.is_empty())
            .ok_or(Full);
        direct
            .and_then(|link| link.send(frame, offload))
            .or_else(|Full| self.outbox.send(frame, offload))
    }
}

/// Takes frames that no guest is there for.
pub(crate) struct NoLink;

impl Sink for NoLink {
    fn send(&mut self, _: Bytes<'_>, _: Offload) -> Result<(), Full> {
        Ok(())
    }
}

/// Lets a connection do all but send, outside of its turn.
pub(crate) struct FullLink;

impl Sink for FullLink {
    fn send(&mut self, _: Bytes<'_>, _: Offload) -> Result<(), Full> {
        Err(Full)
    }

    fn send_burst(&mut self, _: Shape, _: &mut dyn Burst) -> Result<(), Full> {
        Err(Full)
    }
}
