//! Moving datagrams, and their errors, through unconnected UDP and ping sockets.

use std::io;

use arrayvec::ArrayVec;
use libc::c_int;
use passt_inany::{Addr, Endpoint, Family};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::io::counted;
use crate::socket::RawAddr;
use crate::stream::message;
use crate::{Socket, Span, SpanMut};

/// Where and how a datagram is sent.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Envelope {
    /// The destination.
    pub to: Endpoint,
    /// The interface of an IPv6 link-local destination.
    pub scope: u32,
    /// The source address, if not the kernel's choice.
    pub from: Option<Addr>,
    /// The TTL or hop limit, if not the default.
    pub hop_limit: Option<u8>,
    /// Cuts the payload into datagrams of this size.
    pub segment: Option<u16>,
}

impl Envelope {
    /// One datagram to `to`, with the kernel's defaults.
    pub fn new(to: Endpoint, scope: u32) -> Self {
        Self {
            to,
            scope,
            from: None,
            hop_limit: None,
            segment: None,
        }
    }
}

/// A datagram, or several of one size from one sender that the kernel has joined.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Received<'a> {
    /// The sender.
    pub from: Endpoint,
    /// The interface of an IPv6 link-local sender.
    pub scope: u32,
    /// The address that it was sent to, if the socket asks for packet information.
    pub to: Option<Addr>,
    /// The size of each datagram but the last, which may be shorter.
    pub segment: usize,
    /// The datagrams.
    pub payload: &'a [u8],
}

/// An ICMP error about a datagram that was sent.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct IcmpError<'a> {
    /// The datagram, as far as the error quotes it. Its `from` is where it was sent.
    pub about: Received<'a>,
    /// Who raised the error.
    pub offender: Addr,
    /// The ICMP or ICMPv6 type.
    pub kind: u8,
    /// The code.
    pub code: u8,
    /// The path MTU, or another detail that depends on the type.
    pub info: u32,
}

/// A `struct sock_extended_err`.
#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
struct ExtendedError {
    _errno: u32,
    origin: u8,
    kind: u8,
    code: u8,
    _pad: u8,
    info: u32,
    _data: u32,
}

/// A `struct cmsghdr`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct ControlHeader {
    len: usize,
    level: c_int,
    kind: c_int,
}

const CONTROL_HEADER: usize = size_of::<ControlHeader>();

/// A list of control messages.
#[derive(Clone, Debug, FromBytes)]
#[repr(C)]
struct Control {
    len: usize,
    bytes: [u8; 160],
}

impl Control {
    fn push(&mut self, level: c_int, kind: c_int, parts: &[&[u8]]) {
        let len = CONTROL_HEADER + parts.iter().map(|part| part.len()).sum::<usize>();
        let header = ControlHeader { len, level, kind };
        for part in [header.as_bytes()].iter().chain(parts) {
            self.bytes[self.len..][..part.len()].copy_from_slice(part);
            self.len += part.len();
        }
        self.len = self.len.next_multiple_of(size_of::<usize>());
    }

    fn find(&self, level: c_int, kind: c_int) -> Option<&[u8]> {
        let mut rest = self.bytes.get(..self.len)?;
        loop {
            let (header, _) = ControlHeader::read_from_prefix(rest).ok()?;
            if (header.level, header.kind) == (level, kind) {
                return rest.get(CONTROL_HEADER..header.len);
            }
            rest = rest.get(header.len.max(1).next_multiple_of(size_of::<usize>())..)?;
        }
    }

    fn read<T: FromBytes>(&self, level: c_int, kind: c_int, offset: usize) -> Option<T> {
        let (value, _) = T::read_from_prefix(self.find(level, kind)?.get(offset..)?).ok()?;
        Some(value)
    }

    fn of(envelope: &Envelope) -> Self {
        let mut control = Self::new_zeroed();
        if let Some(from) = envelope.from {
            // `in_pktinfo` and `in6_pktinfo`, naming no interface.
            match from.to_v4() {
                Some(v4) => control.push(
                    libc::SOL_IP,
                    libc::IP_PKTINFO,
                    &[&[0; 4], &v4.octets(), &[0; 4]],
                ),
                None => control.push(
                    libc::SOL_IPV6,
                    libc::IPV6_PKTINFO,
                    &[&from.octets(), &[0; 4]],
                ),
            }
        }
        if let Some(limit) = envelope.hop_limit {
            let (level, kind) = match envelope.to.addr.family() {
                Family::V4 => (libc::SOL_IP, libc::IP_TTL),
                Family::V6 => (libc::SOL_IPV6, libc::IPV6_HOPLIMIT),
            };
            control.push(level, kind, &[c_int::from(limit).as_bytes()]);
        }
        if let Some(segment) = envelope.segment {
            control.push(libc::SOL_UDP, libc::UDP_SEGMENT, &[segment.as_bytes()]);
        }
        control
    }
}

/// What the kernel says about one message.
#[derive(Clone, Debug, FromBytes)]
struct Slot {
    addr: RawAddr,
    control: Control,
    len: usize,
}

impl Slot {
    /// A message that receives into this slot and `room`.
    fn message(&mut self, room: &SpanMut<'_>) -> libc::msghdr {
        let mut message = message(SpanMut::as_spans(std::slice::from_ref(room)));
        (message.msg_name, message.msg_namelen) = (self.addr.as_mut_ptr().cast(), RawAddr::LEN);
        message.msg_control = self.control.bytes.as_mut_ptr().cast();
        message.msg_controllen = self.control.bytes.len() as _;
        message
    }

    fn received<'a>(&self, buffer: &'a [u8]) -> Received<'a> {
        let control = &self.control;
        let v6 = || {
            control
                .read::<[u8; 16]>(libc::SOL_IPV6, libc::IPV6_PKTINFO, 0)
                .map(Addr::from)
        };
        let v4 = control.read::<[u8; 4]>(libc::SOL_IP, libc::IP_PKTINFO, 8);
        let segment = control.read::<u32>(libc::SOL_UDP, libc::UDP_GRO, 0);
        Received {
            from: self.addr.endpoint(),
            scope: self.addr.scope(),
            to: v4.map(Addr::from).or_else(v6),
            segment: segment.map_or(self.len, |size| size as usize),
            payload: &buffer[..self.len],
        }
    }

    fn icmp_error<'a>(&self, buffer: &'a [u8]) -> Option<IcmpError<'a>> {
        let v6 = || self.control.find(libc::SOL_IPV6, libc::IPV6_RECVERR);
        let bytes = self
            .control
            .find(libc::SOL_IP, libc::IP_RECVERR)
            .or_else(v6)?;
        let (error, offender_bytes) = ExtendedError::read_from_prefix(bytes).ok()?;
        let mut offender = [0; size_of::<RawAddr>()];
        Span::from(offender_bytes).copy_to(&mut offender);
        let from_icmp = [libc::SO_EE_ORIGIN_ICMP, libc::SO_EE_ORIGIN_ICMP6].contains(&error.origin);
        from_icmp.then_some(IcmpError {
            about: self.received(buffer),
            offender: RawAddr::read_from_bytes(&offender).ok()?.endpoint().addr,
            kind: error.kind,
            code: error.code,
            info: error.info,
        })
    }
}

/// Room for a batch of datagrams of any size. Only the pages that are used take memory.
#[derive(Debug)]
pub struct Inbox {
    buffer: Box<[u8]>,
    slots: Box<[Slot]>,
}

impl Inbox {
    /// The most messages in a batch.
    pub const CAPACITY: usize = 32;
    /// Not a power of two, so that the starts of the messages share no cache set.
    const STRIDE: usize = 65536 + 1536;

    /// Gives back the pages that earlier batches used.
    pub fn shrink_to_fit(&mut self) {
        crate::release_pages(&mut self.buffer);
    }
}

impl Default for Inbox {
    fn default() -> Self {
        Self {
            buffer: vec![0; Self::CAPACITY * Self::STRIDE].into(),
            slots: vec![Slot::new_zeroed(); Self::CAPACITY].into(),
        }
    }
}

impl Socket {
    /// Sends `payload`, which has at most [`MAX_SPANS`](crate::MAX_SPANS) spans.
    pub fn send_to(&self, envelope: &Envelope, payload: &[Span<'_>]) -> io::Result<usize> {
        let mut addr = RawAddr::new(self.family(), envelope.to, envelope.scope);
        let mut control = Control::of(envelope);
        let mut message = message(payload);
        (message.msg_name, message.msg_namelen) = (addr.as_mut_ptr().cast(), RawAddr::LEN);
        message.msg_control = control.bytes.as_mut_ptr().cast();
        message.msg_controllen = control.len as _;
        // SAFETY: every pointer in the message is valid for its length until the call returns.
        counted(unsafe { libc::sendmsg(self.raw(), &message, 0) })
    }

    /// Receives up to [`Inbox::CAPACITY`] messages.
    pub fn receive<'a>(
        &self,
        inbox: &'a mut Inbox,
    ) -> io::Result<impl ExactSizeIterator<Item = Received<'a>> + use<'a>> {
        let buffers = inbox.buffer.chunks_mut(Inbox::STRIDE);
        let rooms: ArrayVec<_, { Inbox::CAPACITY }> = buffers.map(SpanMut::from).collect();
        let mut messages: ArrayVec<_, { Inbox::CAPACITY }> = (inbox.slots.iter_mut().zip(&rooms))
            .map(|(slot, room)| libc::mmsghdr {
                msg_hdr: slot.message(room),
                msg_len: 0,
            })
            .collect();
        let (start, len) = (messages.as_mut_ptr(), messages.len() as _);
        // SAFETY: every pointer in the messages is writable for its length until the call returns.
        let count = unsafe { libc::recvmmsg(self.raw(), start, len, 0, std::ptr::null_mut()) };
        let count = counted(count as isize)?;
        drop(rooms);
        for (slot, message) in inbox.slots.iter_mut().zip(&messages[..count]) {
            (slot.len, slot.control.len) =
                (message.msg_len as _, message.msg_hdr.msg_controllen as _);
        }
        let filled = inbox.slots[..count]
            .iter()
            .zip(inbox.buffer.chunks(Inbox::STRIDE));
        Ok(filled.map(|(slot, buffer)| slot.received(buffer)))
    }

    /// Takes the next entry of the error queue, which is `None` unless ICMP raised it.
    pub fn receive_error<'a>(&self, quote: &'a mut [u8]) -> io::Result<Option<IcmpError<'a>>> {
        let (mut slot, room) = (Slot::new_zeroed(), SpanMut::from(&mut *quote));
        let mut message = slot.message(&room);
        // SAFETY: every pointer in the message is writable for its length until the call returns.
        slot.len = counted(unsafe { libc::recvmsg(self.raw(), &mut message, libc::MSG_ERRQUEUE) })?;
        slot.control.len = message.msg_controllen as _;
        Ok(slot.icmp_error(quote))
    }
}
