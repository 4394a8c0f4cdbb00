//! The options that give outbound rules, which passt, pasta and pesto share.

use std::error::Error;
use std::fmt;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use passt_rules::{Action, Format, Loader, Pattern, Policy};

/// One of `--allow`, `--deny` and `--rules`.
#[derive(Clone, Debug)]
pub enum RuleSource {
    /// One rule.
    Rule(Action, Pattern),
    /// A file, which is read only by [`RuleSource::load_all`], as it may be a pipe.
    File(Format, PathBuf),
}

impl RuleSource {
    /// The value of `--allow` or `--deny`: a rule, or `@` and the path of a list.
    pub fn parse(action: Action, value: &str) -> Result<Self, passt_rules::Error> {
        Ok(match value.strip_prefix('@') {
            Some(path) => Self::File(Format::List(action), path.into()),
            None => Self::Rule(action, value.parse()?),
        })
    }

    /// The file that it reads, if any.
    pub fn path(&self) -> Option<&Path> {
        match self {
            Self::Rule(..) => None,
            Self::File(_, path) => Some(path),
        }
    }

    /// The rules of all `sources`, within `memory_limit`. An error names the option at fault.
    ///
    /// An empty file never leaves more open than a full one would. An empty list of what is
    /// allowed allows nothing, and an empty file of rules is an error unless a rule is for `any`.
    pub fn load_all(sources: &[Self], memory_limit: usize) -> Result<LoadedRules, String> {
        let mut loader = Loader::new(Policy::default(), memory_limit);
        let (mut ends, mut empty) = (Vec::new(), Vec::new());
        for source in sources {
            let start = loader.policy().len();
            let added = match source {
                Self::Rule(action, pattern) => {
                    loader.push(*action, pattern.clone()).map_err(Into::into)
                }
                Self::File(format, path) => read(&mut loader, *format, path),
            };
            added.map_err(|error| format!("{source}: {error}"))?;
            ends.push(loader.policy().len());
            empty.extend((loader.policy().len() == start).then_some(source));
        }
        let mut policy = loader.finish();
        for source in empty {
            match source {
                _ if policy.catch_all().is_some() => {}
                Self::File(Format::List(Action::Deny), _) => {}
                Self::File(Format::List(_), _) => policy.push(Action::Deny, Pattern::ANY),
                _ => {
                    return Err(format!(
                        "{source} has no rules: to allow nothing, add --deny any; to allow the rest, --allow any"
                    ));
                }
            }
        }
        Ok(LoadedRules { policy, ends })
    }
}

/// What [`RuleSource::load_all`] read.
#[derive(Debug)]
#[non_exhaustive]
pub struct LoadedRules {
    /// The rules, in order.
    pub policy: Policy,
    /// For each source, the place after its last rule.
    pub ends: Vec<usize>,
}

/// The option, as the user gave it.
impl fmt::Display for RuleSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rule(action, pattern) => write!(f, "--{action} {pattern}"),
            Self::File(Format::List(action), path) => write!(f, "--{action} @{path:?}"),
            Self::File(_, path) => write!(f, "--rules {path:?}"),
        }
    }
}

fn read(loader: &mut Loader, format: Format, path: &Path) -> Result<(), Box<dyn Error>> {
    let mut file = BufReader::new(File::open(path)?);
    while let bytes @ [_, ..] = file.fill_buf()? {
        let len = bytes.len();
        loader.feed(format, bytes)?;
        file.consume(len);
    }
    Ok(loader.end_file(format)?)
}
