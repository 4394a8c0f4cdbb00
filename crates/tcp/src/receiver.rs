//! The stream from the guest to the socket.

use std::io;

use arrayvec::ArrayVec;
use passt_wire::{Batch, Bytes, Span};

use crate::backlog::Backlog;
use crate::pool::Share;
use crate::ranges::{Range, Ranges};
use crate::segment::Flags;
use crate::window::Window;
use crate::{HostSide, HostSocket, Pool, Segment, Seq};

/// More unacknowledged bytes than this are bulk, not a request that awaits its answer.
const ACK_AT_ONCE: usize = 2048;
/// The duplicates that make a guest without SACK resend, after the first acknowledgement.
const MAX_ACKS: u8 = 4;

/// In-order payload that is still in the link's memory, for one write.
pub(crate) type Run<'a> = ArrayVec<Span<'a>, { Batch::MAX_SPANS }>;

/// How far the end of the guest's stream has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fin {
    Unseen,
    /// It was seen, but bytes before it are missing.
    At(Seq),
    /// All is here, but not yet in the socket.
    Received,
    /// The socket has been shut down, or is about to be closed.
    Passed,
}

#[derive(Debug)]
pub(crate) struct Receiver {
    /// The first byte that the socket has not taken.
    written: Seq,
    /// The first byte that we have not got. The FIN does not count.
    pub(crate) next: Seq,
    /// What the guest was last told of `next`.
    acked: Seq,
    pub(crate) fin: Fin,
    pub(crate) window: Window,
    /// Present while the socket refuses data, or some has come out of order.
    backlog: Option<Box<Backlog>>,
    /// What is in the backlog beyond `next`, and the start of its latest addition.
    ahead: Ranges,
    latest: Seq,
    /// Acknowledgements that must go out now.
    pub(crate) acks_due: u8,
    pub(crate) total: u64,
}

impl Receiver {
    pub(crate) fn new(next: Seq, scale: u8) -> Self {
        Self {
            written: next,
            next,
            acked: next,
            fin: Fin::Unseen,
            window: Window::new(next, scale),
            backlog: None,
            ahead: Ranges::default(),
            latest: next,
            acks_due: 0,
            total: 0,
        }
    }

    pub(crate) fn is_complete(&self) -> bool {
        matches!(self.fin, Fin::Received | Fin::Passed)
    }

    /// The acknowledgement number.
    pub(crate) fn ack(&self) -> Seq {
        self.next + usize::from(self.is_complete())
    }

    pub(crate) fn ack_now(&mut self) {
        self.acks_due = self.acks_due.max(1);
    }

    /// Whether data is unacknowledged.
    pub(crate) fn owes_ack(&self) -> bool {
        self.acked != self.next
    }

    pub(crate) fn last_ack_sent(&self) -> Seq {
        self.acked + usize::from(self.is_complete())
    }

    /// Data or a FIN has carried the acknowledgement, but no SACK blocks.
    pub(crate) fn on_ack_carried(&mut self) {
        self.acked = self.next;
        if self.ahead.is_empty() {
            self.acks_due = 0;
        }
    }

    pub(crate) fn on_pure_ack_sent(&mut self) {
        self.on_ack_carried();
        self.acks_due = self.acks_due.saturating_sub(1);
    }

    /// The latest block first (RFC 2018), then the highest.
    pub(crate) fn sack_blocks(&self) -> [Option<Range>; 4] {
        let is_latest = |range: &&Range| range.start <= self.latest && self.latest < range.end;
        let ranges = self.ahead.as_slice().iter();
        let others = ranges.clone().rev().filter(|range| !is_latest(range));
        let mut blocks = ranges.filter(is_latest).chain(others).copied();
        std::array::from_fn(|_| blocks.next())
    }

    /// The acknowledged bytes that the socket has yet to take.
    pub(crate) fn held(&self) -> impl Iterator<Item = &[u8]> {
        (self.backlog.iter()).flat_map(|backlog| backlog.front(self.held_len()))
    }

    pub(crate) fn held_len(&self) -> usize {
        self.next.since(self.written)
    }

    /// Takes a segment's payload and FIN. In-order payload is added to `run`, which
    /// must go to [`Receiver::commit`] before anything else is done.
    #[inline]
    pub(crate) fn accept<'a>(
        &mut self,
        segment: &Segment<'a>,
        run: &mut Run<'a>,
        host: &mut HostSide<'_, impl HostSocket>,
    ) -> io::Result<()> {
        let pieces = segment.payload.spans().count();
        if segment.seq != self.next || pieces > run.remaining_capacity() {
            self.commit(run, host)?;
        }
        let end = segment.seq + segment.payload.len();
        // Written so that a number exactly opposite ours counts as outside.
        let is_inside = end >= self.next && segment.seq <= self.window.edge;
        if self.is_complete() || !is_inside {
            if segment.end() != segment.seq || segment.seq < self.next {
                self.ack_now();
            }
            return Ok(());
        }
        let limit = if let Fin::At(fin) = self.fin {
            fin
        } else {
            self.window.edge
        };
        let start = segment.seq.max(self.next);
        let payload = segment
            .payload
            .skip(start.since(segment.seq))
            .take(limit.since(start));
        if payload.len() < segment.payload.len() {
            self.ack_now();
        }
        if segment.flags.contains(Flags::FIN) && end <= limit && self.fin == Fin::Unseen {
            self.fin = Fin::At(end);
            self.ack_now();
        }
        if start == self.next {
            for span in payload.spans().take(run.remaining_capacity()) {
                run.push(span);
                self.next += span.len();
            }
        } else if !payload.is_empty() {
            self.keep_ahead(start, payload, host.pool);
        }
        Ok(())
    }

    /// Returns how many bytes the pool had room for.
    fn store(&mut self, start: Seq, bytes: Bytes<'_>, pool: &mut Pool) -> usize {
        let backlog = self.backlog.get_or_insert_default();
        backlog.store(start.since(self.written), bytes, pool)
    }

    fn clear_backlog(&mut self, pool: &mut Pool) {
        if let Some(mut backlog) = self.backlog.take() {
            backlog.clear(pool);
        }
    }

    fn keep_ahead(&mut self, start: Seq, payload: Bytes<'_>, pool: &mut Pool) {
        self.acks_due = (self.acks_due + 1).min(MAX_ACKS);
        let payload = payload.take(pool.available());
        let stored = self.store(start, payload, pool);
        if stored > 0 {
            self.ahead.insert(Range {
                start,
                end: start + stored,
            });
            self.latest = start;
        }
    }

    /// Writes `run` to the socket, and keeps what that does not take.
    pub(crate) fn commit(
        &mut self,
        run: &mut Run<'_>,
        host: &mut HostSide<'_, impl HostSocket>,
    ) -> io::Result<()> {
        let bytes = Bytes::new(run);
        if !bytes.is_empty() {
            let start = self.next - bytes.len();
            let mut sent = 0;
            if start == self.written && !self.window.is_stalled() {
                // Bytes that a failed socket refuses must not be acknowledged.
                sent = host.socket.send(run).inspect_err(|_| self.next = start)?;
                self.on_written(sent, host.pool);
            }
            if sent < bytes.len() {
                self.next = start + sent + self.store(start + sent, bytes.skip(sent), host.pool);
                self.window.stall(self.next);
                self.ack_now();
            }
            if !self.ahead.is_empty() || self.next.since(self.acked) > ACK_AT_ONCE {
                self.ack_now();
            }
            self.next = self.ahead.absorb(self.next);
        }
        run.clear();
        if let Fin::At(fin) = self.fin
            && fin <= self.next
        {
            self.fin = Fin::Received;
            self.ahead.clear();
            self.ack_now();
        }
        self.drain(host)
    }

    /// The socket has room again.
    pub(crate) fn on_writable(
        &mut self,
        host: &mut HostSide<'_, impl HostSocket>,
    ) -> io::Result<()> {
        if self.window.is_stalled() {
            self.write_held(host)?;
            if self.written == self.next {
                self.window.resume();
                if !self.is_complete() {
                    self.ack_now();
                }
            }
        }
        self.drain(host)
    }

    fn drain(&mut self, host: &mut HostSide<'_, impl HostSocket>) -> io::Result<()> {
        if !self.window.is_stalled() {
            self.write_held(host)?;
        }
        if self.written == self.next && self.ahead.is_empty() {
            self.clear_backlog(host.pool);
        }
        Ok(())
    }

    fn write_held(&mut self, host: &mut HostSide<'_, impl HostSocket>) -> io::Result<()> {
        while self.written != self.next {
            let mut spans = Run::new();
            spans.extend(self.held().map(Span::from).take(Batch::MAX_SPANS));
            let offered = Bytes::new(&spans).len();
            let sent = host.socket.send(&spans)?;
            drop(spans);
            self.on_written(sent, host.pool);
            if sent < offered || sent == 0 {
                self.window.stall(self.next);
                break;
            }
        }
        Ok(())
    }

    fn on_written(&mut self, count: usize, pool: &mut Pool) {
        self.written += count;
        self.total += count as u64;
        if let Some(backlog) = &mut self.backlog {
            backlog.advance(count, pool);
        }
    }

    /// Whether the stream has just ended, with its last byte in the socket.
    pub(crate) fn pass_fin(&mut self) -> bool {
        let is_due = self.fin == Fin::Received && self.written == self.next;
        if is_due {
            self.fin = Fin::Passed;
        }
        is_due
    }

    /// Takes over acknowledged bytes from a saved connection. Returns whether all fit.
    pub(crate) fn restore(&mut self, held: &[u8], pool: &mut Pool) -> bool {
        self.written = self.next - held.len();
        self.window.stall(self.next);
        self.store(self.written, Bytes::new(&[held.into()]), pool) == held.len()
    }

    /// The socket has failed, so what is held for it can go nowhere. A closed window is
    /// opened, so that a guest which is blocked in writing shows that by sending.
    pub(crate) fn abandon(&mut self, pool: &mut Pool) {
        self.release(pool);
        self.written = self.next;
        self.ahead.clear();
        if !self.is_complete() && self.window.force_open(self.next) {
            self.ack_now();
        }
    }

    pub(crate) fn change_pool(&mut self, from: &mut Pool, to: &mut Pool) {
        let mut none = Share::default();
        let held = (self.backlog.as_mut()).map_or(&mut none, |backlog| &mut backlog.share);
        from.transfer(held, &mut self.window.promise, to);
    }

    pub(crate) fn release(&mut self, pool: &mut Pool) {
        self.clear_backlog(pool);
        self.window.end_promise(pool);
    }
}
