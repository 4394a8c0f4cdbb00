//! DNS messages, failover between resolvers, and what names resolved to.
//!
//! This crate makes no system call: messages and the time arrive as arguments.
//!
//! - A [`Query`] shows the name that a guest asks for, and makes our own replies to it.
//! - An [`Answer`] holds the addresses that a server gave, which [`Resolved`] remembers.
//! - A [`Failover`] says which resolver to ask next, by what [`Health`] knows of each.
//! - [`StandIns`] invents addresses for names that only a proxy resolves.
//!
//! ```
//! use passt_fence::dns::{Answer, Query, StandIns};
//!
//! let message = b"id\x01\0\0\x01\0\0\0\0\0\0\x04pypi\x03org\0\0\x01\0\x01";
//! let query = Query::parse(message).unwrap();
//! let address = StandIns::default().address(&query.name().unwrap());
//! let answer = Answer::parse(&query.answer(Some(address))).unwrap();
//! assert_eq!(answer.name.as_str(), "pypi.org");
//! assert_eq!(answer.addresses[0].0.to_string(), "198.18.0.1");
//! ```

mod answer;
mod failover;
mod message;
mod query;
mod resolved;
mod stand_in;

pub use answer::Answer;
pub use failover::{Failover, Handling, Health, Reply, Step, Transport};
pub use query::Query;
pub use resolved::Resolved;
pub use stand_in::StandIns;
