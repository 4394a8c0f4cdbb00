//! The simplest way to take the guest's frames.

use passt_wire::{Bytes, Full, MIN_FRAME, Offload, Sink};

/// A [`Sink`] that shows each frame to a function: in one piece, padded, with its checksums done.
///
/// The function returns whether it had room. If not, it sees the data again later.
#[derive(Debug)]
pub struct Copied<F> {
    take: F,
    buffer: Vec<u8>,
}

impl<F: FnMut(&[u8]) -> bool> Copied<F> {
    /// Frames go to `take`.
    pub fn new(take: F) -> Self {
        let buffer = Vec::new();
        Self { take, buffer }
    }
}

impl<F: FnMut(&[u8]) -> bool> Sink for Copied<F> {
    fn send(&mut self, frame: Bytes<'_>, _: Offload) -> Result<(), Full> {
        self.buffer.clear();
        self.buffer.resize(frame.len().max(MIN_FRAME), 0);
        frame.copy_to(&mut self.buffer);
        (self.take)(&self.buffer).then_some(()).ok_or(Full)
    }
}
