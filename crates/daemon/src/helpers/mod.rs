//! The processes that keep a right which the sandbox takes from the main one.

mod binder;
mod cgroup;
mod channel;
mod follower;
mod rule_writer;
mod socket_broker;

pub(crate) use binder::Binder;
pub(crate) use follower::{FollowerEnd, FollowerProcess};
pub(crate) use rule_writer::RuleWriter;
pub(crate) use socket_broker::SocketBroker;
