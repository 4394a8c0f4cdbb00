//! DNS messages, failover between resolvers, and the tables of names.
//!
//! - [`PendingQueries`] holds one flow's queries, so that only their answers count.
//! - A [`Failover`] says which resolver to ask next, by what [`Health`] knows of each.
//! - [`Hosts`] and [`SearchList`] are what the fence knows of the host's resolver files.
//!
//! [`Fence::judge_query`](crate::Fence::judge_query) has the calling contract.

mod answer;
mod failover;
mod hosts;
mod message;
mod own_query;
mod pending;
mod query;
mod record;
mod reply;
mod search;
mod secret;
mod svcb;
mod synthetic;
mod table;

pub(crate) use answer::Answer;
pub use failover::{Failover, Handling, Health, Reply, Step, Transport};
pub use hosts::Hosts;
pub(crate) use message::{NOERROR, NXDOMAIN};
pub use own_query::{Found, OwnQuery};
pub use pending::{DnsServer, PendingQueries};
pub(crate) use query::Query;
pub use query::{is_query, is_query_stream};
pub(crate) use reply::refusal;
pub use search::SearchList;
pub(crate) use secret::Secret;
pub(crate) use svcb::strip_ech;
pub(crate) use synthetic::{SyntheticAddresses, is_benchmarking};
pub use table::AddressLease;
pub(crate) use table::NameTable;
