//! `resolv.conf` and the hosts file: what they say, and when that changes.

mod conf;
mod follower;
mod hosts;
mod inotify;
mod watch;

pub use conf::{Nameserver, ResolvConf};
pub use follower::{Follower, Stop, Updates, follow_resolv_conf};
pub use hosts::HostsFile;
pub use watch::ResolvWatch;
