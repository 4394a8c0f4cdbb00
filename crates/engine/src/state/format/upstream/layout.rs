//! The parts of upstream's state, version 2, as they lie in its bytes.

use zerocopy::network_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, KnownLayout, Unaligned, native_endian};

/// What follows the magic number in every version.
#[derive(FromBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Versions {
    pub(super) written: U32,
    /// The oldest version whose reader can load this state.
    pub(super) compatible: U32,
}

/// The addresses that the guest was seen to use. Zeros stand for none.
#[derive(FromBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Guest {
    pub(super) ipv6: [u8; 16],
    pub(super) link_local: [u8; 16],
    pub(super) ipv4: [u8; 4],
    pub(super) mac: [u8; 6],
}

/// A connection's side that is a socket on the host.
pub(super) const HOST: u8 = 1;
/// A connection's side that is the guest's link.
pub(super) const LINK: u8 = 2;

/// The two ends of one side of a connection.
#[derive(FromBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Ends {
    pub(super) local_addr: [u8; 16],
    pub(super) remote_addr: [u8; 16],
    pub(super) local_port: native_endian::U16,
    pub(super) remote_port: native_endian::U16,
}

// Bits of `Connection::events`.
pub(super) const FIN_FROM_GUEST: u8 = 1 << 5;
pub(super) const FIN_TO_GUEST: u8 = 1 << 6;
pub(super) const FIN_TO_GUEST_ACKED: u8 = 1 << 7;

/// A connection as the guest knows it. The names are those of RFC 9293, from passt's side.
#[derive(FromBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Connection {
    /// [`HOST`] or [`LINK`], for the side that opened it and for the other.
    pub(super) sides: [u8; 2],
    pub(super) ends: [Ends; 2],
    _retries: u8,
    pub(super) snd_wscale: u8,
    pub(super) rcv_wscale: u8,
    pub(super) events: u8,
    pub(super) snd_mss: U32,
    _unused: [u8; 6],
    /// Both windows are as in a header, before scaling.
    pub(super) snd_wnd: U16,
    pub(super) rcv_wnd: U16,
    pub(super) snd_nxt: U32,
    pub(super) snd_una: U32,
    pub(super) rcv_nxt: U32,
    /// The last acknowledgement sent, from which `rcv_wnd` counts.
    pub(super) rcv_wup: U32,
    _irs: U32,
}

// States and option bits of Linux's `struct tcp_info`.
/// No state of Linux's: the socket could not be saved.
pub(super) const LOST: u8 = 0;
pub(super) const ESTABLISHED: u8 = 1;
pub(super) const FIN_WAIT1: u8 = 4;
pub(super) const FIN_WAIT2: u8 = 5;
pub(super) const CLOSE: u8 = 7;
pub(super) const CLOSE_WAIT: u8 = 8;
pub(super) const LAST_ACK: u8 = 9;
pub(super) const CLOSING: u8 = 11;
pub(super) const HAS_TIMESTAMPS: u8 = 1;
pub(super) const HAS_SACK: u8 = 2;
pub(super) const HAS_SCALES: u8 = 4;

/// A connection's socket. The contents of its two queues follow.
#[derive(FromBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Socket {
    /// The next number to send, which counts a FIN, less `send_queue`.
    pub(super) send_seq: U32,
    /// The next number expected, which counts a FIN, less `receive_queue`.
    pub(super) receive_seq: U32,
    pub(super) send_queue: U32,
    /// How much of the send queue has never been sent.
    pub(super) unsent: U32,
    pub(super) receive_queue: U32,
    pub(super) mss: U32,
    pub(super) timestamp: U32,
    /// A `struct tcp_repair_window`.
    pub(super) window: [U32; 5],
    /// The peer's, and ours.
    pub(super) scales: [u8; 2],
    pub(super) state: u8,
    pub(super) options: u8,
}

const _: () = assert!(size_of::<Guest>() == 42);
const _: () = assert!(size_of::<Connection>() == 112 && size_of::<Socket>() == 52);
