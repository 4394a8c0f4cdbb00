//! What was denied during a run, and the options that would allow it.

use std::sync::Arc;

use passt_engine::{Reason, Request, RequestKind};
use passt_rules::{Direction, Name, Pattern, Policy, Protocol, Rule};
use tracing::warn;

use crate::search::SearchList;

/// The destinations that get a line. Attempts at others are only counted.
const MAX_LINES: usize = 20;

pub(crate) struct Denials {
    /// Nothing was really stopped.
    is_audit: bool,
    search: SearchList,
    /// In the order of their first attempts.
    listed: Vec<(Denial, u64)>,
    unlisted: u64,
}

#[derive(PartialEq)]
struct Denial {
    /// Such as `TCP to example.org, port 443`.
    what: String,
    /// The name, if a lookup of it was denied.
    lookup: Option<Arc<Name>>,
    reason: Option<Reason>,
    rule: Option<Arc<Rule>>,
    remedy: Option<Pattern>,
}

impl Denials {
    pub(crate) const fn new(is_audit: bool, search: SearchList) -> Self {
        Self {
            is_audit,
            search,
            listed: Vec::new(),
            unlisted: 0,
        }
    }

    pub(super) const fn is_empty(&self) -> bool {
        self.listed.is_empty()
    }

    /// Leaves out clients of published ports, which are not the guest's doing.
    pub(super) fn note(&mut self, request: &Request, policy: &Policy) {
        let denial = Denial::of(request);
        let is_search = (denial.lookup.as_ref()).is_some_and(|name| self.is_search(name, policy));
        if request.direction == Direction::Inbound || is_search {
            return;
        }
        // One line will do for a name that was tried with search domains first.
        if let Some(name) = &denial.lookup {
            let is_its_search = |longer: &Name| {
                self.search
                    .originals(longer.as_str())
                    .any(|original| original == name.as_str())
            };
            self.listed
                .retain(|(listed, _)| !listed.lookup.as_deref().is_some_and(is_its_search));
        }
        match self.listed.iter().position(|(listed, _)| *listed == denial) {
            Some(place) => self.listed[place].1 += 1,
            None if self.listed.len() < MAX_LINES => self.listed.push((denial, 1)),
            None => self.unlisted += 1,
        }
    }

    /// Whether `name` is only the resolver's guess for a name that is allowed, or is listed.
    fn is_search(&self, name: &Name, policy: &Policy) -> bool {
        let mut lookups = (self.listed.iter()).filter_map(|(listed, _)| listed.lookup.as_deref());
        let is_its_original = |listed: &Name| {
            (self.search.originals(name.as_str())).any(|original| original == listed.as_str())
        };
        self.search.is_guess_for_allowed(name, policy) || lookups.any(is_its_original)
    }

    pub(super) fn report(&self) {
        let denied = if self.is_audit {
            "would have denied"
        } else {
            "denied"
        };
        for (denial, count) in &self.listed {
            let times = if *count > 1 {
                format!(" ({count} times)")
            } else {
                String::new()
            };
            warn!("{denied} {}{times}{}", denial.what, denial.explanation());
        }
        if self.unlisted > 0 {
            warn!(
                "{denied} {} more attempts; --flow-log records them all",
                self.unlisted
            );
        }
    }
}

impl Denial {
    fn of(request: &Request) -> Self {
        let (protocol, port) = (request.protocol, request.port);
        let address = request.translated.unwrap_or(request.destination).addr;
        let server =
            (request.name.as_ref()).map_or_else(|| address.to_string(), ToString::to_string);
        let lookup = request
            .name
            .clone()
            .filter(|_| request.kind == RequestKind::Lookup);
        Self {
            what: match protocol {
                _ if lookup.is_some() => format!("the lookup of {server}"),
                Protocol::Icmp => format!("a ping to {server}"),
                _ => format!("{protocol} to {server}, port {port}"),
            },
            lookup,
            reason: request.reason,
            rule: request.rule.clone(),
            remedy: request.remedy.clone(),
        }
    }

    fn explanation(&self) -> String {
        let mut text = match self.reason {
            None | Some(Reason::Rule | Reason::NotAllowed) => String::new(),
            Some(reason) => format!(": {reason}"),
        };
        if let Some(remedy) = self.remedy.as_ref().map(ToString::to_string) {
            let quote = if remedy.contains([' ', '[', '*']) {
                "'"
            } else {
                ""
            };
            text += &format!("; to allow it, give --allow {quote}{remedy}{quote}");
            text.extend(self.rule.as_ref().map(|rule| format!(" before \"{rule}\"")));
        }
        text
    }
}
