//! Why a rule is refused.

use passt_inany::{Addr, ParseError};

use crate::{Forward, ForwardTable, Policy, Protocol};

/// Why a forwarding or policy rule is refused.
///
/// A message quotes the part at fault. The caller adds the option and its whole value.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Not a port or a range of ports.
    #[error("{0:?} is not a port from 1 to 65535, or a rising range such as 8000-8010")]
    Ports(String),
    /// Not an address.
    #[error("bad address {0:?}: {1}")]
    Address(String, ParseError),
    /// Not a name that Linux gives to an interface.
    #[error("{0:?} is not an interface name: expected 1 to 15 bytes, without spaces or slashes")]
    Interface(String),
    /// The two sides of a mapping differ in length.
    #[error("{0:?} maps ranges of different lengths: make them equal, as in 8000-8002:80-82")]
    UnequalRanges(String),
    /// A range holds port 0, runs backwards or runs past port 65535.
    #[error("{0} needs ports from 1 to 65535, in rising order, on both sides")]
    OutOfRange(Box<Forward>),
    /// `none` follows a rule.
    #[error("\"none\" contradicts the earlier rule {0}: remove one of them")]
    NoneAfterRule(Box<Forward>),
    /// Two rules claim the same port.
    #[error(
        "{new} overlaps {old}: remove one, or leave ports out with ~PORT{}",
        if old.auto { ". `auto` is pasta's default, which `none` replaces" } else { "" }
    )]
    Overlap {
        /// The rule that is refused.
        new: Box<Forward>,
        /// The rule in the table.
        old: Box<Forward>,
    },
    /// The rule to remove is not in the table.
    #[error("there is no rule {0}: give it exactly as it was added")]
    Missing(Box<Forward>),
    /// The table is full.
    #[error(
        "more than {} rules in one direction: join ports into ranges",
        ForwardTable::MAX_RULES
    )]
    TooMany,
    /// The rule needs a protocol that is off.
    #[error("{0} forwarding is not available: turn {0} on, or remove the rule")]
    ProtocolOff(Protocol),
    /// The rule needs an IP version that is off.
    #[error("{addr} needs {}, which is off: use an {} address", .0.family(), .0.family().other(), addr = .0)]
    FamilyOff(Addr),
    /// `auto` where the destination's ports cannot be seen.
    #[error("\"auto\" works only with pasta: name the ports, or use \"all\"")]
    AutoOff,
    /// An interface where listeners cannot be bound to one.
    #[error("cannot listen on interface {0:?} alone: leave it out")]
    InterfaceOff(String),
    /// An outbound rule has an address.
    #[error("outbound forwarding joins loopback to loopback: leave out the address {0}")]
    OutboundAddress(Addr),
    /// The target is a loopback address, which no frame can reach.
    #[error("the target {0} cannot be reached over the link: see --host-lo-to-ns-lo")]
    LoopbackTarget(Addr),
    /// Not the target of a policy rule.
    #[error(
        "bad target {0:?}: expected any, internet, host, lan, an address, a range such as 10.0.0.0/8, or a name with a dot"
    )]
    Target(String),
    /// A policy rule gives ICMP a port.
    #[error("ICMP has no ports: leave them out, or use tcp: or udp:")]
    IcmpPort,
    /// Not a domain name.
    #[error(
        "bad name {0:?}: expected example.org, .example.org, *.example.org or db-*.example.org, in letters, digits, - and _; \
         write an international name in its xn-- form"
    )]
    Name(String),
    /// A policy rule is a URL.
    #[error("{0:?} is a URL: give only its name and port, as in tcp:example.org:443")]
    Url(String),
    /// Not a line of a rules file.
    #[error(
        "expected \"allow RULE\" or \"deny RULE\" or \"ask RULE\", with one rule on a line, not {0:?}"
    )]
    RuleLine(String),
    /// A list holds a line of a rules file.
    #[error("expected one target on a line, not {0:?}: give a file of rules to --rules")]
    ListLine(String),
    /// A line has no end in sight.
    #[error("the line is longer than {0} bytes: put one rule on each line")]
    LongLine(usize),
    /// Not what may follow a rule.
    #[error(
        "unexpected {0:?}: give one rule at a time; it may end in \"in lan\" if it is for a name, in one of \"via URL\" and \"to ADDRESS:PORT\", and in \"upload SIZE\""
    )]
    Suffix(String),
    /// Not the URL of a proxy.
    #[error("bad proxy after \"via\": {0}")]
    Via(crate::proxy::ParseError),
    /// Not what may follow `to`.
    #[error(
        "bad service {0:?} after \"to\": expected 127.0.0.1:8080, [::1]:8080, or unix: and an absolute path"
    )]
    Service(String),
    /// Not a number of bytes.
    #[error(
        "bad size {0:?}: expected a whole number of bytes above 0, such as 4096, 500K, 10M or 2G"
    )]
    Size(String),
    /// A suffix cannot apply to what the rule is about.
    #[error(
        "the suffix of \"{0}\" cannot apply: \"via\" and \"to unix:\" need TCP, \"to\" needs TCP or UDP, and neither a deny nor a dns: rule takes one"
    )]
    NeedlessSuffix(String),
    /// A policy would have too many rules with suffixes.
    #[error(
        "more than {} rules with \"via\", \"to\" or \"upload\": join their names with *.",
        Policy::MAX_TERMS
    )]
    TooManyTerms,
    /// An `ask` rule is not about flows.
    #[error("only flows can wait for an answer, and \"{0}\" is about none: allow it or deny it")]
    CannotAsk(String),
    /// Not a set of clients.
    #[error(
        "\"{0}\" does not describe clients: expected any, internet, host, lan, an address or a range, without a suffix"
    )]
    NotClients(String),
    /// A `dns:` rule has ports, or is not about names.
    #[error("bad rule {0:?}: expected dns:NAME or dns:any, without a port")]
    Lookup(String),
    /// Not the address of a Unix socket.
    #[error("bad socket {0:?}: expected unix:PATH or unix:@NAME, of 1 to 107 bytes, without #")]
    SocketPath(String),
    /// An exemption from the proxy is not about flows.
    #[error("{0:?} never goes through a proxy: leave it out")]
    NotProxied(String),
    /// A policy would have too many globs.
    #[error(
        "more than {} names with * inside them: use *.example.org or .example.org, which have no such limit",
        Policy::MAX_GLOBS
    )]
    TooManyGlobs,
    /// A policy would take more than this many bytes.
    #[error(
        "the rules need more than the {} KiB that the memory limit leaves them: raise the limit, or shorten the list",
        .0 >> 10
    )]
    NoMemory(usize),
    /// A rules file holds NUL bytes.
    #[error("this is not plain text: save the file as UTF-8, not UTF-16")]
    NotText,
    /// A policy would have too many rules.
    #[error(
        "more than {} rules, or {} MiB of them: join names with *. and addresses into ranges",
        Policy::MAX_RULES,
        Policy::MAX_TEXT >> 20
    )]
    PolicyFull,
    /// A line of a rules file is at fault.
    #[error("line {number}: {cause}")]
    Line {
        /// Counted from 1.
        number: usize,
        /// What is wrong with it.
        cause: Box<Error>,
    },
}
