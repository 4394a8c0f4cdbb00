//! The pesto and passt-repair protocols.
//!
//! This crate is internal: its interface changes freely, though the protocols do not.
//!
//! **pesto** changes the forwarding rules of a running passt or pasta, and shows
//! what it is doing. The [`Server`] greets a [`Client`] with its [`Tables`]; the
//! client answers with complete replacements, or asks for the [`Status`]. If
//! the tables have changed meanwhile, the server applies just the difference. The bytes are those of
//! the C implementation, and either side works with its counterpart there. Our
//! additions come where that protocol has ended: a verdict on an update, and
//! requests that the C server refuses, for the status, for new outbound rules, and for
//! the [`Question`]s about flows that wait for the user.
//!
//! The server never blocks and does a bounded amount of work in each call. Give
//! it an [`Instance`] whenever its token is ready or its deadline has passed.
//!
//! A [`FlowLog`] writes the flows of that status to a [`LogFile`] as they open and close.
//!
//! **passt-repair** is a privileged helper that switches `TCP_REPAIR` on sockets
//! lent to it. [`Repair`] is the side that asks, [`RepairHelper`] the one that does.
//!
//! ```
//! use std::time::Instant;
//!
//! use passt_control::{Client, Instance, Server};
//! use passt_linux::Poller;
//! use passt_rules::Direction;
//!
//! fn serve(instance: &mut impl Instance) -> std::io::Result<()> {
//!     let mut poller = Poller::new()?;
//!     let listener = passt_control::listen("control.socket".as_ref())?;
//!     let mut server = Server::new(listener, &poller.watcher(0), 0)?;
//!     loop {
//!         let timeout = server.deadline().map(|deadline| deadline - Instant::now());
//!         poller.wait(timeout)?.for_each(drop);
//!         server.serve(instance, Instant::now());
//!     }
//! }
//!
//! fn stop_forwarding() -> Result<(), passt_control::Error> {
//!     let mut client = Client::connect("control.socket".as_ref())?;
//!     client.tables_mut().get_mut(Direction::Inbound)?.clear();
//!     client.apply()
//! }
//! ```

#![forbid(unsafe_code)]
#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod client;
mod connection;
mod edit;
mod error;
mod flow_log;
mod instance;
mod listen;
mod listing;
mod log_file;
mod prompt;
mod proxy_hosts;
mod question;
mod reload;
mod repair;
mod repair_helper;
mod reply;
mod rule_source;
mod server;
mod status;
mod tables;
mod wire;

pub use client::Client;
pub use edit::RuleEdit;
pub use error::Error;
pub use flow_log::{FlowEvent, FlowLog, FlowRecord};
pub use instance::{Instance, NewRules};
pub use listen::listen;
pub use log_file::{Claim, LogFile, Retention};
pub use prompt::{Answers, Notice, Notices};
pub use proxy_hosts::ProxyHosts;
pub use question::{Answer, Choice, Question};
pub use repair::{Repair, RepairMode};
pub use repair_helper::{RepairError, RepairHelper};
pub use rule_source::{LoadedRules, RuleSource, without_credentials};
pub use server::Server;
pub use status::{Flow, LinkStatus, Quota, Runtime, Status};
pub use tables::Tables;
