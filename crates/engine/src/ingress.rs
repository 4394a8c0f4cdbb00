//! Sorting the guest's frames by flow.

use arrayvec::ArrayVec;
use etherparse::{IpNumber, UdpHeaderSlice};
use passt_flow::FlowId;
use passt_inany::{Endpoint, Family, Port};
use passt_rules::Protocol;
use passt_tap::{Batch, Bytes, Frame, Gso, Mac, Offload, Packet, ParseError, UDP_HEADER};
use passt_tcp::Segment;

use crate::counters::Counter;
use crate::flow::Key;
use crate::guest::is_link_local_v6;
use crate::icmp;
use crate::state::State;
use crate::udp::Datagrams;

/// The most datagrams in one frame, as in Linux. It bounds the work that a frame can cause.
const MAX_SEGMENTS: usize = 128;
/// The ICMPv6 types of neighbour discovery.
const NDP_TYPES: std::ops::RangeInclusive<u8> = 133..=137;
const DHCP_PORT: u16 = 67;
const DHCPV6_PORT: u16 = 547;

/// Items of a batch, to be handled flow by flow.
struct ByFlow<T> {
    items: ArrayVec<T, { Batch::MAX_FRAMES }>,
    order: ArrayVec<(FlowId, u16), { Batch::MAX_FRAMES }>,
}

impl<T> ByFlow<T> {
    #[inline]
    fn new() -> Self {
        Self {
            items: ArrayVec::new(),
            order: ArrayVec::new(),
        }
    }

    #[inline]
    fn push(&mut self, id: FlowId, item: T) {
        self.order.push((id, self.items.len() as u16));
        self.items.push(item);
    }

    /// Hands over each flow's items, in order of arrival.
    fn drain(&mut self, mut handle: impl FnMut(FlowId, &mut dyn Iterator<Item = &T>)) {
        self.order.sort_unstable();
        for group in self.order.chunk_by(|a, b| a.0 == b.0) {
            handle(
                group[0].0,
                &mut group
                    .iter()
                    .map(|&(_, index)| &self.items[usize::from(index)]),
            );
        }
        self.order.clear();
        self.items.clear();
    }
}

/// What a batch holds for the flows.
struct Sorted<'a> {
    segments: ByFlow<Segment<'a>>,
    datagrams: ByFlow<Datagrams<'a>>,
    /// The last look-up, which mostly serves the next frame too.
    last: Option<(Key, FlowId)>,
}

impl Sorted<'_> {
    #[inline]
    fn new() -> Self {
        Self {
            segments: ByFlow::new(),
            datagrams: ByFlow::new(),
            last: None,
        }
    }

    #[inline]
    fn find(&mut self, key: &Key, state: &State) -> Option<FlowId> {
        if self.last.is_none_or(|(last, _)| last != *key) {
            self.last = state.flows.find(key).map(|id| (*key, id));
        }
        self.last.map(|(_, id)| id)
    }

    fn deliver(&mut self, state: &mut State) {
        self.segments
            .drain(|id, segments| state.on_segments(id, segments));
        self.datagrams
            .drain(|id, datagrams| state.on_guest_datagrams(id, datagrams));
        self.last = None;
    }
}

impl State {
    pub(crate) fn on_batch(&mut self, batch: &Batch<'_>) {
        self.counters
            .add(Counter::FramesFromGuest, batch.len() as u64);
        let mut sorted = Sorted::new();
        for (frame, offload) in batch.iter() {
            if let Err(reason) = self.on_frame(frame, offload, &mut sorted) {
                self.note(
                    reason,
                    format_args!("dropped a frame of {} bytes: {reason:?}", frame.len()),
                );
            }
        }
        sorted.deliver(self);
    }

    #[inline]
    fn on_frame<'a>(
        &mut self,
        frame: Bytes<'a>,
        offload: Offload,
        sorted: &mut Sorted<'a>,
    ) -> Result<(), Counter> {
        let (mac, content) = Frame::parse(frame).map_err(|error| match error {
            ParseError::Unsupported => Counter::Unsupported,
            _ => Counter::Malformed,
        })?;
        if mac != self.guest.mac && mac.is_unicast() {
            self.on_new_mac(mac);
        }
        let Frame::Ip(packet) = content else {
            self.autoconfigure(frame);
            return Ok(());
        };
        self.guest.observed[packet.from.family()].ok_or(Counter::Disabled)?;
        if packet.fragment.is_some() {
            sorted.deliver(self);
            return self.on_fragment(&packet);
        }
        if is_autoconfiguration(&packet) && self.autoconfigure(frame) {
            if is_link_local_v6(packet.from) {
                self.guest.link_local = Some(packet.from);
            }
            return Ok(());
        }
        self.on_packet(&packet, offload, sorted)
    }

    #[cold]
    fn on_new_mac(&mut self, mac: Mac) {
        if !std::mem::replace(&mut self.guest.mac, mac).is_unicast() {
            self.resend_now();
        }
    }

    /// Returns whether the frame was for the responder.
    #[cold]
    fn autoconfigure(&mut self, frame: Bytes<'_>) -> bool {
        let mac_of = |addr| self.guest.mac_of(addr);
        self.responder
            .respond(frame.head(&mut self.scratch), &mac_of, &mut |reply| {
                self.outbox.push(reply)
            })
    }

    #[cold]
    fn on_fragment(&mut self, fragment: &Packet<'_>) -> Result<(), Counter> {
        let (mut reassembly, mut result) = (std::mem::take(&mut self.reassembly), Ok(()));
        let given_up = reassembly.add(fragment, self.now, |packet| {
            let mut sorted = Sorted::new();
            result = self.on_packet(&packet, Offload::default(), &mut sorted);
            sorted.deliver(self);
        });
        self.reassembly = reassembly;
        self.counters.add(Counter::Fragments, given_up);
        result
    }

    #[inline]
    fn on_packet<'a>(
        &mut self,
        packet: &Packet<'a>,
        offload: Offload,
        sorted: &mut Sorted<'a>,
    ) -> Result<(), Counter> {
        let (from, to) = (packet.from, packet.to);
        if !from.is_unicast() || from.is_loopback() || to.is_loopback() || to.is_unspecified() {
            return Err(Counter::BadAddress);
        }
        self.guest.observe(from, &self.config.translation);
        let (protocol, is_enabled) = match (IpNumber(packet.protocol), from.family()) {
            (IpNumber::TCP, _) => (Protocol::Tcp, self.config.tcp),
            (IpNumber::UDP, _) => (Protocol::Udp, self.config.udp),
            (IpNumber::ICMP, Family::V4) | (IpNumber::IPV6_ICMP, Family::V6) => {
                (Protocol::Icmp, self.config.icmp)
            }
            _ => return Err(Counter::Unsupported),
        };
        match protocol {
            _ if !is_enabled => Err(Counter::Disabled),
            Protocol::Tcp => self.on_tcp(packet, sorted),
            Protocol::Udp => self.on_udp(packet, offload, sorted),
            Protocol::Icmp => self.on_icmp(packet, sorted),
        }
    }

    #[inline]
    fn on_tcp<'a>(&mut self, packet: &Packet<'a>, sorted: &mut Sorted<'a>) -> Result<(), Counter> {
        let segment = Segment::parse(packet.payload).ok_or(Counter::Malformed)?;
        let key = key_of(Protocol::Tcp, packet, segment.from, segment.to)?;
        if !packet.to.is_unicast() {
            return Err(Counter::BadAddress);
        }
        if segment.is_opening() {
            if sorted.find(&key, self).is_some() {
                // The end of an earlier connection may be waiting.
                sorted.deliver(self);
            }
            self.on_syn(&key, &segment);
        } else if let Some(id) = sorted.find(&key, self) {
            sorted.segments.push(id, segment);
        } else {
            self.refuse_segment(&key, &segment);
            return Err(Counter::NoFlow);
        }
        Ok(())
    }

    #[inline]
    fn on_udp<'a>(
        &mut self,
        packet: &Packet<'a>,
        offload: Offload,
        sorted: &mut Sorted<'a>,
    ) -> Result<(), Counter> {
        let mut buffer = [0; UDP_HEADER];
        let header = UdpHeaderSlice::from_slice(packet.payload.head(&mut buffer))
            .or(Err(Counter::Malformed))?;
        let key = key_of(
            Protocol::Udp,
            packet,
            Port(header.source_port()),
            Port(header.destination_port()),
        )?;
        let (len, segment) = match (offload.gso(), usize::from(header.length())) {
            (Some(Gso::Udp(segment)), _)
                if packet.payload.len() > UDP_HEADER + MAX_SEGMENTS * usize::from(segment) =>
            {
                return Err(Counter::Malformed);
            }
            (Some(Gso::Udp(segment)), _) => (packet.payload.len(), segment.into()),
            (_, len) if (UDP_HEADER..=packet.payload.len()).contains(&len) => {
                (len, len - UDP_HEADER)
            }
            _ => return Err(Counter::Malformed),
        };
        let payload = packet.payload.take(len).skip(UDP_HEADER);
        self.sort_datagrams(
            &key,
            Datagrams {
                payload,
                segment,
                hop_limit: Some(packet.hop_limit),
            },
            sorted,
        );
        Ok(())
    }

    fn on_icmp<'a>(&mut self, packet: &Packet<'a>, sorted: &mut Sorted<'a>) -> Result<(), Counter> {
        let (family, mut buffer) = (packet.from.family(), [0; icmp::HEADER]);
        let [kind, code, _, _, id_high, id_low, _, _] = *packet.payload.head(&mut buffer) else {
            return Err(Counter::Malformed);
        };
        if icmp::is_refusal(family, kind, code) {
            sorted.deliver(self);
            self.on_guest_refusal(packet);
            return Ok(());
        }
        if (kind, code) != (icmp::echo_types(family).0, 0) {
            return Err(Counter::Unsupported);
        }
        let guest = Endpoint::new(packet.from, Port(u16::from_be_bytes([id_high, id_low])));
        let key = Key::on_link(Protocol::Icmp, guest, Endpoint::new(packet.to, Port::ANY));
        let request = Datagrams {
            payload: packet.payload,
            segment: packet.payload.len(),
            hop_limit: Some(packet.hop_limit),
        };
        self.sort_datagrams(&key, request, sorted);
        Ok(())
    }

    #[inline]
    fn sort_datagrams<'a>(&mut self, key: &Key, datagrams: Datagrams<'a>, sorted: &mut Sorted<'a>) {
        if let Some(id) = sorted
            .find(key, self)
            .or_else(|| self.open_from_link(key, datagrams.payload))
        {
            sorted.datagrams.push(id, datagrams);
        }
    }
}

fn key_of(protocol: Protocol, packet: &Packet<'_>, from: Port, to: Port) -> Result<Key, Counter> {
    if from == Port::ANY || to == Port::ANY {
        return Err(Counter::BadAddress);
    }
    Ok(Key::on_link(
        protocol,
        Endpoint::new(packet.from, from),
        Endpoint::new(packet.to, to),
    ))
}

/// Whether the packet is neighbour discovery, or is for a DHCP server.
#[inline]
fn is_autoconfiguration(packet: &Packet<'_>) -> bool {
    let (protocol, mut buffer) = (IpNumber(packet.protocol), [0; 4]);
    if protocol == IpNumber::TCP {
        return false;
    }
    let [kind, _, port_high, port_low] = *packet.payload.head(&mut buffer) else {
        return false;
    };
    match (
        protocol,
        packet.from.family(),
        u16::from_be_bytes([port_high, port_low]),
    ) {
        (IpNumber::UDP, Family::V4, DHCP_PORT) | (IpNumber::UDP, Family::V6, DHCPV6_PORT) => true,
        (IpNumber::IPV6_ICMP, Family::V6, _) => NDP_TYPES.contains(&kind),
        _ => false,
    }
}
