//! IP sockets: opening, addressing and options.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::time::Duration;

use libc::c_int;
use nix::errno::Errno;
use nix::sys::socket::{self as nix_socket, AddressFamily, Backlog, SockFlag, SockProtocol};
use nix::sys::socket::{SockType, sockopt};
use passt_inany::{Addr, Endpoint, Family, Port};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

/// The pause after a listener has failed to accept, as for lack of memory or descriptors.
/// No event tells when that has passed.
pub const ACCEPT_RETRY: Duration = Duration::from_millis(250);

/// What a [`Socket`] carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SocketKind {
    /// TCP.
    Stream,
    /// UDP.
    Datagram,
    /// ICMP echo, which needs no privilege; see `ping_group_range` in icmp(7).
    Ping,
}

/// A non-blocking IP socket. One of [`Family::V6`] also takes IPv4 addresses.
#[derive(Debug)]
pub struct Socket {
    fd: OwnedFd,
    family: Family,
}

impl Socket {
    /// Opens a socket in the calling thread's network namespace.
    pub fn new(family: Family, kind: SocketKind) -> io::Result<Self> {
        let (domain, icmp) = match family {
            Family::V4 => (AddressFamily::Inet, SockProtocol::Icmp),
            Family::V6 => (AddressFamily::Inet6, SockProtocol::IcmpV6),
        };
        let (kind, protocol) = match kind {
            SocketKind::Stream => (SockType::Stream, None),
            SocketKind::Datagram => (SockType::Datagram, None),
            SocketKind::Ping => (SockType::Datagram, Some(icmp)),
        };
        let flags = SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC;
        let fd = nix_socket::socket(domain, kind, flags, protocol)?;
        Ok(Self { fd, family })
    }

    /// Takes over a non-blocking socket of `family`.
    pub fn from_fd(fd: OwnedFd, family: Family) -> Self {
        Self { fd, family }
    }

    /// The IP version that the socket was opened with.
    pub fn family(&self) -> Family {
        self.family
    }

    pub(crate) fn raw(&self) -> RawFd {
        self.fd.as_raw_fd()
    }

    /// Binds to `local`. `scope` is the interface of an IPv6 link-local address.
    pub fn bind(&self, local: Endpoint, scope: u32) -> io::Result<()> {
        let addr = RawAddr::new(self.family, local, scope);
        // SAFETY: the address is valid for the length given.
        Errno::result(unsafe { libc::bind(self.raw(), addr.as_ptr(), RawAddr::LEN) })?;
        Ok(())
    }

    /// Starts connecting. The socket becomes writable, or reports an error, when done.
    pub fn connect(&self, remote: Endpoint, scope: u32) -> io::Result<()> {
        let addr = RawAddr::new(self.family, remote, scope);
        // SAFETY: the address is valid for the length given.
        match Errno::result(unsafe { libc::connect(self.raw(), addr.as_ptr(), RawAddr::LEN) }) {
            Ok(_) | Err(Errno::EINPROGRESS) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    /// Listens, with the longest backlog that the system allows.
    pub fn listen(&self) -> io::Result<()> {
        Ok(nix_socket::listen(self, Backlog::MAXALLOWABLE)?)
    }

    /// The next connection, and its peer.
    pub fn accept(&self) -> io::Result<(Self, Endpoint)> {
        let (mut peer, mut len) = (RawAddr::new_zeroed(), RawAddr::LEN);
        let flags = libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC;
        // SAFETY: the address is writable for the length given.
        let fd = unsafe { libc::accept4(self.raw(), peer.as_mut_ptr(), &mut len, flags) };
        // SAFETY: a new descriptor has no other owner.
        let fd = Errno::result(fd).map(|fd| unsafe { OwnedFd::from_raw_fd(fd) })?;
        Ok((Self::from_fd(fd, self.family), peer.endpoint()))
    }

    /// The address and port that the socket is bound to.
    pub fn local(&self) -> io::Result<Endpoint> {
        let (mut local, mut len) = (RawAddr::new_zeroed(), RawAddr::LEN);
        // SAFETY: the address is writable for the length given.
        Errno::result(unsafe { libc::getsockname(self.raw(), local.as_mut_ptr(), &mut len) })?;
        Ok(local.endpoint())
    }

    /// The address and port that the socket is connected to.
    pub fn peer(&self) -> io::Result<Endpoint> {
        let (mut peer, mut len) = (RawAddr::new_zeroed(), RawAddr::LEN);
        // SAFETY: the address is writable for the length given.
        Errno::result(unsafe { libc::getpeername(self.raw(), peer.as_mut_ptr(), &mut len) })?;
        Ok(peer.endpoint())
    }

    /// Sends and receives through the interface `name` only.
    pub fn bind_to_device(&self, name: &str) -> io::Result<()> {
        self.set_option_to(libc::SOL_SOCKET, libc::SO_BINDTODEVICE, name.as_bytes())
    }

    /// Chooses TCP's congestion control. Anyone may choose `reno`.
    pub fn set_congestion_control(&self, name: &str) -> io::Result<()> {
        self.set_option_to(libc::SOL_TCP, libc::TCP_CONGESTION, name.as_bytes())
    }

    /// Takes the pending error.
    pub fn take_error(&self) -> Option<io::Error> {
        let errno = nix_socket::getsockopt(self, sockopt::SocketError).ok()?;
        (errno != 0).then(|| io::Error::from_raw_os_error(errno))
    }

    /// Turns on an option that takes an `int`.
    pub fn enable(&self, level: c_int, name: c_int) -> io::Result<()> {
        self.set_option(level, name, 1)
    }

    /// Sets an option that takes an `int`.
    pub fn set_option(&self, level: c_int, name: c_int, value: c_int) -> io::Result<()> {
        self.set_option_to(level, name, &value)
    }

    /// Makes room for `len` received bytes, as far as `tcp_rmem` allows. A low-water mark does
    /// that, where `SO_RCVBUF` would fix the size, and stop at the much smaller `rmem_max`.
    pub fn grow_receive_buffer(&self, len: usize) -> io::Result<()> {
        [len as c_int, 1]
            .into_iter()
            .try_for_each(|mark| self.set_option(libc::SOL_SOCKET, libc::SO_RCVLOWAT, mark))
    }

    /// `setsockopt`, for options whose value holds no pointer.
    pub(crate) fn set_option_to<T>(&self, level: c_int, name: c_int, value: &T) -> io::Result<()>
    where
        T: IntoBytes + Immutable + ?Sized,
    {
        let value = value.as_bytes();
        let (start, len) = (value.as_ptr().cast(), value.len() as libc::socklen_t);
        // SAFETY: the value is readable for the length given.
        Errno::result(unsafe { libc::setsockopt(self.raw(), level, name, start, len) })?;
        Ok(())
    }

    /// `getsockopt`, for options whose value holds no pointer. Whatever an older
    /// kernel does not fill in is zero.
    pub(crate) fn option<T: FromBytes>(&self, level: c_int, name: c_int) -> io::Result<T> {
        let (mut value, mut len) = (T::new_zeroed(), size_of::<T>() as libc::socklen_t);
        let start = (&raw mut value).cast();
        // SAFETY: the value is writable for the length given, and any bytes are valid for it.
        Errno::result(unsafe { libc::getsockopt(self.raw(), level, name, start, &mut len) })?;
        Ok(value)
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl From<Socket> for OwnedFd {
    fn from(socket: Socket) -> Self {
        socket.fd
    }
}

/// Laid out as a `sockaddr_in6`, whose start can also hold a `sockaddr_in`.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct RawAddr {
    family: libc::sa_family_t,
    port: [u8; 2],
    /// The IPv6 flow label, or the IPv4 address.
    v4: [u8; 4],
    v6: [u8; 16],
    scope: u32,
}

impl RawAddr {
    pub(crate) const LEN: libc::socklen_t = size_of::<Self>() as _;

    /// `endpoint` as a socket of `family` takes it.
    pub(crate) fn new(family: Family, endpoint: Endpoint, scope: u32) -> Self {
        let mut raw = Self::new_zeroed();
        raw.port = endpoint.port.0.to_be_bytes();
        if let (Family::V4, Some(addr)) = (family, endpoint.addr.to_v4()) {
            raw.family = libc::AF_INET as _;
            raw.v4 = addr.octets();
        } else {
            raw.family = libc::AF_INET6 as _;
            raw.v6 = endpoint.addr.octets();
            raw.scope = scope;
        }
        raw
    }

    pub(crate) fn endpoint(&self) -> Endpoint {
        let is_v4 = c_int::from(self.family) == libc::AF_INET;
        let addr = if is_v4 {
            Addr::from(self.v4)
        } else {
            Addr::from(self.v6)
        };
        Endpoint::new(addr, Port(u16::from_be_bytes(self.port)))
    }

    /// The interface of an IPv6 link-local address, or zero.
    pub(crate) fn scope(&self) -> u32 {
        if c_int::from(self.family) == libc::AF_INET6 {
            self.scope
        } else {
            0
        }
    }

    pub(crate) fn as_ptr(&self) -> *const libc::sockaddr {
        std::ptr::from_ref(self).cast()
    }

    pub(crate) fn as_mut_ptr(&mut self) -> *mut libc::sockaddr {
        std::ptr::from_mut(self).cast()
    }
}

const _: () = assert!(size_of::<RawAddr>() == size_of::<libc::sockaddr_in6>());
