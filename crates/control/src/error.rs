//! What can go wrong between pesto and its server.

use std::io;

use passt_rules::{Direction, Forward};

/// Why a pesto exchange failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The socket failed.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The other side says nothing.
    #[error("no answer: check that this is the socket given to --conf-path")]
    Silent,
    /// The server closed the connection without a greeting.
    #[error(
        "the server turned us away: under outbound rules, it serves only its own network namespace"
    )]
    TurnedAway,
    /// The other side does not speak this protocol.
    #[error("not the pesto protocol ({0}): check that this is the socket given to --conf-path")]
    Protocol(&'static str),
    /// The server speaks a version that we don't.
    #[error("the server speaks protocol version {0}: use the pesto that came with it")]
    Version(u32),
    /// The server has no table for that direction.
    #[error("this server has no {0} rules: only pasta has -T and -U")]
    NoTable(Direction),
    /// A rule is invalid.
    #[error(transparent)]
    Rule(#[from] passt_rules::Error),
    /// The server refused an update, for this reason.
    #[error("nothing was changed: {0}")]
    Refused(String),
    /// The C server has discarded an update, because only ours can follow this rule.
    #[error(
        "nothing was changed: for {0}, this server needs a listening address of the target's IP version"
    )]
    CrossesFamilies(Box<Forward>),
    /// The server is the C one.
    #[error("this server cannot report its status: run pesto without --status to see its rules")]
    NoStatus,
    /// The server is the C one, or an older one of ours.
    #[error("this server cannot change its outbound rules: restart it with the new ones")]
    FixedPolicy,
    /// A rule to remove is not in force.
    #[error("there is no rule \"{0}\": give it as pesto --status shows it")]
    NoSuchRule(String),
    /// An edit names too many rules.
    #[error(
        "-A and -D take up to {} rules each: replace all rules instead",
        crate::RuleEdit::MAX_RULES
    )]
    LongEdit,
    /// The server is the C one, or an older one of ours.
    #[error("this server cannot ask questions")]
    NoPrompt,
    /// The server has dropped a prompt, for this reason.
    #[error("{0}")]
    Dismissed(String),
    /// The server went away, or dropped us, in the middle of its status.
    #[error("the status was cut short: try again")]
    CutShort,
}
