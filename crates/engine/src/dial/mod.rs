//! From a plan to a socket: direct, through the resolvers in turn, through a proxy, or the embedder's.

mod datagram;
mod search;
mod stream;
mod tunnel;

use std::io;

use passt_fence::Fence;
use passt_fence::dns::Health;
use passt_inany::{Endpoint, Port};
use passt_rules::{Protocol, Resolver};

pub(crate) use self::search::Search;
pub(crate) use self::stream::{Dialed, STREAM_INTEREST, prepare_stream, stop_pacing_if_local};
pub(crate) use self::tunnel::TunnelError;
use crate::admit::Refusal;
use crate::context::{BEYOND_FLOWS, Context};
use crate::counters::Counter;
use crate::icmp::Unreachable;
use crate::network::{Socket, set_traffic_class};
use crate::plan::Target;
use crate::shared::SharedSockets;
use crate::side::Side;
use crate::view::View;

/// All that opening a socket needs. Datagram flows, whose sockets are shared, work with it throughout.
pub(crate) struct Dialer<'a> {
    pub(crate) view: &'a View,
    pub(crate) resolvers: &'a mut Health<Resolver>,
    /// The DSCP that a connection's first packet is to have, in the upper six bits.
    pub(crate) traffic_class: u8,
    pub(crate) fence: &'a mut Fence,
    pub(crate) sockets: &'a mut SharedSockets,
    pub(crate) context: &'a mut Context,
}

impl Dialer<'_> {
    /// An unbound socket that leaves by the right interface.
    pub(crate) fn open(
        &mut self,
        target: &Target,
        protocol: Protocol,
    ) -> io::Result<Box<dyn Socket>> {
        let socket = self
            .context
            .network
            .socket(target.side, target.to.addr.family(), protocol)?;
        self.context.check_headroom(&*socket, BEYOND_FLOWS)?;
        if let Some(name) = self.view.interface_for(target) {
            socket.bind_to_device(name)?;
        }
        if self.traffic_class != 0 {
            set_traffic_class(&*socket, target.to.addr.family(), self.traffic_class);
        }
        Ok(socket)
    }

    pub(crate) fn resolver_target(&self, resolver: Resolver, port: Port) -> Target {
        let mut target = self
            .view
            .target(Side::Host, Endpoint::new(resolver.addr, port));
        if resolver.scope != 0 {
            target.scope = resolver.scope;
        }
        target
    }

    /// Counts a failure to open a flow to `peer`, and returns what its client is to be told.
    pub(crate) fn note_failure(
        &mut self,
        protocol: Protocol,
        peer: Endpoint,
        error: &io::Error,
    ) -> Refusal {
        if protocol == Protocol::Icmp && error.kind() == io::ErrorKind::PermissionDenied {
            self.context.note_no_ping();
        } else if let Some(why) = Unreachable::from_error(error) {
            self.context.note(
                Counter::NoRoute,
                format_args!("cannot reach {peer}: {error}"),
            );
            return Refusal::Unreachable(why);
        } else {
            self.context.note_no_socket(error);
        }
        Refusal::Exhausted
    }
}
