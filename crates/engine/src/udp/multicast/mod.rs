//! Broadcast and multicast: the guest's groups, and datagrams that are for or from many.

mod echo;
mod groups;
mod joins;
mod receive;

pub(super) use self::echo::Echoes;
pub(super) use self::groups::Groups;
