//! The lab's two machines and the cable between them.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use crate::{HOST, Impairment, REMOTE, Wire, eventually, sh};

/// The host's IPv4 address, and so by default the guest's: 192.0.2.2/24.
pub const HOST4: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 2));
/// The host's IPv6 address, and so by default the guest's: 2001:db8:1::2/64.
pub const HOST6: IpAddr = IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 1, 0, 0, 0, 0, 2));
/// The remote machine as the host's IPv4 gateway: 192.0.2.1.
pub const GATEWAY4: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));
/// The remote machine as the host's IPv6 gateway: 2001:db8:1::1.
pub const GATEWAY6: IpAddr = IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 1, 0, 0, 0, 0, 1));
/// The remote machine as a distant IPv4 server, and the resolver in `resolv.conf`: 198.51.100.1.
pub const FAR4: IpAddr = IpAddr::V4(Ipv4Addr::new(198, 51, 100, 1));
/// The remote machine as a distant IPv6 server: 2001:db8:2::1.
pub const FAR6: IpAddr = IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 2, 0, 0, 0, 0, 1));
/// Both of the distant server's addresses.
pub const FAR: [IpAddr; 2] = [FAR4, FAR6];

pub(crate) fn build() {
    sh("ip netns add remote");
    for machine in [HOST, REMOTE] {
        machine.bring_up();
    }
    HOST.sysctl("net.ipv4.ping_group_range", "0 2147483647");
    REMOTE.ip(&format!(
        "address add {FAR4} dev lo; address add {FAR6} dev lo"
    ));
    // With equal indices, the kernel would take a second to notice the carrier.
    HOST.ip("link add eth0 index 20 type veth peer name eth0 index 21 netns remote");
    configure();
}

/// Replaces the cable between the host and the remote machine. Call this before starting guests.
pub fn impair_uplink(impairment: Impairment) -> Wire {
    HOST.ip("link delete eth0");
    let wire = Wire::lay((HOST, "eth0"), (REMOTE, "eth0"), impairment);
    configure();
    wire
}

fn configure() {
    REMOTE.ip(&format!(
        "link set eth0 up; address add {GATEWAY4}/24 dev eth0; address add {GATEWAY6}/64 dev eth0 nodad"
    ));
    HOST.configure_as_host(1500);
    eventually("the remote machine answers over IPv6", || {
        HOST.connect_within((FAR6, 1), Duration::from_millis(500))
            .is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
    });
}

impl crate::Net {
    /// Raises the loopback interface, and has later interfaces use their IPv6 addresses at once.
    pub(crate) fn bring_up(&self) {
        self.sysctl("net.ipv6.conf.default.accept_dad", "0");
        self.ip("link set lo up");
    }

    /// Gives `eth0` the host's addresses and routes.
    pub(crate) fn configure_as_host(&self, mtu: u16) {
        self.sysctl("net.ipv6.conf.eth0.accept_ra", "0");
        self.ip(&format!(
            "link set eth0 mtu {mtu} up
             address add {HOST4}/24 dev eth0; route add default via {GATEWAY4}
             address add {HOST6}/64 dev eth0 nodad; route add default via {GATEWAY6}"
        ));
    }
}
