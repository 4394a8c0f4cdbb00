//! Live migration: TCP connections leave one engine and arrive in another.
//!
//! Saving and loading both end with *parked* flows: out of the table, with
//! sockets that hear and say nothing. Whichever engine the guest runs on next
//! takes them back, so a migration that fails at any point costs no connection.

mod arrive;
mod format;
mod leave;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use passt_inany::{Addr, Endpoint};
use passt_linux::{Socket, TcpImage};
use passt_rules::{Direction, Forward, Protocol};
use passt_tap::Mac;
use passt_tcp::Snapshot;

pub use self::format::{MAX_STATE, StateError};
use crate::Engine;
use crate::flow::Key;

/// Switches the `TCP_REPAIR` socket option, which takes `CAP_NET_ADMIN`.
pub trait TcpRepair {
    /// Sets it to 1 if `on`, else to 0, on all `sockets`. There is at least one.
    fn set(&mut self, on: bool, sockets: &[BorrowedFd<'_>]) -> io::Result<()>;
}

/// Switches `sockets`, if there are any, and returns whether that worked.
fn switch<'a>(
    repair: &mut dyn TcpRepair,
    on: bool,
    sockets: impl Iterator<Item = &'a Socket>,
) -> bool {
    let sockets: Vec<_> = sockets.map(AsFd::as_fd).collect();
    let count = sockets.len();
    let warn =
        |error: &io::Error| tracing::warn!("cannot migrate {count} TCP connections: {error}");
    count == 0 || repair.set(on, &sockets).inspect_err(warn).is_ok()
}

/// What has been learnt about the guest.
#[derive(Clone, Debug, PartialEq, Eq)]
struct GuestRecord {
    mac: Mac,
    /// The IPv4, IPv6 and IPv6 link-local addresses that it uses.
    addresses: [Option<Addr>; 3],
}

/// One connection.
#[derive(Clone, Debug, PartialEq, Eq)]
struct FlowRecord {
    direction: Direction,
    guest: Endpoint,
    /// The peer, as the guest sees it.
    far: Endpoint,
    snapshot: Snapshot,
    /// Without this, the guest can only be told that the connection is gone.
    host: Option<HostRecord>,
}

impl FlowRecord {
    fn key(&self) -> Key {
        Key::on_link(Protocol::Tcp, self.guest, self.far)
    }
}

/// A connection's socket.
#[derive(Clone, Debug, PartialEq, Eq)]
struct HostRecord {
    local: Endpoint,
    peer: Endpoint,
    image: TcpImage,
}

/// What has become of a parked flow's socket. Those that exist are deaf and in repair mode.
#[derive(Debug)]
enum Parking {
    Original(Socket),
    /// It lacks what the original had yet to send.
    Restored(Socket),
    Closed,
}

impl Parking {
    fn socket(&self) -> Option<&Socket> {
        match self {
            Self::Original(socket) | Self::Restored(socket) => Some(socket),
            Self::Closed => None,
        }
    }
}

/// What waits for the guest to run again.
#[derive(Debug, Default)]
pub(crate) struct Parked {
    flows: Vec<(FlowRecord, Parking)>,
    /// The state was saved here, not loaded.
    is_source: bool,
    /// Sockets that only keep the kernel from answering late packets with resets.
    silencers: Vec<Socket>,
    /// The inbound rules, whose listeners are closed.
    forwards: Vec<Forward>,
}

/// Live migration. Each of these may block for as long as `repair` does.
///
/// From [`save_state`](Self::save_state) or [`load_state`](Self::load_state) until
/// [`resume`](Self::resume), the engine takes no frame from the link.
impl Engine {
    /// Freezes the TCP connections, closes the forwarded ports, and returns the state.
    ///
    /// The sockets stay open and silent if they are to `linger`. Otherwise they are
    /// closed, so that the target can be on the same host. Connections that `repair`
    /// fails on carry on here, and the target resets them.
    pub fn save_state(&mut self, repair: &mut dyn TcpRepair, linger: bool) -> Vec<u8> {
        let parked = self.parked.get_or_insert_default();
        parked.is_source = true;
        parked.close_forwards(&mut self.state);
        let left_behind = parked.take_flows(&mut self.state, repair);
        if !linger {
            parked.close_sockets(&self.state);
        }
        let flows = parked.flows.iter().map(|(record, _)| record);
        format::encode(&self.state.guest_record(), flows.chain(&left_behind))
    }

    /// Takes over what another engine saved. A connection that cannot be restored is reset later.
    pub fn load_state(
        &mut self,
        state: &[u8],
        repair: &mut dyn TcpRepair,
    ) -> Result<(), StateError> {
        let (guest, flows) = format::decode(state)?;
        self.state.learn_guest(&guest);
        let parked = self.parked.get_or_insert_default();
        *parked = Parked {
            flows: flows
                .into_iter()
                .map(|flow| (flow, Parking::Closed))
                .collect(),
            forwards: std::mem::take(&mut parked.forwards),
            ..Parked::default()
        };
        parked.restore_sockets(&mut self.state, repair);
        Ok(())
    }

    /// The guest runs here, at last or after all: call this on [`LinkEvent::Up`](passt_tap::LinkEvent::Up).
    pub fn resume(&mut self, repair: &mut dyn TcpRepair) {
        if let Some(parked) = self.parked.take() {
            parked.resume(&mut self.state, repair);
            self.link_readable = true;
        }
    }

    /// The guest runs elsewhere: call this on [`LinkEvent::Disconnected`](passt_tap::LinkEvent::Disconnected).
    ///
    /// Connections that could not go along are reset. Sockets that linger do so until the next guest.
    pub fn abandon(&mut self) {
        if let Some(parked) = &mut self.parked {
            parked.abandon(&mut self.state);
        }
    }

    /// Whether the state was saved, and no guest has run here since.
    pub fn has_saved_state(&self) -> bool {
        self.parked.as_ref().is_some_and(|parked| parked.is_source)
    }

    /// Tells the VMM how the saving or loading that it asked for has ended.
    pub fn state_transferred(&mut self, success: bool) {
        self.link.state_transferred(success);
    }
}
