//! Telling from an epoll event whose descriptor it is about.

use passt_linux::Event;

use super::{EntryId, ListenerId, Side, SocketId};

/// Tells the engine which of its sockets is ready; see [`Network::watch`](crate::Network::watch).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Token(pub(crate) Owner);

/// Whose socket it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Owner {
    Stream(EntryId, Side),
    Datagrams(SocketId),
    Listener(ListenerId),
    /// One of our own lookups.
    Lookup(u32),
}

impl Owner {
    pub(super) fn encode(self) -> (Class, u64) {
        match self {
            Self::Stream(id, Side::Host) => (Class::HostStream, id.to_bits()),
            Self::Stream(id, Side::Guest) => (Class::GuestStream, id.to_bits()),
            Self::Datagrams(id) => (Class::Datagrams, id.0.into()),
            Self::Listener(id) => (Class::Listener, id.0.into()),
            Self::Lookup(id) => (Class::Lookup, id.into()),
        }
    }
}

/// The kinds of descriptor in the epoll set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    Caller,
    Link,
    HostStream,
    GuestStream,
    Datagrams,
    Listener,
    Host,
    Wakeup,
    Lookup,
}

impl Class {
    pub(super) const ALL: [Self; 9] = [
        Self::Caller,
        Self::Link,
        Self::HostStream,
        Self::GuestStream,
        Self::Datagrams,
        Self::Listener,
        Self::Host,
        Self::Wakeup,
        Self::Lookup,
    ];
}

/// What an event is about.
pub(crate) enum Source {
    Caller(u64),
    Link(u64),
    Socket(Owner),
    Host,
    Wakeup,
}

impl Source {
    #[inline]
    pub(crate) fn of(event: &Event) -> Self {
        let stream = |side| Self::Socket(Owner::Stream(EntryId::from_bits(event.token), side));
        match Class::ALL[usize::from(event.class)] {
            Class::Caller => Self::Caller(event.token),
            Class::Link => Self::Link(event.token),
            Class::HostStream => stream(Side::Host),
            Class::GuestStream => stream(Side::Guest),
            Class::Datagrams => Self::Socket(Owner::Datagrams(SocketId(event.token as u32))),
            Class::Listener => Self::Socket(Owner::Listener(ListenerId(event.token as u32))),
            Class::Lookup => Self::Socket(Owner::Lookup(event.token as u32)),
            Class::Host => Self::Host,
            Class::Wakeup => Self::Wakeup,
        }
    }
}
