//! ARP, NDP, DHCP and DHCPv6 requests, under any configuration.
//!
//! A request gets one reply at most. That is well formed down to its options, fits
//! the smallest link, belongs to the request and comes from a service that is on.

#![no_main]

use arbitrary::Arbitrary;
use etherparse::{IpNumber, TransportSlice};
use passt_autoconf::{Config, DEFAULT_MAC, Responder};
use passt_fuzz::frames::{self, address, datagram, packet};
use passt_fuzz::{Blob, Damage, Steps, sealed_target};
use passt_inany::Addr;
use passt_testkit::frames::arp_request;
use passt_wire::ETHERNET_HEADER;

const DHCP_HEADER: usize = 236;
const COOKIE: [u8; 4] = [99, 130, 83, 99];
/// By its index for [`address`].
const ALL_SERVERS: u8 = 6;

/// Labels, as a letter and a length each.
#[derive(Arbitrary, Debug)]
struct Name(Blob<10>);

impl Name {
    fn text(&self) -> String {
        let label =
            |&[letter, len]: &[u8; 2]| char::from(letter).to_string().repeat(usize::from(len % 66));
        self.0
            .0
            .as_chunks()
            .0
            .iter()
            .map(label)
            .collect::<Vec<_>>()
            .join(".")
    }
}

#[derive(Arbitrary, Debug)]
struct Settings {
    off: [bool; 4],
    mtu: Option<u16>,
    resolvers: [u8; 2],
    hostname: Option<Name>,
    fqdn: Option<Name>,
    search: Vec<Name>,
    boot: Option<Name>,
}

impl Settings {
    fn config(&self) -> Config {
        let mut config = frames::guest_config();
        [config.dhcp, config.dhcpv6, config.ndp, config.ra] = self.off.map(|off| !off);
        config.mtu = self.mtu;
        for (v6, count) in [false, true].into_iter().zip(self.resolvers) {
            config
                .dns
                .extend(vec![Addr::from(address(v6, 1)); count.into()]);
        }
        config.hostname = self.hostname.as_ref().map(Name::text);
        config.fqdn = self.fqdn.as_ref().map(Name::text);
        config.search = self.search.iter().map(Name::text).collect();
        let boot = self.boot.as_ref().and_then(|name| name.text().parse().ok());
        config.boot = boot.into_iter().collect();
        config
    }
}

#[derive(Arbitrary, Debug)]
enum Option6 {
    OurServer,
    /// Asks for this many copies of an address.
    Association(u8, u8),
    Other(u8, Blob<140>),
}

fn option6(code: u8, value: &[u8]) -> Vec<u8> {
    [&[0, code][..], &(value.len() as u16).to_be_bytes(), value].concat()
}

impl Option6 {
    fn bytes(&self) -> Vec<u8> {
        match self {
            Self::OurServer => {
                option6(2, &[&[0, 1, 0, 1, 0, 0, 0, 0][..], &DEFAULT_MAC.0].concat())
            }
            Self::Association(index, count) => {
                let wish = option6(5, &[&octets(*index)[..], &[0; 8]].concat());
                option6(
                    3,
                    &[vec![0; 12], wish.repeat(usize::from(count % 64))].concat(),
                )
            }
            Self::Other(code, value) => option6(*code, &value.0),
        }
    }
}

fn octets(index: u8) -> [u8; 16] {
    Addr::from(address(true, index)).octets()
}

#[derive(Arbitrary, Debug)]
enum Request {
    Arp {
        target: u8,
    },
    Ndp {
        kind: u8,
        to: u8,
        target: u8,
        options: Blob<32>,
    },
    Dhcp {
        head: [u8; 15],
        kind: Option<u8>,
        options: Vec<(u8, Blob<20>)>,
    },
    Dhcpv6 {
        head: [u8; 4],
        options: Vec<Option6>,
    },
    Raw(Blob<255>),
}

impl Request {
    fn frame(&self, from: u8) -> Vec<u8> {
        let udp = |v6, ports: [u16; 2], message: &[u8]| {
            packet(
                address(v6, from),
                address(v6, ALL_SERVERS),
                IpNumber::UDP,
                &datagram(ports[0], ports[1], message),
            )
        };
        match self {
            Self::Arp { target } => arp_request(address(false, from), address(false, *target)),
            Self::Ndp {
                kind,
                to,
                target,
                options,
            } => {
                let message = [
                    &[133 + kind % 5, 0, 0, 0, 0, 0, 0, 0][..],
                    &octets(*target),
                    &options.0,
                ]
                .concat();
                packet(
                    address(true, from),
                    address(true, *to),
                    IpNumber::IPV6_ICMP,
                    &message,
                )
            }
            Self::Dhcp {
                head,
                kind,
                options,
            } => {
                let mut message = [&[1][..], head, &[0; DHCP_HEADER - 16], &COOKIE].concat();
                message.extend(kind.iter().flat_map(|kind| [53, 1, kind % 10]));
                for (code, Blob(value)) in options {
                    message.extend([&[*code, value.len() as u8], &value[..]].concat());
                }
                udp(false, [68, 67], &message)
            }
            Self::Dhcpv6 { head, options } => {
                let options: Vec<_> = options.iter().map(Option6::bytes).collect();
                udp(true, [546, 547], &[&head[..], &options.concat()].concat())
            }
            Self::Raw(frame) => frame.0.clone(),
        }
    }
}

/// Asserts that `options` divide exactly, given the whole length of the first.
fn walk(mut options: &[u8], len_of_first: fn(&[u8]) -> usize) {
    while !options.is_empty() {
        let len = len_of_first(options);
        assert!((1..=options.len()).contains(&len), "a malformed option");
        options = &options[len..];
    }
}

fn check_reply(config: &Config, request: &[u8], reply: &[u8]) {
    let asked = || match etherparse::SlicedPacket::from_ethernet(request)
        .unwrap()
        .transport
    {
        Some(TransportSlice::Udp(udp)) => udp.payload(),
        other => panic!("a datagram answers {other:?}"),
    };
    assert!(reply.len() <= ETHERNET_HEADER + 1280);
    match frames::verify(reply).transport {
        Some(TransportSlice::Udp(udp)) if udp.source_port() == 67 => {
            let message = udp.payload();
            assert!(config.dhcp && reply.len() <= ETHERNET_HEADER + 576);
            assert_eq!(message[4..8], asked()[4..8], "the transaction");
            walk(
                message[DHCP_HEADER..].strip_prefix(&COOKIE).unwrap(),
                |options| match options {
                    [255, padding @ ..] if padding.iter().all(|&byte| byte == 0) => options.len(),
                    [_, len, rest @ ..] if rest.len() > usize::from(*len) => 2 + usize::from(*len),
                    _ => 0,
                },
            );
        }
        Some(TransportSlice::Udp(udp)) => {
            assert!(config.dhcpv6 && udp.source_port() == 547);
            assert_eq!(udp.payload()[1..4], asked()[1..4], "the transaction");
            walk(&udp.payload()[4..], |options| {
                4 + usize::from(u16::from_be_bytes([options[2], options[3]]))
            });
        }
        Some(TransportSlice::Icmpv6(message)) => {
            let start = match message.type_u8() {
                134 if config.ra => 8,
                136 => 16,
                kind => panic!("a message of type {kind}"),
            };
            assert!(config.ndp);
            walk(&message.payload()[start..], |options| {
                8 * usize::from(options[1])
            });
        }
        None => assert_ne!(
            reply[28..32],
            [192, 0, 2, 2],
            "ARP claims the guest's address"
        ),
        other => panic!("{other:?}"),
    }
}

sealed_target!(check: (Settings, Steps<(Request, u8, Damage)>));

fn check((settings, requests): (Settings, Steps<(Request, u8, Damage)>)) {
    let config = settings.config();
    let mut responder = Responder::new(config.clone(), 0);
    for (request, from, damage) in requests.0 {
        let (request, mut replies) = (damage.apply(request.frame(from)), 0);
        let is_taken = responder.respond(&request, &|_| DEFAULT_MAC, &mut |reply| {
            replies += 1;
            check_reply(&config, &request, reply);
        });
        assert!(replies <= usize::from(is_taken));
    }
}
