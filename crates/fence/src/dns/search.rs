//! Undoing a resolver's search list.

use passt_rules::Name;

/// The `search` line and the `ndots` option of the guest's `resolv.conf`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SearchList {
    domains: Vec<Name>,
    ndots: usize,
}

impl SearchList {
    /// Domains that are not names are left out. Without the option, `ndots` is 1.
    pub fn new(domains: impl IntoIterator<Item = impl AsRef<str>>, ndots: usize) -> Self {
        let domains = domains
            .into_iter()
            .filter_map(|domain| domain.as_ref().parse().ok());
        Self {
            domains: domains.collect(),
            ndots,
        }
    }

    /// Whether `name` lies below a search domain.
    pub(crate) fn contains(&self, name: &Name) -> bool {
        self.stems(name).next().is_some()
    }

    /// The name that the program gave, if the resolver has probably added a search domain.
    ///
    /// A name with fewer than `ndots` dots is tried with the domains first. One with no dot
    /// keeps its domain, without which it means nothing to a proxy.
    pub(crate) fn original(&self, name: &Name) -> Option<Name> {
        let stem = self.stems(name).next()?;
        (1..self.ndots)
            .contains(&stem.matches('.').count())
            .then(|| stem.parse().ok())?
    }

    /// Whether `full` is the single label `short` with a search domain.
    pub(crate) fn completes(&self, short: &Name, full: &Name) -> bool {
        short.parents().next().is_none() && self.stems(full).any(|stem| stem == short.as_str())
    }

    fn stems<'a>(&self, name: &'a Name) -> impl Iterator<Item = &'a str> {
        let domains = self.domains.iter();
        domains.filter_map(|domain| {
            name.as_str()
                .strip_suffix(domain.as_str())?
                .strip_suffix('.')
        })
    }
}
