//! DNS over TCP, a message at a time (RFC 1035, section 4.2.2).

use std::io;
use std::time::Instant;

use passt_fence::QueryAction;
use passt_fence::dns::{DnsServer, PendingQueries, is_query_stream};
use passt_tcp::{HostSocket, Peeked, Rest};
use passt_wire::{Bytes, SpanMut};

use super::{Outcome, READ_SIZE, Stop, StreamEnd};
use crate::io::Env;
use crate::policy::{Gatekeeper, Grant};
use crate::tcp::socket::Peer;

const LENGTH_SIZE: usize = 2;
/// Past this much that one side has not taken, nothing more is read for it.
const MAX_WAITING: usize = 16 << 10;

/// Both directions of the stream. The guest gets the server's answers, with our own between them.
#[derive(Debug)]
pub(super) struct LookupFilter {
    pending: PendingQueries,
    content: Content,
    server: Server,
    /// What the guest has sent, and is not judged yet, or not enough to judge.
    from_guest: Vec<u8>,
    /// How much at the end of that has not been looked at.
    unseen: usize,
    to_server: Vec<u8>,
    /// What the server has sent, short of a whole message.
    from_server: Vec<u8>,
    to_guest: Vec<u8>,
    /// Nothing more will be added to `to_guest`.
    has_ended: bool,
}

/// What the stream holds. A server that the rules allow by itself may be sent anything.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Content {
    Unknown,
    Dns,
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Server {
    Absent,
    Open,
    Closed,
}

/// The whole message at the start of `stream`, with its length.
fn first_frame(stream: &[u8]) -> Option<&[u8]> {
    let len = u16::from_be_bytes(*stream.first_chunk()?);
    stream.get(..LENGTH_SIZE + usize::from(len))
}

/// An idle connection keeps no memory.
fn drop_front(bytes: &mut Vec<u8>, count: usize) {
    bytes.drain(..count);
    if bytes.is_empty() {
        *bytes = Vec::new();
    }
}

fn push_frame(stream: &mut Vec<u8>, message: &[u8]) {
    stream.extend((message.len() as u16).to_be_bytes());
    stream.extend(message);
}

impl LookupFilter {
    pub(super) fn new(pending: PendingQueries, has_server: bool) -> Self {
        Self {
            content: if pending.server() == DnsServer::Resolver {
                Content::Dns
            } else {
                Content::Unknown
            },
            pending,
            server: if has_server {
                Server::Open
            } else {
                Server::Absent
            },
            from_guest: Vec::new(),
            unseen: 0,
            to_server: Vec::new(),
            from_server: Vec::new(),
            to_guest: Vec::new(),
            has_ended: false,
        }
    }

    /// How much it takes before it next runs. The rest waits in the connection's pool.
    pub(super) fn room(&self) -> usize {
        match self.to_server.len() < MAX_WAITING && self.content != Content::Other {
            true => READ_SIZE.saturating_sub(self.unseen),
            false => 0,
        }
    }

    pub(super) fn take(&mut self, data: Bytes<'_>) -> usize {
        let (len, start) = (data.len().min(self.room()), self.from_guest.len());
        self.from_guest.resize(start + len, 0);
        data.copy_to(&mut self.from_guest[start..]);
        self.unseen += len;
        len
    }

    pub(super) fn run(
        &mut self,
        peer: &mut Peer<'_>,
        guest_end: &mut StreamEnd,
        grant: &Grant,
        gate: &mut Gatekeeper,
        outcome: &mut Outcome,
    ) -> Result<(), Stop> {
        if self.content == Content::Unknown {
            self.content = self.classify(peer, *guest_end);
        }
        let before = (self.to_guest.len(), self.has_ended);
        match self.content {
            Content::Unknown => return Ok(()),
            Content::Dns => self.judge_queries(*guest_end, grant, gate, peer.env()),
            Content::Other => self.to_server.append(&mut self.from_guest),
        }
        let flushed = self
            .flush(peer, guest_end)
            .inspect_err(|_| self.to_server.clear());
        if self.content == Content::Other {
            outcome.is_done = self.to_server.is_empty();
            outcome.has_data_for_guest = outcome.is_done;
            return Ok(flushed?);
        }
        let read = self.read_answers(peer, gate);
        self.has_ended = match self.server {
            Server::Open => false,
            Server::Closed => true,
            Server::Absent => *guest_end != StreamEnd::Unseen && self.from_guest.is_empty(),
        };
        outcome.has_data_for_guest = before != (self.to_guest.len(), self.has_ended);
        Ok(flushed.and(read)?)
    }

    fn classify(&self, peer: &mut Peer<'_>, guest_end: StreamEnd) -> Content {
        // No DNS server speaks first.
        let mut has_spoken = || {
            peer.peek(0, &[[0].as_mut_slice().into()])
                .map_or(true, |peeked| peeked.len > 0 || peeked.rest == Rest::End)
        };
        match is_query_stream(&self.from_guest) {
            Some(true) => Content::Dns,
            None if guest_end == StreamEnd::Unseen && !has_spoken() => Content::Unknown,
            _ => Content::Other,
        }
    }

    /// Passes on or answers each whole query, unless the guest is not taking our replies.
    fn judge_queries(
        &mut self,
        guest_end: StreamEnd,
        grant: &Grant,
        gate: &mut Gatekeeper,
        env: &mut Env,
    ) {
        while let Some(answer) = gate.answer_overdue(&mut self.pending, env) {
            self.reply(&answer);
        }
        if self.to_guest.len() >= MAX_WAITING && self.unseen > 0 {
            return;
        }
        let mut done = 0;
        while let Some(frame) = first_frame(&self.from_guest[done..]) {
            done += frame.len();
            match gate.lookup(grant, &mut self.pending, frame[LENGTH_SIZE..].to_vec(), env) {
                QueryAction::Forward(query) if self.server != Server::Absent => {
                    push_frame(&mut self.to_server, &query)
                }
                QueryAction::Reply(reply) => self.reply(&reply),
                _ => {}
            }
        }
        // Half a query is never passed on.
        if guest_end != StreamEnd::Unseen {
            done = self.from_guest.len();
        }
        drop_front(&mut self.from_guest, done);
        self.unseen = 0;
    }

    fn reply(&mut self, message: &[u8]) {
        if !self.has_ended {
            push_frame(&mut self.to_guest, message);
        }
    }

    /// Writes what has passed, and then the end of the stream.
    fn flush(&mut self, peer: &mut Peer<'_>, guest_end: &mut StreamEnd) -> io::Result<()> {
        if !self.to_server.is_empty() {
            let sent = peer.send(&[self.to_server[..].into()])?;
            drop_front(&mut self.to_server, sent);
        }
        if *guest_end == StreamEnd::Held && !self.holds_data() && self.server != Server::Absent {
            *guest_end = StreamEnd::Passed;
            peer.shutdown()?;
        }
        Ok(())
    }

    /// Reads until the socket is drained, or there is enough for the guest to take first.
    /// The guest gets each whole answer once the gatekeeper has learnt from it.
    fn read_answers(&mut self, peer: &mut Peer<'_>, gate: &mut Gatekeeper) -> io::Result<()> {
        let mut buffer = [0; READ_SIZE];
        while self.server == Server::Open && self.to_guest.len() < MAX_WAITING {
            let Peeked { len, rest } = peer.peek(0, &[buffer.as_mut_slice().into()])?;
            if len > 0 {
                peer.discard(len)?;
                self.from_server.extend(&buffer[..len]);
            }
            let mut done = 0;
            while let Some(frame) = first_frame(&self.from_server[done..]) {
                done += frame.len();
                if let Some(answer) =
                    gate.answer(&mut self.pending, frame[LENGTH_SIZE..].to_vec(), peer.env())
                {
                    push_frame(&mut self.to_guest, &answer);
                }
            }
            drop_front(&mut self.from_server, done);
            match rest {
                Rest::End => {
                    // The guest is to see that the last answer was cut short.
                    self.to_guest.append(&mut self.from_server);
                    self.server = Server::Closed;
                }
                Rest::More if len > 0 => {}
                Rest::More | Rest::Drained => break,
            }
        }
        Ok(())
    }

    pub(super) fn holds_data(&self) -> bool {
        !(self.from_guest.is_empty() && self.to_server.is_empty())
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.pending.deadline()
    }

    pub(super) fn memory(&self) -> usize {
        let buffers = [
            &self.from_guest,
            &self.to_server,
            &self.from_server,
            &self.to_guest,
        ];
        self.pending.memory() + buffers.map(Vec::capacity).iter().sum::<usize>()
    }

    pub(super) fn peek(&self, offset: usize, room: &[SpanMut<'_>]) -> Peeked {
        let waiting = self.to_guest.get(offset..).unwrap_or_default();
        let len = super::copy_into(room, waiting);
        let rest = match (len < waiting.len(), self.has_ended) {
            (true, _) => Rest::More,
            (false, true) => Rest::End,
            (false, false) => Rest::Drained,
        };
        Peeked { len, rest }
    }

    pub(super) fn discard(&mut self, count: usize) {
        let count = count.min(self.to_guest.len());
        drop_front(&mut self.to_guest, count);
    }
}
