//! What a run has needed, and the fewest rules that allow just that.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use passt_engine::{Request, RequestKind};
use passt_rules::{Name, Policy};

use crate::search::SearchList;

/// A rule without its port: the text before that, and the text after it.
type Server = (String, String);

pub(super) struct Lessons {
    search: SearchList,
    /// The ports of each. A rule for ping has none.
    servers: BTreeMap<Server, BTreeSet<u16>>,
    /// The names in those rules, which allow their lookups too.
    named: HashSet<String>,
    /// Each name that was looked up, with its spelling in a rule.
    lookups: BTreeMap<String, String>,
    len: usize,
    has_overflowed: bool,
}

impl Lessons {
    /// The most destinations, each a lookup or a server's port. They take about 2 MiB.
    pub(super) const LIMIT: usize = 10_000;

    pub(super) fn new(search: SearchList) -> Self {
        Self {
            search,
            servers: BTreeMap::new(),
            named: HashSet::new(),
            lookups: BTreeMap::new(),
            len: 0,
            has_overflowed: false,
        }
    }

    pub(super) const fn has_overflowed(&self) -> bool {
        self.has_overflowed
    }

    /// Returns whether `request` needs something new.
    pub(super) fn add(&mut self, request: &Request, policy: &Policy) -> bool {
        let Some(rule) = request.remedy.as_ref().map(ToString::to_string) else {
            return false;
        };
        match request.name.as_deref() {
            Some(name) if request.kind == RequestKind::Lookup => {
                !self.search.is_guess_for_allowed(name, policy)
                    && self.add_lookup(name.as_str(), rule)
            }
            name => self.add_flow(&rule, request.port.0, name.map(Name::as_str)),
        }
    }

    fn add_lookup(&mut self, name: &str, spelling: String) -> bool {
        let is_new = !self.lookups.contains_key(name) && self.take_room();
        self.lookups.extend(is_new.then(|| (name.into(), spelling)));
        is_new
    }

    fn add_flow(&mut self, rule: &str, port: u16, name: Option<&str>) -> bool {
        let (destination, suffix) = rule.split_at(rule.find(' ').unwrap_or(rule.len()));
        let target =
            (destination.strip_suffix(&format!(":{port}"))).filter(|_| !rule.starts_with("icmp:"));
        let port = target.map(|_| port);
        let target = target.unwrap_or(destination);
        let server = (target.to_owned(), suffix.to_owned());
        let has_port = |ports: &BTreeSet<u16>| port.is_none_or(|port| ports.contains(&port));
        if self.servers.get(&server).is_some_and(has_port) || !self.take_room() {
            return false;
        }
        self.servers.entry(server).or_default().extend(port);
        let in_rule = target
            .split_once(':')
            .map(|(_, host)| host.trim_end_matches('.'));
        self.named
            .extend(name.filter(|_| name == in_rule).map(String::from));
        true
    }

    fn take_room(&mut self) -> bool {
        self.has_overflowed |= self.len == Self::LIMIT;
        self.len += usize::from(!self.has_overflowed);
        !self.has_overflowed
    }

    /// The patterns to allow, in order.
    pub(super) fn rules(&self) -> Vec<String> {
        let mut rules = Vec::new();
        for ((target, suffix), ports) in &self.servers {
            rules.extend(ports.is_empty().then(|| format!("{target}{suffix}")));
            let ports = Vec::from_iter(ports.iter().copied());
            for run in ports.chunk_by(|port, next| port + 1 == *next) {
                rules.push(match run {
                    [first, .., last] => format!("{target}:{first}-{last}{suffix}"),
                    _ => format!("{target}:{}{suffix}", run[0]),
                });
            }
        }
        // A resolver that is denied a name with a search domain goes on to the name itself.
        let is_covered = |name: &str| {
            let mut forms = self.search.originals(name).chain([name]);
            forms.any(|form| self.named.contains(form))
        };
        let needed = self.lookups.iter().filter(|(name, _)| !is_covered(name));
        rules.extend(needed.map(|(_, spelling)| format!("dns:{spelling}")));
        rules
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ports_are_folded_and_lookups_left_to_the_rules_for_flows() {
        let mut lessons = Lessons::new(SearchList::new(&["corp.example".into()]));
        for name in [
            "a.example",
            "a.example.corp.example",
            "only.example",
            "own.example",
        ] {
            assert!(lessons.add_lookup(name, name.into()));
        }
        for port in [82, 80, 443, 81, 65535] {
            assert!(lessons.add_flow(
                &format!("tcp:a.example:{port} in lan"),
                port,
                Some("a.example")
            ));
        }
        assert!(lessons.add_flow("tcp:127.0.0.1:22", 22, Some("own.example")));
        assert!(lessons.add_flow("icmp:2001:db8::1", 0, None));
        assert!(!lessons.add_flow("icmp:2001:db8::1", 0, None));
        assert_eq!(
            lessons.rules(),
            [
                "icmp:2001:db8::1",
                "tcp:127.0.0.1:22",
                "tcp:a.example:80-82 in lan",
                "tcp:a.example:443 in lan",
                "tcp:a.example:65535 in lan",
                "dns:only.example",
                "dns:own.example",
            ]
        );
    }

    #[test]
    fn there_is_a_limit() {
        let mut lessons = Lessons::new(SearchList::new(&[]));
        let added = (1..=20_000)
            .filter(|port| lessons.add_flow(&format!("udp:192.0.2.1:{port}"), *port, None));
        assert_eq!(added.count(), Lessons::LIMIT);
        assert!(lessons.has_overflowed());
    }
}
