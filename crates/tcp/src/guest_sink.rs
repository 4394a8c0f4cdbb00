//! Segments for the guest.

use std::io;

use arrayvec::ArrayVec;
use passt_inany::Family;
use passt_wire::{
    Addressing, Burst, Bytes, Full, MAX_FRAME, Offload, Offloads, Shape, Sink, SpanMut, Transport,
};
use zerocopy::network_endian::{U16, U32};
use zerocopy::{Immutable, IntoBytes};

use crate::segment::{Flags, HEADER, Options};
use crate::timestamps::{self, Timestamp};
use crate::{HostSocket, Peeked, Rest, Segment, Seq};

/// The guest's side of [`Connection::transmit`](crate::Connection::transmit).
pub struct GuestSink<'a> {
    sink: &'a mut dyn Sink,
    addressing: &'a Addressing,
}

/// A header. [`Addressing`] adds the ports and the checksum.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Header {
    pub(crate) seq: Seq,
    pub(crate) ack: Seq,
    pub(crate) flags: Flags,
    pub(crate) window: u16,
    pub(crate) timestamp: Option<Timestamp>,
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct RawHeader {
    ports: [u8; 4],
    seq: U32,
    ack: U32,
    words: u8,
    flags: u8,
    window: U16,
    checksum_and_urgent: [u8; 4],
}

/// The most bytes of options in a header.
const MAX_OPTIONS: usize = 40;

impl Header {
    /// Its length with the timestamp, the only option that data segments have.
    fn len(&self) -> usize {
        HEADER + self.timestamp.map_or(0, |_| timestamps::OPTION_LEN.into())
    }

    /// Fills the first [`len`](Self::len) of `bytes`. The rest are further options.
    fn write(self, bytes: &mut [u8]) {
        let raw = self.raw(bytes.len());
        bytes[..HEADER].copy_from_slice(raw.as_bytes());
        if let Some(Timestamp { value, echo }) = self.timestamp {
            let option = [[1, 1, 8, 10], value.to_be_bytes(), echo.to_be_bytes()];
            bytes[HEADER..self.len()].copy_from_slice(option.as_flattened());
        }
    }

    fn raw(self, len: usize) -> RawHeader {
        RawHeader {
            ports: [0; 4],
            seq: self.seq.0.into(),
            ack: self.ack.0.into(),
            words: ((len / 4) << 4) as u8,
            flags: self.flags.bits(),
            window: self.window.into(),
            checksum_and_urgent: [0; 4],
        }
    }
}

/// Appends `options` to a header, each padded to a word. SACK blocks that do not fit are left out.
fn encode(options: &Options, bytes: &mut ArrayVec<u8, { HEADER + MAX_OPTIONS }>) {
    if let Some([high, low]) = options.mss.map(u16::to_be_bytes) {
        bytes.extend([2, 4, high, low]);
    }
    if let Some(scale) = options.window_scale {
        bytes.extend([1, 3, 3, scale]);
    }
    if options.sack_permitted {
        bytes.extend([1, 1, 4, 2]);
    }
    let room = bytes.remaining_capacity().saturating_sub(4) / 8;
    let sacks = options.sacks.iter().flatten().take(room);
    if let count @ 1.. = sacks.clone().count() as u8 {
        bytes.extend([1, 1, 5, 2 + 8 * count]);
        bytes.extend(
            sacks
                .flat_map(|block| [block.start, block.end])
                .flat_map(|seq| seq.0.to_be_bytes()),
        );
    }
}

/// Which of the socket's data to send, and how.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DataRequest {
    /// The header of its first segment.
    pub(crate) header: Header,
    /// Where it starts in the socket.
    pub(crate) offset: usize,
    pub(crate) len: usize,
    pub(crate) mss: u16,
    /// If the stream ends there, the last segment says so.
    pub(crate) may_finish: bool,
}

impl<'a> GuestSink<'a> {
    /// Joins the parts for one call. `addressing` is from the peer to the guest.
    pub fn new(sink: &'a mut dyn Sink, addressing: &'a Addressing) -> Self {
        Self { sink, addressing }
    }

    /// Sends a segment without payload.
    pub(crate) fn send(&mut self, header: Header, options: &Options) -> Result<(), Full> {
        let mut bytes = ArrayVec::from([0; HEADER + MAX_OPTIONS]);
        bytes.truncate(header.len());
        encode(options, &mut bytes);
        header.write(&mut bytes);
        self.addressing.send(
            self.sink,
            Transport::Tcp { segment: 0 },
            &bytes,
            Bytes::default(),
        )
    }

    /// Sends as much of `request` as the socket has and the sink takes.
    pub(crate) fn send_data(
        &mut self,
        socket: &mut impl HostSocket,
        request: DataRequest,
    ) -> Result<io::Result<Peeked>, Full> {
        let offloads = self.sink.offloads();
        let header_len = self.addressing.header_len() + request.header.len();
        let family = self.addressing.family();
        let segmentation = match family {
            Family::V4 => Offloads::CHECKSUM | Offloads::TSO4,
            Family::V6 => Offloads::CHECKSUM | Offloads::TSO6,
        };
        let mss = usize::from(request.mss).min(MAX_FRAME - header_len);
        // A guest that forwards a frame above 64 KiB, as to a bridged container, must cut it
        // into segments. With small ones that costs three times what ordinary frames do.
        let longest = if mss > MAX_FRAME / 2 {
            self.sink.max_frame(family)
        } else {
            MAX_FRAME
        };
        let segments = if offloads.contains(segmentation) {
            (longest - header_len) / mss
        } else {
            1
        };
        let shape = Shape::new(header_len, mss * segments, request.len);
        let addressing = self.addressing;
        let mut burst = DataBurst {
            socket,
            addressing,
            offloads,
            request,
            peeked: None,
            left: 0,
            taken_back: None,
        };
        let outcome = self.sink.send_burst(shape, &mut burst);
        match (burst.peeked, burst.taken_back) {
            // What was taken back is still in the socket, and is peeked again later.
            (Some(Ok(Peeked { len, .. })), Some(unsent)) if unsent < len => Ok(Ok(Peeked {
                len: len - unsent,
                rest: Rest::More,
            })),
            (Some(Err(error)), _) => Ok(Err(error)),
            (Some(peeked), None) => outcome.map(|()| peeked),
            _ => Err(Full),
        }
    }
}

struct DataBurst<'a, S> {
    socket: &'a mut S,
    addressing: &'a Addressing,
    offloads: Offloads,
    request: DataRequest,
    peeked: Option<io::Result<Peeked>>,
    /// Bytes that were read, and are in no sealed frame yet.
    left: usize,
    taken_back: Option<usize>,
}

impl<S: HostSocket> Burst for DataBurst<'_, S> {
    fn fill(&mut self, room: &[SpanMut<'_>]) -> usize {
        let peeked = self
            .peeked
            .insert(self.socket.peek(self.request.offset, room));
        self.left = peeked.as_ref().map_or(0, |peeked| peeked.len);
        self.left
    }

    fn seal(&mut self, bytes: &mut [u8], payload: Bytes<'_>) -> Offload {
        let mut header = self.request.header;
        self.request.header.seq += payload.len();
        self.left = self.left.saturating_sub(payload.len());
        if self.left == 0 {
            // Windows holds data back from the application until it sees PSH.
            header.flags |= Flags::PSH;
            let is_end = matches!(
                self.peeked,
                Some(Ok(Peeked {
                    rest: Rest::End,
                    ..
                }))
            );
            header
                .flags
                .set(Flags::FIN, is_end && self.request.may_finish);
        }
        header.write(&mut bytes[self.addressing.header_len()..]);
        let transport = Transport::Tcp {
            segment: self.request.mss,
        };
        self.addressing
            .seal(bytes, transport, payload, self.offloads)
    }

    fn take_back(&mut self, count: usize) {
        self.taken_back = Some(count);
    }
}

/// A reset that belongs to no connection.
#[derive(Clone, Copy, Debug)]
pub struct Reset(Header);

impl Reset {
    /// The reset that refuses `segment` (RFC 9293, 3.10.7.1), unless that is one itself.
    pub fn answering(segment: &Segment<'_>) -> Option<Self> {
        if segment.flags.contains(Flags::RST) {
            None
        } else if segment.flags.contains(Flags::ACK) {
            Some(Self::at(segment.ack))
        } else {
            Some(Self::acknowledging(Seq(0), segment.end()))
        }
    }

    /// It has no timestamp, so that a guest cannot find it too old.
    pub(crate) fn at(seq: Seq) -> Self {
        Self(Header {
            seq,
            ack: Seq(0),
            flags: Flags::RST,
            window: 0,
            timestamp: None,
        })
    }

    pub(crate) fn acknowledging(seq: Seq, ack: Seq) -> Self {
        Self(Header {
            ack,
            flags: Flags::RST | Flags::ACK,
            ..Self::at(seq).0
        })
    }

    /// Sends it.
    pub fn send(self, wire: &mut GuestSink<'_>) -> Result<(), Full> {
        wire.send(self.0, &Options::default())
    }
}
