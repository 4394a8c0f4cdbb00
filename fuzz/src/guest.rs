//! A guest that the fuzzer plays, and the engine's settings for it.

use std::net::IpAddr;
use std::time::Instant;

use arbitrary::Arbitrary;
use etherparse::{IpNumber, NetSlice, SlicedPacket, TransportSlice};
use passt_engine::{Config, Engine};
use passt_inany::{Addr, Family, Port, Prefix};
use passt_rules::{Forward, HostView, Protocol, Resolver};
use passt_wire::{Batch, Bytes, ETHERNET_HEADER, Full, Gso, Offload, Sink, Span};

use crate::frames::{self, Place, address};
use crate::{Blob, Damage, Size, copy, pattern, pick};

pub const DNS: u16 = 53;
pub const WEB: u16 = 80;
/// The policy keeps the guest from this port.
pub const DENIED: u16 = 9;
pub const FORWARDED: u16 = 8080;
const PORTS: [u16; 10] = [DNS, 4000, DENIED, FORWARDED, 4001, 67, 547, 0, WEB, 5353];
/// Leads to the resolver, by its index for [`address`].
const DNS_FORWARD: u8 = 2;

/// The start of a payload.
#[derive(Arbitrary, Debug)]
pub enum Text {
    None,
    Any(Blob<40>),
    Query {
        is_denied: bool,
        has_length: bool,
        damage: Damage,
    },
    Request {
        is_denied: bool,
        damage: Damage,
    },
}

impl Text {
    fn bytes(&self) -> Vec<u8> {
        let label = |is_denied| if is_denied { "b" } else { "a" };
        match *self {
            Self::None => Vec::new(),
            Self::Any(ref bytes) => bytes.0.clone(),
            Self::Query {
                is_denied,
                has_length,
                damage,
            } => {
                let query = passt_testkit::zone::query(&format!("{}.test", label(is_denied)));
                let length = (query.len() as u16).to_be_bytes();
                damage.apply([&length[..2 * usize::from(has_length)], &query].concat())
            }
            Self::Request { is_denied, damage } => {
                let request = format!("GET / HTTP/1.1\r\nHost: {}.test\r\n\r\n", label(is_denied));
                damage.apply(request.into())
            }
        }
    }
}

/// Two ends, as indices of addresses and ports. All zeros lead from the guest to the echo server.
#[derive(Arbitrary, Clone, Copy, Debug)]
pub struct Ends {
    v6: bool,
    addresses: u8,
    ports: u8,
}

/// A TCP segment, with numbers relative to those that are expected.
#[derive(Arbitrary, Debug)]
pub struct Segment {
    flags: u8,
    shifts: Option<(i16, i16)>,
    window: u16,
    options: Blob<40>,
    text: Text,
    len: Option<Size>,
}

#[derive(Arbitrary, Debug)]
pub enum Message {
    Tcp(Ends, Segment),
    Udp(Ends, Text, Size),
    Ping(Ends, Size),
    Other(Ends, u8, Blob<255>),
    /// The rest are about a frame that the guest was sent, counted from the last.
    Answer(u8, Segment),
    Refuse(u8),
}

#[derive(Arbitrary, Debug)]
pub enum Packing {
    Whole,
    Damaged(Damage),
    Offloaded(Size),
    Fragments { len: u8, reversed: bool },
}

#[derive(Arbitrary, Debug)]
pub enum Action {
    Send(Message, Packing),
    Raw(Blob<255>),
    /// The guest has room for this many frames more.
    Room(Option<u8>),
}

#[derive(Arbitrary, Clone, Copy, Debug, Default)]
pub struct Setting {
    mtu: u8,
    has_name_rules: bool,
}

impl Setting {
    pub fn config(self) -> Config {
        let mut config = Config::default();
        config.guest = frames::guest_config();
        config.guest.mtu = Some(pick(&[65520, 1500, 1280], self.mtu));
        let names = if self.has_name_rules {
            "deny b.test"
        } else {
            ""
        };
        let rules = format!("deny any:{DENIED}\n{names}");
        config.policy.push_lines(rules.as_bytes()).unwrap();
        for family in Family::ALL {
            let alias = |index| Some(address(family == Family::V6, index).into());
            let aliases = &mut config.translation.aliases[family];
            (aliases.guest, aliases.ours) = (alias(0), alias(1));
            (aliases.host_loopback, aliases.dns_forward) = (alias(1), alias(DNS_FORWARD));
        }
        config
    }
}

/// Gives `engine` a host with resolvers on its loopback, and a forwarded port.
pub fn settle_in(engine: &mut Engine) {
    let mut host = HostView::default();
    for family in Family::ALL {
        let own = address(family == Family::V6, 0);
        host.addresses.push(Prefix::single(own.into()));
        host.resolvers
            .push(Resolver::new(Addr::loopback(family), 0));
    }
    engine.set_host(host);
    let forward = |protocol| Forward::mapping(protocol, Port(FORWARDED), Port(FORWARDED));
    let rules = [Protocol::Tcp, Protocol::Udp].map(forward);
    engine.set_forwards(&rules, &[]).unwrap();
}

#[derive(Default)]
pub struct Guest {
    sending: Vec<(Vec<u8>, Offload)>,
    /// Each has been checked to be well formed.
    pub received: Vec<Vec<u8>>,
    room: Option<u8>,
}

impl Sink for Guest {
    fn send(&mut self, frame: Bytes<'_>, _: Offload) -> Result<(), Full> {
        if let Some(room) = &mut self.room {
            *room = room.checked_sub(1).ok_or(Full)?;
        }
        let frame = copy(frame);
        frames::verify(&frame);
        self.received.push(frame);
        Ok(())
    }
}

impl Guest {
    pub fn act(&mut self, action: Action) {
        match action {
            Action::Send(message, packing) => {
                if let Some((from, to, protocol, payload)) = self.compose(message) {
                    self.pack(from, to, protocol, &payload, packing);
                }
            }
            Action::Raw(frame) => self.push(frame.0, Offload::default()),
            Action::Room(room) => self.room = room,
        }
    }

    /// Gives `engine` what the guest has sent, each frame in two pieces, and takes its frames.
    pub fn exchange(&mut self, engine: &mut Engine, now: Instant) {
        for frames in std::mem::take(&mut self.sending).chunks(Batch::MAX_FRAMES) {
            let mut batch = Batch::new();
            for (index, (frame, offload)) in frames.iter().enumerate() {
                let pieces = frame.split_at((index * 7).min(frame.len()));
                batch
                    .push(*offload, <[_; 2]>::from(pieces).map(Span::from))
                    .unwrap();
            }
            engine.receive(&batch, now);
        }
        engine.transmit(self, now);
        while engine.next_event().is_some() {}
    }

    fn push(&mut self, frame: Vec<u8>, offload: Offload) {
        self.sending.push((frame, offload));
    }

    fn compose(&self, message: Message) -> Option<(IpAddr, IpAddr, IpNumber, Vec<u8>)> {
        let sent = |back: u8| self.received.iter().nth_back(usize::from(back % 8));
        let between = |ends: Ends, protocol, payload| {
            let [from, to] = [ends.addresses >> 4, ends.addresses ^ 1];
            Some((
                address(ends.v6, from),
                address(ends.v6, to),
                protocol,
                payload,
            ))
        };
        let ports =
            |ends: Ends| [(ends.ports >> 4) ^ 1, ends.ports].map(|index| pick(&PORTS, index));
        let icmp = |v6, [old, new]: [u8; 2]| match v6 {
            false => (IpNumber::ICMP, old),
            true => (IpNumber::IPV6_ICMP, new),
        };
        match message {
            Message::Tcp(ends, segment) => {
                between(ends, IpNumber::TCP, segment.bytes(ports(ends), [0; 2]))
            }
            Message::Udp(ends, head, len) => {
                let ([from, to], payload) =
                    (ports(ends), [head.bytes(), pattern(0, len.get())].concat());
                between(ends, IpNumber::UDP, frames::datagram(from, to, &payload))
            }
            Message::Ping(ends, len) => {
                let (protocol, kind) = icmp(ends.v6, [8, 128]);
                between(
                    ends,
                    protocol,
                    [
                        vec![kind, 0, 0, 0, 0, ends.ports, 0, 1],
                        pattern(0, len.get()),
                    ]
                    .concat(),
                )
            }
            Message::Other(ends, protocol, payload) => between(ends, IpNumber(protocol), payload.0),
            Message::Answer(back, segment) => {
                let packet = SlicedPacket::from_ethernet(sent(back)?).unwrap();
                let (from, to) = reversed(&packet)?;
                let (protocol, payload) = segment.answering(packet.transport?)?;
                Some((from, to, protocol, payload))
            }
            Message::Refuse(back) => {
                let frame = sent(back)?;
                let (from, to) = reversed(&SlicedPacket::from_ethernet(frame).unwrap())?;
                let (protocol, kind) = icmp(from.is_ipv6(), [3, 1]);
                let header = [kind, 3 + u8::from(from.is_ipv6()), 0, 0, 0, 0, 0, 0];
                Some((
                    from,
                    to,
                    protocol,
                    [&header, &frame[ETHERNET_HEADER..frame.len().min(200)]].concat(),
                ))
            }
        }
    }

    pub fn pack(
        &mut self,
        from: IpAddr,
        to: IpAddr,
        protocol: IpNumber,
        payload: &[u8],
        packing: Packing,
    ) {
        let (whole, plain) = (
            frames::packet(from, to, protocol, payload),
            Offload::default(),
        );
        match packing {
            Packing::Whole => self.push(whole, plain),
            Packing::Damaged(damage) => self.push(damage.apply(whole), plain),
            Packing::Offloaded(size) => {
                // Links never report a size of zero.
                let gso = Gso::Udp(size.get().max(1) as u16);
                self.push(whole, plain.segmented(gso, 0));
            }
            Packing::Fragments { len, reversed } => {
                let len = (8 * usize::from(len) + 8).max((payload.len() / 64) & !7);
                let mut pieces: Vec<_> = (0..).step_by(len).zip(payload.chunks(len)).collect();
                if reversed {
                    pieces.reverse();
                }
                for (offset, piece) in pieces {
                    let place = Place {
                        id: 1,
                        offset: offset as u16,
                        more: offset + len < payload.len(),
                    };
                    self.push(frames::build(from, to, protocol, piece, Some(place)), plain);
                }
            }
        }
    }
}

/// The source and the destination of an answer to `packet`.
fn reversed(packet: &SlicedPacket<'_>) -> Option<(IpAddr, IpAddr)> {
    match packet.net.as_ref()? {
        NetSlice::Ipv4(ip) => Some((
            ip.header().destination().into(),
            ip.header().source().into(),
        )),
        NetSlice::Ipv6(ip) => Some((
            ip.header().destination().into(),
            ip.header().source().into(),
        )),
        NetSlice::Arp(_) => None,
    }
}

impl Segment {
    fn payload(&self) -> Vec<u8> {
        [self.text.bytes(), pattern(0, self.len.map_or(0, Size::get))].concat()
    }

    fn bytes(&self, ports: [u16; 2], [seq, ack]: [u32; 2]) -> Vec<u8> {
        let shifts = self.shifts.unwrap_or_default();
        let numbers = [(seq, shifts.0), (ack, shifts.1)]
            .map(|(number, shift)| number.wrapping_add_signed(shift.into()).to_be_bytes());
        let options = &self.options.0[..self.options.0.len() & !3];
        let control = u16::from_be_bytes([(20 + options.len() as u8) << 2, self.flags]);
        let rest = [control, self.window, 0, 0].map(u16::to_be_bytes);
        let ports = ports.map(u16::to_be_bytes);
        [
            ports.as_flattened(),
            numbers.as_flattened(),
            rest.as_flattened(),
            options,
            &self.payload(),
        ]
        .concat()
    }

    /// To a datagram, the answer is a datagram of this length.
    fn answering(&self, sent: TransportSlice<'_>) -> Option<(IpNumber, Vec<u8>)> {
        match sent {
            TransportSlice::Tcp(tcp) => {
                let len = tcp.payload().len() as u32 + u32::from(tcp.syn() || tcp.fin());
                let seq = tcp.acknowledgment_number();
                let numbers = [seq, tcp.sequence_number().wrapping_add(len)];
                Some((
                    IpNumber::TCP,
                    self.bytes([tcp.destination_port(), tcp.source_port()], numbers),
                ))
            }
            TransportSlice::Udp(udp) => Some((
                IpNumber::UDP,
                frames::datagram(udp.destination_port(), udp.source_port(), &self.payload()),
            )),
            _ => None,
        }
    }
}
