//! ICMP errors for the guest.

use std::io;

use passt_inany::{Addr, Endpoint, Family};
use passt_linux::IcmpError;
use passt_rules::Protocol;
use passt_tap::{Bytes, ETHERNET_HEADER, MAX_HEADER, Offloads, Route, Span, Transport};

use crate::counters::Counter;
use crate::flow::Key;
use crate::state::State;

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

impl State {
    /// Tells the guest that what it sent on `key`, starting with `sent`, went nowhere.
    ///
    /// `sent` is a datagram's payload, a whole echo request, or a TCP sequence number.
    pub(crate) fn report_unreachable(&mut self, key: &Key, why: Unreachable, sent: Bytes<'_>) {
        let family = key.local.addr.family();
        let router = self.config.translation.aliases[family]
            .ours
            .filter(|_| why != Unreachable::Port);
        self.send_icmp_error(
            key,
            router.unwrap_or(key.local.addr),
            why.header(family),
            sent,
        );
    }

    /// Passes on an error about the flow `key`, which really goes to `peer`.
    pub(crate) fn relay_icmp_error(&mut self, key: &Key, peer: Addr, error: &IcmpError<'_>) {
        let quote = [Span::from(error.about.payload)];
        let (family, sent) = (key.local.addr.family(), Bytes::new(&quote));
        if family != error.offender.family() {
            if is_refusal(error.offender.family(), error.kind, error.code) {
                self.report_unreachable(key, Unreachable::Port, sent);
            }
            return;
        }
        let offender = Some(error.offender).filter(|offender| *offender != peer);
        let from = offender
            .and_then(|router| self.shown_as(router))
            .unwrap_or(key.local.addr);
        let is_about_mtu = matches!(
            (family, error.kind, error.code),
            (Family::V4, 3, 4) | (Family::V6, 2, _)
        );
        let [a, b, c, d] = if is_about_mtu {
            error.info.to_be_bytes()
        } else {
            [0; 4]
        };
        self.send_icmp_error(key, from, [error.kind, error.code, 0, 0, a, b, c, d], sent);
    }

    fn send_icmp_error(&mut self, key: &Key, from: Addr, header: [u8; HEADER], sent: Bytes<'_>) {
        if !key.local.addr.is_unicast() {
            return;
        }
        let to_guest = self.guest.route(key, self.guest.mac_of(from));
        let mut buffer = [0; MAX_HEADER];
        let (headers, payload) =
            rebuild(&to_guest, key.protocol, sent.take(MAX_QUOTE), &mut buffer);
        let mut copy = [0; MAX_QUOTE];
        let quote = [headers.into(), payload.head(&mut copy).into()];

        let mut route = to_guest;
        route.from = Endpoint::new(from, key.local.port);
        self.counters.add(Counter::IcmpErrors, 1);
        // The outbox counts what it drops.
        let _ = route.send(
            &mut self.outbox,
            Transport::Icmp,
            &header,
            Bytes::new(&quote),
        );
    }
}

/// The headers that the guest must have sent, from IP on, and the payload after them.
fn rebuild<'a, 'b>(
    to_guest: &Route,
    protocol: Protocol,
    sent: Bytes<'b>,
    buffer: &'a mut [u8; MAX_HEADER],
) -> (&'a [u8], Bytes<'b>) {
    let mut from_guest = *to_guest;
    (from_guest.from, from_guest.to) = (to_guest.to, to_guest.from);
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
