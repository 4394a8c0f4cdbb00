//! pesto's options. Its manual page and completions are generated from this file.

use std::path::PathBuf;

use clap::builder::{PathBufValueParser, TypedValueParser};
use clap::{Arg, ArgAction, ArgGroup, Command, arg, value_parser};
use passt_control::{RuleSource, Tables};
use passt_rules::{Action, Direction, Format, Protocol};

const EXAMPLES: &str = "\
Without -A or -D before them, -t and -u replace all inbound rules, and -T and -U all outbound ones.
Likewise, --allow, --deny, --ask and --rules together replace those that were given; --isolate stays.
Rules that would open an allow-list are refused, unless they end with --allow any.
SPEC and RULE are as for passt and pasta. With no change, the forwarding rules are listed.

Examples:
  pesto -A -t 8080:80 control.socket           Also forward port 8080 to the guest's port 80
  pesto -D -t 8080:80 -A -u 53 control.socket  Swap one rule for another, all or nothing
  pesto --allow example.org control.socket     Reset all other flows, and allow only these
  pesto -A --allow example.org control.socket  Allow these too
  pesto --prompt control.socket                Answer the questions of --ask
  pesto --status --json control.socket         Show flows and counters";

/// The options that take a SPEC.
pub(crate) const PORT_OPTIONS: [(char, &str, Direction, Protocol, &str); 4] = [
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
const FORWARDING: [&str; 5] = ["clear", "tcp-ports", "udp-ports", "tcp-ns", "udp-ns"];

pub(crate) fn command() -> Command {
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
        .about("Changes and inspects a running passt or pasta")
        .after_help(EXAMPLES)
        .infer_long_args(true)
        .args_override_self(true)
        .arg(arg!(<SOCKET> "The socket given to --conf-path").value_parser(value_parser!(PathBuf)))
        .arg(arg!(-d --debug "Report each step on standard error"))
        .next_help_heading("Changing rules")
        .arg(mode(arg!(-A --add "Add the rules that follow; --allow, --deny and --ask go first")))
        .arg(mode(
            arg!(-D --delete "Delete the rules that follow, given exactly as they were added"),
        ))
        .arg(
            arg!(-C --clear <TABLE> ... "Empty the HOST (inbound) or SPLICE (outbound) table")
                .value_parser(table),
        )
        .args(ports)
        // Abbreviations that were unambiguous before --allow and --deny keep their meaning.
        .mut_arg("add", |arg| arg.alias("a"))
        .next_help_heading("Changing what the guest may reach")
        .args(
            [
                rule(Action::Allow, arg!(--allow <RULE> ... "Allow flows, or those listed in @FILE; the first rule that matches decides")),
                rule(Action::Deny, arg!(--deny <RULE> ... "Refuse flows, or those listed in @FILE, and reset those that are open")),
                rule(Action::Ask, arg!(--ask <RULE> ... "Hold flows, or those listed in @FILE, until --prompt has an answer")),
                arg!(--rules <FILE> ... "Read \"allow RULE\", \"deny RULE\" and \"ask RULE\" lines").value_parser(PathBufValueParser::new().map(|path| RuleSource::File(Format::Rules, path))),
            ]
            .map(|arg| {
                arg.conflicts_with_all(FORWARDING)
                    .conflicts_with_all(["show", "status", "prompt"])
            }),
        )
        .arg(
            arg!(--prompt "Stay, and ask about each flow that an --ask rule holds")
                .conflicts_with_all(FORWARDING)
                .conflicts_with_all(["add", "delete", "show"]),
        )
        .next_help_heading("Looking inside")
        .arg(arg!(-s --show "List the rules before and after the change"))
        .arg(
            arg!(--status "Show the configuration, rules, flows and counters")
                .conflicts_with_all(FORWARDING)
                .conflicts_with_all(["add", "delete", "show"]),
        )
        .arg(arg!(--json "Print the status, or each question, as a line of JSON").requires("reporting"))
        .group(ArgGroup::new("reporting").args(["status", "prompt"]))
}

fn rule(action: Action, arg: Arg) -> Arg {
    arg.value_parser(move |text: &str| RuleSource::parse(action, text))
}

fn table(name: &str) -> Result<Direction, &'static str> {
    let is_named = |direction: &Direction| Tables::name(*direction).eq_ignore_ascii_case(name);
    Direction::ALL
        .into_iter()
        .find(is_named)
        .ok_or("expected HOST or SPLICE")
}
