//! The limit on flows, and the share of it that is kept for the guest's own.
//!
//! Anyone who reaches a forwarded port can open a flow. So once three quarters of the places or
//! descriptors are in use, such flows get more only while they hold few.

use passt_rules::Protocol;

use super::Origin;
use crate::io::{Counter, Env, Side};

#[derive(Debug)]
pub(super) struct FlowQuota {
    limit: usize,
    all: usize,
    inbound_tcp: usize,
    inbound_udp: usize,
}

impl FlowQuota {
    pub(super) fn new(limit: usize) -> Self {
        Self {
            limit,
            all: 0,
            inbound_tcp: 0,
            inbound_udp: 0,
        }
    }

    pub(super) fn has_room(&self, origin: &Origin, env: &mut Env) -> bool {
        let (limit, is_inbound) = (self.limit, origin.side() == Side::Host);
        // Such a flow costs its sender one datagram, and must not keep connections out.
        let message = if is_inbound && origin.protocol() == Protocol::Udp && self.all >= limit / 2 {
            format_args!("refused a forwarded UDP flow: half of all flows are in use")
        } else if self.all >= limit {
            format_args!("refused a flow: all {limit} are in use")
        } else if is_inbound
            && is_beyond_share(self.inbound_tcp + self.inbound_udp, self.all, limit)
        {
            format_args!("refused a client: the rest of the {limit} flows are for the guest's own")
        } else {
            return true;
        };
        env.note(Counter::TableFull, message);
        false
    }

    pub(super) fn has_descriptor_for_client(&self, used: usize, limit: usize) -> bool {
        // A spliced connection has two.
        !is_beyond_share(2 * self.inbound_tcp, used, limit)
    }

    pub(super) fn on_opened(&mut self, origin: &Origin) {
        self.all += 1;
        if let Some(count) = self.inbound(origin) {
            *count += 1;
        }
    }

    pub(super) fn on_closed(&mut self, origin: &Origin) {
        self.all -= 1;
        if let Some(count) = self.inbound(origin) {
            *count -= 1;
        }
    }

    fn inbound(&mut self, origin: &Origin) -> Option<&mut usize> {
        match (origin.side(), origin.protocol()) {
            (Side::Guest, _) => None,
            (Side::Host, Protocol::Tcp) => Some(&mut self.inbound_tcp),
            (Side::Host, _) => Some(&mut self.inbound_udp),
        }
    }
}

fn is_beyond_share(inbound: usize, used: usize, limit: usize) -> bool {
    used >= limit - limit / 4 && inbound >= limit / 4
}
