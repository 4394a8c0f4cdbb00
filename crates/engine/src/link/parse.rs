//! Reading the transport headers of the guest's packets. An error is the reason to count.

use etherparse::{IpNumber, UdpHeaderSlice};
use passt_autoconf::Querier;
use passt_inany::{Endpoint, Family, Port};
use passt_rules::Protocol;
use passt_tcp::Segment;
use passt_wire::{Bytes, Frame, Gso, Offload, Packet, UDP_HEADER};

use super::{DatagramBatch, Marks, icmp};
use crate::io::{Counter, LinkKey};

/// The most datagrams in one frame, as in Linux. It bounds the work that a frame can cause.
const MAX_SEGMENTS: usize = 128;
/// The ICMPv6 types of neighbour discovery.
const NDP_TYPES: std::ops::RangeInclusive<u8> = 133..=137;
/// It may answer the responder's search for the guest.
const ECHO_REPLY_V6: u8 = 129;
const ECN_BITS: u8 = 0b11;
const DHCP_PORT: u16 = 67;
const DHCPV6_PORT: u16 = 547;

#[inline]
pub(super) fn protocol(packet: &Packet<'_>) -> Result<Protocol, Counter> {
    match (IpNumber(packet.protocol), packet.from.family()) {
        (IpNumber::TCP, _) => Ok(Protocol::Tcp),
        (IpNumber::UDP, _) => Ok(Protocol::Udp),
        (IpNumber::ICMP, Family::V4) | (IpNumber::IPV6_ICMP, Family::V6) => Ok(Protocol::Icmp),
        _ => Err(Counter::Unsupported),
    }
}

#[inline]
pub(super) fn tcp<'a>(packet: &Packet<'a>) -> Result<(LinkKey, Segment<'a>), Counter> {
    let mut segment = Segment::parse(packet.payload).ok_or(Counter::Malformed)?;
    // ECN is for the host's kernel to negotiate with the peer.
    segment.traffic_class = packet.traffic_class & !ECN_BITS;
    let key = key_of(Protocol::Tcp, packet, segment.from, segment.to)?;
    packet
        .to
        .is_unicast()
        .then_some((key, segment))
        .ok_or(Counter::BadAddress)
}

/// The segment in `frame`, if that is all of a TCP packet.
#[inline]
pub(crate) fn segment_in(frame: Bytes<'_>) -> Option<(LinkKey, Segment<'_>)> {
    let packet = whole_packet(frame)?;
    (protocol(&packet) == Ok(Protocol::Tcp)).then(|| tcp(&packet).ok())?
}

/// The flow that `frame` is about, if it holds an ICMP error.
pub(crate) fn error_in(frame: Bytes<'_>) -> Option<LinkKey> {
    let packet = whole_packet(frame).filter(|packet| protocol(packet) == Ok(Protocol::Icmp))?;
    icmp::GuestError::parse(&packet).map(|(key, _)| key)
}

#[inline]
fn whole_packet(frame: Bytes<'_>) -> Option<Packet<'_>> {
    match Frame::parse(frame) {
        Ok((_, Frame::Ip(packet))) if packet.fragment.is_none() => Some(packet),
        _ => None,
    }
}

#[inline]
pub(super) fn udp<'a>(
    packet: &Packet<'a>,
    offload: Offload,
) -> Result<(LinkKey, DatagramBatch<'a>), Counter> {
    let mut buffer = [0; UDP_HEADER];
    let header =
        UdpHeaderSlice::from_slice(packet.payload.head(&mut buffer)).or(Err(Counter::Malformed))?;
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
        (_, len) if (UDP_HEADER..=packet.payload.len()).contains(&len) => (len, len - UDP_HEADER),
        _ => return Err(Counter::Malformed),
    };
    let datagrams = DatagramBatch {
        payload: packet.payload.take(len).skip(UDP_HEADER),
        segment,
        marks: Marks::of(packet),
    };
    Ok((key, datagrams))
}

pub(super) fn echo_request<'a>(
    packet: &Packet<'a>,
) -> Result<(LinkKey, DatagramBatch<'a>), Counter> {
    let mut buffer = [0; icmp::HEADER];
    let [kind, code, _, _, id_high, id_low, _, _] = *packet.payload.head(&mut buffer) else {
        return Err(Counter::Malformed);
    };
    if (kind, code) != (icmp::echo_types(packet.from.family()).0, 0) {
        return Err(Counter::Unsupported);
    }
    let guest = Endpoint::new(packet.from, Port(u16::from_be_bytes([id_high, id_low])));
    let mut request = DatagramBatch::one(packet.payload);
    request.marks = Marks::of(packet);
    Ok((
        LinkKey::new(Protocol::Icmp, guest, Endpoint::new(packet.to, Port::ANY)),
        request,
    ))
}

fn key_of(
    protocol: Protocol,
    packet: &Packet<'_>,
    from: Port,
    to: Port,
) -> Result<LinkKey, Counter> {
    if from == Port::ANY || to == Port::ANY {
        return Err(Counter::BadAddress);
    }
    Ok(LinkKey::new(
        protocol,
        Endpoint::new(packet.from, from),
        Endpoint::new(packet.to, to),
    ))
}

/// Whether the packet is neighbour discovery, or is for a DHCP server.
#[inline]
pub(super) fn is_autoconfiguration(packet: &Packet<'_>) -> bool {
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
        (IpNumber::IPV6_ICMP, Family::V6, _) => NDP_TYPES.contains(&kind) || kind == ECHO_REPLY_V6,
        _ => false,
    }
}

/// Whether the packet is IGMP or MLD.
#[inline]
pub(super) fn is_membership(packet: &Packet<'_>) -> bool {
    match (IpNumber(packet.protocol), packet.from.family()) {
        (IpNumber::IGMP, Family::V4) => true,
        (IpNumber::IPV6_ICMP, Family::V6) => {
            matches!(packet.payload.head(&mut [0]), &[kind] if Querier::is_mld(kind))
        }
        _ => false,
    }
}
