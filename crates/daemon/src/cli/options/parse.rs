//! From arguments to [`Options`], by way of clap.
//!
//! Options act from left to right. clap checks each value as it meets it, so that
//! `--help` and `--version` answer only if everything before them is right; the
//! options are then applied in their order.

use std::ffi::{OsStr, OsString};

use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::error::{ContextKind, ErrorKind};
use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};

use super::table::{Definition, Effect, GROUPS, Scope};
use super::{Mode, Options};
use crate::error::{Context, Result, ensure};

const OPERANDS: &str = "operands";
const CAPABILITIES: &str = "{\n  \"type\": \"net\"\n}\n";
const VERSION: &str = concat!(
    env!("CARGO_PKG_VERSION"),
    "\nAn independent implementation in Rust, under the MIT or Apache-2.0 licence."
);

const GRAMMAR: &str = "\
SPEC is \"none\", or [[ADDR][%INTERFACE]/]ITEM,... where an ITEM is
  PORT[-PORT][:[ADDR/]PORT[-PORT]]  these ports, and where in the guest they lead
  0:PORT                            a free port, which the summary and pesto --status show
  ~PORT[-PORT]                      except these
  all                               every port outside the host's ephemeral range
  auto                              pasta only: ports that have a listener; its default, unless
                                    there is a rule, --learn, --proxy or --isolate

RULE is [tcp:|udp:|icmp:]TARGET[:PORT[-PORT]], where TARGET is an address, a CIDR range (IPv6 in
brackets before a port), \"internet\", \"host\", \"lan\", \"any\", or names:
  example.org                       this name; it leads into the LAN only with 'RULE in lan'
  *.example.org                     every name below it
  .example.org                      both
  db-*.example.org                  any characters within that label
dns:NAME and dns:any are about lookups alone, and unix:PATH opens a Unix socket to pasta's command.
@FILE has a RULE on each line, or is a hosts file. In quotes, an allowed RULE may end in
  via URL                           its connections take this proxy
  to ADDR:PORT, or to unix:PATH     they lead to this service of the host
  upload SIZE                       all of them together may send this much, such as 10M
";

const PASST_EXAMPLES: &str = "\
Examples:
  passt --vhost-user -s /tmp/vm.socket   serve QEMU's -netdev vhost-user
  passt -s /tmp/vm.socket -t 2222:22     serve -netdev stream, with SSH on the host's port 2222
  passt -s /tmp/vm.socket --isolate      keep the guest off the host and its local networks";

const PASTA_EXAMPLES: &str = "\
Examples:
  pasta --config-net                            a shell with a network of its own
  pasta --config-net -t 8080:80 -- nginx        a server, on the host's port 8080
  pasta --allow example.org -- ./untrusted      a program that reaches only that site
  pasta --learn rules -- make                   find out what a build needs, for --rules
  pasta --isolate -- ./untrusted                a program that reaches only the internet
  pasta --config-net 4242                       connect the namespaces of process 4242";

/// Abbreviations that a release accepted, and that a later option would have made ambiguous.
const ABBREVIATIONS: [(&str, &str); 7] = [
    ("al", "allow"),
    ("all", "allow"),
    ("allo", "allow"),
    ("no-p", "no-proxy"),
    ("re", "repair-path"),
    ("ru", "runas"),
    ("pr", "print-capabilities"),
];

/// What a command line asks for.
pub(crate) enum Request {
    Run(Box<Options>),
    /// Print this, and exit successfully.
    Print(String),
}

/// The command line of `mode`, for manual pages and shell completions.
///
/// This is for the packaging tool, and no part of the stable interface.
#[doc(hidden)]
pub fn command(mode: Mode) -> Command {
    let command = Command::new(mode.name())
        .bin_name(mode.name())
        .version(VERSION)
        .infer_long_args(true)
        .disable_version_flag(true)
        .arg(
            Arg::new("version")
                .long("version")
                .help("Print the version")
                .action(ArgAction::Version),
        )
        .args(GROUPS.iter().flat_map(|(heading, group)| {
            group
                .iter()
                .map(move |option| argument(option, mode).help_heading(heading))
        }));
    match mode {
        Mode::Passt => command
            .about("Networking without privileges for virtual machines")
            .after_help(format!("{GRAMMAR}\n{PASST_EXAMPLES}")),
        Mode::Pasta => command
            .about("Networking without privileges for containers")
            .override_usage(
                "pasta [OPTIONS] [COMMAND [ARG]...]\n       \
                 pasta [OPTIONS] PID\n       \
                 pasta [OPTIONS] --netns PATH|NAME",
            )
            .arg(
                Arg::new(OPERANDS)
                    .value_name("COMMAND|PID")
                    .help("A command to run in new namespaces, or a process whose namespaces to join [default: $SHELL]")
                    .num_args(1..)
                    .trailing_var_arg(true)
                    .value_parser(value_parser!(OsString)),
            )
            .after_help(format!("{GRAMMAR}\n{PASTA_EXAMPLES}")),
    }
}

fn argument(option: &'static Definition, mode: Mode) -> Arg {
    let is_shown = [Scope::Both, Scope::Only(mode), Scope::Mainly(mode)].contains(&option.scope);
    let try_out =
        move |value: OsString| apply(option, &mut Options::new(mode), &value).map(|()| value);
    let bare = Arg::new(option.synopsis)
        .help(option.help)
        .hide(!is_shown)
        .action(ArgAction::Append)
        .value_parser(OsStringValueParser::new().try_map(try_out));
    let arg = option.synopsis.split(' ').fold(bare, |arg, word| {
        match (word.strip_prefix("--"), word.strip_prefix('-')) {
            (Some(long), _) if arg.get_long().is_none() => arg.long(long),
            (Some(alias), _) => arg.alias(alias),
            (None, Some(short)) => arg.short(short.chars().next()),
            (None, None) => arg.value_name(word).allow_hyphen_values(true),
        }
    });
    let kept = ABBREVIATIONS
        .iter()
        .filter(|(_, long)| arg.get_long() == Some(long));
    let kept: Vec<_> = kept.map(|(short, _)| *short).collect();
    let arg = arg.aliases(kept);
    match option.effect {
        // As a value, each occurrence of a flag keeps its place in the order.
        Effect::Flag(_) => arg.num_args(0).default_missing_value(""),
        Effect::Text(_) | Effect::Path(_) => arg,
    }
}

fn apply(option: &Definition, options: &mut Options, value: &OsStr) -> Result {
    if let Scope::Only(mode) = option.scope {
        ensure(
            mode == options.mode,
            format_args!("this option is for {mode} only"),
        )?;
    }
    match option.effect {
        Effect::Flag(effect) => effect(options),
        Effect::Text(effect) => effect(options, value.to_str().ok_or("expected UTF-8")?.trim())?,
        Effect::Path(_) if value.is_empty() => return Err("expected a path".into()),
        Effect::Path(effect) => effect(options, value.into()),
    }
    Ok(())
}

/// Parses `args`, the program's name first.
pub(crate) fn parse(mode: Mode, args: Vec<OsString>) -> Result<Request> {
    // passt takes no operands, so it never mistakes a command's options for its own.
    if mode == Mode::Pasta
        && args.iter().any(|arg| arg == "--vhost-user")
        && let Ok(request) = parse_as(Mode::Passt, &args)
    {
        return Ok(request);
    }
    parse_as(mode, &args)
}

fn parse_as(mode: Mode, args: &[OsString]) -> Result<Request> {
    let matches = match command(mode).try_get_matches_from(args) {
        Ok(matches) => matches,
        Err(error) if error.use_stderr() => {
            let message = ambiguity(mode, &error).unwrap_or_else(|| first_paragraph(&error));
            return Err(message.into());
        }
        Err(answer) => return Ok(Request::Print(answer.to_string())),
    };
    let mut options = Options::new(mode);
    for (option, value) in in_order(&matches) {
        apply(option, &mut options, value).context(format_args!(
            "invalid value {value:?} for '{}'",
            option.synopsis
        ))?;
    }
    if options.print_capabilities {
        return Ok(Request::Print(CAPABILITIES.to_owned()));
    }
    let operands = matches.try_get_many::<OsString>(OPERANDS).ok().flatten();
    options.finish(operands.into_iter().flatten().cloned().collect())?;
    Ok(Request::Run(options.into()))
}

fn in_order(matches: &ArgMatches) -> impl Iterator<Item = (&'static Definition, &OsString)> {
    let mut given = Vec::new();
    for option in GROUPS.iter().flat_map(|(_, group)| *group) {
        let places = matches.indices_of(option.synopsis).into_iter().flatten();
        let values = matches.get_many(option.synopsis).into_iter().flatten();
        given.extend(
            places
                .zip(values)
                .map(|(place, value)| (place, option, value)),
        );
    }
    given.sort_unstable_by_key(|(place, ..)| *place);
    given.into_iter().map(|(_, option, value)| (option, value))
}

/// Names the options that an abbreviation could mean, where clap would call it unknown.
fn ambiguity(mode: Mode, error: &clap::Error) -> Option<String> {
    let given = error.get(ContextKind::InvalidArg)?.to_string();
    let prefix = given.strip_prefix("--")?;
    let command = command(mode);
    let longs = command.get_arguments().filter_map(Arg::get_long);
    let meant: Vec<_> = longs.filter(|long| long.starts_with(prefix)).collect();
    (error.kind() == ErrorKind::UnknownArgument && meant.len() > 1)
        .then(|| format!("'{given}' is ambiguous; write --{}", meant.join(" or --")))
}

/// What is wrong, without clap's tips and usage.
fn first_paragraph(error: &clap::Error) -> String {
    let text = error.to_string();
    let paragraph = text.split_once("\n\n").map_or(&*text, |(first, _)| first);
    // A flag has no value to speak of.
    paragraph
        .replacen("error: ", "", 1)
        .replacen("invalid value '' for ", "", 1)
}
