//! Options' values, and the few options that do more than store one.

use std::fmt::Display;
use std::net::Ipv4Addr;
use std::num::NonZeroU64;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use passt_engine::Config;
use passt_host::ResolvConf;
use passt_inany::{Addr, Family, Port, Prefix};
use passt_rules::{Action, Direction, Pattern, Protocol};
use passt_tap::Mac;

use super::{FamilyOptions, Options, PortSpec, UnixPort};
use crate::error::{Result, ensure};
use passt_control::RuleSource;

pub(super) const DEFAULT_MTU: u16 = 65520;
/// From the least that IPv4 allows, to the most that fits the longest frame.
const MTUS: RangeInclusive<u16> = Family::V4.min_mtu()..=65521;
const LOG_SIZES: RangeInclusive<u64> = 40960..=i64::MAX as u64;
const MAX_SERVERS: usize = ResolvConf::MAX_NAMESERVERS;
const MAX_DOMAINS: usize = ResolvConf::MAX_SEARCH_DOMAINS;
const NAMED_NAMESPACES: &str = "/run/netns";

fn is_none(text: &str) -> bool {
    text.eq_ignore_ascii_case("none")
}

pub(super) fn number<T: FromStr + PartialOrd + Display>(
    text: &str,
    range: RangeInclusive<T>,
) -> Result<T> {
    let number = text.parse().ok().filter(|number| range.contains(number));
    number.ok_or_else(|| {
        format!(
            "expected a number from {} to {}",
            range.start(),
            range.end()
        )
        .into()
    })
}

pub(super) fn mtu(text: &str) -> Result<u16> {
    number(text, 0..=0).or_else(|_| number(text, MTUS))
}

pub(super) fn log_size(text: &str) -> Result<u64> {
    number(text, LOG_SIZES)
}

pub(super) fn rate(text: &str) -> Result<NonZeroU64> {
    Ok(passt_rules::parse_size(text)?.try_into()?)
}

pub(super) fn max_flows(text: &str) -> Result<usize> {
    number(text, 1..=Config::default().max_flows)
}

pub(super) fn netmask(text: &str) -> Result<u8> {
    let Ok(mask) = text.parse().map(Ipv4Addr::to_bits) else {
        return number(text, 0..=32);
    };
    let is_contiguous = mask.leading_ones() == mask.count_ones();
    ensure(
        is_contiguous,
        "expected a mask without gaps, such as 255.255.255.0",
    )?;
    Ok(mask.leading_ones() as u8)
}

pub(super) fn mac(text: &str) -> Result<Mac> {
    let mac: Mac = text.parse()?;
    ensure(
        mac.is_unicast(),
        "expected a unicast address: not all zeros, and an even first byte",
    )?;
    Ok(mac)
}

pub(super) fn interface(text: &str) -> Result<String> {
    passt_rules::check_interface_name(text)?;
    Ok(text.to_owned())
}

pub(super) fn domain(text: &str) -> Result<String> {
    passt_autoconf::check_name(text)?;
    Ok(text.to_owned())
}

/// An address of one machine.
pub(super) fn unicast(text: &str) -> Result<Addr> {
    let addr: Addr = text.parse()?;
    ensure(addr.is_unicast(), "expected a unicast address")?;
    Ok(addr)
}

/// An address that can appear on the guest's link.
pub(super) fn on_link(text: &str) -> Result<Addr> {
    let addr = unicast(text)?;
    ensure(
        !addr.is_loopback(),
        "a loopback address never leaves the guest; choose another",
    )?;
    Ok(addr)
}

/// A bare name is one that `ip netns` gave.
pub(super) fn namespace(path: PathBuf) -> PathBuf {
    match path.as_os_str().as_encoded_bytes().contains(&b'/') {
        true => path,
        false => Path::new(NAMED_NAMESPACES).join(path),
    }
}

/// The length of an address given without one: its class for IPv4.
fn default_length(addr: Addr) -> u8 {
    match addr.to_v4().map(|addr| addr.octets()[0]) {
        None => 64,
        Some(..128) => 8,
        Some(128..192) => 16,
        Some(192..224) => 24,
        Some(224..) => 32,
    }
}

type Slot = fn(&mut FamilyOptions) -> &mut Option<Addr>;

impl Options {
    /// Stores `addr` with the options of its IP version.
    pub(super) fn set_per_family(&mut self, addr: Addr, slot: Slot) -> Result {
        *slot(&mut self.families[addr.family()]) = Some(addr);
        Ok(())
    }

    /// Like [`Self::set_per_family`], where `none` clears both IP versions.
    pub(super) fn set_alias(&mut self, text: &str, slot: Slot) -> Result {
        if !is_none(text) {
            return self.set_per_family(on_link(text)?, slot);
        }
        for family in Family::ALL {
            *slot(&mut self.families[family]) = None;
        }
        Ok(())
    }

    pub(super) fn set_host_loopback(&mut self, text: &str) -> Result {
        self.traffic.no_map_gateway |= is_none(text);
        self.set_alias(text, |family| &mut family.host_loopback)
    }

    pub(super) fn set_address(&mut self, text: &str) -> Result {
        let without_length = text.split_once('/').map(|(addr, _)| addr);
        let addr = on_link(without_length.unwrap_or(text))?;
        let family = &mut self.families[addr.family()];
        family.has_length = without_length.is_some();
        family.address = match without_length {
            Some(_) => Some(text.parse()?),
            None => Prefix::new(addr, default_length(addr)),
        };
        Ok(())
    }

    pub(super) fn add_dns_server(&mut self, text: &str) -> Result {
        if text.is_empty() || is_none(text) {
            self.dns.servers = Some(Vec::new());
            self.set_alias("none", |family| &mut family.dns_forward)?;
            return self.set_alias("none", |family| &mut family.dns_host);
        }
        let addr = unicast(text)?;
        let servers = self.dns.servers.get_or_insert_default();
        servers.push(addr);
        let count = servers
            .iter()
            .filter(|other| other.family() == addr.family())
            .count();
        ensure(
            count <= MAX_SERVERS,
            format_args!("at most {MAX_SERVERS} resolvers of one IP version fit"),
        )
    }

    pub(super) fn add_search_domains(&mut self, text: &str) -> Result {
        let domains = self.dns.search.get_or_insert_default();
        if text.is_empty() || is_none(text) {
            domains.clear();
            return Ok(());
        }
        // A lone dot is the root, which is searched anyway.
        for name in text.split_whitespace().filter(|name| *name != ".") {
            domains.push(domain(name)?);
        }
        ensure(
            domains.len() <= MAX_DOMAINS,
            format_args!("at most {MAX_DOMAINS} domains fit"),
        )
    }

    pub(super) fn add_ports(
        &mut self,
        direction: Direction,
        protocol: Protocol,
        text: &str,
    ) -> Result {
        self.traffic
            .ports
            .push(PortSpec::new(direction, protocol, text));
        Ok(())
    }

    pub(super) fn add_unix_port(&mut self, text: &str) -> Result {
        let parts = text.rsplit_once(':').filter(|(path, _)| !path.is_empty());
        let (path, port) =
            parts.ok_or("expected a path and the guest's port, such as web.socket:80")?;
        let (path, port) = (path.into(), Port(number(port, 1..=u16::MAX)?));
        self.traffic.unix_ports.push(UnixPort { path, port });
        Ok(())
    }

    pub(super) fn add_clients(&mut self, text: &str) -> Result {
        let pattern: Pattern = text.parse()?;
        pattern.check_for_clients()?;
        self.traffic.allow_from.push(pattern);
        Ok(())
    }

    pub(super) fn set_sandbox(&mut self, text: &str) -> Result {
        self.process.needs_namespaces = match &*text.to_ascii_lowercase() {
            "namespaces" => true,
            "landlock" => false,
            _ => return Err("expected namespaces or landlock".into()),
        };
        Ok(())
    }

    pub(super) fn add_rule(&mut self, action: Action, text: &str) -> Result {
        self.traffic.rules.push(RuleSource::parse(action, text)?);
        Ok(())
    }
}
