//! Finding out whether a neighbour of the host has the address that the user gave the guest.
//!
//! If one has, the guest hides it, and the host's alias leads there. Otherwise it leads to the host.

use std::io;

use passt_inany::{Endpoint, Family, Port};
use passt_linux::{Envelope, Socket, SocketKind};
use passt_rules::{HostView, Translation};

/// The discard service (RFC 863).
const DISCARD: Port = Port(9);

/// Makes the host look for such neighbours. Its neighbour table then tells.
pub(super) fn probe(translation: &Translation, host: &HostView) {
    for aliases in Family::ALL.map(|family| translation.aliases[family]) {
        let matters = aliases.guest_is_fixed && aliases.host_address.is_some();
        if let Some(addr) = aliases.guest.filter(|_| matters)
            && !host.owns(addr)
            && host.on_link.iter().any(|subnet| subnet.contains(addr))
            && let Err(error) = send_nothing(Endpoint::new(addr, DISCARD), host)
        {
            tracing::debug!("cannot look for a neighbour at {addr}: {error}");
        }
    }
}

/// Without privilege, only a packet makes the kernel ask by ARP or neighbour discovery.
fn send_nothing(to: Endpoint, host: &HostView) -> io::Result<()> {
    let family = to.addr.family();
    let envelope = Envelope::new(to, host.interface_index[family]);
    let socket = Socket::new(family, SocketKind::Datagram)?;
    socket.send_to(&envelope, &[]).map(drop)
}
