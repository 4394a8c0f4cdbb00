//! The destinations that go past a proxy.

use std::sync::Arc;

use crate::list::RuleList;
use crate::pattern::{PREFIXES, split_ports};
use crate::scope::Service;
use crate::target::Target;
use crate::{Action, Error, HostView, Name, Pattern, Subject};

/// What Windows and Chromium have in such lists. The host is exempt anyway.
const DESKTOP_WORDS: [&str; 2] = ["<local>", "<-loopback>"];

/// A set of patterns, in no order. A name in it matches wherever it leads, also into the LAN.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Exemptions {
    list: Arc<RuleList>,
    has_names: bool,
    has_any_name: bool,
}

impl Exemptions {
    /// Reads a list such as the value of `NO_PROXY`, separated by commas or spaces.
    ///
    /// As there, `*` is everything, and a name needs no dot and covers the names below it.
    /// After `tcp:`, `udp:` or `icmp:`, and for anything but a name, an item is a [`Pattern`].
    /// As desktops write it, `192.168.*` is a range, and `<local>` is passed over.
    pub fn parse_list(text: &str) -> Result<Vec<Pattern>, Error> {
        let items = text.split(|c: char| c == ',' || c.is_whitespace());
        items
            .filter(|item| {
                !item.is_empty() && !DESKTOP_WORDS.contains(&&*item.to_ascii_lowercase())
            })
            .map(|item| parse_item(as_range(item).as_deref().unwrap_or(item)))
            .collect()
    }

    /// Adds `pattern`.
    pub fn push(&mut self, pattern: Pattern) {
        self.has_names |= pattern.target.is_name();
        self.has_any_name |= matches!(pattern.target, Target::Any | Target::Internet);
        Arc::make_mut(&mut self.list).push(Action::Allow, &pattern);
    }

    /// Copies of the patterns.
    pub fn patterns(&self) -> impl Iterator<Item = Pattern> {
        self.list.iter().map(|rule| rule.into_rule().pattern)
    }

    /// Whether a flow is exempt, by its protocol, port, name and address.
    pub fn matches(&self, subject: &Subject, host: &HostView) -> bool {
        let name = subject.name.map(Name::as_str);
        let found = (self.list).find(subject.addresses(), name, subject.port, |_, rule| {
            rule.scope.covers(subject.protocol, subject.port)
                && rule.target.contains(subject, host) == Some(true)
        });
        found.is_some()
    }

    /// Whether a pattern is for `name` itself or a wildcard that covers it, on any port.
    pub fn mentions(&self, name: &Name) -> bool {
        self.list.mentions(name.as_str())
    }

    /// Whether `name` is exempt on some port, whatever its address: it is
    /// [mentioned](Exemptions::mentions), or a pattern is for `any` or `internet`.
    pub fn may_exempt(&self, name: &Name) -> bool {
        self.has_any_name || self.mentions(name)
    }

    /// Whether [`Exemptions::may_exempt`] holds for some name.
    pub const fn may_exempt_names(&self) -> bool {
        self.has_any_name || self.has_names
    }

    /// Whether a pattern is about a name.
    pub const fn has_names(&self) -> bool {
        self.has_names
    }
}

impl FromIterator<Pattern> for Exemptions {
    fn from_iter<I: IntoIterator<Item = Pattern>>(patterns: I) -> Self {
        let mut exemptions = Self::default();
        patterns
            .into_iter()
            .for_each(|pattern| exemptions.push(pattern));
        exemptions
    }
}

fn has_prefix(item: &str) -> bool {
    let item = item.to_ascii_lowercase();
    PREFIXES.iter().any(|(prefix, _)| item.starts_with(prefix))
}

fn parse_item(item: &str) -> Result<Pattern, Error> {
    let is_word = |word: &str| word.parse::<Name>().is_ok_and(|name| !name.is_numeric());
    let mut pattern = match item.parse::<Pattern>() {
        _ if item == "*" => Pattern::ANY,
        // Container tools put the unspecified address here. It leads to the host.
        _ if matches!(item, "0.0.0.0" | "::") => Pattern::all_of(Target::Host),
        Err(Error::Target(_)) if is_word(split_ports(item).0) && !has_prefix(item) => {
            format!(".{item}").parse()?
        }
        parsed => parsed?,
    };
    match (pattern.scope.service, &pattern.target) {
        (Service::Lookups, _) | (_, Target::Unix(_)) => return Err(Error::NotProxied(item.into())),
        (Service::All, Target::Name(name)) => pattern.target = Target::Domain(name.clone()),
        _ => {}
    }
    Ok(pattern)
}

/// `10.*` or `10.*.*.*` as `10.0.0.0/8`.
fn as_range(item: &str) -> Option<String> {
    let mut leading = item.strip_suffix(".*")?;
    while let Some(shorter) = leading.strip_suffix(".*") {
        leading = shorter;
    }
    let count = leading.split('.').count();
    let address = format!("{leading}{}", ".0".repeat(4usize.checked_sub(count)?));
    address
        .parse::<std::net::Ipv4Addr>()
        .ok()
        .map(|address| format!("{address}/{}", 8 * count))
}
