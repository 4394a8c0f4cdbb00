//! From a frame of the guest's to what it holds for a flow. An error is the reason to count.

use passt_rules::Protocol;
use passt_tcp::Segment;
use passt_wire::{Bytes, Frame, Offload, Packet, ParseError};

use super::icmp::GuestError;
use super::{DatagramBatch, GuestLink, parse};
use crate::io::{Counter, Env, LinkKey};

/// What a frame holds.
pub(crate) enum Input<'a> {
    Segment(LinkKey, Segment<'a>),
    /// UDP, or a whole echo request.
    Datagrams(LinkKey, DatagramBatch<'a>),
    /// An ICMP error about a packet of ours.
    Error(LinkKey, GuestError),
    /// IGMP or MLD.
    Membership(Packet<'a>),
    /// For [`GuestLink::reassemble`].
    Fragment(Packet<'a>),
    /// ARP, neighbour discovery or DHCP, which has been answered.
    Handled,
}

impl GuestLink {
    #[inline]
    pub(crate) fn read_frame<'a>(
        &mut self,
        frame: Bytes<'a>,
        offload: Offload,
        env: &mut Env,
    ) -> Result<Input<'a>, Counter> {
        let (mac, content) = Frame::parse(frame).map_err(|error| match error {
            ParseError::Unsupported => Counter::Unsupported,
            _ => Counter::Malformed,
        })?;
        if mac.is_unicast() {
            env.set_guest_mac(mac);
        }
        let Frame::Ip(packet) = content else {
            self.doubted.v4 = None;
            self.autoconfigure(frame, env);
            return Ok(Input::Handled);
        };
        self.guest_address(packet.from.family())
            .ok_or(Counter::Disabled)?;
        self.doubted[packet.from.family()].take_if(|addr| *addr == packet.from);
        if packet.fragment.is_some() {
            return Ok(Input::Fragment(packet));
        }
        if parse::is_autoconfiguration(&packet) && self.autoconfigure(frame, env) {
            return Ok(Input::Handled);
        }
        self.read_packet(packet, offload, env)
    }

    #[inline]
    fn read_packet<'a>(
        &mut self,
        packet: Packet<'a>,
        offload: Offload,
        env: &mut Env,
    ) -> Result<Input<'a>, Counter> {
        let (from, to) = (packet.from, packet.to);
        let is_from_one = from.is_unicast() && !from.is_loopback();
        if is_from_one {
            self.responder
                .on_source(from, env.now(), &mut |frame| env.outbox().push(frame));
        }
        // A report may come from a guest that has no address yet.
        if parse::is_membership(&packet) {
            return Ok(Input::Membership(packet));
        }
        if !is_from_one || to.is_loopback() || to.is_unspecified() {
            return Err(Counter::BadAddress);
        }
        let datagrams = |(key, batch)| Input::Datagrams(key, batch);
        match parse::protocol(&packet)? {
            Protocol::Tcp if self.carried.tcp => {
                parse::tcp(&packet).map(|(key, segment)| Input::Segment(key, segment))
            }
            Protocol::Udp if self.carried.udp => parse::udp(&packet, offload).map(datagrams),
            Protocol::Icmp => match GuestError::parse(&packet) {
                Some((key, error)) => Ok(Input::Error(key, error)),
                None if self.carried.icmp => parse::echo_request(&packet).map(datagrams),
                None => Err(Counter::Disabled),
            },
            _ => Err(Counter::Disabled),
        }
    }

    /// Keeps `fragment`. If that completes a packet, `deliver` gets what the packet holds.
    #[cold]
    pub(crate) fn reassemble(
        &mut self,
        fragment: &Packet<'_>,
        env: &mut Env,
        deliver: impl FnOnce(Input<'_>, &mut Self, &mut Env) -> Result<(), Counter>,
    ) -> Result<(), Counter> {
        let (mut reassembly, mut result) = (std::mem::take(&mut self.reassembly), Ok(()));
        let given_up = reassembly.add(fragment, env.now(), |packet| {
            let input = self.read_packet(packet, Offload::default(), env);
            result = input.and_then(|input| deliver(input, self, env));
        });
        self.reassembly = reassembly;
        env.count(Counter::Fragments, given_up);
        result
    }

    /// Returns whether the frame was for the responder.
    #[cold]
    fn autoconfigure(&mut self, frame: Bytes<'_>, env: &mut Env) -> bool {
        let (our_mac, mut buffer) = (self.our_mac(), vec![0; frame.len()]);
        let mac_of = |addr| self.neighbours.get(&addr).copied().unwrap_or(our_mac);
        self.responder
            .respond(frame.head(&mut buffer), &mac_of, &mut |reply| {
                env.outbox().push(reply)
            })
    }
}
