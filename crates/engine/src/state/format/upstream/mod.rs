//! Reading the state that upstream, the C implementation, saves.
//!
//! That has the guest's addresses, a count, each connection as the guest knows it, and then
//! each connection's socket with its queues. It has no length and no checksum, so damage shows
//! only where it makes a value impossible. The result is the same records as from our own format.

mod layout;
#[cfg(test)]
mod tests;

use passt_inany::{Addr, Endpoint, Port};
use passt_linux::{Fin, TcpImage};
use passt_rules::Direction;
use passt_tap::Mac;
use passt_tcp::{Seq, Snapshot};
use zerocopy::network_endian::U32;
use zerocopy::{FromBytes, Immutable, KnownLayout};

use self::layout::*;
use super::StateError::{self, Damaged, Truncated, UpstreamVersion};
use crate::state::{FlowRecord, GuestRecord, HostRecord};

pub(super) const MAGIC: [u8; 8] = 0xB1BB_1D1B_0BB1_D1B0_u64.to_be_bytes();
pub(super) const VERSION: u32 = 2;

/// RFC 7323.
const MAX_WINDOW_SCALE: u8 = 14;
/// Upstream offers larger windows than we do. The guest sends again what lies beyond ours.
const MAX_RECEIVE_WINDOW: u32 = 2 << 20;

/// `input` is what follows [`MAGIC`].
pub(super) fn decode(mut input: &[u8]) -> Result<(GuestRecord, Vec<FlowRecord>), StateError> {
    let input = &mut input;
    let versions: &Versions = take(input)?;
    let written = versions.written.get();
    if !(versions.compatible.get()..=written).contains(&VERSION) {
        return Err(UpstreamVersion(written));
    }
    let guest = guest_record(take(input)?);
    let count = take::<U32>(input)?.get() as usize;
    let (connections, rest) =
        <[Connection]>::ref_from_prefix_with_elems(input, count).map_err(|_| Truncated)?;
    *input = rest;
    let flows = connections
        .iter()
        .map(|connection| flow_record(connection, take_socket(input)?).ok_or(Damaged))
        .collect::<Result<_, _>>()?;
    // A later version that we can load may add to the end.
    if written == VERSION && !input.is_empty() {
        return Err(Damaged);
    }
    Ok((guest, flows))
}

fn take<'a, T: FromBytes + Immutable + KnownLayout>(
    input: &mut &'a [u8],
) -> Result<&'a T, StateError> {
    let (value, rest) = T::ref_from_prefix(input).map_err(|_| Truncated)?;
    *input = rest;
    Ok(value)
}

fn guest_record(guest: &Guest) -> GuestRecord {
    let addresses: [Addr; 3] = [
        guest.ipv4.into(),
        guest.ipv6.into(),
        guest.link_local.into(),
    ];
    GuestRecord {
        mac: Mac(guest.mac),
        addresses: addresses.map(|addr| addr.is_unicast().then_some(addr)),
    }
}

/// A socket as it was saved.
struct SavedSocket {
    image: TcpImage,
    state: u8,
}

impl SavedSocket {
    /// In these states upstream takes the last unread byte for the peer's FIN, and leaves it out.
    /// The peer will not send it again, and a stream that lacks it must not end as if it were whole.
    fn may_lack_a_byte(&self, connection: &Connection) -> bool {
        let is_all_read = self.image.unread.is_empty() && connection.events & FIN_TO_GUEST != 0;
        matches!(self.state, CLOSE_WAIT | LAST_ACK) && !is_all_read
    }
}

/// Returns `None` for a socket that upstream could not save.
fn take_socket(input: &mut &[u8]) -> Result<Option<SavedSocket>, StateError> {
    let socket: &Socket = take(input)?;
    if socket.state == LOST {
        return Ok(None);
    }
    let mut take_queue = |len: U32| input.split_off(..len.get() as usize).ok_or(Truncated);
    let send_queue = take_queue(socket.send_queue)?;
    let receive_queue = take_queue(socket.receive_queue)?;
    Ok(Some(SavedSocket {
        image: image(socket, send_queue, receive_queue).ok_or(Damaged)?,
        state: socket.state,
    }))
}

fn image(socket: &Socket, send_queue: &[u8], receive_queue: &[u8]) -> Option<TcpImage> {
    let sent = send_queue.len().checked_sub(socket.unsent.get() as usize)?;
    let (unacknowledged, unsent) = send_queue.split_at(sent);
    let is_shut_down = !matches!(socket.state, ESTABLISHED | CLOSE_WAIT);
    let has = |option| socket.options & option != 0;

    let mut image = TcpImage::default();
    image.send_first = socket.send_seq.get().wrapping_sub(is_shut_down.into());
    image.unacknowledged = unacknowledged.into();
    image.unsent = unsent.into();
    image.fin = match socket.state {
        ESTABLISHED | CLOSE_WAIT => Fin::Unsent,
        FIN_WAIT1 | CLOSING | LAST_ACK if unsent.is_empty() => Fin::Sent,
        FIN_WAIT1 | CLOSING | LAST_ACK => Fin::Unsent,
        FIN_WAIT2 | CLOSE => Fin::Acknowledged,
        _ => return None,
    };
    image.receive_next = (socket.receive_seq.get()).wrapping_add(socket.receive_queue.get());
    image.unread = receive_queue.into();
    image.peer_closed = matches!(socket.state, CLOSE_WAIT | CLOSING | LAST_ACK | CLOSE);
    image.mss = socket.mss.get().try_into().ok()?;
    image.scales = has(HAS_SCALES).then_some(socket.scales);
    image.sack = has(HAS_SACK);
    image.timestamp = has(HAS_TIMESTAMPS).then_some(socket.timestamp.get());
    image.window = socket.window.map(U32::get);
    Some(image)
}

fn flow_record(connection: &Connection, mut socket: Option<SavedSocket>) -> Option<FlowRecord> {
    let [opener, other] = &connection.ends;
    let (direction, link, host) = match connection.sides {
        [LINK, HOST] => (Direction::Outbound, opener, other),
        [HOST, LINK] => (Direction::Inbound, other, opener),
        _ => return None,
    };
    let (far, guest) = endpoints(link)?;
    let (local, peer) = endpoints(host)?;
    if socket
        .take_if(|socket| socket.may_lack_a_byte(connection))
        .is_some()
    {
        tracing::warn!(
            "cannot restore the connection between {guest} and {far}: \
             the C implementation did not save all that the peer had sent"
        );
    }
    let image = socket.map(|socket| socket.image);
    let mut snapshot = Snapshot::default();
    read_receiving(connection, &mut snapshot)?;
    let unread = image.as_ref().map(|image| image.unread.len());
    read_sending(connection, unread, &mut snapshot)?;
    snapshot.shut_down = image.as_ref().is_some_and(|image| image.fin != Fin::Unsent);
    Some(FlowRecord {
        direction,
        guest,
        far,
        snapshot,
        host: image.map(|image| HostRecord { local, peer, image }),
    })
}

/// The local end and the remote one, unless they differ in IP version.
fn endpoints(ends: &Ends) -> Option<(Endpoint, Endpoint)> {
    let remote = Endpoint::new(ends.remote_addr.into(), Port(ends.remote_port.get()));
    let mut local = Endpoint::new(ends.local_addr.into(), Port(ends.local_port.get()));
    let family = remote.addr.family();
    if local.addr.is_unspecified() {
        local.addr = Addr::unspecified(family);
    }
    (local.addr.family() == family).then_some((local, remote))
}

fn scaled(window: u16, scale: u8) -> Option<u32> {
    (scale <= MAX_WINDOW_SCALE).then(|| u32::from(window) << scale)
}

/// The stream from the guest. Upstream holds none of it: all that it took is in the socket.
fn read_receiving(connection: &Connection, snapshot: &mut Snapshot) -> Option<()> {
    let guest_closed = connection.events & FIN_FROM_GUEST != 0;
    let next = Seq(connection.rcv_nxt.get()) - usize::from(guest_closed);
    let window = scaled(connection.rcv_wnd.get(), connection.rcv_wscale)?;
    let edge = Seq(connection.rcv_wup.get()) + window as usize;
    snapshot.receive_next = next;
    snapshot.receive_window = (edge.since(next) as u32).min(MAX_RECEIVE_WINDOW);
    snapshot.receive_scale = connection.rcv_wscale;
    // What the guest was offered is not saved. Its own size follows from the same MTU.
    snapshot.receive_mss = connection.snd_mss.get().try_into().ok()?;
    snapshot.guest_closed = guest_closed;
    Some(())
}

/// The stream to the guest. `unread` is the socket's receive queue, if that was saved.
fn read_sending(
    connection: &Connection,
    unread: Option<usize>,
    snapshot: &mut Snapshot,
) -> Option<()> {
    let first = Seq(connection.snd_una.get());
    let sent = Seq(connection.snd_nxt.get()).since(first);
    let window = scaled(connection.snd_wnd.get(), connection.snd_wscale)?;
    let is_fin_sent = connection.events & FIN_TO_GUEST != 0;
    let is_fin_acked = is_fin_sent && connection.events & FIN_TO_GUEST_ACKED != 0 && sent == 0;
    let in_flight = match unread {
        None => sent,
        Some(unread) if is_fin_sent => unread,
        // Upstream moves `snd_nxt` back to send again, so the guest may have more than that says.
        Some(unread) => unread.min(sent.max(window as usize)),
    };
    snapshot.send_first = first - usize::from(is_fin_acked);
    snapshot.in_flight = in_flight as u32;
    snapshot.send_window = window;
    snapshot.send_scale = connection.snd_wscale;
    snapshot.send_mss = connection.snd_mss.get().try_into().ok()?;
    snapshot.peer_closed = is_fin_sent;
    snapshot.peer_close_acked = is_fin_acked;
    Some(())
}
