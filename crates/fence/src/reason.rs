//! Why something was denied.

use std::fmt;

use passt_rules::{Denial, Verdict};

/// Why a flow, a lookup or a part of a stream was denied. It displays as a phrase for people.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reason {
    /// A rule denies it.
    Rule,
    /// No rule of an allow-list allows it.
    NotAllowed,
    /// The name is allowed, but its address is in a local network, and its rule lacks `in lan`.
    NameLedIntoLan,
    /// The name is allowed, but its address is the host's.
    NameLedToHost,
    /// Only a name could open this web port, and the stream shows none.
    NoName,
    /// A ClientHello or a request is malformed, or servers could read it in two ways.
    Ambiguous,
    /// A ClientHello or a request head is too long.
    TooLong,
    /// A ClientHello or a request head was not finished in time.
    Incomplete,
    /// A message to a resolver is not a query with one question.
    NotAQuery,
    /// The names in DNS over TLS cannot be read.
    EncryptedDns,
    /// It would have to take the proxy, which carries only TCP.
    NotTcp,
    /// The address is in the synthetic range, but we know no name for it.
    UnknownAddress,
    /// A proxy would take the name for an address, which the rules have not seen.
    NameIsAddress,
    /// What was sent to the proxy is not a request for another server.
    NotAProxyRequest,
    /// The rules depend on what the stream holds, and that cannot be read from here on.
    Unreadable,
    /// An `ask` rule matches it, and nobody has answered.
    Unanswered,
    /// An `ask` rule matches it, and the answer was no.
    Declined,
    /// Its rule's `upload` is used up.
    Quota,
    /// The stream names a server whose rule has another `via` or `to` than the connection's.
    WrongRoute,
    /// The embedder's hook denies it.
    Hook,
}

impl Reason {
    /// Why a policy's `verdict` denies, if it does.
    pub const fn of(verdict: Verdict) -> Option<Self> {
        match verdict.denial {
            _ if verdict.is_allowed => None,
            Some(Denial::Rule) => Some(Self::Rule),
            Some(Denial::Ask) => Some(Self::Unanswered),
            Some(Denial::NameLedIntoLan) => Some(Self::NameLedIntoLan),
            Some(Denial::NameLedToHost) => Some(Self::NameLedToHost),
            _ => Some(Self::NotAllowed),
        }
    }

    /// Whether another rule could allow it.
    pub const fn is_up_to_the_rules(self) -> bool {
        matches!(
            self,
            Self::Rule
                | Self::NotAllowed
                | Self::NameLedIntoLan
                | Self::NameLedToHost
                | Self::Unanswered
                | Self::Declined
        )
    }

    /// A word for programs to read.
    pub const fn code(self) -> &'static str {
        self.texts().0
    }

    const fn texts(self) -> (&'static str, &'static str) {
        match self {
            Self::Rule => ("rule", "a rule denies it"),
            Self::NotAllowed => ("not_allowed", "no rule allows it"),
            Self::NameLedIntoLan => ("name_led_into_lan", "the name led into the LAN"),
            Self::NameLedToHost => ("name_led_to_host", "the name led to the host"),
            Self::NoName => ("no_name", "the stream names no server"),
            Self::Ambiguous => ("ambiguous", "the request is malformed or ambiguous"),
            Self::TooLong => ("too_long", "the request is too long"),
            Self::Incomplete => ("incomplete", "the request was not finished"),
            Self::NotAQuery => ("not_a_query", "it is not a DNS query with one question"),
            Self::EncryptedDns => ("encrypted_dns", "encrypted DNS cannot be judged"),
            Self::NotTcp => ("not_tcp", "the proxy carries only TCP"),
            Self::UnknownAddress => ("unknown_address", "no lookup led to this synthetic address"),
            Self::NameIsAddress => ("name_is_address", "the name spells an address"),
            Self::NotAProxyRequest => ("not_a_proxy_request", "it is not a request for a proxy"),
            Self::Unreadable => ("unreadable", "the names in the stream cannot be read"),
            Self::Unanswered => ("unanswered", "it needs an answer, and none was given"),
            Self::Declined => ("declined", "the answer was no"),
            Self::Quota => ("quota", "its rule's upload quota is used up"),
            Self::WrongRoute => (
                "wrong_route",
                "the name's rule leads elsewhere than this connection",
            ),
            Self::Hook => ("hook", "the embedding program denies it"),
        }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.texts().1)
    }
}
