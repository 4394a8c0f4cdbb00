//! One direction of a spliced connection.

use std::io;
use std::os::fd::AsFd;

use nix::errno::Errno;
use nix::fcntl::{SpliceFFlags, splice};
use passt_linux::Interest;

use super::pipes::{CAPACITY, Pipe, Pipes};
use crate::io::{Side, Socket, zero_if_would_block};

/// Which of a stream's sockets has failed.
#[derive(Clone, Copy, Debug)]
pub(super) enum Failure {
    Source,
    Destination,
}

#[derive(Debug, Default)]
pub(super) struct Half {
    /// Holds what the destination has not taken yet.
    pipe: Option<Pipe>,
    /// The source may have data, or its end.
    readable: bool,
    /// The destination has refused data, and not yet reported room.
    congested: bool,
    /// The source has sent urgent data, which `splice` never gets past.
    must_copy: bool,
    /// The source's stream has ended.
    pub(super) ended: bool,
    /// It was cut short, so the destination must not see a clean end.
    is_cut: bool,
    /// The destination has been told of the end.
    pub(super) shut_down: bool,
    /// The bytes that the destination has taken, and where that stops if the stream is cut.
    pub(super) total: u64,
    limit: Option<u64>,
}

impl Half {
    pub(super) fn on_source_ready(&mut self, ready: Interest) {
        self.readable |=
            ready.intersects(Interest::READ | Interest::READ_CLOSED | Interest::URGENT);
        self.must_copy |= ready.contains(Interest::URGENT);
    }

    pub(super) fn on_destination_ready(&mut self, ready: Interest) {
        self.congested &= !ready.contains(Interest::WRITE);
    }

    pub(super) fn has_work(&self) -> bool {
        !self.congested && (self.pipe.is_some() || (self.readable && !self.ended))
    }

    pub(super) fn has_pipe(&self) -> bool {
        self.pipe.is_some()
    }

    /// Whether the source had closed its stream, and all of that is with the destination.
    pub(super) fn is_delivered(&self) -> bool {
        self.ended && !self.is_cut && self.pipe.is_none()
    }

    pub(super) fn is_cut(&self) -> bool {
        self.is_cut
    }

    fn piped(&self) -> usize {
        self.pipe.as_ref().map_or(0, |pipe| pipe.len)
    }

    /// The bytes that the source's kernel has acknowledged, and the destination has yet to take.
    pub(super) fn waiting(&self, source: &dyn Socket) -> usize {
        match self.limit {
            Some(limit) => (limit - self.total) as usize,
            None => self.piped() + source.unread().unwrap_or(0),
        }
    }

    /// The source's peer is gone. The stream ends with what has come from it by now.
    pub(super) fn end_at_received(&mut self, source: &dyn Socket) {
        self.readable = true;
        if !source.has_received_fin() {
            self.is_cut = true;
            self.limit = Some(self.total + self.waiting(source) as u64);
        }
    }

    /// How much of `wanted` may be read. The pipe must be empty.
    fn allowance(&self, wanted: usize) -> usize {
        self.limit
            .map_or(wanted, |limit| wanted.min((limit - self.total) as usize))
    }

    /// The rate limit holds the stream from `from` back. The next tick reports the host's socket as ready.
    pub(super) fn hold(&mut self, from: Side) {
        match from {
            Side::Guest => self.congested = true,
            Side::Host => self.readable = false,
        }
    }

    /// Moves up to one pipe's worth, and no more than `most` bytes.
    pub(super) fn pump(
        &mut self,
        from: &dyn Socket,
        to: &dyn Socket,
        pipes: &mut Pipes,
        scratch: &mut [u8],
        most: usize,
    ) -> Result<(), Failure> {
        if !self.has_work() {
            return Ok(());
        }
        if self.limit == Some(self.total) {
            self.ended = true;
            return Ok(());
        }
        // What is limited is copied, since a pipe would take bytes that may not go on yet.
        if most != usize::MAX && self.pipe.is_none() {
            return self.copy(from, to, scratch, most);
        }
        let (Some(source), Some(destination)) = (from.kernel(), to.kernel()) else {
            return self.copy(from, to, scratch, most);
        };
        let Some(mut pipe) = self
            .pipe
            .take()
            .or_else(|| (!self.must_copy).then(|| pipes.lend())?)
        else {
            return self.copy(from, to, scratch, most);
        };
        let moved = self.move_through(&mut pipe, source, destination);
        if pipe.len == 0 {
            pipes.take_back(pipe);
        } else {
            self.pipe = Some(pipe);
        }
        moved
    }

    fn move_through(
        &mut self,
        pipe: &mut Pipe,
        from: impl AsFd,
        to: impl AsFd,
    ) -> Result<(), Failure> {
        if pipe.len == 0 {
            match transfer(from, &pipe.entry, self.allowance(CAPACITY)) {
                // At urgent data, `splice` may also report an end that is none.
                Ok(0) => self.must_copy = true,
                Ok(len) => pipe.len = len,
                Err(Errno::EAGAIN) => self.readable = false,
                Err(_) => return Err(self.on_read_error()),
            }
        }
        if pipe.len > 0 {
            match transfer(&pipe.exit, to, pipe.len) {
                Ok(len) => {
                    pipe.len -= len;
                    self.total += len as u64;
                }
                Err(Errno::EAGAIN) => self.congested = true,
                Err(_) => return Err(Failure::Destination),
            }
        }
        Ok(())
    }

    /// Without a pipe: what the destination does not take stays in the source.
    fn copy(
        &mut self,
        from: &dyn Socket,
        to: &dyn Socket,
        scratch: &mut [u8],
        most: usize,
    ) -> Result<(), Failure> {
        // Only a read shows whether the stream has ended.
        let room = self.allowance(scratch.len().min(most.max(1)));
        match from.peek(&[(&mut scratch[..room]).into()]) {
            Ok(0) => self.ended = true,
            Ok(_) if most == 0 => {}
            Ok(len) => {
                let sent = zero_if_would_block(to.send(&[scratch[..len].into()]))
                    .map_err(|_| Failure::Destination)?;
                self.congested = sent < len;
                self.total += sent as u64;
                from.discard(sent).map_err(|_| self.on_read_error())?;
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => self.readable = false,
            Err(_) => return Err(self.on_read_error()),
        }
        Ok(())
    }

    /// A socket reports its error only where its data ends.
    fn on_read_error(&mut self) -> Failure {
        self.ended = true;
        self.is_cut = true;
        Failure::Source
    }

    /// Gives up on the rest of the stream.
    pub(super) fn abandon(&mut self, pipes: &mut Pipes) {
        self.is_cut |= !self.is_delivered();
        self.ended = true;
        if let Some(pipe) = self.pipe.take() {
            pipes.take_back(pipe);
        }
    }
}

fn transfer(from: impl AsFd, to: impl AsFd, len: usize) -> nix::Result<usize> {
    splice(
        from,
        None,
        to,
        None,
        len,
        SpliceFFlags::SPLICE_F_NONBLOCK | SpliceFFlags::SPLICE_F_MOVE,
    )
}
