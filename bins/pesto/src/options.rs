//! What pesto's command line asks for.

use std::path::PathBuf;

use clap::ArgMatches;
use passt_control::RuleSource;

use crate::change::{Change, Mode};
use crate::command::{PORT_OPTIONS, command};

/// What the user asked for.
pub(crate) struct Options {
    pub(crate) socket: PathBuf,
    pub(crate) changes: Vec<Change>,
    pub(crate) rules: Vec<RuleSource>,
    pub(crate) debug: bool,
    pub(crate) show: bool,
    pub(crate) status: bool,
    pub(crate) json: bool,
}

impl Options {
    pub(crate) fn parse() -> Result<Self, clap::Error> {
        let mut matches = command().try_get_matches()?;
        Ok(Self {
            socket: matches.remove_one("SOCKET").unwrap_or_default(),
            changes: changes(&matches),
            rules: rules(&matches),
            debug: matches.get_flag("debug"),
            show: matches.get_flag("show"),
            status: matches.get_flag("status"),
            json: matches.get_flag("json"),
        })
    }
}

/// The options for outbound rules, in the order given.
fn rules(matches: &ArgMatches) -> Vec<RuleSource> {
    let mut sources = Vec::new();
    for id in ["allow", "deny", "rules"] {
        let positions = matches.indices_of(id).into_iter().flatten();
        sources.extend(
            positions.zip(
                matches
                    .get_many::<RuleSource>(id)
                    .into_iter()
                    .flatten()
                    .cloned(),
            ),
        );
    }
    sources.sort_by_key(|(position, _)| *position);
    sources.into_iter().map(|(_, source)| source).collect()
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
