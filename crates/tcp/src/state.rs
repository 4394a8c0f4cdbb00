//! What a connection tells its caller about itself.

use std::fmt;

/// How far a connection has come, as [`Connection::state`](crate::Connection::state) reports it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ConnectionState {
    /// The guest has sent a SYN, and the socket is connecting.
    Connecting,
    /// The socket has connected, and the guest has yet to acknowledge that.
    SynReceived,
    /// A peer has connected, and the guest has yet to answer.
    SynSent,
    /// Both streams are open.
    Established,
    /// The guest has ended its stream.
    GuestClosed,
    /// The peer has ended its stream.
    PeerClosed,
    /// Neither side sends more, but the last data may still be on its way.
    Closing,
}

impl ConnectionState {
    /// A word for the state, to show to people.
    pub fn name(self) -> &'static str {
        match self {
            Self::Connecting => "connecting",
            Self::SynReceived => "syn-received",
            Self::SynSent => "syn-sent",
            Self::Established => "established",
            Self::GuestClosed => "guest-closed",
            Self::PeerClosed => "peer-closed",
            Self::Closing => "closing",
        }
    }
}

impl fmt::Display for ConnectionState {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

/// How to close the socket of a connection that is over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// Both streams are complete: close it normally.
    Finished,
    /// Close it so that the peer sees a reset.
    Aborted,
}

/// When to call [`Connection::transmit`](crate::Connection::transmit) again, if no event comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// Never: there is nothing more to send.
    Idle,
    /// As soon as others have had their turn.
    More,
    /// When the link has room.
    Blocked,
}
