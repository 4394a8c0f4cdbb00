//! The kernel's sockets, in the driver's epoll set.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use nix::sys::resource::{Resource, getrlimit};
use passt_inany::{Endpoint, Family};
use passt_linux::{
    self as linux, Envelope, IcmpError, Inbox, Interest, Poller, Received, SocketKind, Watcher,
};
use passt_rules::Protocol;
use passt_wire::{Span, SpanMut};

use super::adopted::adopt;
use super::{Class, GuestSockets, Network, Side, Socket, Token};

pub(crate) struct Kernel {
    /// One for each class.
    watchers: [Watcher; Class::ALL.len()],
    guest: Option<Box<dyn GuestSockets>>,
}

impl Kernel {
    pub(crate) fn new(poller: &Poller, guest: Option<Box<dyn GuestSockets>>) -> Self {
        let watchers = Class::ALL.map(|class| poller.watcher(class as u8));
        Self { watchers, guest }
    }

    fn locate<'a>(
        &self,
        socket: &'a dyn Socket,
        token: Token,
    ) -> io::Result<(&Watcher, BorrowedFd<'a>, u64)> {
        let (class, bits) = token.0.encode();
        let socket = socket.descriptor().ok_or(io::ErrorKind::Unsupported)?;
        Ok((&self.watchers[class as usize], socket, bits))
    }
}

impl Network for Kernel {
    fn socket(
        &mut self,
        side: Side,
        family: Family,
        protocol: Protocol,
    ) -> io::Result<Box<dyn Socket>> {
        let socket = match (side, protocol) {
            (Side::Host, Protocol::Tcp) => linux::Socket::new(family, SocketKind::Stream)?,
            (Side::Host, Protocol::Udp) => linux::Socket::new(family, SocketKind::Datagram)?,
            (Side::Host, Protocol::Icmp) => linux::Socket::new(family, SocketKind::Ping)?,
            (Side::Guest, _) => {
                let guest = self.guest.as_mut().ok_or(io::ErrorKind::Unsupported)?;
                linux::Socket::from_fd(guest.socket(family, protocol)?, family)
            }
        };
        Ok(Box::new(socket))
    }

    fn adopt(&mut self, socket: OwnedFd, peer: Endpoint) -> io::Result<Box<dyn Socket>> {
        adopt(socket, peer)
    }

    fn reaches_guest(&self) -> bool {
        self.guest.is_some()
    }

    fn descriptor_limit(&self) -> u64 {
        getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(soft, _)| soft as _)
    }

    fn watch(&mut self, socket: &dyn Socket, token: Token, interest: Interest) -> io::Result<()> {
        let (watcher, socket, bits) = self.locate(socket, token)?;
        watcher.add(socket, bits, interest | Interest::EDGE)
    }

    fn rewatch(&mut self, socket: &dyn Socket, token: Token, interest: Interest) {
        if let Ok((watcher, socket, bits)) = self.locate(socket, token) {
            // This cannot fail on a watched socket.
            let _ = watcher.modify(socket, bits, interest | Interest::EDGE);
        }
    }

    fn unwatch(&mut self, socket: &dyn Socket) {
        if let Some(socket) = socket.descriptor() {
            // It fails only if the socket is not watched anyway.
            let _ = self.watchers[Class::Caller as usize].remove(socket);
        }
    }
}

/// Implements methods of [`Socket`] by those of the same name of a [`linux::Socket`].
macro_rules! forward {
    ($($name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {$(
        #[inline]
        fn $name(&self, $($argument: $type),*) $(-> $result)? {
            linux::Socket::$name(self, $($argument),*)
        }
    )*};
}

impl Socket for linux::Socket {
    forward! {
        set_option(level: i32, name: i32, value: i32) -> io::Result<()>;
        bind(local: Endpoint, scope: u32) -> io::Result<()>;
        local() -> io::Result<Endpoint>;
        take_error() -> Option<io::Error>;
        connect(peer: Endpoint, scope: u32) -> io::Result<()>;
        listen() -> io::Result<()>;
        send(data: &[Span<'_>]) -> io::Result<usize>;
        send_space() -> io::Result<usize>;
        peek(room: &[SpanMut<'_>]) -> io::Result<usize>;
        discard(count: usize) -> io::Result<()>;
        unread() -> io::Result<usize>;
        unacknowledged() -> io::Result<usize>;
        has_received_fin() -> bool;
        bind_to_device(name: &str) -> io::Result<()>;
        shutdown() -> io::Result<()>;
        reset_on_close();
        finish_on_close();
        send_to(envelope: &Envelope, payload: &[Span<'_>]) -> io::Result<usize>;
    }

    fn number(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.as_fd())
    }

    fn kernel(&self) -> Option<&linux::Socket> {
        Some(self)
    }

    fn accept(&self) -> io::Result<(Box<dyn Socket>, Endpoint)> {
        let (socket, peer) = linux::Socket::accept(self)?;
        Ok((Box::new(socket), peer))
    }

    fn receive<'a>(
        &self,
        inbox: &'a mut Inbox,
        each: &mut dyn FnMut(Received<'a>),
    ) -> io::Result<()> {
        linux::Socket::receive(self, inbox).map(|messages| messages.for_each(each))
    }

    fn receive_error<'a>(&self, quote: &'a mut [u8]) -> io::Result<Option<IcmpError<'a>>> {
        linux::Socket::receive_error(self, quote)
    }
}
