//! Parsing of port specifications. [`crate::ForwardTable::add_spec`] has the grammar.

use std::ops::RangeInclusive;

use passt_inany::{Addr, Port};

use crate::ports::PortRange;
use crate::{Error, Forward, Protocol};

pub(crate) fn is_none(spec: &str) -> bool {
    spec.trim().eq_ignore_ascii_case("none")
}

/// The rules that `spec` stands for, not yet checked against a table.
pub(crate) fn parse(
    protocol: Protocol,
    spec: &str,
    ephemeral: &RangeInclusive<Port>,
) -> Result<Vec<Forward>, Error> {
    if is_none(spec) {
        return Ok(Vec::new());
    }
    let mut all = Forward::same_ports(protocol, PortRange::ALL.first..=PortRange::ALL.last);
    let mut items = Items::default();
    for item in take_listener(spec.trim(), &mut all)?.split(',') {
        items.add(item.trim(), &all)?;
    }
    if items.included.is_empty() {
        items.add("all", &all)?;
    }
    Ok(items.into_rules(PortRange::new(*ephemeral.start(), *ephemeral.end())))
}

/// Moves the listening address and interface, if any, into `rule`, and returns the items.
fn take_listener<'a>(spec: &'a str, rule: &mut Forward) -> Result<&'a str, Error> {
    let Some((listener, items)) = spec.split_once('/') else {
        return Ok(spec);
    };
    let (addr, interface) = listener.split_once('%').unzip();
    rule.listen = match addr.unwrap_or(listener) {
        "" | "*" => None,
        addr => match parse_addr(addr) {
            Ok(addr) => Some(addr),
            // The slash belongs to a target, as in `80:192.0.2.2/8080`.
            Err(_) if ends_in_target(listener) => return Ok(spec),
            Err(error) => return Err(error),
        },
    };
    rule.interface = interface.map(str::to_owned);
    Ok(items)
}

fn ends_in_target(text: &str) -> bool {
    let last_item = text.rsplit(',').next().unwrap_or(text);
    last_item
        .split_once(':')
        .is_some_and(|(_, target)| target.parse::<Addr>().is_ok())
}

fn parse_addr(text: &str) -> Result<Addr, Error> {
    text.parse()
        .map_err(|error| Error::Address(text.into(), error))
}

/// An unspecified target is the default one.
fn parse_target(text: &str) -> Result<Option<Addr>, Error> {
    Ok(Some(parse_addr(text)?).filter(|addr| !addr.is_unspecified()))
}

/// What follows the colon: ports, an address, or both.
fn parse_destination(text: &str) -> Result<(Option<Addr>, Option<PortRange>), Error> {
    if let Some((addr, ports)) = text.split_once('/') {
        Ok((parse_target(addr)?, Some(ports.parse()?)))
    } else if text.contains(['.', ':']) {
        Ok((parse_target(text)?, None))
    } else {
        Ok((None, Some(text.parse()?)))
    }
}

/// The items of one specification. Exclusions and `auto` apply to all, in any order.
#[derive(Default)]
struct Items {
    included: Vec<Forward>,
    excluded: Vec<PortRange>,
    auto: bool,
}

impl Items {
    /// `all` has the specification's protocol and listener, and every port.
    fn add(&mut self, item: &str, all: &Forward) -> Result<(), Error> {
        if item.eq_ignore_ascii_case("auto") {
            self.auto = true;
            return Ok(());
        }
        if let Some(ports) = item.strip_prefix('~') {
            self.excluded.push(ports.parse()?);
            return Ok(());
        }
        let (ports, destination) = item.split_once(':').unzip();
        let ports = ports.unwrap_or(item);
        let mut rule = all.clone();
        if ports.eq_ignore_ascii_case("all") {
            rule.best_effort = true;
            rule.target = destination.map_or(Ok(None), parse_target)?;
        } else {
            let ports = match ports {
                "0" if destination.is_some() => PortRange::new(Port::ANY, Port::ANY),
                _ => ports.parse()?,
            };
            let (target, mapped) = destination.map_or(Ok((None, None)), parse_destination)?;
            let mapped = mapped.unwrap_or(ports);
            if mapped.span() != ports.span() {
                return Err(Error::UnequalRanges(item.into()));
            }
            rule.first = ports.first;
            rule.last = ports.last;
            rule.target = target;
            rule.to = mapped.first;
        }
        self.included.push(rule);
        Ok(())
    }

    fn into_rules(mut self, ephemeral: PortRange) -> Vec<Forward> {
        self.excluded.sort_unstable();
        let mut rules = Vec::new();
        for rule in &self.included {
            // Only `all` leaves the host its ephemeral ports; the user may name them.
            let reserved = Some(ephemeral).filter(|ports| rule.best_effort && ports.is_valid());
            let ranges = rule.range().without(reserved.as_slice());
            let pieces = ranges
                .into_iter()
                .flat_map(|range| range.without(&self.excluded));
            rules.extend(pieces.map(|piece| Forward {
                first: piece.first,
                last: piece.last,
                to: rule.map(piece.first),
                auto: self.auto,
                ..rule.clone()
            }));
        }
        rules
    }
}
