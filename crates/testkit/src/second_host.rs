//! Another host, for a VM to migrate to.

use std::ops::Deref;

use crate::{GATEWAY6, HOST4, HOST6, Net, REMOTE, sh};

/// A machine with the same addresses as [`HOST`](crate::HOST), on a cable of its own.
///
/// The remote machine sends to one of the two at a time. It derefs to its [`Net`].
#[derive(Debug)]
pub struct SecondHost(Net);

impl SecondHost {
    /// Builds it. Packets still go to the first host.
    pub fn build() -> Self {
        sh("ip netns add second");
        let second = Net::at("/run/netns/second");
        second.bring_up();
        second.ip("link add eth0 index 30 type veth peer name eth1 index 31 netns remote");
        REMOTE.ip(&format!(
            "link set eth1 up; address add {GATEWAY6}/128 dev eth1 nodad noprefixroute"
        ));
        second.configure_as_host(1500);
        Self(second)
    }

    /// Sends packets for the hosts' addresses here.
    pub fn take_addresses(&self) {
        REMOTE.ip(&format!(
            "route add {HOST4} dev eth1; route add {HOST6} dev eth1"
        ));
    }

    /// Sends them to the first host again.
    pub fn return_addresses(&self) {
        REMOTE.ip(&format!("route delete {HOST4}; route delete {HOST6}"));
    }
}

impl Deref for SecondHost {
    type Target = Net;

    fn deref(&self) -> &Net {
        &self.0
    }
}
