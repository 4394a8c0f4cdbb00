//! The guest's network, frames from the guest, and a check of those that it is sent.

use std::net::IpAddr;

use etherparse::{IpNumber, NetSlice, SlicedPacket, TransportSlice};
use passt_autoconf::{Config, Network};
use passt_inany::{Addr, Prefix};
use passt_testkit::frames::{GUEST_MAC, OUR_MAC};
use passt_testkit::{GATEWAY4, GATEWAY6, HOST4, HOST6};
use passt_wire::{ETHERNET_HEADER, MAX_FRAME};

use crate::pick;

/// Tells the guest the addresses of a lab's host.
pub fn guest_config() -> Config {
    let network = |address: IpAddr, len, gateway: IpAddr| {
        Network::new(
            Prefix::new(address.into(), len).unwrap(),
            Some(gateway.into()),
        )
    };
    let mut config = Config::default();
    config.families.v4 = Some(network(HOST4, 24, GATEWAY4));
    config.families.v6 = Some(network(HOST6, 64, GATEWAY6));
    config
}

/// An address with a meaning of its own. 0 is the guest's, and 1 its gateway's.
pub fn address(v6: bool, index: u8) -> IpAddr {
    let choices = [
        ("192.0.2.2", "2001:db8:1::2"),
        ("192.0.2.1", "2001:db8:1::1"),
        ("192.0.2.3", "fe80::2"),
        ("198.51.100.1", "fe80::1"),
        ("0.0.0.0", "::"),
        ("127.0.0.1", "::1"),
        ("255.255.255.255", "ff02::1:2"),
        ("224.0.0.251", "::ffff:127.0.0.1"),
    ];
    let choice = pick(&choices, index);
    if v6 { choice.1 } else { choice.0 }.parse().unwrap()
}

/// A frame with an IP packet. A length that does not fit its field wraps.
pub fn packet(from: IpAddr, to: IpAddr, protocol: IpNumber, payload: &[u8]) -> Vec<u8> {
    build(from, to, protocol, payload, None)
}

/// Where a fragment belongs.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub id: u16,
    /// A multiple of eight.
    pub offset: u16,
    pub more: bool,
}

/// A frame with an IP packet or, given its place, with a fragment of one.
pub fn build(
    from: IpAddr,
    to: IpAddr,
    IpNumber(mut protocol): IpNumber,
    payload: &[u8],
    place: Option<Place>,
) -> Vec<u8> {
    let word = |value: usize| (value as u16).to_be_bytes();
    let [source, destination] = [from, to].map(|addr| Addr::from(addr).octets());
    let (id, offset, more) = place.map_or((0, 0, 0), |place| {
        (
            place.id.into(),
            place.offset.into(),
            usize::from(place.more),
        )
    });
    let header = if from.is_ipv4() {
        let words = [
            0x0800,
            0x4500,
            20 + payload.len(),
            id,
            more << 13 | offset >> 3,
        ]
        .map(word);
        let rest = [64, protocol, 0, 0];
        [
            words.as_flattened(),
            &rest,
            &source[12..],
            &destination[12..],
        ]
        .concat()
    } else {
        let mut extension = Vec::new();
        if place.is_some() {
            extension.extend([[protocol, 0], word(offset | more), [0; 2], word(id)].as_flattened());
            protocol = IpNumber::IPV6_FRAGMENTATION_HEADER.0;
        }
        let words = [0x86dd, 0x6000, 0, extension.len() + payload.len()].map(word);
        [
            words.as_flattened(),
            &[protocol, 255],
            &source,
            &destination,
            &extension,
        ]
        .concat()
    };
    [&OUR_MAC[..], &GUEST_MAC, &header, payload].concat()
}

/// A UDP header without a checksum, and `payload`.
pub fn datagram(from: u16, to: u16, payload: &[u8]) -> Vec<u8> {
    let header = [from, to, (8 + payload.len()) as u16, 0].map(u16::to_be_bytes);
    [header.as_flattened(), payload].concat()
}

/// Asserts that a frame for the guest is well formed, checksums included, and returns its parts.
pub fn verify(frame: &[u8]) -> SlicedPacket<'_> {
    assert!((ETHERNET_HEADER..=MAX_FRAME).contains(&frame.len()));
    let packet = SlicedPacket::from_ethernet(frame).expect("a malformed frame");
    let (from, to): (Addr, Addr) = match packet.net.as_ref().expect("neither ARP nor IP") {
        NetSlice::Arp(_) => return packet,
        NetSlice::Ipv4(ip) => {
            let header = ip.header();
            assert_eq!(sum(&[header.slice()]), 0, "a wrong IP checksum");
            (header.source().into(), header.destination().into())
        }
        NetSlice::Ipv6(ip) => (
            ip.header().source().into(),
            ip.header().destination().into(),
        ),
    };
    let payload = packet.ip_payload().unwrap();
    let skip = if from.to_v4().is_some() { 12 } else { 0 };
    let rest = [payload.ip_number.0.into(), payload.payload.len() as u16].map(u16::to_be_bytes);
    let pseudo = [
        &from.octets()[skip..],
        &to.octets()[skip..],
        rest.as_flattened(),
    ]
    .concat();
    let total = match &packet.transport {
        None => 0,
        Some(TransportSlice::Udp(udp)) if udp.checksum() == 0 && skip > 0 => 0,
        Some(TransportSlice::Icmpv4(_) | TransportSlice::Igmp(_)) => sum(&[payload.payload]),
        Some(_) => sum(&[&pseudo, payload.payload]),
    };
    assert_eq!(total, 0, "a wrong checksum in {packet:?}");
    packet
}

fn sum(parts: &[&[u8]]) -> u16 {
    let start = etherparse::checksum::Sum16BitWords::new();
    let sum = parts.iter().fold(start, |sum, part| sum.add_slice(part));
    sum.ones_complement()
}
