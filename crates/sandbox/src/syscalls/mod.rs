//! The system calls that each kind of process may make, and why.
//!
//! A C library may serve one function with any call of a family, and a new version may choose
//! another: musl 1.2.6 writes at an offset with `pwritev2`. So whole families are listed.

mod arch;
mod lists;

use libc::{c_int, c_long};

pub(crate) use self::arch::AUDIT_ARCH;
use self::lists::*;
use crate::broker;
use crate::landlock::Files;

/// A kind of process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Profile {
    /// passt on a stream socket.
    Passt,
    /// passt as a vhost-user back end.
    VhostUser,
    /// pasta.
    Pasta,
    /// The helper that follows `resolv.conf`.
    Follower,
    /// passt-repair, once it is connected.
    Repair,
    /// The follower while it may still join another control group, and then [`Self::Follower`].
    MovingFollower,
    /// The first process of a command's namespaces.
    Init,
    /// The helper that binds ports below 1024.
    Binder,
    /// The helper that makes a confined command's mounts.
    Broker,
    /// The helper that connects to Unix sockets, and passes the connections on.
    SocketBroker,
    /// The helper that writes learned rules. It can use only files in the folders that are among
    /// its descriptors.
    RuleWriter,
}

impl Profile {
    pub(crate) fn allowed(self) -> impl Iterator<Item = Call> {
        let groups: &[&[Call]] = match self {
            Self::Passt => &[RUNTIME, SERVICE, EPOLL, FILE_OFFSETS],
            Self::VhostUser => &[RUNTIME, SERVICE, EPOLL, FILE_OFFSETS, STAT, GUEST_MEMORY],
            Self::Pasta => &[RUNTIME, SERVICE, EPOLL, FILE_OFFSETS, NAMESPACE],
            Self::Follower => &[RUNTIME, FOLLOWER, EPOLL, READ_FILES, STAT],
            Self::Repair => &[RUNTIME, REPAIR],
            Self::MovingFollower => &[RUNTIME, FOLLOWER, EPOLL, READ_FILES, STAT, MOVING],
            Self::Init => &[RUNTIME, INIT, FILE_OFFSETS, READ_FILES, STAT],
            Self::Binder => &[RUNTIME, BINDER],
            Self::Broker => &[RUNTIME, BROKER, READ_FILES, STAT],
            Self::SocketBroker => &[RUNTIME, CHANNEL, SOCKET_BROKER, READ_FILES, STAT],
            Self::RuleWriter => &[RUNTIME, CHANNEL, FILE_OFFSETS, STAT, REPLACE_FILES],
        };
        let brokered = broker::made_calls().filter(move |_| self == Self::Broker);
        let listed = groups.iter().copied().flatten().copied();
        arch::with_variants(listed.chain(brokered).collect()).into_iter()
    }

    /// The calls that fail, rather than kill.
    pub(crate) fn refused(self) -> impl Iterator<Item = Call> {
        let allowed: Vec<_> = self.allowed().map(|call| call.number).collect();
        (OPTIONAL.iter().copied()).filter(move |call| !allowed.contains(&call.number))
    }

    /// What a helper with this profile has to open.
    pub(crate) fn files(self) -> Files {
        match self {
            Self::Follower => Files::Read,
            Self::MovingFollower => Files::ReadAndJoinGroups,
            Self::SocketBroker => Files::Sockets,
            Self::RuleWriter => Files::InOwnFolders,
            _ => Files::None,
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Call {
    pub(crate) number: c_long,
    pub(crate) arguments: Arguments,
}

/// A condition on the low 32 bits of one argument.
#[derive(Clone, Copy)]
pub(crate) enum Arguments {
    Any,
    OneOf { index: u8, values: &'static [u32] },
    Without { index: u8, bits: u32 },
}

pub(crate) const fn any(number: c_long) -> Call {
    let arguments = Arguments::Any;
    Call { number, arguments }
}

pub(crate) const fn one_of(number: c_long, index: u8, values: &'static [u32]) -> Call {
    let arguments = Arguments::OneOf { index, values };
    Call { number, arguments }
}

const fn without(number: c_long, index: u8, bits: c_int) -> Call {
    let bits = bits as u32;
    let arguments = Arguments::Without { index, bits };
    Call { number, arguments }
}
