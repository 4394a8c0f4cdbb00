//! The options that give outbound rules, which passt, pasta and pesto share.

use std::error::Error;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use passt_rules::{Action, Format, Loader, Pattern};

/// One of `--allow`, `--deny` and `--rules`.
#[derive(Clone, Debug)]
pub enum RuleSource {
    /// One rule.
    Rule(Action, Pattern),
    /// A file, which is read only by [`RuleSource::load`], as it may be a pipe.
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

    /// Adds its rules. An error names the option.
    ///
    /// An empty file of rules, or list of what is allowed, is an error: as no rule at all, it
    /// would leave everything open.
    pub fn load(&self, loader: &mut Loader) -> Result<(), String> {
        let added = match self {
            Self::Rule(action, pattern) => {
                loader.push(*action, pattern.clone()).map_err(Into::into)
            }
            Self::File(format, path) => read(loader, *format, path),
        };
        added.map_err(|error| match self {
            Self::Rule(action, pattern) => format!("--{action} {pattern}: {error}"),
            Self::File(Format::List(action), path) => format!("--{action} @{path:?}: {error}"),
            Self::File(_, path) => format!("--rules {path:?}: {error}"),
        })
    }
}

fn read(loader: &mut Loader, format: Format, path: &Path) -> Result<(), Box<dyn Error>> {
    let before = loader.policy().len();
    let mut file = BufReader::new(File::open(path)?);
    while let bytes @ [_, ..] = file.fill_buf()? {
        let len = bytes.len();
        loader.feed(format, bytes)?;
        file.consume(len);
    }
    loader.end_file(format)?;
    if loader.policy().len() == before && format != Format::List(Action::Deny) {
        let remedy = "to allow nothing, give --deny any; to allow everything, --allow any";
        return Err(format!("the file has no rules: {remedy}").into());
    }
    Ok(())
}
