//! Port forwarding rules, address translation and outbound policy.
//!
//! This crate is internal: its interface changes freely, except for what `passt-engine`
//! re-exports and the manual shows, such as [`Policy`], [`Pattern`] and [`Forward`].
//!
//! It decides where traffic may go and makes no system call: what it
//! needs to know of the host arrives as a [`HostView`] or as an argument.
//!
//! - A [`ForwardTable`] holds the [`Forward`] rules of one [`Direction`]. Every
//!   rule is checked on its way in, whether it comes from a command line or
//!   from a socket, so a table is always consistent.
//! - A [`Translation`] turns the address that a guest asks for into the real
//!   one, and a peer's address into the one that the guest sees.
//! - A [`Policy`] judges the *real* destination, so translate first. It knows no
//!   DNS: the caller says which [`Name`] a [`Subject`] goes by.
//!
//! ```
//! use passt_inany::{Endpoint, Port};
//! use passt_rules::{Action, Capabilities, Direction, ForwardTable, HostView, Policy, Protocol};
//!
//! let ephemeral = Port(32768)..=Port(60999);
//! let mut table = ForwardTable::new(Direction::Inbound, Capabilities::all());
//! table.add_spec(Protocol::Tcp, "2222:22", &ephemeral)?;
//! assert_eq!(table.rules()[0].to_string(), "TCP [*]:2222  =>  22");
//!
//! let mut policy = Policy::default();
//! policy.push(Action::Deny, "lan".parse()?);
//! let printer = Endpoint::new("192.168.1.9".parse()?, Port(631));
//! assert!(!policy.allows(Protocol::Tcp, printer, &HostView::default()));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]
#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod error;
mod exemptions;
mod forward;
mod glob;
mod host;
mod list;
mod name;
mod pattern;
mod policy;
mod ports;
mod protocol;
pub mod proxy;
mod scope;
mod spec;
mod subject;
mod table;
mod target;
mod terms;
mod translate;

pub use error::Error;
pub use exemptions::Exemptions;
pub use forward::{Direction, Forward};
pub use host::{HostView, Resolver, check_interface_name};
pub use name::Name;
pub use pattern::Pattern;
pub use policy::{
    Action, Area, Denial, Format, Loader, Policy, Reach, Review, Rule, Verdict, Warning,
};
pub use ports::PortSet;
pub use protocol::Protocol;
pub use subject::Subject;
pub use table::{Capabilities, ForwardTable};
pub use terms::{Detour, Terms, parse_size, redact};
pub use translate::{Aliases, Destination, Translation};
