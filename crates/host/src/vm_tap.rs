//! A tap for a VMM that knows nothing else, bridged to one of ours.
//!
//! A tap has one reader, so it takes two. A bridge is the one way to join them that a user
//! namespace may create, that passes offloaded frames whole, and whose module every distribution
//! loads on demand. None of the three devices has an address or learns one, so the namespace's
//! own programs reach nothing through them.

use std::io;

use libc::{IFLA_AF_SPEC, IFLA_IFNAME, IFLA_LINKINFO, IFLA_MASTER, RTM_NEWLINK, RTM_SETLINK};
use netlink_packet_core::{DefaultNla, NLM_F_CREATE, NLM_F_EXCL};
use netlink_packet_route::link::LinkHeader;
use nix::sys::socket::SockProtocol;
use passt_linux::Context;

use crate::error::Error;
use crate::interface::{Interface, Setting};
use crate::netlink::{Netlink, encode};

/// The name for our own tap.
pub const VM_UPLINK: &str = "pasta-uplink";
const BRIDGE: &str = "pasta-bridge";

/// A port's MTU limits what the bridge sends there, so it is the most that a guest can use.
const PORT_MTU: u16 = 65520;
/// The bridge's own limits no forwarded frame. Below 1280 it has no IPv6, and so takes no address
/// from the router advertisements that are meant for the guest.
const BRIDGE_MTU: u16 = 576;

const IFLA_BR_MCAST_SNOOPING: u16 = 23;
const IFLA_INET6_ADDR_GEN_MODE: u16 = 8;
const IN6_ADDR_GEN_MODE_NONE: u8 = 1;

/// Makes the tap `name` in the calling thread's network namespace, and joins it to [`VM_UPLINK`],
/// which must exist. Our user can open it without any capability.
pub fn create_vm_tap(name: &str) -> Result<(), Error> {
    passt_linux::create_persistent_tap(name)
        .context(format_args!("cannot create the tap {name:?}"))
        .map_err(|error| {
            let advice = "Choose an unused name of up to 15 bytes, without '/', ':', '%' or spaces";
            error.advise(&[libc::EINVAL, libc::EBUSY, libc::ENAMETOOLONG], advice)
        })?;
    let netlink = Netlink::open(SockProtocol::NetlinkRoute);
    let netlink = &mut netlink.context("cannot open a netlink socket in the namespace")?;
    create_bridge(netlink)
        .context(format_args!("cannot create a bridge for {name:?}"))
        .map_err(|error| error.advise(&[libc::EOPNOTSUPP], "Load the bridge module"))?;
    let mut join = || -> io::Result<()> {
        let bridge = index_of(netlink, BRIDGE)?;
        for port in [VM_UPLINK, name] {
            let port = index_of(netlink, port)?;
            Setting::Mtu(PORT_MTU).apply(netlink, port)?;
            set(netlink, port, IFLA_MASTER, &bridge.to_ne_bytes())?;
            // This fails only if the kernel has no IPv6.
            let mode = attribute(IFLA_INET6_ADDR_GEN_MODE, &[IN6_ADDR_GEN_MODE_NONE]);
            let ipv6 = attribute(libc::AF_INET6 as u16, &mode);
            let _ = set(netlink, port, IFLA_AF_SPEC, &ipv6);
            Setting::Up.apply(netlink, port)?;
        }
        Setting::Mtu(BRIDGE_MTU).apply(netlink, bridge)?;
        Setting::Up.apply(netlink, bridge)
    };
    Ok(join().context(format_args!("cannot join {name:?} to its bridge"))?)
}

fn create_bridge(netlink: &mut Netlink) -> io::Result<()> {
    // A bridge that snoops sends reports of its own, and may hold multicast back.
    let settings = attribute(IFLA_BR_MCAST_SNOOPING, &[0]);
    let kind = [
        attribute(libc::IFLA_INFO_KIND, b"bridge\0"),
        attribute(libc::IFLA_INFO_DATA, &settings),
    ];
    let request = [
        encode(&LinkHeader::default()),
        attribute(IFLA_IFNAME, &[BRIDGE.as_bytes(), &[0]].concat()),
        attribute(IFLA_LINKINFO, &kind.concat()),
    ];
    netlink.change(RTM_NEWLINK, NLM_F_CREATE | NLM_F_EXCL, &request.concat())
}

fn index_of(netlink: &mut Netlink, name: &str) -> io::Result<u32> {
    let found = Interface::by_name(netlink, name)?;
    Ok(found.ok_or(nix::errno::Errno::ENODEV)?.index)
}

fn set(netlink: &mut Netlink, index: u32, kind: u16, value: &[u8]) -> io::Result<()> {
    let header = LinkHeader {
        index,
        ..LinkHeader::default()
    };
    let request = [encode(&header), attribute(kind, value)];
    netlink.change(RTM_SETLINK, 0, &request.concat())
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    encode(&DefaultNla::new(kind, value.into()))
}
