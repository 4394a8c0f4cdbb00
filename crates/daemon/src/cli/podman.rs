//! The options that Podman takes from `containers.conf`.
//!
//! Podman and Buildah pass `--config-net`, the `pasta_options` of `containers.conf`, and then a
//! container's own options, with nothing between them. As the first rule that matches decides, an
//! `allow` for all containers would beat one container's `deny`. The same words are also how one
//! user writes an allow-list, so only the files tell the two apart.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{env, fs};

use passt_rules::{Action, Policy};
use serde_json::Value;

use super::options::{self, Options, Request};
use crate::Mode;
use crate::error::{Context, Result};

/// Refuses a container's `deny` or `--isolate` that comes after an `allow` of `containers.conf`,
/// and its allow-list after an `allow` of the whole internet.
///
/// `policy` holds the rules of `options`, of which each source's end at its place in `ends`.
pub(super) fn check_order(
    args: &[OsString],
    options: &Options,
    policy: &Policy,
    ends: &[usize],
) -> Result {
    let is_podmans =
        args.get(1).is_some_and(|arg| arg == "--config-net") && options.container.netns.is_some();
    if !is_podmans || options.traffic.rules.is_empty() {
        return Ok(());
    }
    let Some((end, file)) = end_of_global_options(args)? else {
        return Ok(());
    };
    let Ok(Request::Run(global)) = options::parse(Mode::Pasta, args[..end].to_vec()) else {
        return Ok(());
    };
    let sources = global.traffic.rules.len();
    let global_rules = ends[..sources.min(ends.len())].last().copied().unwrap_or(0);
    let all_rules = ends.last().copied().unwrap_or(0);
    let rules = |places: std::ops::Range<usize>| places.filter_map(|place| policy.rule(place));
    let mut allows = rules(0..global_rules).filter(|rule| rule.action == Action::Allow);
    let mut own = rules(global_rules..all_rules);
    let isolates = options.traffic.isolate && !global.traffic.isolate;
    let denial = own.clone().find(|rule| rule.action != Action::Allow);
    let conflict = match denial {
        Some(denial) => allows.next().zip(Some(format!("\"{denial}\""))),
        None if isolates => allows.next().zip(Some("--isolate".into())),
        // Alone, the container's rules would be an allow-list.
        None => {
            let listed = own.find(|rule| !rule.pattern.covers_internet());
            let listed = listed.map(|rule| format!("\"{rule}\""));
            allows
                .find(|rule| rule.pattern.covers_internet())
                .zip(listed)
        }
    };
    match conflict {
        Some((allow, own)) => Err(format!(
            "Podman puts \"{allow}\", from pasta_options in {file:?}, before this container's {own}, \
             and the first rule that matches decides: move it from that file to the containers that need it"
        )
        .into()),
        None => Ok(()),
    }
}

/// Where the last file's `pasta_options` end in `args`, and that file.
///
/// A file may replace or append to earlier ones. What is not in `args` is not in force.
fn end_of_global_options(args: &[OsString]) -> Result<Option<(usize, PathBuf)>> {
    let mut found = Vec::new();
    for file in files() {
        let words = pasta_options(&file).context(format_args!("cannot read {file:?}"))?;
        let start = (!words.is_empty())
            .then(|| args.windows(words.len()).position(|window| window == words));
        found.extend(start.flatten().map(|start| (start + words.len(), file)));
    }
    Ok(found.into_iter().max())
}

fn pasta_options(file: &Path) -> Result<Vec<OsString>> {
    let text = fs::read_to_string(file).unwrap_or_default();
    if !text.contains("pasta_options") {
        return Ok(Vec::new());
    }
    let settings: Value = basic_toml::from_str(&text)?;
    let items = settings["network"]["pasta_options"]
        .as_array()
        .into_iter()
        .flatten();
    // Podman keeps `--map-gw` to itself.
    let words = items
        .filter_map(Value::as_str)
        .filter(|word| *word != "--map-gw");
    Ok(words.map(Into::into).collect())
}

/// The files that containers.conf(5) says are loaded by default.
fn files() -> Vec<PathBuf> {
    let variable = |name| {
        env::var_os(name)
            .filter(|value| !value.is_empty())
            .map(PathBuf::from)
    };
    let mut files = Vec::from_iter(variable("CONTAINERS_CONF_OVERRIDE"));
    if let Some(only) = variable("CONTAINERS_CONF") {
        files.push(only);
        return files;
    }
    let users = variable("XDG_CONFIG_HOME").or_else(|| Some(variable("HOME")?.join(".config")));
    for root in ["/usr/share", "/etc"]
        .map(PathBuf::from)
        .into_iter()
        .chain(users)
    {
        let is_loaded = |path: &PathBuf| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            name.starts_with("containers.") && !name.ends_with(".modules")
        };
        // Drop-in folders may have a folder for each user.
        let top = entries(root.join("containers"))
            .into_iter()
            .filter(is_loaded);
        let all = top.flat_map(entries).flat_map(entries);
        files.extend(all.filter(|path| path.extension().is_some_and(|ending| ending == "conf")));
    }
    files
}

/// What is in a folder, or else `path` itself.
fn entries(path: PathBuf) -> Vec<PathBuf> {
    match fs::read_dir(&path) {
        Ok(folder) => folder.flatten().map(|entry| entry.path()).collect(),
        Err(_) => vec![path],
    }
}
