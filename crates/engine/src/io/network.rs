//! What the engine needs of an operating system. `kernel` has the real one.

use std::fmt::Debug;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd, RawFd};

use passt_inany::{Endpoint, Family};
use passt_linux::{Envelope, IcmpError, Inbox, Interest, Received};
use passt_rules::Protocol;
use passt_wire::{Span, SpanMut};

use super::{Side, Token};

/// Makes sockets in the guest's network namespace, so that loopback traffic can bypass the link.
pub trait GuestSockets: Send {
    /// A new TCP or UDP socket, non-blocking and closed on `exec`.
    fn socket(&mut self, family: Family, protocol: Protocol) -> io::Result<OwnedFd>;
}

/// Makes sockets and watches them. One of your own replaces the kernel, as in a simulation.
pub trait Network: Send {
    /// A new non-blocking socket. For ICMP, that is a ping socket.
    fn socket(
        &mut self,
        side: Side,
        family: Family,
        protocol: Protocol,
    ) -> io::Result<Box<dyn Socket>>;

    /// Takes over the socket of a [`Verdict::Socket`](crate::Verdict::Socket), whose flow is for `peer`.
    fn adopt(&mut self, _socket: OwnedFd, _peer: Endpoint) -> io::Result<Box<dyn Socket>> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Whether sockets can be made on [`Side::Guest`].
    fn reaches_guest(&self) -> bool {
        false
    }

    /// One more than the highest [`Socket::number`] there can be: `RLIMIT_NOFILE`.
    fn descriptor_limit(&self) -> u64;

    /// Starts reporting `socket` to [`Engine::on_ready`](crate::Engine::on_ready), as
    /// edge-triggered epoll would: what is so now, and then every change, until it is dropped.
    fn watch(&mut self, socket: &dyn Socket, token: Token, interest: Interest) -> io::Result<()>;

    /// Changes what a watched socket is reported for, and reports again what is so now.
    fn rewatch(&mut self, socket: &dyn Socket, token: Token, interest: Interest);

    /// Stops reporting a socket that stays open.
    fn unwatch(&mut self, socket: &dyn Socket);
}

/// A socket of a [`Network`]. Methods behave, and fail, as those of [`passt_linux::Socket`].
pub trait Socket: Debug + Send {
    /// Its descriptor, which was the lowest that was free.
    fn number(&self) -> RawFd;
    /// The descriptor behind it, if it is real.
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }
    /// The kernel's IP socket behind it, for tuning, `splice` and `TCP_REPAIR`.
    fn kernel(&self) -> Option<&passt_linux::Socket> {
        None
    }
    /// Sets an option that takes an `int`.
    fn set_option(&self, level: i32, name: i32, value: i32) -> io::Result<()>;
    /// Sends and receives through the interface `name` only.
    fn bind_to_device(&self, name: &str) -> io::Result<()>;
    /// Binds it. `scope` is the interface of an IPv6 link-local address.
    fn bind(&self, local: Endpoint, scope: u32) -> io::Result<()>;
    /// What it is bound to.
    fn local(&self) -> io::Result<Endpoint>;
    /// Takes the pending error.
    fn take_error(&self) -> Option<io::Error>;

    /// Starts connecting.
    fn connect(&self, peer: Endpoint, scope: u32) -> io::Result<()>;
    /// Starts listening.
    fn listen(&self) -> io::Result<()>;
    /// The next connection, and its peer. It inherits the listener's options.
    fn accept(&self) -> io::Result<(Box<dyn Socket>, Endpoint)>;
    /// Sends as much of `data` as it takes.
    fn send(&self, data: &[Span<'_>]) -> io::Result<usize>;
    /// The free space in the send buffer.
    fn send_space(&self) -> io::Result<usize>;
    /// Copies received bytes and keeps them. It starts at `SO_PEEK_OFF`, if that could be set.
    fn peek(&self, room: &[SpanMut<'_>]) -> io::Result<usize>;
    /// Drops `count` received bytes.
    fn discard(&self, count: usize) -> io::Result<()>;
    /// The number of received bytes that wait.
    fn unread(&self) -> io::Result<usize>;
    /// The number of bytes that the peer has yet to acknowledge. A FIN counts as one.
    fn unacknowledged(&self) -> io::Result<usize>;
    /// Whether the peer has ended its stream, even if the connection has failed since.
    fn has_received_fin(&self) -> bool;
    /// Ends the stream to the peer.
    fn shutdown(&self) -> io::Result<()>;
    /// Makes dropping it reset the connection.
    fn reset_on_close(&self);
    /// Makes dropping it deliver what was sent, and then the end of the stream.
    fn finish_on_close(&self);

    /// Sends a datagram, or several of one size.
    fn send_to(&self, envelope: &Envelope, payload: &[Span<'_>]) -> io::Result<usize>;
    /// Receives up to [`Inbox::CAPACITY`] messages, and passes each to `each`.
    fn receive<'a>(
        &self,
        inbox: &'a mut Inbox,
        each: &mut dyn FnMut(Received<'a>),
    ) -> io::Result<()>;
    /// Takes the next entry of the error queue, which is `None` unless ICMP raised it.
    fn receive_error<'a>(&self, quote: &'a mut [u8]) -> io::Result<Option<IcmpError<'a>>>;
}

/// Takes "try again" as no bytes moved.
pub(crate) fn zero_if_would_block(result: io::Result<usize>) -> io::Result<usize> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(0),
        other => other,
    }
}

/// Whether `error` says that descriptors or ports have run out.
pub(super) fn is_shortage(error: &io::Error) -> bool {
    matches!(
        error.raw_os_error(),
        Some(libc::EMFILE | libc::ENFILE | libc::EADDRINUSE)
    )
}

/// Whether a connecting socket's `error` says that the server accepted, and reset before we looked.
pub(crate) fn was_accepted(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ECONNRESET | libc::EPIPE))
}

/// Marks what `socket` sends to a peer of `family`.
pub(crate) fn set_traffic_class(socket: &dyn Socket, family: Family, class: u8) {
    let (level, name) = match family {
        Family::V4 => (libc::SOL_IP, libc::IP_TOS),
        Family::V6 => (libc::SOL_IPV6, libc::IPV6_TCLASS),
    };
    // An embedder's socket need not be an IP socket, and then there is nothing to mark.
    let _ = socket.set_option(level, name, class.into());
}
