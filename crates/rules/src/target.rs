//! The part of a pattern that says where: a class of addresses, a range, names or a Unix socket.

use std::borrow::Cow;
use std::fmt;

use passt_inany::{Addr, Prefix};

use crate::subject::LOCAL_RANGES;
use crate::{Error, HostView, Name, Subject, glob};

/// The room in `sockaddr_un`, less a NUL byte.
const MAX_SOCKET_PATH: usize = 107;

/// Names are in lower case, without a final dot.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Target<'a> {
    Any,
    Host,
    Lan,
    Internet,
    /// No bit is set after the prefix.
    Range(Prefix),
    Name(Cow<'a, str>),
    /// Every name below this one.
    Below(Cow<'a, str>),
    /// This name, and every name below it.
    Domain(Cow<'a, str>),
    /// A name with `*` elsewhere than as its whole first label.
    Glob(Cow<'a, str>),
    /// A path, or `@` and an abstract name.
    Unix(Cow<'a, str>),
}

impl Target<'static> {
    pub(crate) fn parse(text: &str) -> Result<Self, Error> {
        let unbracketed = text
            .strip_prefix('[')
            .and_then(|text| text.strip_suffix(']'));
        match (text, unbracketed.unwrap_or(text).parse::<Prefix>()) {
            ("any", _) => Ok(Self::Any),
            ("host", _) => Ok(Self::Host),
            ("lan", _) => Ok(Self::Lan),
            ("internet", _) => Ok(Self::Internet),
            // A bare `0.0.0.0` probably means `any`, but would match nothing.
            (_, Ok(range)) if range != Prefix::single(Addr::unspecified(range.addr().family())) => {
                Ok(Self::Range(range.truncated()))
            }
            _ => Self::parse_names(text),
        }
    }

    fn parse_names(text: &str) -> Result<Self, Error> {
        // A word without a dot is more likely a mistyped `lan` than a name, and a rule
        // that silently denies nothing is the worst outcome.
        if !text.contains('.') || text.contains([':', '/']) {
            return Err(Error::Target(text.into()));
        }
        let (name, kind): (_, fn(_) -> Self) =
            match (text.strip_prefix("*."), text.strip_prefix('.')) {
                (Some(parent), _) if !parent.contains('*') => (parent, Self::Below),
                (_, Some(domain)) if !domain.contains('*') => (domain, Self::Domain),
                _ if text.contains('*') => (text, Self::Glob),
                _ => (text, Self::Name),
            };
        let name = name.strip_suffix('.').unwrap_or(name);
        let is_open_ended = name
            .rsplit('.')
            .next()
            .is_some_and(|last| last.contains('*'));
        match name.replace('*', "x").parse::<Name>() {
            Ok(example) if example.is_numeric() => Err(Error::Target(text.into())),
            Ok(_) if !is_open_ended && !name.ends_with('.') => Ok(kind(name.to_owned().into())),
            _ => Err(Error::Name(text.into())),
        }
    }

    pub(crate) fn parse_socket(path: &str) -> Result<Self, Error> {
        // A rule must survive being written to a rules file, where `#` starts a comment.
        let is_plain = !path.contains(|c: char| c.is_control() || c == '#');
        if is_plain && path != "@" && (1..=MAX_SOCKET_PATH).contains(&path.len()) {
            Ok(Self::Unix(path.to_owned().into()))
        } else {
            Err(Error::SocketPath(path.into()))
        }
    }
}

impl Target<'_> {
    pub(crate) fn into_owned(self) -> Target<'static> {
        let own = |text: Cow<'_, str>| Cow::Owned(text.into_owned());
        match self {
            Self::Any => Target::Any,
            Self::Host => Target::Host,
            Self::Lan => Target::Lan,
            Self::Internet => Target::Internet,
            Self::Range(range) => Target::Range(range),
            Self::Name(text) => Target::Name(own(text)),
            Self::Below(text) => Target::Below(own(text)),
            Self::Domain(text) => Target::Domain(own(text)),
            Self::Glob(text) => Target::Glob(own(text)),
            Self::Unix(text) => Target::Unix(own(text)),
        }
    }

    /// The name of a target about names. For a glob, the part after its last `*` label.
    pub(crate) fn name(&self) -> Option<&str> {
        match self {
            Self::Name(name) | Self::Below(name) | Self::Domain(name) => Some(name),
            Self::Glob(pattern) => Some(glob::literal_suffix(pattern)),
            _ => None,
        }
    }

    pub(crate) fn is_name(&self) -> bool {
        self.name().is_some()
    }

    /// Whether it is `any`, or a range that holds a whole IP version.
    pub(crate) fn is_unbounded(&self) -> bool {
        match self {
            Self::Range(range) => range.prefix_len() == 0,
            other => *other == Self::Any,
        }
    }

    /// Whether `subject` goes here, or `None` if `host` does not tell.
    pub(crate) fn contains(&self, subject: &Subject, host: &HostView) -> Option<bool> {
        match self {
            Self::Any => Some(true),
            Self::Host => subject.is_host(host),
            Self::Lan => subject.is_lan(host),
            Self::Internet => match (subject.is_host(host), subject.is_lan(host)) {
                (Some(true), _) | (_, Some(true)) => Some(false),
                (Some(false), Some(false)) => Some(true),
                _ => None,
            },
            Self::Range(range) => Some(subject.addresses().any(|addr| range.contains(addr))),
            _ => Some((subject.name).is_some_and(|name| self.contains_name(name.as_str()))),
        }
    }

    /// Whether this is `name`, or a wildcard that covers it.
    pub(crate) fn contains_name(&self, name: &str) -> bool {
        match self {
            Self::Name(own) => own == name,
            Self::Below(own) => is_below(name, own),
            Self::Domain(own) => own == name || is_below(name, own),
            Self::Glob(pattern) => glob::matches(pattern, name),
            _ => false,
        }
    }

    /// Whether all of `narrow` surely lies in this. A name counts as a part of the internet.
    pub(crate) fn includes(&self, narrow: &Target<'_>, host: &HostView) -> bool {
        match (self, narrow) {
            (_, Target::Unix(_)) => self == narrow,
            (Self::Any, _) => true,
            (Self::Range(wide), Target::Range(range)) => includes(*wide, *range),
            (Self::Host, Target::Range(range)) => {
                let is_single = *range == Prefix::single(range.addr());
                range.addr().is_loopback()
                    || (is_single && host.owns(range.addr()))
                    || host.local.iter().any(|wide| includes(*wide, *range))
            }
            (Self::Lan, Target::Range(range)) => {
                let mut near = LOCAL_RANGES.iter().chain(&host.on_link);
                !range.addr().is_loopback() && near.any(|wide| includes(*wide, *range))
            }
            (Self::Internet, Target::Range(range)) => {
                let near = [&LOCAL_RANGES[..], &host.on_link, &host.local];
                !host.owns(range.addr()) && !near.iter().any(|near| overlaps(*range, near))
            }
            (Self::Internet, _) if narrow.is_name() => true,
            (_, Target::Name(name)) => self.contains_name(name),
            (Self::Below(own), Target::Domain(name)) => is_below(name, own),
            (Self::Below(own) | Self::Domain(own), _) => {
                (narrow.name()).is_some_and(|name| name == own || is_below(name, own))
            }
            _ => self == narrow,
        }
    }
}

fn is_below(name: &str, parent: &str) -> bool {
    (name.strip_suffix(parent)).is_some_and(|labels| labels.ends_with('.'))
}

/// Whether all of `narrow` lies in `wide`.
pub(crate) fn includes(wide: Prefix, narrow: Prefix) -> bool {
    wide.prefix_len() <= narrow.prefix_len() && wide.contains(narrow.addr())
}

pub(crate) fn overlaps(range: Prefix, others: &[Prefix]) -> bool {
    let overlaps = |other: &Prefix| range.contains(other.addr()) || other.contains(range.addr());
    others.iter().any(overlaps)
}

impl fmt::Display for Target<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Any => f.write_str("any"),
            Self::Host => f.write_str("host"),
            Self::Lan => f.write_str("lan"),
            Self::Internet => f.write_str("internet"),
            Self::Range(range) if *range == Prefix::single(range.addr()) => range.addr().fmt(f),
            Self::Range(range) => range.fmt(f),
            Self::Name(name) if !name.contains('.') => write!(f, "{name}."),
            Self::Name(name) | Self::Glob(name) => f.write_str(name),
            Self::Below(name) => write!(f, "*.{name}"),
            Self::Domain(name) => write!(f, ".{name}"),
            Self::Unix(path) => write!(f, "unix:{path}"),
        }
    }
}
