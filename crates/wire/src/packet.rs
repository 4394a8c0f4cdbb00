//! Reading the Ethernet and IP headers of a guest's frame.

use etherparse::{EtherType, Ethernet2HeaderSlice, IpNumber, Ipv4HeaderSlice};
use etherparse::{Ipv6FragmentHeaderSlice, Ipv6HeaderSlice};
use passt_inany::{Addr, Family};

use crate::{Bytes, ETHERNET_HEADER, Mac};

/// The most IPv6 extension headers that are stepped over.
const MAX_EXTENSIONS: usize = 8;

/// Why a frame is dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ParseError {
    /// A header is cut short, or holds a value that it cannot.
    #[error("malformed header")]
    Malformed,
    /// The frame carries neither ARP nor IP.
    #[error("neither ARP nor IP")]
    Unsupported,
}

/// What a frame carries.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Frame<'a> {
    /// An ARP message, not looked into.
    Arp,
    /// An IPv4 or IPv6 packet.
    Ip(Packet<'a>),
}

/// An IP packet. Its header fields are copies, which the guest cannot change any more.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Packet<'a> {
    /// The source address.
    pub from: Addr,
    /// The destination address, of the same IP version.
    pub to: Addr,
    /// The TTL or hop limit.
    pub hop_limit: u8,
    /// The DSCP and ECN bits: IPv4's type of service, or IPv6's traffic class.
    pub traffic_class: u8,
    /// The IP protocol number of the payload.
    pub protocol: u8,
    /// Routers may not fragment it: IPv4's DF bit, and always so for IPv6.
    pub dont_fragment: bool,
    /// IPv4's identification.
    pub identification: Option<u16>,
    /// Set if the payload is only a piece.
    pub fragment: Option<Fragment>,
    /// What follows the IP headers, without the frame's padding.
    pub payload: Bytes<'a>,
}

/// Where a piece belongs in a fragmented packet.
#[derive(Clone, Copy, Debug)]
pub struct Fragment {
    pub(crate) id: u32,
    pub(crate) offset: etherparse::IpFragOffset,
    pub(crate) more: bool,
}

impl<'a> Frame<'a> {
    /// The sender's address and the content of `frame`.
    #[inline]
    pub fn parse(frame: Bytes<'a>) -> Result<(Mac, Self), ParseError> {
        let mut buffer = [0; ETHERNET_HEADER + 60];
        let head = frame.head(&mut buffer);
        let ethernet = Ethernet2HeaderSlice::from_slice(head).or(Err(ParseError::Malformed))?;
        let (head, packet) = (&head[ETHERNET_HEADER..], frame.skip(ETHERNET_HEADER));
        let content = match ethernet.ether_type() {
            EtherType::ARP => Some(Self::Arp),
            EtherType::IPV4 => parse_ipv4(head, packet).map(Self::Ip),
            EtherType::IPV6 => parse_ipv6(head, packet).map(Self::Ip),
            _ => return Err(ParseError::Unsupported),
        };
        Ok((
            Mac(ethernet.source()),
            content.ok_or(ParseError::Malformed)?,
        ))
    }
}

/// `len` bytes after the first `skip`, if there are that many.
fn exactly(bytes: Bytes<'_>, skip: usize, len: usize) -> Option<Bytes<'_>> {
    (bytes.len() >= skip + len).then(|| bytes.skip(skip).take(len))
}

#[inline]
fn parse_ipv4<'a>(head: &[u8], packet: Bytes<'a>) -> Option<Packet<'a>> {
    let header = Ipv4HeaderSlice::from_slice(head).ok()?;
    Some(Packet {
        from: header.source().into(),
        to: header.destination().into(),
        hop_limit: header.ttl(),
        traffic_class: header.dcp().value() << 2 | header.ecn().value(),
        protocol: header.protocol().0,
        dont_fragment: header.dont_fragment(),
        identification: Some(header.identification()),
        fragment: header.is_fragmenting_payload().then(|| Fragment {
            id: header.identification().into(),
            offset: header.fragments_offset(),
            more: header.more_fragments(),
        }),
        payload: exactly(
            packet,
            header.slice().len(),
            header.payload_len().ok()?.into(),
        )?,
    })
}

#[inline]
fn parse_ipv6<'a>(head: &[u8], packet: Bytes<'a>) -> Option<Packet<'a>> {
    let header = Ipv6HeaderSlice::from_slice(head).ok()?;
    let mut packet = Packet {
        from: header.source().into(),
        to: header.destination().into(),
        hop_limit: header.hop_limit(),
        traffic_class: header.traffic_class(),
        protocol: header.next_header().0,
        dont_fragment: true,
        identification: None,
        fragment: None,
        payload: exactly(packet, header.slice().len(), header.payload_length().into())?,
    };
    // A mapped address would pass for IPv4 from here on.
    if packet.from.family() == Family::V4 || packet.to.family() == Family::V4 {
        return None;
    }
    packet.skip_extensions().map(|()| packet)
}

impl Packet<'_> {
    /// Steps over IPv6 extension headers, up to the payload or the start of a fragment.
    fn skip_extensions(&mut self) -> Option<()> {
        for _ in 0..MAX_EXTENSIONS {
            let mut buffer = [0; 8];
            let len = match IpNumber(self.protocol) {
                _ if self.fragment.is_some() => return Some(()),
                IpNumber::IPV6_HEADER_HOP_BY_HOP
                | IpNumber::IPV6_ROUTE_HEADER
                | IpNumber::IPV6_DESTINATION_OPTIONS => {
                    (usize::from(*self.payload.head(&mut buffer).get(1)?) + 1) * 8
                }
                IpNumber::IPV6_FRAGMENTATION_HEADER => {
                    let head = self.payload.head(&mut buffer);
                    let header = Ipv6FragmentHeaderSlice::from_slice(head).ok()?;
                    self.fragment = header.is_fragmenting_payload().then(|| Fragment {
                        id: header.identification(),
                        offset: header.fragment_offset(),
                        more: header.more_fragments(),
                    });
                    head.len()
                }
                _ => return Some(()),
            };
            self.protocol = buffer[0];
            self.payload = exactly(self.payload, len, self.payload.len().checked_sub(len)?)?;
        }
        None
    }
}
