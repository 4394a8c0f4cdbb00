//! The destinations that a policy rule is about.

use std::fmt;
use std::path::Path;
use std::str::FromStr;
use std::sync::Arc;

use passt_inany::{Family, Prefix};

use crate::ports::PortRange;
use crate::scope::{Scope, Service};
use crate::target::Target;
use crate::{Action, Detour, Error, HostView, Name, Protocol, Subject, Terms, redact};

pub(crate) const PREFIXES: [(&str, Service); 4] = [
    ("tcp:", Service::Flows(Protocol::Tcp)),
    ("udp:", Service::Flows(Protocol::Udp)),
    ("icmp:", Service::Flows(Protocol::Icmp)),
    ("dns:", Service::Lookups),
];
const UNIX: &str = "unix:";

/// A set of destinations: `[tcp:|udp:|icmp:]TARGET[:PORT[-PORT]][SUFFIX...]`.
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
/// ` via URL`, ` to ADDRESS:PORT`, ` to unix:PATH` and ` upload SIZE` are its [`Terms`].
///
/// Two more forms are not about flows. `dns:NAME` and `dns:any` are about lookups alone.
/// `unix:PATH` and `unix:@NAME` are about a Unix socket, for a command that pasta spawns.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pattern {
    pub(crate) target: Target<'static>,
    pub(crate) scope: Scope,
    pub(crate) terms: Option<Arc<Terms>>,
}

impl Pattern {
    /// `any`.
    pub const ANY: Self = Self::all_of(Target::Any);

    pub(crate) const fn all_of(target: Target<'static>) -> Self {
        Self {
            target,
            scope: Scope::ALL,
            terms: None,
        }
    }

    /// Whether it matches the whole internet, or one IP version of it, on every port.
    pub fn covers_internet(&self) -> bool {
        (self.target.is_unbounded() || self.target == Target::Internet)
            && self.scope.has_every_port()
            && matches!(
                self.scope.service,
                Service::All | Service::Flows(Protocol::Tcp)
            )
    }

    /// The narrowest pattern that allows `subject`: by its name, if a name can open it.
    pub fn for_flow(subject: &Subject, host: &HostView) -> Option<Self> {
        let name = subject.name.filter(|_| subject.is_host(host) != Some(true));
        let target = name.and_then(Self::for_name).map(|pattern| pattern.target);
        let scope = Scope {
            service: Service::Flows(subject.protocol),
            ports: (subject.protocol != Protocol::Icmp)
                .then_some(PortRange::new(subject.port, subject.port)),
            in_lan: target.is_some() && subject.is_lan(host) == Some(true),
        };
        let target = target.or_else(|| Some(Target::Range(Prefix::single(subject.addr?))))?;
        scope.ports.is_none_or(PortRange::is_valid).then_some(Self {
            target,
            scope,
            terms: None,
        })
    }

    /// The pattern for all of `name`, if a rule can spell it.
    pub fn for_name(name: &Name) -> Option<Self> {
        Target::parse(&format!("{name}.")).ok().map(Self::all_of)
    }

    /// What its suffixes `via`, `to` and `upload` say, if it has any.
    pub fn terms(&self) -> Option<&Terms> {
        self.terms.as_deref()
    }

    /// Whether its `via` has a user and password. Only `{:#}` displays them.
    pub fn has_credentials(&self) -> bool {
        matches!(self.terms().and_then(|terms| terms.detour.as_ref()), Some(Detour::Proxy(url)) if url.credentials.is_some())
    }

    /// Fails if it or its suffixes mean nothing in a rule with `action`.
    pub fn check(&self, action: Action) -> Result<(), Error> {
        if action == Action::Ask
            && (self.scope.service == Service::Lookups || self.unix_socket().is_some())
        {
            return Err(Error::CannotAsk(self.to_string()));
        }
        let Some(terms) = &self.terms else {
            return Ok(());
        };
        let applies = match (self.scope.service, &terms.detour) {
            _ if action == Action::Deny => false,
            (Service::Lookups, _) | (Service::Flows(Protocol::Icmp), Some(_)) => false,
            (Service::Flows(Protocol::Udp), Some(detour)) => matches!(detour, Detour::Address(_)),
            _ => true,
        };
        applies
            .then_some(())
            .ok_or_else(|| Error::NeedlessSuffix(self.to_string()))
    }

    /// Fails unless it can describe the clients of forwarded ports, which have only addresses.
    pub fn check_for_clients(&self) -> Result<(), Error> {
        let has_addresses = !self.target.is_name() && self.unix_socket().is_none();
        let has_ports = !matches!(
            self.scope.service,
            Service::Lookups | Service::Flows(Protocol::Icmp)
        );
        (has_addresses && has_ports && self.terms.is_none())
            .then_some(())
            .ok_or_else(|| Error::NotClients(self.to_string()))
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
            return Err(Error::Url(redact(text).into()));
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
                terms: None,
            }),
        }
    }

    /// A suffix is a keyword and one word after it.
    fn add_suffix(&mut self, keyword: &str, value: &str) -> Result<(), Error> {
        let opens_names = self.target.is_name() && self.scope.service != Service::Lookups;
        match &*keyword.to_ascii_lowercase() {
            "in" if value.eq_ignore_ascii_case("lan") && opens_names => self.scope.in_lan = true,
            keyword => Arc::make_mut(self.terms.get_or_insert_default()).add(keyword, value)?,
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
        pattern.check(Action::Allow)?;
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
        let Self {
            target,
            scope,
            terms,
        } = self;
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
        f.write_str(if scope.in_lan { " in lan" } else { "" })?;
        terms.iter().try_for_each(|terms| terms.fmt(f))
    }
}
