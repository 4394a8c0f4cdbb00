//! The forwarding rules of one direction, kept consistent.

use std::ops::RangeInclusive;

use passt_inany::{Addr, Family, Port};

use crate::{Direction, Error, Forward, Protocol, check_interface_name, spec};

/// Where outbound rules listen.
const LOOPBACK_INTERFACE: &str = "lo";

bitflags::bitflags! {
    /// What the rules of a table may use. The bits are those of the pesto protocol.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Capabilities: u32 {
        /// IPv4 addresses.
        const IPV4 = 1 << 0;
        /// IPv6 addresses.
        const IPV6 = 1 << 1;
        /// TCP.
        const TCP = 1 << 2;
        /// UDP.
        const UDP = 1 << 3;
        /// `auto`.
        const AUTO = 1 << 4;
        /// Listening on one interface.
        const INTERFACE = 1 << 5;
    }
}

/// The forwarding rules of one direction: valid, and free of overlaps.
///
/// A change that fails leaves the table as it was.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ForwardTable {
    direction: Direction,
    capabilities: Capabilities,
    rules: Vec<Forward>,
}

impl ForwardTable {
    /// The most rules in a table. Each exclusion inside a range makes one more.
    pub const MAX_RULES: usize = 1024;

    /// An empty table.
    pub const fn new(direction: Direction, capabilities: Capabilities) -> Self {
        Self {
            direction,
            capabilities,
            rules: Vec::new(),
        }
    }

    /// Which way the rules forward.
    pub const fn direction(&self) -> Direction {
        self.direction
    }

    /// What the rules may use.
    pub const fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    /// The rules, in the order in which they were added.
    pub fn rules(&self) -> &[Forward] {
        &self.rules
    }

    /// Removes every rule.
    pub fn clear(&mut self) {
        self.rules.clear();
    }

    /// Adds one rule.
    pub fn add(&mut self, rule: Forward) -> Result<(), Error> {
        let rule = self.check(rule)?;
        if let Some(old) = self.rules.iter().find(|old| old.overlaps(&rule)) {
            let (new, old) = (rule.into(), old.clone().into());
            return Err(Error::Overlap { new, old });
        }
        if self.rules.len() == Self::MAX_RULES {
            return Err(Error::TooMany);
        }
        self.rules.push(rule);
        Ok(())
    }

    /// Adds the rules of a specification, as given to `-t`, `-u`, `-T` or `-U`:
    ///
    /// ```text
    /// SPEC = "none" | [[ADDR | "*"] ["%" INTERFACE] "/"] ITEM {"," ITEM}
    /// ITEM = RANGE [":" RANGE | ":" ADDR ["/" RANGE]] | "~" RANGE | "all" [":" ADDR] | "auto"
    /// ```
    ///
    /// Without a range, it means every port outside `ephemeral`, the host's
    /// `ip_local_port_range`, at best effort. In `0:PORT`, the engine picks a free port of the host.
    pub fn add_spec(
        &mut self,
        protocol: Protocol,
        spec: &str,
        ephemeral: &RangeInclusive<Port>,
    ) -> Result<(), Error> {
        if spec::is_none(spec) {
            let earlier = self.rules.iter().find(|rule| rule.protocol == protocol);
            return earlier.map_or(Ok(()), |rule| {
                Err(Error::NoneAfterRule(rule.clone().into()))
            });
        }
        let before = self.rules.len();
        let mut rules = spec::parse(protocol, spec, ephemeral)?.into_iter();
        let added = rules.try_for_each(|rule| self.add(rule));
        added.inspect_err(|_| self.rules.truncate(before))
    }

    /// Removes exactly the rules that [`ForwardTable::add_spec`] would add.
    pub fn remove_spec(
        &mut self,
        protocol: Protocol,
        spec: &str,
        ephemeral: &RangeInclusive<Port>,
    ) -> Result<(), Error> {
        let mut left = self.rules.clone();
        for rule in spec::parse(protocol, spec, ephemeral)? {
            let rule = self.check(rule)?;
            let index = left.iter().position(|old| *old == rule);
            left.remove(index.ok_or(Error::Missing(rule.into()))?);
        }
        self.rules = left;
        Ok(())
    }

    /// Checks `rule` by itself, and returns it as the table holds it.
    fn check(&self, mut rule: Forward) -> Result<Forward, Error> {
        let may_pick = rule.wants_free_port() && self.direction == Direction::Inbound && !rule.auto;
        if !((may_pick || rule.range().is_valid()) && rule.mapped_range().is_valid()) {
            return Err(Error::OutOfRange(rule.into()));
        }
        let has_protocol = match rule.protocol {
            Protocol::Tcp => self.capabilities.contains(Capabilities::TCP),
            Protocol::Udp => self.capabilities.contains(Capabilities::UDP),
            Protocol::Icmp => false,
        };
        if !has_protocol {
            return Err(Error::ProtocolOff(rule.protocol));
        }
        if rule.auto && !self.capabilities.contains(Capabilities::AUTO) {
            return Err(Error::AutoOff);
        }
        for addr in [rule.listen, rule.target].into_iter().flatten() {
            self.check_address(addr)?;
        }
        if let Some(target) = rule.target.filter(|addr| addr.is_loopback()) {
            return Err(Error::LoopbackTarget(target));
        }
        if let Some(name) = &rule.interface {
            self.check_interface(name)?;
        }
        if self.direction == Direction::Outbound {
            rule.interface = Some(LOOPBACK_INTERFACE.into());
        }
        Ok(rule)
    }

    fn check_address(&self, addr: Addr) -> Result<(), Error> {
        let needed = match addr.family() {
            Family::V4 => Capabilities::IPV4,
            Family::V6 => Capabilities::IPV6,
        };
        if self.direction == Direction::Outbound {
            Err(Error::OutboundAddress(addr))
        } else if !self.capabilities.contains(needed) {
            Err(Error::FamilyOff(addr))
        } else {
            Ok(())
        }
    }

    fn check_interface(&self, name: &str) -> Result<(), Error> {
        check_interface_name(name)?;
        let may_choose = match self.direction {
            Direction::Inbound => self.capabilities.contains(Capabilities::INTERFACE),
            Direction::Outbound => name == LOOPBACK_INTERFACE,
        };
        may_choose
            .then_some(())
            .ok_or_else(|| Error::InterfaceOff(name.into()))
    }
}
