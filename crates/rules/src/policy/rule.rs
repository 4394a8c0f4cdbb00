//! A rule, and what a policy decides by it.

use std::fmt;

use crate::Pattern;

/// What a [`Rule`] does with the flows that it matches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Action {
    /// Lets them through.
    Allow,
    /// Refuses them.
    Deny,
    /// Holds each for an answer from the user. Without one, it is refused.
    Ask,
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Allow => "allow",
            Self::Deny => "deny",
            Self::Ask => "ask",
        })
    }
}

/// One line of a [`Policy`](crate::Policy). Displays as `deny tcp:host:22`, with credentials only as `{:#}`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rule {
    /// What happens.
    pub action: Action,
    /// To which destinations.
    pub pattern: Pattern,
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ", self.action)?;
        self.pattern.fmt(f)
    }
}

/// What a [`Policy`](crate::Policy) decided, and why.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Verdict {
    /// Whether the flow or query may go on.
    pub is_allowed: bool,
    /// The place of the rule that decided, if one matched. See [`Policy::rule`](crate::Policy::rule).
    pub rule: Option<usize>,
    /// Why a policy denied it. `None` if it is allowed, or if the denial is the caller's own.
    pub denial: Option<Denial>,
}

impl Verdict {
    /// Allowed, by no rule in particular.
    pub const ALLOWED: Self = Self {
        is_allowed: true,
        rule: None,
        denial: None,
    };
    /// Denied, by no rule in particular.
    pub const DENIED: Self = Self {
        is_allowed: false,
        ..Self::ALLOWED
    };
}

/// Why a policy denied a flow or a lookup.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Denial {
    /// A `deny` rule matched.
    Rule,
    /// An `ask` rule matched, so only an answer can allow it.
    Ask,
    /// No rule of an allow-list matched.
    NotListed,
    /// A rule allows the name, but it led into the LAN, and the rule does not end in ` in lan`.
    NameLedIntoLan,
    /// A rule allows the name, but it led to the host, which no name opens.
    NameLedToHost,
}
