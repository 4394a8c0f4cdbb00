//! Sealed networks and a mock VMM for tests and benchmarks.
//!
//! A lab is a set of namespaces with two machines in it and no route out. It has its own
//! `/run`, `/tmp`, `/dev` and `/etc`, which a test may change freely, an ordinary user, and
//! copies of the binaries under test. Each test gets its own, so tests run in parallel and
//! all use the same ports. Nothing needs cleaning up: every process ends with the lab.
//!
//! ```text
//!  Guest ── tap, stream socket or vhost-user ── HOST ──────────────── REMOTE
//!                                               HOST4  192.0.2.2      GATEWAY4  192.0.2.1
//!                                               HOST6  2001:db8:1::2  GATEWAY6  2001:db8:1::1
//!                                                                     FAR4      198.51.100.1
//!                                                                     FAR6      2001:db8:2::1
//! ```
//!
//! Creating a lab takes root, so such tests are ignored and `cargo xtask test` runs them.
//! Whatever goes wrong here is a failed test, and so a panic.
//!
//! ```no_run
//! use passt_testkit::*;
//!
//! #[test]
//! #[ignore = "needs root, for a lab"]
//! fn a_port_is_forwarded() {
//!     lab(|| {
//!         let guest = Guest::pasta("-t 8080:80");
//!         exchange(REMOTE.pair_via((HOST4, 8080), &guest, ("0.0.0.0", 80)), MIB);
//!     });
//! }
//!
//! on_every_link!(datagrams_are_answered);
//!
//! fn datagrams_are_answered(link: Link) {
//!     let guest = Guest::start(link, "--mtu 1500");
//!     for far in FAR {
//!         round_trip(&guest.udp_to((far, 7)), &REMOTE.udp((far, 7)), 100);
//!     }
//! }
//! # fn main() {}
//! ```

pub mod cache;
mod dns;
pub mod frames;
mod guest;
mod lab;
mod limits;
mod migration;
mod net;
mod network;
mod old_kernel;
mod path;
mod podman;
mod process;
mod qemu;
mod queues;
mod second_host;
pub mod servers;
mod shell;
mod site;
mod transfer;
pub mod vmm;
mod wait;
mod wire;
pub mod zone;

pub use dns::Dns;
pub use frames::Frames;
pub use guest::{Container, Guest, Link};
pub use lab::{
    BIN, BIN_DIR_VARIABLE, SCRATCH, USER, is_in_lab, lab, lab_within, move_into_lab, syslog,
};
pub use limits::{cap_daemons, limited, set_descriptor_limit, set_udp_timeouts};
pub use migration::{Move, start_repair_helper};
pub use net::{HOST, Net, REMOTE, any};
pub use network::{FAR, FAR4, FAR6, GATEWAY4, GATEWAY6, HOST4, HOST6, impair_uplink};
pub use nix::sys::signal::Signal;
pub use old_kernel::{as_oldest_kernel, without_ipv6, without_large_pages, without_peek_offset};
pub use path::{LOOPBACKS, TcpPath, assert_reset_after};
pub use podman::Podman;
pub use process::Process;
pub use qemu::Qemu;
pub use queues::{
    assert_nothing_came, assert_silent, await_stall, send_acknowledged, unacknowledged, unread,
};
pub use second_host::SecondHost;
pub use shell::{
    Ran, as_user, daemon, scratch, sh, shell, spawn, spawn_as_user, status, try_sh, user_shell,
};
pub use site::Site;
pub use transfer::*;
pub use wait::{Attempt, Task, background, eventually, outlast, pace, within};
pub use wire::{Impairment, Wire};
