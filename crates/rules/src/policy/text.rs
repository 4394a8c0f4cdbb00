//! The lines of rules files and of lists.

use std::net::IpAddr;

use super::{Action, Rule};
use crate::target::Target;
use crate::{Error, Name, Pattern, redact};

/// How much of a bad line an error quotes.
const QUOTED_CHARS: usize = 80;

/// What each line of a file holds.
///
/// `#` starts a comment. Letter case, white space, the kind of line ending and a byte order
/// mark make no difference.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// `allow RULE`, `deny RULE` or `ask RULE`.
    Rules,
    /// A [`Pattern`], or an address and names as in a hosts file. Each gets this action.
    List(Action),
}

impl Format {
    /// Gives each rule of `line` to `add`.
    pub(super) fn parse(
        self,
        line: &[u8],
        mut add: impl FnMut(Rule) -> Result<(), Error>,
    ) -> Result<(), Error> {
        if line.contains(&0) {
            return Err(Error::NotText);
        }
        let line = String::from_utf8_lossy(line);
        // Files that were joined have a byte order mark on later lines too.
        let line = line.trim_start_matches('\u{feff}');
        let line = line.split_once('#').map_or(line, |(rule, _)| rule).trim();
        let (first, rest) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
        let mut add = |action, pattern| add(Rule { action, pattern });
        let quoted = || redact(line).chars().take(QUOTED_CHARS).collect();
        match (self, parse_action(first)) {
            _ if line.is_empty() => Ok(()),
            (Self::Rules, Some(action)) if !rest.is_empty() => add(action, rest.parse()?),
            (Self::Rules, _) => Err(Error::RuleLine(quoted())),
            (Self::List(_), Some(_)) => Err(Error::ListLine(quoted())),
            (Self::List(action), None) if is_hosts_entry(first, rest) => {
                let mut names = rest.split_whitespace().filter(|name| !is_boilerplate(name));
                names.try_for_each(|name| add(action, parse_host_name(name)?))
            }
            (Self::List(action), None) => add(action, line.parse()?),
        }
    }
}

fn parse_action(word: &str) -> Option<Action> {
    let actions = [
        ("allow", Action::Allow),
        ("deny", Action::Deny),
        ("ask", Action::Ask),
    ];
    (actions.into_iter())
        .find_map(|(verb, action)| word.eq_ignore_ascii_case(verb).then_some(action))
}

fn is_hosts_entry(first: &str, rest: &str) -> bool {
    let addr = first.split_once('%').map_or(first, |(addr, _zone)| addr);
    let is_suffix = (rest.split_whitespace().next()).is_none_or(|word| {
        ["in", "via", "to", "upload"]
            .iter()
            .any(|keyword| word.eq_ignore_ascii_case(keyword))
    });
    !is_suffix && addr.parse::<IpAddr>().is_ok()
}

/// Whether it is one of the entries for the machine itself, with which hosts files begin.
fn is_boilerplate(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let is_numbered = |rest: &str| matches!(rest, "" | "4" | "6") || rest.contains(".localdomain");
    name.strip_prefix("localhost").is_some_and(is_numbered)
        || (name.starts_with("ip6-") && !name.contains('.'))
        || matches!(&*name, "local" | "broadcasthost" | "0.0.0.0")
}

/// In a hosts file, a word without a dot is a name too, and never `any` or `lan`.
fn parse_host_name(word: &str) -> Result<Pattern, Error> {
    if word.contains('.') {
        return word.parse();
    }
    let name: Name = word.parse()?;
    Target::parse(&format!("{name}.")).map(Pattern::all_of)
}
