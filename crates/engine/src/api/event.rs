//! What the engine tells its caller.

use passt_host::ResolvConf;
use passt_linux::Interest;
use passt_tap::LinkEvent;

use super::{CloseReason, FlowStatus, Request, RequestId};

/// Something for the caller of [`Engine::next_event`](crate::Engine::next_event).
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// A descriptor that was added through [`Engine::watcher`](crate::Engine::watcher) is ready.
    Ready {
        /// The token that it was added with.
        token: u64,
        /// What happened to it.
        ready: Interest,
    },
    /// The link's state has changed.
    Link(LinkEvent),
    /// A flow was admitted; a `Closed` will follow. This and the next four need
    /// [`Builder::flow_events`](crate::Builder::flow_events).
    Opened(Box<FlowStatus>),
    /// A flow has ended, with these totals.
    Closed(Box<FlowStatus>, CloseReason),
    /// A rule or the hook has denied a flow, a DNS query, or the SNI or `Host` in a connection.
    Denied(Box<Request>),
    /// The rules would deny this, but [`Config::audit`](crate::Config::audit) lets it go on.
    Audited(Box<Request>),
    /// The guest has sent a DNS query. A `Denied` follows if it is refused.
    /// See [`Config::follow_lookups`](crate::Config::follow_lookups).
    Lookup(Box<Request>),
    /// An `ask` rule holds a flow for [`Engine::answer`](crate::Engine::answer).
    Asked(Box<Request>),
    /// That question needs no answer any longer: its time is up, its client has gone, or the
    /// answer to another has settled it.
    Withdrawn(RequestId),
    /// The host's `resolv.conf` has changed, and a [`Host`](crate::Host) has followed it.
    ResolvConf(Box<ResolvConf>),
    /// [`Engine::drain`](crate::Engine::drain) is over, and no flow is left.
    #[non_exhaustive]
    Drained {
        /// The connections whose data did not all arrive, and whose peers saw a reset.
        lost: usize,
    },
}
