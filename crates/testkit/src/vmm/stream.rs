//! Between a tap and the stream socket.

use std::fs::File;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::ops::Range;
use std::os::unix::net::UnixStream;

use passt_linux::{Interest, Watcher};

use super::{BACK_END, BATCH_BYTES, BATCH_FRAMES, HEADER, MAX_READ, Pump, Ready, TAP};

const PREFIX: usize = size_of::<u32>();

#[derive(Debug)]
pub(super) struct StreamPump {
    socket: UnixStream,
    tap: File,
    outward: Vec<u8>,
    /// The part of `outward` that the socket has yet to take.
    unsent: Range<usize>,
    inward: Vec<u8>,
    /// The length of the incomplete frame at the start of `inward`.
    partial: usize,
}

impl StreamPump {
    pub(super) fn new(socket: UnixStream, tap: File) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        passt_linux::set_tap_offloads(&tap, 0)?;
        Ok(Self {
            socket,
            tap,
            outward: vec![0; BATCH_BYTES + MAX_READ],
            unsent: 0..0,
            inward: vec![0; BATCH_BYTES + MAX_READ],
            partial: 0,
        })
    }

    fn read_tap(&mut self, readable: &mut bool) -> io::Result<()> {
        let mut end = 0;
        for _ in 0..BATCH_FRAMES {
            let (prefix, frame) = self.outward[end..].split_at_mut(PREFIX);
            let mut header = [0; HEADER];
            let mut parts = [IoSliceMut::new(&mut header), IoSliceMut::new(frame)];
            let Some(len) = unless_blocked(self.tap.read_vectored(&mut parts))? else {
                *readable = false;
                break;
            };
            prefix.copy_from_slice(&((len - HEADER) as u32).to_be_bytes());
            end += PREFIX + len - HEADER;
            if end >= BATCH_BYTES {
                break;
            }
        }
        self.unsent = 0..end;
        Ok(())
    }

    fn read_socket(&mut self, readable: &mut bool) -> io::Result<()> {
        let room = &mut self.inward[self.partial..];
        let len = match unless_blocked(self.socket.read(room))? {
            Some(0) => return Err(ErrorKind::UnexpectedEof.into()),
            len => len.unwrap_or(0),
        };
        *readable = len == room.len();
        let end = self.partial + len;
        let mut rest = &self.inward[..end];
        while let Some((prefix, after)) = rest.split_first_chunk()
            && let Some((frame, after)) = after.split_at_checked(u32::from_be_bytes(*prefix) as _)
        {
            // A frame is lost while the interface is down.
            let _ = self
                .tap
                .write_vectored(&[&[0; HEADER], frame].map(IoSlice::new));
            rest = after;
        }
        self.partial = rest.len();
        self.inward.copy_within(end - self.partial..end, 0);
        Ok(())
    }
}

impl Pump for StreamPump {
    fn attach(&self, watcher: &Watcher) -> io::Result<()> {
        let readable = Interest::READ | Interest::EDGE;
        watcher.add(&self.tap, TAP, readable)?;
        watcher.add(&self.socket, BACK_END, readable | Interest::WRITE)
    }

    fn turn(&mut self, ready: &mut Ready) -> io::Result<bool> {
        if ready.back_end {
            self.read_socket(&mut ready.back_end)?;
        }
        if ready.tap && self.unsent.is_empty() {
            self.read_tap(&mut ready.tap)?;
        }
        if !self.unsent.is_empty() {
            let sent = unless_blocked(self.socket.write(&self.outward[self.unsent.clone()]))?;
            self.unsent.start += sent.unwrap_or(0);
        }
        Ok(ready.back_end || (ready.tap && self.unsent.is_empty()))
    }
}

pub(super) fn unless_blocked(result: io::Result<usize>) -> io::Result<Option<usize>> {
    match result {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        other => other.map(Some),
    }
}
