//! Joining datagrams of one size, so that they cross the kernel as one.

use std::io;

use arrayvec::ArrayVec;
use passt_linux::{Envelope, MAX_SPANS};
use passt_wire::{Bytes, MAX_FRAME, Packet, Span};

use crate::io::Socket;

/// The most datagrams that every kernel cuts one send into.
const MAX_DATAGRAMS: usize = 64;
/// The most payload that fits one frame with any headers.
const MAX_LEN: usize = MAX_FRAME - 14 - 40 - 8;

/// Where tracepath and traceroute give up. Other programs start from 64 or more.
pub(crate) const MAX_TRACED_HOPS: u8 = 30;

/// What the IP header of a datagram carries to the other side.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Marks {
    /// The guest's TTL.
    pub(crate) hop_limit: Option<u8>,
    /// DSCP and ECN.
    pub(crate) traffic_class: u8,
    pub(crate) fragmentation: Fragmentation,
}

/// What is to become of a datagram that is too large for its path.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Fragmentation {
    /// Its sender's kernel would have fragmented it, had that known the path. So the host's does.
    #[default]
    AtSource,
    /// Routers may fragment it too.
    Anywhere,
    /// Its sender is looking for the path's MTU, and wants an error.
    Never,
}

impl Fragmentation {
    /// Linux sets DF on nearly everything, so that bit alone says little. But it numbers only the
    /// packets that it might fragment itself, and a path is traced with few hops.
    fn of(packet: &Packet<'_>) -> Self {
        let is_probe = packet.identification == Some(0)
            || (packet.hop_limit <= MAX_TRACED_HOPS && packet.to.is_unicast());
        match (packet.dont_fragment, is_probe) {
            (false, _) => Self::Anywhere,
            (true, false) => Self::AtSource,
            (true, true) => Self::Never,
        }
    }
}

impl Marks {
    /// For datagrams from a socket, whose hop limit is not passed on.
    pub(crate) fn with_class(traffic_class: u8) -> Self {
        Self {
            traffic_class,
            ..Self::default()
        }
    }

    pub(crate) fn of(packet: &Packet<'_>) -> Self {
        Self {
            hop_limit: Some(packet.hop_limit),
            traffic_class: packet.traffic_class,
            fragmentation: Fragmentation::of(packet),
        }
    }
}

/// One datagram or, if `payload` is longer than `segment`, several.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DatagramBatch<'a> {
    pub(crate) payload: Bytes<'a>,
    pub(crate) segment: usize,
    pub(crate) marks: Marks,
}

impl<'a> DatagramBatch<'a> {
    pub(crate) fn one(payload: Bytes<'a>) -> Self {
        Self {
            payload,
            segment: payload.len(),
            marks: Marks::default(),
        }
    }

    pub(crate) fn count(&self) -> usize {
        self.payload.len().div_ceil(self.segment.max(1)).max(1)
    }

    /// Each datagram's payload.
    pub(crate) fn split(&self) -> impl Iterator<Item = Bytes<'a>> + use<'a> {
        let (mut rest, segment) = (self.payload, self.segment);
        (0..self.count()).map(move |_| {
            let first = rest.take(segment);
            rest = rest.skip(segment);
            first
        })
    }

    /// Takes off the last datagram, if it is shorter than those before it.
    pub(crate) fn take_short_tail(&mut self) -> Option<Self> {
        let (all, segment) = (self.payload, self.segment.max(1));
        let whole = all.len() - all.len() % segment;
        if whole == 0 || whole == all.len() {
            return None;
        }
        self.payload = all.take(whole);
        Some(Self {
            marks: self.marks,
            ..Self::one(all.skip(whole))
        })
    }

    /// Sends them in one call, if the kernel and the path allow, else one by one.
    ///
    /// On error, `self` is left with those that were not sent.
    pub(crate) fn send(&mut self, socket: &dyn Socket, mut envelope: Envelope) -> io::Result<()> {
        if self.count() > 1 {
            envelope.segment = Some(self.segment as u16);
            match send_whole(socket, &envelope, self.payload) {
                // The datagrams exceed the path's MTU, or the interface cannot do the checksums.
                Err(error)
                    if matches!(
                        error.raw_os_error(),
                        Some(libc::EINVAL | libc::EMSGSIZE | libc::EIO)
                    ) => {}
                result => return result,
            }
            envelope.segment = None;
        }
        for payload in self.split() {
            send_whole(socket, &envelope, payload)?;
            self.payload = self.payload.skip(payload.len());
        }
        Ok(())
    }
}

fn send_whole(socket: &dyn Socket, envelope: &Envelope, payload: Bytes<'_>) -> io::Result<()> {
    let mut spans = ArrayVec::<_, MAX_SPANS>::new();
    spans.extend(payload.spans().take(MAX_SPANS));
    match socket.send_to(envelope, &spans) {
        // An ICMP error about an earlier datagram fails one call, whomever that is for.
        Err(error) if error.kind() != io::ErrorKind::WouldBlock => socket.send_to(envelope, &spans),
        result => result,
    }
    .map(drop)
}

/// Datagrams of one flow that can travel together: all of one size but the last.
pub(crate) struct Coalescer<'a> {
    spans: ArrayVec<Span<'a>, MAX_SPANS>,
    count: usize,
    len: usize,
    segment: usize,
    marks: Marks,
}

impl<'a> Coalescer<'a> {
    #[inline]
    pub(crate) fn new() -> Self {
        Self {
            spans: ArrayVec::new(),
            count: 0,
            len: 0,
            segment: 0,
            marks: Marks::default(),
        }
    }

    /// Adds one datagram, after sending those that it cannot join.
    #[inline]
    pub(crate) fn add(
        &mut self,
        spans: impl Iterator<Item = Span<'a>> + Clone,
        marks: Marks,
        send: impl FnOnce(DatagramBatch<'_>),
    ) {
        let (pieces, len) = spans
            .clone()
            .fold((0, 0), |(pieces, len), span| (pieces + 1, len + span.len()));
        let can_join = (1..=self.segment).contains(&len)
            && self.len == self.count * self.segment
            && marks == self.marks
            && self.count < MAX_DATAGRAMS
            && self.len + len <= MAX_LEN
            && pieces <= self.spans.remaining_capacity();
        if !can_join || self.count == 0 {
            self.finish(send);
            self.segment = len;
            self.marks = marks;
        }
        self.spans.extend(spans.take(MAX_SPANS));
        self.count += 1;
        self.len += len;
    }

    /// Sends what has gathered, if anything.
    #[inline]
    pub(crate) fn finish(&mut self, send: impl FnOnce(DatagramBatch<'_>)) {
        if self.count > 0 {
            send(DatagramBatch {
                payload: Bytes::new(&self.spans),
                segment: self.segment,
                marks: self.marks,
            });
        }
        self.spans.clear();
        self.count = 0;
        self.len = 0;
    }
}
