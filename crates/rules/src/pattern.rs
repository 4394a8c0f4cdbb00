//! The destinations that a policy rule is about.

use std::fmt;
use std::path::Path;
use std::str::FromStr;

use passt_inany::Family;

use crate::scope::{Scope, Service};
use crate::target::Target;
use crate::{Error, Protocol};

pub(crate) const PREFIXES: [(&str, Service); 4] = [
    ("tcp:", Service::Flows(Protocol::Tcp)),
    ("udp:", Service::Flows(Protocol::Udp)),
    ("icmp:", Service::Flows(Protocol::Icmp)),
    ("dns:", Service::Lookups),
];
const UNIX: &str = "unix:";

/// A set of destinations: `[tcp:|udp:|icmp:]TARGET[:PORT[-PORT]][ in lan]`.
///
/// `TARGET` is one of:
///
/// - an address or a CIDR range, IPv6 in brackets when a port follows;
/// - `any`;
/// - `host`: loopback, and every address that the host has at the time;
/// - `lan`: private, shared (`100.64.0.0/10`), link-local, site-local, unique local,
///   multicast and broadcast addresses, and the host's on-link subnets;
/// - `internet`: neither `host` nor `lan`;
/// - a name, which needs a dot: `example.org`, or `intranet.`;
/// - `*.` and a name: every name below it, at any depth, but not itself;
/// - `.` and a name: itself and every name below it;
/// - a name with `*` elsewhere, for any characters within that label: `db-*.example.org`.
///
/// A pattern with ports never matches ICMP. The suffix ` in lan` lets names lead into the LAN.
///
/// Two more forms are not about flows. `dns:NAME` and `dns:any` are about lookups alone.
/// `unix:PATH` and `unix:@NAME` are about a Unix socket, for a command that pasta spawns.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pattern {
    pub(crate) target: Target<'static>,
    pub(crate) scope: Scope,
}

impl Pattern {
    /// `any`.
    pub const ANY: Self = Self::all_of(Target::Any);

    pub(crate) const fn all_of(target: Target<'static>) -> Self {
        Self {
            target,
            scope: Scope::ALL,
        }
    }

    /// The path of a `unix:` pattern. An abstract name starts with `@`.
    pub fn unix_socket(&self) -> Option<&Path> {
        match &self.target {
            Target::Unix(path) => Some(Path::new(&**path)),
            _ => None,
        }
    }

    fn parse_destination(text: &str) -> Result<Self, Error> {
        if text.contains("://") {
            return Err(Error::Url(text.into()));
        }
        let (service, rest) = (PREFIXES.into_iter())
            .find_map(|(prefix, service)| Some((service, text.strip_prefix(prefix)?)))
            .unwrap_or((Service::All, text));
        let (target, ports) = split_ports(rest);
        let target = Target::parse(target)?;
        let ports = ports.map(str::parse).transpose()?;
        let is_for_names = target.is_name() || target == Target::Any;
        match service {
            Service::Flows(Protocol::Icmp) if ports.is_some() => Err(Error::IcmpPort),
            Service::Lookups if ports.is_some() || !is_for_names => Err(Error::Lookup(text.into())),
            _ => Ok(Self {
                target,
                scope: Scope {
                    service,
                    ports,
                    ..Scope::ALL
                },
            }),
        }
    }

    /// A suffix is a keyword and one word after it.
    fn add_suffix(&mut self, keyword: &str, value: &str) -> Result<(), Error> {
        let opens_names = self.target.is_name() && self.scope.service != Service::Lookups;
        match &*keyword.to_ascii_lowercase() {
            "in" if value.eq_ignore_ascii_case("lan") && opens_names => self.scope.in_lan = true,
            _ => return Err(Error::Suffix(format!("{keyword} {value}").trim().into())),
        }
        Ok(())
    }
}

impl FromStr for Pattern {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let text = text.trim();
        if let Some((prefix, path)) = text.split_at_checked(UNIX.len())
            && prefix.eq_ignore_ascii_case(UNIX)
        {
            return Target::parse_socket(path).map(Self::all_of);
        }
        let mut words = text.split_whitespace();
        let destination = words.next().unwrap_or_default().to_ascii_lowercase();
        let mut pattern = Self::parse_destination(&destination)?;
        while let Some(keyword) = words.next() {
            pattern.add_suffix(keyword, words.next().unwrap_or_default())?;
        }
        Ok(pattern)
    }
}

/// The last colon starts the ports, unless it is inside an IPv6 address.
pub(crate) fn split_ports(text: &str) -> (&str, Option<&str>) {
    match text.rsplit_once(':') {
        Some((target, ports)) if !target.contains(':') || target.contains([']', '/']) => {
            (target, Some(ports))
        }
        _ => (text, None),
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { target, scope } = self;
        if let Some((prefix, _)) = PREFIXES.iter().find(|(_, own)| *own == scope.service) {
            f.write_str(prefix)?;
        }
        match (target, scope.ports) {
            (_, None) => write!(f, "{target}")?,
            (Target::Range(range), Some(ports)) if range.addr().family() == Family::V6 => {
                write!(f, "[{target}]:{ports}")?;
            }
            (_, Some(ports)) => write!(f, "{target}:{ports}")?,
        }
        f.write_str(if scope.in_lan { " in lan" } else { "" })
    }
}
