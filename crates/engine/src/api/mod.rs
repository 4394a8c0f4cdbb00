//! All that an embedder sees. The types here are plain data, and the calls pass straight on to the first thread's worker.

mod builder;
mod config;
mod copied;
mod engine;
mod event;
mod follow;
mod hook;
mod host;
mod inspect;
mod migration;
mod settings;
mod status;

pub use self::builder::Builder;
pub use self::config::{Config, Outbound};
pub use self::copied::Copied;
pub use self::engine::Engine;
pub use self::event::Event;
pub use self::hook::{Answer, Hook, Request, RequestId, RequestKind, Verdict};
pub use self::host::{Host, HostOptions};
pub(crate) use self::status::Table;
pub use self::status::{CloseReason, FlowId, FlowState, FlowStatus, QuotaStatus};
