//! The search domains, which a guest's resolver appends to the names that programs ask for.

use passt_rules::{Name, Policy};

/// Each in lower case, after a dot.
#[derive(Clone)]
pub(crate) struct SearchList(Vec<String>);

impl SearchList {
    pub(crate) fn new(domains: &[String]) -> Self {
        let suffix =
            |domain: &String| format!(".{}", domain.trim_matches('.').to_ascii_lowercase());
        Self(domains.iter().map(suffix).collect())
    }

    /// What a program may have asked for, if the resolver then looked up `name`. A single label
    /// is left out: it is meant with the domain.
    pub(crate) fn originals<'a>(&self, name: &'a str) -> impl Iterator<Item = &'a str> {
        let shorter = self.0.iter().filter_map(|suffix| name.strip_suffix(suffix));
        shorter.filter(|original| original.contains('.'))
    }

    /// Whether `name` is the resolver's guess for a name on the allow-list, which it tries too.
    pub(crate) fn is_guess_for_allowed(&self, name: &Name, policy: &Policy) -> bool {
        let mut originals = self.originals(name.as_str()).flat_map(str::parse::<Name>);
        policy.is_allow_list() && originals.any(|original| policy.judge_query(&original).is_allowed)
    }
}
