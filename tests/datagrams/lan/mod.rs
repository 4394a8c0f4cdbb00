//! Broadcast, multicast, and answers that come from elsewhere than was asked.

mod answers;
mod groups;
mod rules;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6, UdpSocket};

use passt_testkit::*;
use socket2::{SockRef, Type};

const SUBNET: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 255));
const EVERYBODY: IpAddr = IpAddr::V4(Ipv4Addr::BROADCAST);
const SSDP: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(239, 255, 255, 250)),
    IpAddr::V6(Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 0xc)),
];
const MDNS: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(224, 0, 0, 251)),
    IpAddr::V6(Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 0xfb)),
];

fn eth0(net: &Net) -> u32 {
    net.enter(|| nix::net::if_::if_nametoindex("eth0")).unwrap()
}

/// A socket as discovery programs make it: on a shared port, and free to broadcast.
fn open(net: &Net, like: IpAddr, port: u16) -> UdpSocket {
    let socket = net.socket(like, Type::DGRAM);
    socket.set_reuse_address(true).unwrap();
    if like.is_ipv4() {
        socket.set_broadcast(true).unwrap();
        // The remote machine has no default route.
        let own = if net.path() == REMOTE.path() {
            Ipv4Addr::new(192, 0, 2, 1)
        } else {
            Ipv4Addr::UNSPECIFIED
        };
        socket.set_multicast_if_v4(&own).unwrap();
    } else {
        socket.set_only_v6(true).unwrap();
        socket.set_multicast_if_v6(eth0(net)).unwrap();
    }
    socket
        .bind(&SocketAddr::new(any(like), port).into())
        .unwrap();
    socket.into()
}

fn member(net: &Net, group: IpAddr, port: u16) -> UdpSocket {
    let socket = open(net, group, port);
    let index = eth0(net);
    match group {
        IpAddr::V4(group) => SockRef::from(&socket)
            .join_multicast_v4_n(&group, &socket2::InterfaceIndexOrAddress::Index(index)),
        IpAddr::V6(group) => socket.join_multicast_v6(&group, index),
    }
    .unwrap();
    socket
}

fn host_is_in(group: IpAddr) -> bool {
    let groups = HOST.ip("maddress show dev eth0");
    groups
        .split_whitespace()
        .any(|word| word == group.to_string())
}

/// A member in the guest, for which the host has joined.
fn forwarded_member(guest: &Net, group: IpAddr, port: u16) -> UdpSocket {
    let socket = member(guest, group, port);
    eventually("the host joins", || host_is_in(group));
    socket
}

/// Each of `hearers` gets what `sender` sends, and gets it once. Returns whom each saw.
#[track_caller]
fn assert_heard_once(
    sender: &UdpSocket,
    to: (IpAddr, u16),
    hearers: &[&UdpSocket],
) -> Vec<SocketAddr> {
    let messages = [noise(100), noise(100)];
    let mut sources = Vec::new();
    // A copy of the first message would come before the second.
    for message in &messages {
        sender.send_to(message, to).unwrap();
        sources.clear();
        for hearer in hearers {
            let (got, source) = receive(hearer);
            assert_same(&got, message);
            sources.push(source);
        }
    }
    sources
}

fn errors_heard_by(net: &Net) -> u64 {
    net.counter("IcmpInDestUnreachs") + net.counter("Icmp6InDestUnreachs")
}
