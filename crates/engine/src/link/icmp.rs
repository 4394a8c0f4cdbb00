//! ICMP errors for the guest, and from it.

use std::io;

use etherparse::IpNumber;
use passt_inany::{Addr, Endpoint, Family, Port};
use passt_linux::IcmpError;
use passt_rules::Protocol;
use passt_tcp::Seq;
use passt_wire::{
    Addressing, Bytes, ETHERNET_HEADER, MAX_HEADER, Offloads, Packet, Span, Transport,
};

use super::GuestLink;
use crate::io::{Counter, Env, LinkKey};

/// The length of an ICMP header, and of the part of any header that an error must quote.
pub(crate) const HEADER: usize = 8;
/// The most payload that an error quotes, so that it stays within IPv4's 576 bytes.
pub(crate) const MAX_QUOTE: usize = 512;

/// The types of an echo request and of its reply.
pub(crate) fn echo_types(family: Family) -> (u8, u8) {
    match family {
        Family::V4 => (8, 0),
        Family::V6 => (128, 129),
    }
}

/// Why a destination cannot be reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Unreachable {
    Network,
    Host,
    Port,
    Prohibited,
}

impl Unreachable {
    /// What a failure to connect or send says about the destination, if anything.
    pub(crate) fn from_error(error: &io::Error) -> Option<Self> {
        match error.raw_os_error()? {
            libc::ENETUNREACH | libc::ENETDOWN => Some(Self::Network),
            libc::EHOSTUNREACH | libc::EHOSTDOWN | libc::ETIMEDOUT => Some(Self::Host),
            libc::EACCES | libc::EPERM => Some(Self::Prohibited),
            _ => None,
        }
    }

    pub(crate) fn header(self, family: Family) -> [u8; HEADER] {
        let (kind, code) = match (family, self) {
            (Family::V4, Self::Network) => (3, 0),
            (Family::V4, Self::Host) => (3, 1),
            (Family::V4, Self::Port) => (3, 3),
            (Family::V4, Self::Prohibited) => (3, 13),
            (Family::V6, Self::Network) => (1, 0),
            (Family::V6, Self::Host) => (1, 3),
            (Family::V6, Self::Port) => (1, 4),
            (Family::V6, Self::Prohibited) => (1, 1),
        };
        [kind, code, 0, 0, 0, 0, 0, 0]
    }
}

/// Whether an error says that nothing listens on the port.
pub(crate) fn is_refusal(family: Family, kind: u8, code: u8) -> bool {
    Unreachable::Port.header(family)[..2] == [kind, code]
}

/// Whether an error says that a packet exceeds the path's MTU.
fn is_too_big(family: Family, kind: u8, code: u8) -> bool {
    matches!(
        (family, kind, code),
        (Family::V4, 3, 4) | (Family::V6, 2, _)
    )
}

/// An error that the guest has raised about a packet of ours.
#[derive(Clone, Copy, Debug)]
pub(crate) enum GuestError {
    /// Nothing listens on the port.
    Refused,
    /// The packet, which had `seq` if it was TCP, does not fit `mtu`.
    TooBig { mtu: u16, seq: Seq },
}

impl GuestError {
    /// The error in an ICMP `packet`, and the flow that it is about.
    pub(crate) fn parse(packet: &Packet<'_>) -> Option<(LinkKey, Self)> {
        let (family, mut buffer) = (packet.from.family(), [0; HEADER + 40 + HEADER]);
        let (header, quote) = packet
            .payload
            .head(&mut buffer)
            .split_first_chunk::<HEADER>()?;
        // It quotes our own headers, which have no options.
        let (number, from, to, transport) = match family {
            Family::V4 => (
                *quote.get(9)?,
                address::<4>(quote, 12)?,
                address::<4>(quote, 16)?,
                quote.get(20..)?,
            ),
            Family::V6 => (
                *quote.get(6)?,
                address::<16>(quote, 8)?,
                address::<16>(quote, 24)?,
                quote.get(40..)?,
            ),
        };
        let &[from_high, from_low, to_high, to_low, ref seq @ ..] =
            transport.first_chunk::<HEADER>()?;
        let protocol = match IpNumber(number) {
            IpNumber::TCP => Protocol::Tcp,
            IpNumber::UDP => Protocol::Udp,
            _ => return None,
        };
        let peer = Endpoint::new(from, Port(u16::from_be_bytes([from_high, from_low])));
        let guest = Endpoint::new(to, Port(u16::from_be_bytes([to_high, to_low])));
        let error = match *header {
            [kind, code, ..] if is_refusal(family, kind, code) => Self::Refused,
            [kind, code, .., high, low] if is_too_big(family, kind, code) => Self::TooBig {
                mtu: u16::from_be_bytes([high, low]).max(family.min_mtu()),
                seq: Seq(u32::from_be_bytes(*seq)),
            },
            _ => return None,
        };
        Some((LinkKey::new(protocol, guest, peer), error))
    }
}

fn address<const N: usize>(header: &[u8], offset: usize) -> Option<Addr>
where
    Addr: From<[u8; N]>,
{
    header.get(offset..)?.first_chunk().copied().map(Addr::from)
}

impl GuestLink {
    /// Tells the guest that what it sent on `key`, starting with `sent`, went nowhere.
    ///
    /// `sent` is a datagram's payload, a whole echo request, or a TCP sequence number.
    pub(crate) fn report_unreachable(
        &self,
        key: &LinkKey,
        why: Unreachable,
        sent: Bytes<'_>,
        env: &mut Env,
    ) {
        let family = key.peer.addr.family();
        let router = self.router[family].filter(|_| why != Unreachable::Port);
        self.send_error(
            key,
            router.unwrap_or(key.peer.addr),
            why.header(family),
            sent,
            env,
        );
    }

    /// Tells the guest that its SYN went nowhere. A reset must follow, since only Linux takes
    /// this for final (RFC 1122, 4.2.3.9).
    pub(crate) fn report_unreachable_syn(
        &self,
        key: &LinkKey,
        why: Unreachable,
        syn: Seq,
        env: &mut Env,
    ) {
        let seq = syn.0.to_be_bytes();
        self.report_unreachable(key, why, Bytes::new(&[seq[..].into()]), env);
    }

    /// Tells the guest that `sent` exceeds the path's `mtu`.
    pub(crate) fn report_too_big(&self, key: &LinkKey, mtu: u16, sent: Bytes<'_>, env: &mut Env) {
        let (family, [high, low]) = (key.peer.addr.family(), mtu.to_be_bytes());
        let [kind, code] = if family == Family::V4 { [3, 4] } else { [2, 0] };
        let from = self.router[family].unwrap_or(key.peer.addr);
        self.send_error(key, from, [kind, code, 0, 0, 0, 0, high, low], sent, env);
    }

    /// Passes on an error about the flow `key`. `router` is its sender as the guest knows that,
    /// unless it is the flow's peer.
    pub(crate) fn relay_error(
        &self,
        key: &LinkKey,
        error: &IcmpError<'_>,
        router: Option<Addr>,
        env: &mut Env,
    ) {
        let quote = [Span::from(error.about.payload)];
        let (family, sent) = (key.peer.addr.family(), Bytes::new(&quote));
        if family != error.offender.family() {
            if is_refusal(error.offender.family(), error.kind, error.code) {
                self.report_unreachable(key, Unreachable::Port, sent, env);
            }
            return;
        }
        let mut header = [error.kind, error.code, 0, 0, 0, 0, 0, 0];
        if is_too_big(family, error.kind, error.code) {
            header[4..].copy_from_slice(&error.info.to_be_bytes());
        }
        self.send_error(key, router.unwrap_or(key.peer.addr), header, sent, env);
    }

    fn send_error(
        &self,
        key: &LinkKey,
        from: Addr,
        header: [u8; HEADER],
        sent: Bytes<'_>,
        env: &mut Env,
    ) {
        let mut addressing = env.addressing(key, self.mac_of(from));
        let (mut buffer, mut copy) = ([0; MAX_HEADER], [0; MAX_QUOTE]);
        let (headers, payload) =
            rebuild(&addressing, key.protocol, sent.take(MAX_QUOTE), &mut buffer);
        let quote = [headers.into(), payload.head(&mut copy).into()];
        addressing.from.addr = from;
        env.count(Counter::IcmpErrors, 1);
        // The outbox counts what it drops.
        let _ = addressing.send(env.outbox(), Transport::Icmp, &header, Bytes::new(&quote));
    }
}

/// The headers that the guest must have sent, from IP on, and the payload after them.
fn rebuild<'a, 'b>(
    to_guest: &Addressing,
    protocol: Protocol,
    sent: Bytes<'b>,
    buffer: &'a mut [u8; MAX_HEADER],
) -> (&'a [u8], Bytes<'b>) {
    let mut from_guest = *to_guest;
    std::mem::swap(&mut from_guest.from, &mut from_guest.to);
    let start = from_guest.header_len();
    let (transport, len, payload) = match protocol {
        Protocol::Udp => (Transport::Udp { segment: u16::MAX }, HEADER, sent),
        Protocol::Icmp => {
            sent.copy_to(&mut buffer[start..start + HEADER]);
            // The ping socket has put its own identifier there.
            buffer[start + 4..start + 6].copy_from_slice(&from_guest.from.port.0.to_be_bytes());
            (Transport::Icmp, HEADER, sent.skip(HEADER))
        }
        Protocol::Tcp => {
            sent.copy_to(&mut buffer[start + 4..start + 8]);
            // A header of five words, with SYN set.
            buffer[start + 12..start + 14].copy_from_slice(&[0x50, 0x02]);
            (Transport::Tcp { segment: u16::MAX }, 20, Bytes::default())
        }
    };
    from_guest.seal(
        &mut buffer[..start + len],
        transport,
        payload,
        Offloads::empty(),
    );
    (&buffer[ETHERNET_HEADER..start + len], payload)
}
