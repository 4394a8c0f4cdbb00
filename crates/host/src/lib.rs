//! What the host's network looks like, and when it changes.
//!
//! This crate is internal: its interface changes freely.
//!
//! A guest is made to look like its host. For each IP version one host
//! interface is the *template*: the guest gets its address and its gateway, and
//! a container also gets copies of its other addresses and its routes. That
//! [`Plan`] is made once, because a guest keeps its address for life. The host
//! does not, so a [`Monitor`] keeps a current view of it for address
//! translation and the outbound policy.
//!
//! | Type | Tells or does | Through |
//! |---|---|---|
//! | [`Monitor`] | The [`Plan`]; then addresses, subnets and neighbours as they change | rtnetlink |
//! | [`Namespace`] | Gives a container what the plan says | rtnetlink |
//! | [`ResolvConf`], [`ResolvWatch`] | Resolvers, search list and [`HostsFile`], and their changes | inotify |
//! | [`Follower`] | The same changes, to a process that has no file system | a socket pair |
//! | [`RemovalWatch`] | That a namespace's file is gone | inotify |
//! | [`Scanner`] | Which ports have a listener | sock_diag |
//! | [`ephemeral_ports`], [`udp_timeouts`], [`memory_limit`] | Settings that limits follow | `/proc`, `/sys` |
//!
//! Each `open` binds its value to the calling thread's network namespace. The
//! value can then be used from any other, and without a file system. Only a
//! [`ResolvWatch`] and a [`Follower`] keep needing files.
//!
//! ```
//! use passt_host::{Change, Monitor, Overrides};
//! use passt_inany::PerFamily;
//!
//! let (mut monitor, plan) = Monitor::open(PerFamily::from_fn(|_| Some(Overrides::default())))?;
//! println!("the guest gets {:?} on {}", plan.networks.v4, plan.interface_name());
//!
//! // Whenever the monitor's descriptor is readable, or its deadline has come:
//! monitor.update(std::time::Instant::now(), &mut |change| {
//!     if let Change::View(host) = change {
//!         println!("the host now has {:?}", host.addresses);
//!     }
//! });
//! # Ok::<(), passt_host::Error>(())
//! ```

#![forbid(unsafe_code)]
#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod address;
mod dump;
mod error;
mod interface;
mod listening;
mod memory;
mod monitor;
mod namespace;
mod neighbours;
mod netlink;
mod next_hop;
mod plan;
mod ranges;
mod removal;
mod resolv;
mod route;
mod routing;
mod survey;
mod sysctl;
mod vm_tap;

pub use error::Error;
pub use interface::Interface;
pub use listening::{Listening, Scanner};
pub use memory::memory_limit;
pub use monitor::{Change, Monitor};
pub use namespace::{Namespace, Setup, Tap};
pub use plan::{Overrides, Plan};
pub use removal::RemovalWatch;
pub use resolv::{
    Follower, HostsFile, Nameserver, ResolvConf, ResolvWatch, Stop, Updates, follow_resolv_conf,
};
pub use sysctl::{UdpTimeouts, ephemeral_ports, udp_timeouts};
pub use vm_tap::{VM_UPLINK, create_vm_tap};
