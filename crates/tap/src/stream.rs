//! The link to a VMM over a stream socket: each frame follows its length.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::ops::RangeInclusive;
use std::time::Instant;

use nix::sys::socket::{setsockopt, sockopt::SndBuf};
use passt_linux::{Interest, Watcher, release_pages};
use passt_wire::{ETHERNET_HEADER, MAX_FRAME, MIN_FRAME};

use crate::layout::fill_frames;
use crate::{Batch, Burst, Bytes, Full, Link, LinkEvent};
use crate::{Offload, Shape, Sink, Vmm};

/// The big-endian length before each frame.
const PREFIX: usize = size_of::<u32>();
/// What a guest sends at the largest MTU.
const LONGEST_INPUT: usize = ETHERNET_HEADER + u16::MAX as usize;
const FRAME_LENGTHS: RangeInclusive<usize> = ETHERNET_HEADER..=LONGEST_INPUT;
const INPUT: usize = 5 * (PREFIX + LONGEST_INPUT);
const OUTPUT: usize = 16 * (PREFIX + MAX_FRAME);

/// The default holds three large frames, so that we and the VMM would take turns.
const SEND_BUFFER: usize = 2 << 20;

/// Bytes between the socket and their frames.
#[derive(Debug)]
struct Buffer {
    bytes: Box<[u8]>,
    start: usize,
    end: usize,
}

impl Buffer {
    fn new(capacity: usize) -> Self {
        Self {
            bytes: vec![0; capacity].into(),
            start: 0,
            end: 0,
        }
    }

    fn held(&self) -> &[u8] {
        &self.bytes[self.start..self.end]
    }

    fn free(&mut self) -> &mut [u8] {
        &mut self.bytes[self.end..]
    }

    fn consume(&mut self, count: usize) {
        self.start += count;
        if self.start == self.end {
            self.start = 0;
            self.end = 0;
        }
    }

    fn compact(&mut self) {
        self.bytes.copy_within(self.start..self.end, 0);
        self.end -= self.start;
        self.start = 0;
    }
}

/// QEMU's `-netdev stream` protocol. It has no offloads.
///
/// A length outside 14 to 65,549 ends the connection, since the framing is lost.
#[derive(Debug)]
pub struct StreamLink {
    vmm: Vmm,
    input: Buffer,
    output: Buffer,
    /// The socket may hold more than was read.
    readable: bool,
    /// The VMM has closed its side, so a short read does not mean that all was seen.
    closing: bool,
    /// The socket has refused bytes, and not yet reported room.
    congested: bool,
    events: VecDeque<LinkEvent>,
}

impl StreamLink {
    /// A link to whichever VMM is at the other end of `vmm`.
    pub fn new(vmm: Vmm) -> Self {
        Self {
            vmm,
            input: Buffer::new(INPUT),
            output: Buffer::new(OUTPUT),
            readable: false,
            closing: false,
            congested: false,
            events: VecDeque::new(),
        }
    }

    fn accept(&mut self) {
        if self.vmm.accept() {
            self.on_connected();
        }
    }

    fn on_connected(&mut self) {
        if let Some(socket) = self.vmm.connection() {
            // The system may cap it, which only costs speed.
            let _ = setsockopt(socket, SndBuf, &SEND_BUFFER);
            self.events.push_back(LinkEvent::Up);
        }
    }

    fn disconnect(&mut self) {
        self.vmm.disconnect();
        self.input.consume(self.input.held().len());
        self.output.consume(self.output.held().len());
        self.readable = false;
        self.closing = false;
        self.congested = false;
        self.events.push_back(LinkEvent::Disconnected);
        self.accept();
    }

    /// Reads once, unless whole frames are still waiting.
    fn read(&mut self) -> io::Result<()> {
        let Some(mut socket) = self.vmm.connection() else {
            self.readable = false;
            return Ok(());
        };
        if !self.readable || split_frame(self.input.held())?.is_some() {
            return Ok(());
        }
        if self.input.start > PREFIX + LONGEST_INPUT {
            self.input.compact();
        }
        match socket.read(self.input.free()) {
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Ok(len) => {
                self.input.end += len;
                self.readable = self.closing || self.input.free().is_empty();
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => self.readable = false,
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Returns whether there is more to do.
    fn try_receive(&mut self, deliver: &mut dyn FnMut(&Batch<'_>)) -> io::Result<bool> {
        self.read()?;
        let (mut batch, mut rest) = (Batch::new(), self.input.held());
        while let Ok(Some((frame, after))) = split_frame(rest)
            && batch.push(Offload::default(), [frame.into()]).is_ok()
        {
            rest = after;
        }
        if !batch.is_empty() {
            deliver(&batch);
        }
        drop(batch);
        self.input.consume(self.input.held().len() - rest.len());
        Ok(split_frame(self.input.held())?.is_some() || self.readable)
    }

    /// The free part of the output buffer, if it has `len` bytes.
    fn room(&mut self, len: usize) -> Result<&mut [u8], Full> {
        self.vmm.connection().ok_or(Full)?;
        if self.output.free().len() < len {
            self.flush();
        }
        Some(self.output.free())
            .filter(|free| free.len() >= len)
            .ok_or(Full)
    }
}

/// The first frame and what follows it, if all of it is there.
fn split_frame(bytes: &[u8]) -> io::Result<Option<(&[u8], &[u8])>> {
    let Some((prefix, rest)) = bytes.split_first_chunk() else {
        return Ok(None);
    };
    let len = u32::from_be_bytes(*prefix) as usize;
    if !FRAME_LENGTHS.contains(&len) {
        let message = format!("it announced a frame of {len} bytes; is it using vhost-user?");
        return Err(io::Error::new(ErrorKind::InvalidData, message));
    }
    Ok(rest.split_at_checked(len))
}

fn write_prefix(slot: &mut [u8]) {
    let len = (slot.len() - PREFIX) as u32;
    slot[..PREFIX].copy_from_slice(&len.to_be_bytes());
}

impl Link for StreamLink {
    fn attach(&mut self, watcher: Watcher) -> io::Result<()> {
        self.vmm.attach(watcher)?;
        self.on_connected();
        Ok(())
    }

    fn on_ready(&mut self, token: u64, ready: Interest) {
        if token == Vmm::LISTENER {
            return self.accept();
        }
        self.closing |=
            ready.intersects(Interest::READ_CLOSED | Interest::HANG_UP | Interest::ERROR);
        self.readable |= self.closing || ready.contains(Interest::READ);
        self.congested &= !ready.contains(Interest::WRITE);
    }

    fn deadline(&self) -> Option<Instant> {
        self.vmm.deadline()
    }

    fn on_timer(&mut self) {
        self.accept();
    }

    fn receive(&mut self, deliver: &mut dyn FnMut(&Batch<'_>)) -> bool {
        self.try_receive(deliver).unwrap_or_else(|error| {
            if error.kind() == ErrorKind::InvalidData {
                tracing::warn!("dropped the VMM: {error}");
            }
            self.disconnect();
            false
        })
    }

    fn flush(&mut self) {
        let Some(mut socket) = self.vmm.connection() else {
            return;
        };
        if self.congested || self.output.held().is_empty() {
            return;
        }
        // A broken connection is also reported as a hang-up, and ends there.
        self.output
            .consume(socket.write(self.output.held()).unwrap_or(0));
        self.congested = !self.output.held().is_empty();
        self.vmm.await_room(self.congested);
    }

    fn shrink_to_fit(&mut self) {
        release_pages(self.input.free());
        release_pages(self.output.free());
    }

    fn next_event(&mut self) -> Option<LinkEvent> {
        self.events.pop_front()
    }
}

impl Sink for StreamLink {
    fn send(&mut self, frame: Bytes<'_>, _: Offload) -> Result<(), Full> {
        let len = PREFIX + frame.len().clamp(MIN_FRAME, MAX_FRAME);
        let slot = &mut self.room(len)?[..len];
        write_prefix(slot);
        let copied = frame.copy_to(&mut slot[PREFIX..]);
        slot[PREFIX + copied..].fill(0);
        self.output.end += len;
        Ok(())
    }

    fn send_burst(&mut self, shape: Shape, burst: &mut dyn Burst) -> Result<(), Full> {
        let first = shape.header_len + shape.frame_payload.min(shape.total_payload);
        let room = self.room(PREFIX + first.max(MIN_FRAME))?;
        let mut filled = 0;
        fill_frames(room, PREFIX, shape, burst, |slot, _| {
            write_prefix(slot);
            filled += slot.len();
        })?;
        self.output.end += filled;
        Ok(())
    }
}
