//! What pesto's command line asks for.

use std::path::PathBuf;

use clap::ArgMatches;
use clap::error::ErrorKind;
use passt_control::RuleSource;

use crate::change::{Change, Mode};
use crate::command::{PORT_OPTIONS, command};

/// What the user asked for.
pub(crate) struct Options {
    pub(crate) socket: PathBuf,
    pub(crate) changes: Vec<Change>,
    pub(crate) rules: Vec<(Mode, RuleSource)>,
    pub(crate) debug: bool,
    pub(crate) show: bool,
    pub(crate) status: bool,
    pub(crate) prompt: bool,
    pub(crate) json: bool,
}

impl Options {
    pub(crate) fn parse() -> Result<Self, clap::Error> {
        let mut matches = command().try_get_matches()?;
        let rules = rules(&matches);
        let has_mode = matches.contains_id("add") || matches.contains_id("delete");
        if has_mode && rules.iter().any(|(mode, _)| *mode == Mode::Replace) {
            let message =
                "put -A or -D before each --allow, --deny, --ask and --rules, or before none";
            return Err(command().error(ErrorKind::ArgumentConflict, message));
        }
        Ok(Self {
            socket: matches.remove_one("SOCKET").unwrap_or_default(),
            changes: changes(&matches),
            rules,
            debug: matches.get_flag("debug"),
            show: matches.get_flag("show"),
            status: matches.get_flag("status"),
            prompt: matches.get_flag("prompt"),
            json: matches.get_flag("json"),
        })
    }
}

/// The options for outbound rules in the order given, each with the mode that precedes it.
fn rules(matches: &ArgMatches) -> Vec<(Mode, RuleSource)> {
    let mut sources = Vec::new();
    for id in ["allow", "deny", "ask", "rules"] {
        let positions = matches.indices_of(id).into_iter().flatten();
        let values = matches.get_many::<RuleSource>(id).into_iter().flatten();
        sources.extend(positions.zip(values.cloned()));
    }
    sources.sort_by_key(|(position, _)| *position);
    let with_mode = |(position, source)| (mode_at(matches, position), source);
    sources.into_iter().map(with_mode).collect()
}

/// What the last `-A` or `-D` before `position` asks for.
fn mode_at(matches: &ArgMatches, position: usize) -> Mode {
    let last_before = |id| (matches.indices_of(id)?).rfind(|earlier| *earlier < position);
    match (last_before("add"), last_before("delete")) {
        (None, None) => Mode::Replace,
        (add, delete) if add > delete => Mode::Add,
        _ => Mode::Delete,
    }
}

/// The changes in the order given, each in the mode that precedes it.
fn changes(matches: &ArgMatches) -> Vec<Change> {
    let positions = |id| matches.indices_of(id).into_iter().flatten();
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
                    mode: mode_at(matches, position),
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
