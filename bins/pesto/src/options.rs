//! pesto's command line.

use std::path::PathBuf;

use clap::{Arg, ArgAction, ArgMatches, Command, arg, value_parser};
use passt_control::Tables;
use passt_rules::{Direction, Protocol};

use crate::change::{Change, Mode};

const EXAMPLES: &str = "\
Without -A or -D before them, -t and -u replace all inbound rules, and -T and -U all outbound ones.
SPEC is as for passt and pasta. With no change, the rules are listed.

Examples:
  pesto -A -t 8080:80 control.socket           Also forward port 8080 to the guest's port 80
  pesto -D -t 8080:80 -A -u 53 control.socket  Swap one rule for another, all or nothing
  pesto --status --json control.socket         Show flows and counters";

/// The options that take a SPEC.
const PORT_OPTIONS: [(char, &str, Direction, Protocol, &str); 4] = [
    (
        't',
        "tcp-ports",
        Direction::Inbound,
        Protocol::Tcp,
        "TCP ports forwarded to the guest",
    ),
    (
        'u',
        "udp-ports",
        Direction::Inbound,
        Protocol::Udp,
        "UDP ports forwarded to the guest",
    ),
    (
        'T',
        "tcp-ns",
        Direction::Outbound,
        Protocol::Tcp,
        "TCP ports forwarded to the host (pasta)",
    ),
    (
        'U',
        "udp-ns",
        Direction::Outbound,
        Protocol::Udp,
        "UDP ports forwarded to the host (pasta)",
    ),
];
const CHANGING: [&str; 7] = [
    "add",
    "delete",
    "clear",
    "tcp-ports",
    "udp-ports",
    "tcp-ns",
    "udp-ns",
];

/// What the user asked for.
pub(crate) struct Options {
    pub(crate) socket: PathBuf,
    pub(crate) changes: Vec<Change>,
    pub(crate) debug: bool,
    pub(crate) show: bool,
    pub(crate) status: bool,
    pub(crate) json: bool,
}

fn command() -> Command {
    // Unlike a flag, these keep the position of every occurrence.
    let mode = |arg: Arg| {
        arg.action(ArgAction::Append)
            .num_args(0)
            .default_missing_value("")
    };
    let ports = PORT_OPTIONS.map(|(short, long, .., help)| {
        Arg::new(long)
            .short(short)
            .long(long)
            .value_name("SPEC")
            .action(ArgAction::Append)
            .help(help)
    });
    Command::new("pesto")
        .version(env!("CARGO_PKG_VERSION"))
        .about("Changes and inspects a running passt or pasta.")
        .after_help(EXAMPLES)
        .infer_long_args(true)
        .args_override_self(true)
        .arg(arg!(<SOCKET> "The socket given to --conf-path").value_parser(value_parser!(PathBuf)))
        .arg(arg!(-d --debug "Report each step on standard error"))
        .next_help_heading("Changing rules")
        .arg(mode(arg!(-A --add "Add the rules that follow")))
        .arg(mode(
            arg!(-D --delete "Delete the rules that follow, given exactly as they were added"),
        ))
        .arg(
            arg!(-C --clear <TABLE> ... "Empty the HOST (inbound) or SPLICE (outbound) table")
                .value_parser(table),
        )
        .args(ports)
        .next_help_heading("Looking inside")
        .arg(arg!(-s --show "List the rules before and after the change"))
        .arg(
            arg!(--status "Show the configuration, rules, flows and counters")
                .conflicts_with_all(CHANGING),
        )
        .arg(arg!(--json "Print the status as one JSON object").requires("status"))
}

fn table(name: &str) -> Result<Direction, &'static str> {
    let is_named = |direction: &Direction| Tables::name(*direction).eq_ignore_ascii_case(name);
    Direction::ALL
        .into_iter()
        .find(is_named)
        .ok_or("expected HOST or SPLICE")
}

impl Options {
    pub(crate) fn parse() -> Result<Self, clap::Error> {
        let mut matches = command().try_get_matches()?;
        Ok(Self {
            socket: matches.remove_one("SOCKET").unwrap_or_default(),
            changes: changes(&matches),
            debug: matches.get_flag("debug"),
            show: matches.get_flag("show"),
            status: matches.get_flag("status"),
            json: matches.get_flag("json"),
        })
    }
}

/// The changes in the order given, each in the mode that precedes it.
fn changes(matches: &ArgMatches) -> Vec<Change> {
    let positions = |id| matches.indices_of(id).into_iter().flatten();
    let last_before = |id, position| positions(id).rfind(|earlier| *earlier < position);
    let mode_at = |position| match (
        last_before("add", position),
        last_before("delete", position),
    ) {
        (None, None) => Mode::Replace,
        (add, delete) if add > delete => Mode::Add,
        _ => Mode::Delete,
    };
    let cleared = matches
        .get_many("clear")
        .into_iter()
        .flatten()
        .copied()
        .map(Change::Clear);
    let mut changes: Vec<_> = positions("clear").zip(cleared).collect();
    for (option, id, direction, protocol, _) in PORT_OPTIONS {
        let specs = matches
            .get_many::<String>(id)
            .into_iter()
            .flatten()
            .cloned();
        changes.extend(positions(id).zip(specs).map(|(position, spec)| {
            (
                position,
                Change::Ports {
                    option,
                    mode: mode_at(position),
                    direction,
                    protocol,
                    spec,
                },
            )
        }));
    }
    changes.sort_by_key(|(position, _)| *position);
    changes.into_iter().map(|(_, change)| change).collect()
}
