//! From `-t`, `-u`, `-T` and `-U` to forwarding rules.

use passt_engine::{Engine, ForwardError};
use passt_inany::{Family, PerFamily};
use passt_rules::{Capabilities, Direction, Forward, ForwardTable, Protocol};

use crate::error::{Context, Result};
use crate::retry::retry_while_busy;
use crate::{Description, PortSpec};

/// The rules of both directions.
pub(crate) struct Forwards {
    pub(crate) inbound: ForwardTable,
    pub(crate) outbound: ForwardTable,
}

impl Forwards {
    /// `has_family` says which IP versions are on.
    pub(crate) fn new(description: &Description, has_family: PerFamily<bool>) -> Result<Self> {
        let mut capabilities = Capabilities::INTERFACE;
        capabilities.set(Capabilities::IPV4, has_family[Family::V4]);
        capabilities.set(Capabilities::IPV6, has_family[Family::V6]);
        capabilities.set(Capabilities::TCP, description.config.tcp);
        capabilities.set(Capabilities::UDP, description.config.udp);
        capabilities.set(Capabilities::AUTO, description.serves_namespace());
        let ephemeral = passt_host::ephemeral_ports();
        let table = |direction| -> Result<ForwardTable> {
            let mut table = ForwardTable::new(direction, capabilities);
            let mut specs: Vec<_> = description.ports.iter().collect();
            specs.retain(|spec| spec.direction == direction);
            specs.sort_by_key(|spec| spec.protocol != Protocol::Tcp);
            for PortSpec { protocol, text, .. } in specs {
                let option = option_name(direction, *protocol);
                (table.add_spec(*protocol, text, &ephemeral))
                    .context(format_args!("invalid value '{text}' for '{option}'"))?;
            }
            Ok(table)
        };
        Ok(Self {
            inbound: table(Direction::Inbound)?,
            outbound: table(Direction::Outbound)?,
        })
    }

    pub(crate) const fn table(&self, direction: Direction) -> &ForwardTable {
        match direction {
            Direction::Inbound => &self.inbound,
            Direction::Outbound => &self.outbound,
        }
    }

    pub(crate) fn rules(&self) -> impl Iterator<Item = &Forward> {
        self.inbound.rules().iter().chain(self.outbound.rules())
    }

    /// Makes the engine listen.
    pub(crate) fn bind(&self, engine: &mut Engine) -> Result {
        let attempt = || engine.set_forwards(self.inbound.rules(), self.outbound.rules());
        Ok(retry_while_busy(attempt, ForwardError::is_port_busy)?)
    }
}

fn option_name(direction: Direction, protocol: Protocol) -> &'static str {
    match (direction, protocol) {
        (Direction::Inbound, Protocol::Tcp) => "--tcp-ports",
        (Direction::Inbound, _) => "--udp-ports",
        (Direction::Outbound, Protocol::Tcp) => "--tcp-ns",
        (Direction::Outbound, _) => "--udp-ns",
    }
}
