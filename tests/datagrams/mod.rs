//! UDP, ICMP, broadcast and multicast.

pub(crate) mod avahi;
pub(crate) mod icmp;
pub(crate) mod lan;
pub(crate) mod marks;
pub(crate) mod traffic_class;
pub(crate) mod udp;
