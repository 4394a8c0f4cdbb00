//! The options that give outbound rules, which passt, pasta and pesto share.

use std::error::Error;
use std::ffi::OsString;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::{fmt, iter};

use passt_rules::{Action, Format, Loader, Pattern, Policy};

/// One of `--allow`, `--deny`, `--ask` and `--rules`.
#[derive(Clone, Debug)]
pub enum RuleSource {
    /// One rule.
    Rule(Action, Pattern),
    /// A file, which is read only by [`RuleSource::load_all`], as it may be a pipe.
    File(Format, PathBuf),
}

impl RuleSource {
    /// The value of `--allow`, `--deny` or `--ask`: a rule, or `@` and the path of a list.
    pub fn parse(action: Action, value: &str) -> Result<Self, passt_rules::Error> {
        Ok(match value.strip_prefix('@') {
            Some(path) => Self::File(Format::List(action), path.into()),
            None => {
                let pattern: Pattern = value.parse()?;
                pattern.check(action)?;
                Self::Rule(action, pattern)
            }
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
        let LoadedRules { mut policy, ends } = Self::load_as_written(sources, memory_limit)?;
        let starts = iter::once(&0).chain(&ends);
        let spans = sources.iter().zip(starts.zip(&ends));
        for (source, _) in spans.filter(|(_, (start, end))| start == end) {
            match source {
                _ if policy.catch_all().is_some() => {}
                Self::File(Format::List(Action::Deny | Action::Ask), _) => {}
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

    /// The same for a part of a policy, in which an empty file stands for nothing.
    pub fn load_as_written(sources: &[Self], memory_limit: usize) -> Result<LoadedRules, String> {
        let mut loader = Loader::new(Policy::default(), memory_limit);
        let mut ends = Vec::new();
        for source in sources {
            let added = match source {
                Self::Rule(action, pattern) => {
                    loader.push(*action, pattern.clone()).map_err(Into::into)
                }
                Self::File(format, path) => read(&mut loader, *format, path),
            };
            added.map_err(|error| format!("{source}: {error}"))?;
            ends.push(loader.policy().len());
        }
        let policy = loader.finish();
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

/// A `message` about the command line `args`, without the credentials in the rules that it quotes.
pub fn without_credentials(message: String, args: impl IntoIterator<Item = OsString>) -> String {
    args.into_iter().fold(message, |message, arg| {
        let arg = arg.to_string_lossy();
        let is_via = |word: &&str| word.eq_ignore_ascii_case("via");
        let urls = arg.split_whitespace().skip_while(|word| !is_via(word));
        urls.fold(message, |message, url| {
            message.replace(url, &passt_rules::redact(url))
        })
    })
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
