//! From `-t`, `-u`, `-T` and `-U` to forwarding rules.

use std::thread;
use std::time::{Duration, Instant};

use passt_engine::Engine;
use passt_inany::{Family, PerFamily};
use passt_rules::{Capabilities, Direction, Forward, ForwardTable, Protocol};

use crate::error::{Context, Result};
use crate::options::{Mode, Options};

/// How long a port may stay busy, for an earlier instance that is just exiting.
const PATIENCE: Duration = Duration::from_secs(2);
const RETRY_INTERVAL: Duration = Duration::from_millis(50);

/// The rules of both directions.
pub(crate) struct Forwards {
    pub(crate) inbound: ForwardTable,
    pub(crate) outbound: ForwardTable,
}

/// Refuses a bad specification before anything has been made.
pub(crate) fn check(options: &Options) -> Result {
    Forwards::new(
        options,
        PerFamily::from_fn(|family| options.wants(family)),
        false,
    )
    .map(drop)
}

impl Forwards {
    /// `has_family` says which IP versions are on. With `loopback_dns`, an isolated
    /// guest still gets the DNS port of the host's loopback.
    pub(crate) fn new(
        options: &Options,
        has_family: PerFamily<bool>,
        loopback_dns: bool,
    ) -> Result<Self> {
        let mut capabilities = Capabilities::INTERFACE;
        capabilities.set(Capabilities::IPV4, has_family[Family::V4]);
        capabilities.set(Capabilities::IPV6, has_family[Family::V6]);
        capabilities.set(Capabilities::TCP, !options.traffic.no_tcp);
        capabilities.set(Capabilities::UDP, !options.traffic.no_udp);
        capabilities.set(Capabilities::AUTO, options.mode == Mode::Pasta);
        let ephemeral = passt_host::ephemeral_ports();
        let table = |direction| -> Result<ForwardTable> {
            let mut table = ForwardTable::new(direction, capabilities);
            for protocol in [Protocol::Tcp, Protocol::Udp] {
                for spec in specs(options, direction, protocol, loopback_dns) {
                    let option = option_name(direction, protocol);
                    (table.add_spec(protocol, spec, &ephemeral))
                        .context(format_args!("invalid value '{spec}' for '{option}'"))?;
                }
            }
            Ok(table)
        };
        let (inbound, outbound) = (table(Direction::Inbound)?, table(Direction::Outbound)?);
        Ok(Self { inbound, outbound })
    }

    pub(crate) fn rules(&self) -> impl Iterator<Item = &Forward> {
        self.inbound.rules().iter().chain(self.outbound.rules())
    }

    /// Makes the engine listen.
    pub(crate) fn bind(&self, engine: &mut Engine) -> Result {
        let deadline = Instant::now() + PATIENCE;
        loop {
            match engine.set_forwards(self.inbound.rules(), self.outbound.rules()) {
                Err(error) if error.is_port_busy() && Instant::now() < deadline => {
                    thread::sleep(RETRY_INTERVAL);
                }
                outcome => return Ok(outcome?),
            }
        }
    }
}

/// The values that one of the four options was given, or else its default.
fn specs(
    options: &Options,
    direction: Direction,
    protocol: Protocol,
    loopback_dns: bool,
) -> Vec<&str> {
    let traffic = &options.traffic;
    let given = traffic
        .ports
        .iter()
        .filter(|spec| (spec.direction, spec.protocol) == (direction, protocol));
    let given: Vec<_> = given.map(|spec| spec.text.as_str()).collect();
    let is_off = if protocol == Protocol::Tcp {
        traffic.no_tcp
    } else {
        traffic.no_udp
    };
    if !given.is_empty() || is_off || options.mode == Mode::Passt {
        given
    } else if direction == Direction::Inbound || !traffic.isolate {
        vec!["auto"]
    } else {
        Vec::from_iter(loopback_dns.then_some("53"))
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
