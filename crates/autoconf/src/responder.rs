//! Hands each frame to its protocol, and keeps the timers.

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use etherparse::{Icmpv6Slice, Icmpv6Type, TransportSlice};
use passt_inany::{Addr, Family};
use passt_wire::Mac;

use crate::advertiser::Advertiser;
use crate::frame::{self, Incoming, Request, Station};
use crate::guest::{GuestAddresses, is_link_local_v6};
use crate::{Config, arp, dhcp, dhcpv6, ndp};

/// The ICMPv6 types from router solicitation to redirect.
const NDP_TYPES: RangeInclusive<u8> = 133..=137;
/// How often, and how far apart, we look for an address that the guest formed in silence.
const PROBES: u8 = 3;
const PROBE_INTERVAL: Duration = Duration::from_secs(1);

/// Answers one guest's ARP, NDP, DHCP and DHCPv6, and learns its addresses from them.
#[derive(Debug)]
pub struct Responder {
    config: Config,
    guest: GuestAddresses,
    advertiser: Advertiser,
    probing: Option<AddressProbe>,
    /// When the link came up, while it is up. As a deadline it means "at once".
    up_since: Option<Instant>,
}

/// Looking for the guest's IPv6 address.
#[derive(Clone, Copy, Debug)]
struct AddressProbe {
    due: Instant,
    tries_left: u8,
}

impl Responder {
    /// `seed` spreads the times of router advertisements.
    pub fn new(config: Config, seed: u64) -> Self {
        Self {
            guest: GuestAddresses::new(&config),
            advertiser: Advertiser::new(&config, seed),
            probing: None,
            up_since: None,
            config,
        }
    }

    /// What the guest is told.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Changes the resolvers and the search list of later replies.
    ///
    /// If router advertisements carried the old ones, one that withdraws them becomes due.
    pub fn set_dns(&mut self, dns: Vec<Addr>, search: Vec<String>) {
        if self.advertiser.on_change(&self.config, &dns, &search)
            && let Some(at_once) = self.up_since
        {
            self.advertiser.schedule(&self.config, at_once);
        }
        self.config.dns = dns;
        self.config.search = search;
    }

    /// Where forwarded flows find the guest, unless that IP version is off.
    ///
    /// This is the address that it was given, until it turns out to use another of its own.
    #[inline]
    pub fn guest_address(&self, family: Family) -> Option<Addr> {
        self.guest.current(family)
    }

    /// The guest's IPv6 link-local address, once it has used it.
    pub fn guest_link_local(&self) -> Option<Addr> {
        self.guest.link_local()
    }

    /// Whether the guest was given `addr`, or has shown that it has it.
    pub fn guest_has(&self, addr: Addr) -> bool {
        self.guest.has(addr) || self.config.other_addresses.contains(&addr)
    }

    /// Whether the guest itself has said, by ARP or neighbour discovery, that it has `addr`.
    pub fn has_claimed(&self, addr: Addr) -> bool {
        self.guest.has_claimed(addr)
    }

    /// Whether the guest can be asked for its addresses of `family`.
    pub fn can_ask(&self, family: Family) -> bool {
        family == Family::V4 || self.config.ndp
    }

    /// Notes the unicast source of an ordinary packet from the guest, and asks the guest
    /// whether it is its own if we do not know.
    #[inline]
    pub fn on_source(&mut self, addr: Addr, now: Instant, send: &mut dyn FnMut(&[u8])) {
        if self.guest.current(addr.family()) != Some(addr) && self.guest.on_source(addr, now) {
            self.probe(addr, send);
        }
    }

    /// Notes an address that the guest used on the host from which it has migrated. It keeps
    /// its lease on that.
    pub fn on_migration(&mut self, addr: Addr) {
        self.guest.on_migration(addr);
    }

    /// Answers one whole Ethernet frame, if it calls for an answer.
    ///
    /// `mac_of` gives the Ethernet address to show for a neighbour. Returns
    /// whether the frame was for us, answered or not; if it was not, such as
    /// a DHCP datagram to a server elsewhere, it is ordinary traffic.
    pub fn respond(
        &mut self,
        frame: &[u8],
        mac_of: &dyn Fn(Addr) -> Mac,
        send: &mut dyn FnMut(&[u8]),
    ) -> bool {
        match frame::parse(frame) {
            Some(Incoming::Arp(Some(message))) => {
                self.guest.on_claim(message.sender_ipv4.into());
                send_if_any(arp::reply(&self.config, &message, mac_of), send);
                true
            }
            Some(Incoming::Arp(None)) => true,
            Some(Incoming::Ip(request)) => self.respond_to_ip(&request, mac_of, send),
            None => false,
        }
    }

    fn respond_to_ip(
        &mut self,
        request: &Request<'_>,
        mac_of: &dyn Fn(Addr) -> Mac,
        send: &mut dyn FnMut(&[u8]),
    ) -> bool {
        let (config, from, to) = (&self.config, request.from, request.to);
        let reply = match &request.transport {
            TransportSlice::Icmpv6(message) if NDP_TYPES.contains(&message.type_u8()) => {
                self.respond_to_ndp(from, message, mac_of)
            }
            TransportSlice::Icmpv6(message) if ndp::answers_roll_call(config, to, message) => {
                self.claim_v6(from.addr);
                None
            }
            TransportSlice::Udp(udp) => match udp.destination_port() {
                dhcp::SERVER_PORT if dhcp::is_server(config, to) => {
                    dhcp::reply(config, &self.guest, from, udp)
                }
                dhcpv6::SERVER_PORT if to == dhcpv6::SERVERS => {
                    dhcpv6::reply(config, &self.guest, from, udp)
                }
                _ => return false,
            },
            _ => return false,
        };
        if is_link_local_v6(from.addr) {
            self.guest.on_claim(from.addr);
        }
        send_if_any(reply, send);
        true
    }

    fn respond_to_ndp(
        &mut self,
        from: Station,
        message: &Icmpv6Slice<'_>,
        mac_of: &dyn Fn(Addr) -> Mac,
    ) -> Option<Vec<u8>> {
        if let Some(claim) = ndp::claim(from.addr, message) {
            // An interface checks its link-local address for duplicates when it starts.
            if from.addr.is_unspecified() && claim.is_link_local() {
                self.guest.forget_claims(Family::V6);
            }
            self.claim_v6(claim);
        }
        match message.icmp_type() {
            Icmpv6Type::RouterSolicitation if self.config.advertises() => {
                self.advertiser.on_sent();
                self.start_probing();
                ndp::advertise_router(&self.config, self.advertiser.withdrawn(), Some(from))
            }
            Icmpv6Type::NeighborSolicitation => {
                ndp::answer_solicitation(&self.config, from, message, mac_of)
            }
            _ => None,
        }
    }

    fn claim_v6(&mut self, addr: Addr) {
        let before = self.guest.current(Family::V6);
        self.guest.on_claim(addr);
        // The guest may have its fixed address too, and only not have said so.
        if self.guest.is_fixed(Family::V6) && self.guest.current(Family::V6) != before {
            self.start_probing();
        }
    }

    /// Asks a newly attached guest to show itself, and starts advertising.
    pub fn greet(&mut self, now: Instant, send: &mut dyn FnMut(&[u8])) {
        self.up_since = Some(now);
        for family in Family::ALL {
            self.guest.forget_claims(family);
            self.look_for_guest(family, send);
        }
        self.advertiser.schedule(&self.config, now);
    }

    /// Sends nothing unasked until the next [`greet`](Self::greet).
    pub fn stop(&mut self) {
        self.up_since = None;
        self.probing = None;
        self.advertiser.stop();
    }

    /// Tells the guest that the neighbour `addr` is at `mac`.
    pub fn announce(&self, addr: Addr, mac: Mac, send: &mut dyn FnMut(&[u8])) {
        if !addr.is_unicast() || self.guest_has(addr) {
            return;
        }
        let announcement = match addr.family() {
            Family::V4 => (self.config.families.v4).and_then(|_| arp::announcement(addr, mac)),
            Family::V6 => (self.config.ndp_network()).and_then(|_| ndp::announcement(addr, mac)),
        };
        send_if_any(announcement, send);
    }

    /// When [`on_timer`](Self::on_timer) next has work. Any call with `&mut self` may change it.
    pub fn next_deadline(&self) -> Option<Instant> {
        let probing = self.probing.map(|probing| probing.due);
        self.advertiser.due().into_iter().chain(probing).min()
    }

    /// Sends what is due: a router advertisement, or a question about the guest's address.
    pub fn on_timer(&mut self, now: Instant, send: &mut dyn FnMut(&[u8])) {
        if self.advertiser.due().is_some_and(|due| due <= now) {
            let withdrawn = self.advertiser.withdrawn();
            send_if_any(ndp::advertise_router(&self.config, withdrawn, None), send);
            self.advertiser.on_sent();
            self.advertiser.schedule(&self.config, now);
        }
        if let Some(probing) = self.probing.take_if(|probing| probing.due <= now)
            && !self.guest.has_claimed_assigned(Family::V6)
        {
            self.look_for_guest(Family::V6, send);
            self.probing = (probing.tries_left > 1).then(|| AddressProbe {
                due: now + PROBE_INTERVAL,
                tries_left: probing.tries_left - 1,
            });
        }
    }

    fn start_probing(&mut self) {
        self.probing = self.up_since.map(|at_once| AddressProbe {
            due: at_once,
            tries_left: PROBES,
        });
    }

    /// Asks for the address that the guest was given, and for any that it formed by SLAAC.
    pub fn look_for_guest(&self, family: Family, send: &mut dyn FnMut(&[u8])) {
        if let Some(network) = self.config.families[family] {
            self.probe(network.address.addr(), send);
        }
        if family == Family::V6 {
            send_if_any(ndp::roll_call(&self.config), send);
        }
    }

    #[cold]
    fn probe(&self, addr: Addr, send: &mut dyn FnMut(&[u8])) {
        let question = match addr.family() {
            Family::V4 => arp::who_has(&self.config, addr),
            Family::V6 => ndp::who_has(&self.config, addr),
        };
        send_if_any(question, send);
    }
}

pub(crate) fn send_if_any(frame: Option<Vec<u8>>, send: &mut dyn FnMut(&[u8])) {
    if let Some(frame) = frame {
        send(&frame);
    }
}
