//! ARP, NDP, DHCP, DHCPv6, IGMP and MLD for one guest: request in, reply out.
//!
//! This crate is internal: its interface changes freely.
//!
//! The guest is alone on its link, and we are everybody else. A [`Responder`]
//! therefore answers for every address but the guest's own, and its DHCP
//! servers keep no leases: there is one address to give, and it never expires.
//! It also learns which addresses the guest really has. A [`Querier`] learns
//! which multicast groups the guest listens to.
//!
//! Nothing here makes a system call. The caller passes in frames, the time and
//! a random seed, and gets finished Ethernet frames, checksums included,
//! through a `send` function. Checksums of incoming frames are not checked,
//! because guests leave them to an offload. A malformed request gets no reply.
//!
//! The caller's side of the contract:
//!
//! - [`Responder::respond`] for each ARP frame, ICMPv6 message of type 129 or 133
//!   to 137, IPv4 datagram to port 67 and IPv6 datagram to port 547;
//! - [`Responder::on_source`] for each other packet;
//! - [`Querier::on_message`] for each IGMP and MLD message;
//! - [`Responder::greet`] when a link comes up, [`Responder::stop`] when it goes down;
//! - [`Responder::on_timer`] at [`Responder::next_deadline`], and the same for the querier.
//!
//! ```
//! use passt_autoconf::{Config, DEFAULT_MAC, Network, Responder};
//!
//! let mut config = Config::default();
//! config.families.v4 = Some(Network::new("192.0.2.2/24".parse()?, Some("192.0.2.1".parse()?)));
//! let mut responder = Responder::new(config, 7);
//!
//! let guest_mac = [0x52, 0x54, 0, 0x12, 0x34, 0x56];
//! let who_has_the_gateway = [
//!     &[0xff; 6][..], &guest_mac, &[8, 6],  // Ethernet
//!     &[0, 1, 8, 0, 6, 4, 0, 1],            // ARP request
//!     &guest_mac, &[192, 0, 2, 2], &[0; 6], &[192, 0, 2, 1],
//! ].concat();
//!
//! let mut replies = Vec::new();
//! responder.respond(&who_has_the_gateway, &|_| DEFAULT_MAC, &mut |frame| {
//!     replies.push(frame.to_vec())
//! });
//! assert_eq!(replies[0][22..28], DEFAULT_MAC.0);
//! # Ok::<(), passt_inany::ParseError>(())
//! ```

#![forbid(unsafe_code)]
#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod advertiser;
mod arp;
mod boot;
mod config;
mod dhcp;
mod dhcpv6;
mod frame;
mod guest;
mod multicast;
mod name;
mod ndp;
mod responder;

pub use boot::{Boot, BootError};
pub use config::{Config, DEFAULT_MAC, LOCAL_GATEWAY, Network};
pub use multicast::{Membership, Querier, TooManyGroups};
pub use name::{NameError, check_name};
pub use responder::Responder;
