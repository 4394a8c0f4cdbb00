//! The UDP ports on which every program of a machine listens at once.

use passt_inany::Port;

/// NetBIOS names and datagrams, SLP, SSDP, WS-Discovery, mDNS and LLMNR.
const PORTS: [u16; 7] = [137, 138, 427, 1900, 3702, 5353, 5355];

/// Whether `port` is bound with `SO_REUSEADDR`, to be shared with the host and its other guests.
///
/// Any other port is ours alone, since a later socket would take its unicast datagrams.
pub(crate) fn is_discovery_port(port: Port) -> bool {
    PORTS.contains(&port.0)
}
