//! Live migration: TCP connections leave one engine and arrive in another.
//!
//! Saving and loading both end with suspended connections: out of the table, with sockets that
//! hear and say nothing. Whichever engine the guest runs on next takes them back, so a migration
//! that fails at any point costs no connection.

mod format;
mod load;
mod save;

use std::io;
use std::os::fd::BorrowedFd;

use passt_inany::{Addr, Endpoint};
use passt_linux::{self as linux, TcpImage};
use passt_rules::{Direction, Forward, Protocol};
use passt_tcp::Snapshot;
use passt_wire::Mac;

pub use self::format::{MAX_STATE, StateError};
pub(crate) use self::load::SavedState;
use crate::forward::Forwards;
use crate::io::{LinkKey, Socket};
use crate::policy::Context;
use crate::tcp::{Streams, Suspended};
use crate::udp::Datagrams;

/// What a migration works on.
pub(crate) struct Owners<'a> {
    pub(crate) streams: &'a mut Streams,
    pub(crate) datagrams: &'a mut Datagrams,
    pub(crate) forwards: &'a mut Forwards,
    pub(crate) cx: Context<'a>,
}

impl Owners<'_> {
    fn set_inbound(&mut self, rules: &[Forward]) {
        let outbound = self.forwards.rules(Direction::Outbound).to_vec();
        if let Err(error) = self
            .forwards
            .set_rules(rules, &outbound, self.datagrams, &mut self.cx)
        {
            tracing::warn!("cannot change the forwarded ports for a migration: {error}");
        }
    }

    /// The interface of the host's IPv6 link-local addresses.
    fn scope(&self) -> u32 {
        self.cx.gate.topology().host().interface_index.v6
    }
}

/// Switches the `TCP_REPAIR` socket option, which takes `CAP_NET_ADMIN`.
pub trait TcpRepair {
    /// Sets it to 1 if `on`, else to 0, on all `sockets`. There is at least one.
    fn set(&mut self, on: bool, sockets: &[BorrowedFd<'_>]) -> io::Result<()>;
}

/// Switches `sockets`, if there are any, and returns whether that worked.
fn switch<'a>(
    repair: &mut dyn TcpRepair,
    on: bool,
    sockets: impl Iterator<Item = &'a dyn Socket>,
) -> bool {
    let sockets: Vec<_> = sockets.filter_map(Socket::descriptor).collect();
    let count = sockets.len();
    let warn =
        |error: &io::Error| tracing::warn!("cannot migrate {count} TCP connections: {error}");
    count == 0 || repair.set(on, &sockets).inspect_err(warn).is_ok()
}

/// Only the kernel's own sockets can be frozen and restored.
fn kernel(socket: &dyn Socket) -> io::Result<&linux::Socket> {
    socket.kernel().ok_or(io::ErrorKind::Unsupported.into())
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
    fn key(&self) -> LinkKey {
        LinkKey::new(Protocol::Tcp, self.guest, self.far)
    }
}

/// A connection's socket.
#[derive(Clone, Debug, PartialEq, Eq)]
struct HostRecord {
    local: Endpoint,
    peer: Endpoint,
    image: TcpImage,
}

/// What has become of a suspended flow's socket. Those that exist are deaf and in repair mode.
#[derive(Debug)]
enum SocketState {
    Original(Box<dyn Socket>),
    /// It lacks what the original had yet to send.
    Restored(Box<dyn Socket>),
    Closed,
}

impl SocketState {
    fn get(&self) -> Option<&dyn Socket> {
        match self {
            Self::Original(socket) | Self::Restored(socket) => Some(&**socket),
            Self::Closed => None,
        }
    }
}

#[derive(Debug)]
struct SuspendedFlow {
    record: FlowRecord,
    socket_state: SocketState,
    /// Present once it has been allowed here.
    allowed: Option<Suspended>,
}

/// What waits for the guest to run again.
#[derive(Debug, Default)]
pub(crate) struct Migration {
    flows: Vec<SuspendedFlow>,
    /// The state was saved here, not loaded.
    is_source: bool,
    /// Sockets that only keep the kernel from answering late packets with resets.
    silencers: Vec<Box<dyn Socket>>,
    /// The inbound rules, whose listeners are closed.
    forwards: Vec<Forward>,
    /// The policy has changed since some of the flows were allowed.
    needs_review: bool,
}

impl Migration {
    pub(crate) fn is_source(&self) -> bool {
        self.is_source
    }

    pub(crate) fn on_policy_changed(&mut self) {
        self.needs_review = true;
    }
}
