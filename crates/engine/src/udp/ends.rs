//! One end of a datagram flow: on the link, on a socket, or with the resolvers.

use std::io;

use passt_inany::{Addr, Endpoint, Family};
use passt_linux::Envelope;
use passt_rules::Protocol;
use passt_wire::{Bytes, ETHERNET_HEADER, MAX_FRAME, Mac, Offloads, Sink, Transport, UDP_HEADER};

use super::resolvers::Resolvers;
use super::sockets::Sockets;
use crate::io::{Env, Key, LinkKey, Side, SocketId, SocketKey, Spill};
use crate::link::icmp::{self, Unreachable};
use crate::link::{DatagramBatch, GuestLink};
use crate::policy::{Context, is_discovery_port};

/// The MTU of a guest that was told none.
const ETHERNET_MTU: u16 = 1500;
/// The UDP payload that fits every IPv6 link.
const SAFE_PAYLOAD_V6: usize = 1280 - 40 - UDP_HEADER;

#[derive(Debug)]
pub(super) enum End {
    Link(LinkEnd),
    Socket(SocketEnd),
    Resolvers(Box<Resolvers>),
    /// The flow waits for a verdict, or we answer all its queries ourselves.
    None,
}

impl End {
    pub(super) fn key(&self) -> Option<Key> {
        match self {
            Self::Link(end) => Some(Key::Link(end.key)),
            Self::Socket(end) => Some(Key::Socket(end.key)),
            Self::Resolvers(_) | Self::None => None,
        }
    }

    pub(super) fn sockets(&self) -> impl Iterator<Item = SocketId> {
        let (own, resolvers) = match self {
            Self::Socket(end) => (Some(end.key.socket), None),
            Self::Resolvers(resolvers) => (None, Some(resolvers.sockets())),
            Self::Link(_) | Self::None => (None, None),
        };
        own.into_iter().chain(resolvers.into_iter().flatten())
    }

    /// Whom we talk to here, and who we are to them.
    pub(super) fn endpoints(&self, sockets: &Sockets) -> Option<(Endpoint, Endpoint)> {
        match self {
            Self::Link(end) => Some((end.key.guest, end.key.peer)),
            Self::Socket(end) => Some((end.key.peer, end.key.local)),
            Self::Resolvers(resolvers) => resolvers.endpoints(sockets),
            Self::None => None,
        }
    }

    /// Tells a sender on the link that `sent` went nowhere, unless that was for many
    /// (RFC 1122, section 3.2.2).
    pub(super) fn report_unreachable(
        &self,
        why: Unreachable,
        sent: Bytes<'_>,
        cx: &mut Context<'_>,
    ) {
        if let Self::Link(end) = self
            && !cx.gate.topology().is_multipoint(end.key.peer.addr)
        {
            cx.link.report_unreachable(&end.key, why, sent, cx.env);
        }
    }
}

/// How datagrams to a group or a broadcast address are sent.
#[derive(Clone, Copy, Debug)]
pub(super) struct Multipoint {
    /// The rules let the host itself have a copy.
    pub(super) may_reach_host: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct SocketEnd {
    key: SocketKey,
    /// The address to send from, if not the socket's own or the kernel's choice.
    source: Option<Addr>,
    /// The interface of a link-local peer.
    scope: u32,
    /// The interface to leave by, or 0 for the socket's own or the kernel's choice.
    interface: u32,
    multipoint: Option<Multipoint>,
}

impl SocketEnd {
    pub(super) fn new(key: SocketKey, source: Option<Addr>, scope: u32) -> Self {
        Self {
            key,
            source,
            scope,
            interface: 0,
            multipoint: None,
        }
    }

    /// The same end, leaving by `interface` unless that is 0.
    pub(super) fn routed(self, interface: u32, multipoint: Option<Multipoint>) -> Self {
        let scope = if interface == 0 {
            self.scope
        } else {
            interface
        };
        Self {
            scope,
            interface,
            multipoint,
            ..self
        }
    }

    pub(super) fn key(&self) -> &SocketKey {
        &self.key
    }

    pub(super) fn interface(&self) -> u32 {
        self.interface
    }

    pub(super) fn is_multipoint(&self) -> bool {
        self.multipoint.is_some()
    }

    /// The MTU of the host's route to the peer.
    pub(super) fn path_mtu(&self, cx: &mut Context<'_>) -> Option<u16> {
        let topology = cx.gate.topology();
        let socket = topology
            .socket_for(
                &topology.target(Side::Host, self.key.peer),
                Protocol::Udp,
                cx.env,
            )
            .ok()?;
        socket.connect(self.key.peer, self.scope).ok()?;
        socket.kernel()?.path_mtu(self.key.peer.addr.family()).ok()
    }

    #[inline]
    pub(super) fn send(
        &self,
        batch: DatagramBatch<'_>,
        sockets: &mut Sockets,
        cx: &mut Context<'_>,
    ) -> io::Result<()> {
        let SocketKey {
            socket,
            local,
            peer,
        } = self.key;
        let mut envelope = Envelope::new(peer, self.scope);
        envelope.from = self.source;
        envelope.interface = self.interface;
        envelope.hop_limit = batch.marks.hop_limit;
        envelope.traffic_class = batch.marks.traffic_class;
        // On a port that we share with the host, we may get what we send to the host.
        let is_to_own_port = peer.port == local.port
            && is_discovery_port(peer.port)
            && cx.gate.topology().host().owns(peer.addr);
        if self.is_multipoint() || is_to_own_port {
            let mut buffer = vec![0; batch.segment];
            for payload in batch.split() {
                sockets
                    .echoes()
                    .on_sent(local.port, peer, payload.head(&mut buffer), cx.env.now());
            }
        }
        let shared = sockets.get_mut(socket).ok_or(io::ErrorKind::NotConnected)?;
        if let Some(multipoint) = self.multipoint.filter(|_| peer.addr.is_multicast()) {
            shared.set_loop(multipoint.may_reach_host)?;
        }
        shared.send(socket, envelope, batch, cx.env)
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct LinkEnd {
    key: LinkKey,
    peer_mac: Mac,
    /// Where frames go, if not to the guest's own MAC address.
    to_mac: Option<Mac>,
    /// The link's MTU, or less if the guest has reported a narrower path behind it.
    mtu: u16,
}

impl LinkEnd {
    pub(super) fn new(key: LinkKey, link: &GuestLink) -> Self {
        let mtu = link.mtu().unwrap_or(ETHERNET_MTU);
        Self {
            key,
            peer_mac: link.mac_of(key.peer.addr),
            to_mac: None,
            mtu: mtu.min((MAX_FRAME - ETHERNET_HEADER) as u16),
        }
    }

    pub(super) fn key(&self) -> &LinkKey {
        &self.key
    }

    /// The same end, for datagrams that come from `peer`.
    pub(super) fn with_peer(mut self, peer: Endpoint, link: &GuestLink) -> Self {
        self.key.peer = peer;
        self.peer_mac = link.mac_of(peer.addr);
        self
    }

    /// The same end, for datagrams to a group or a broadcast address.
    pub(super) fn for_many(mut self, addr: Addr) -> Self {
        self.key.guest.addr = addr;
        self.to_mac = Some(match addr.is_multicast() {
            true => Mac::of_group(addr),
            false => Mac::BROADCAST,
        });
        self
    }

    pub(super) fn lower_mtu(&mut self, mtu: u16) {
        self.mtu = self.mtu.min(mtu);
    }

    /// Sends the guest UDP payloads, or a whole echo reply. Without `link`, they wait in the outbox.
    #[inline]
    pub(super) fn send(
        &self,
        mut batch: DatagramBatch<'_>,
        mut link: Option<&mut dyn Sink>,
        env: &mut Env,
    ) {
        // An IPv6 router in the guest drops a whole frame if its first datagram is too big.
        // A shorter last one might have passed, so it gets a frame of its own.
        let may_be_too_big =
            self.key.guest.addr.family() == Family::V6 && batch.segment > SAFE_PAYLOAD_V6;
        let tail = may_be_too_big.then(|| batch.take_short_tail());
        for part in std::iter::once(batch).chain(tail.flatten()) {
            self.send_joined(part, link.as_deref_mut().map(|link| link as _), env);
        }
    }

    #[inline]
    fn send_joined(
        &self,
        mut batch: DatagramBatch<'_>,
        link: Option<&mut dyn Sink>,
        env: &mut Env,
    ) {
        let mut addressing = env.addressing(&self.key, self.peer_mac);
        // A router in the guest may have to fragment, as one on the way to the host may have.
        addressing.dont_fragment = false;
        addressing.traffic_class = batch.marks.traffic_class;
        addressing.to_mac = self.to_mac.unwrap_or(addressing.to_mac);
        let mtu = usize::from(self.mtu);
        let room = (mtu + ETHERNET_HEADER).saturating_sub(addressing.header_len() + UDP_HEADER);

        let mut header = [0; UDP_HEADER];
        let mut transport = Transport::Udp {
            segment: batch.segment as u16,
        };
        if self.key.protocol == Protocol::Icmp {
            // The ping socket has put its own identifier there.
            batch.payload.copy_to(&mut header);
            header[4..6].copy_from_slice(&self.key.guest.port.0.to_be_bytes());
            batch = DatagramBatch::one(batch.payload.skip(icmp::HEADER));
            transport = Transport::Icmp;
        }
        let first_id = env.take_serials(batch.count() as u32);
        let link = &mut Spill {
            link: link.map(|link| link as &mut dyn Sink),
            outbox: env.outbox(),
        };
        // The outbox counts what it drops.
        if batch.segment <= room && link.offloads().contains(Offloads::CHECKSUM | Offloads::USO) {
            addressing.identification = first_id as u16;
            let _ = addressing.send(link, transport, &header, batch.payload);
            return;
        }
        for (index, payload) in batch.split().enumerate() {
            let id = first_id.wrapping_add(index as u32);
            addressing.identification = id as u16;
            let _ = match payload.len() <= room {
                true => addressing.send(link, transport, &header, payload),
                false => addressing.send_fragments(link, transport, header, payload, mtu, id),
            };
        }
    }
}
