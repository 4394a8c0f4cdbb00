//! Builds a policy from text that arrives in pieces, within a memory limit.

use std::mem;
use std::sync::Arc;

use super::{Action, Format, Policy, Rule};
use crate::{Error, Pattern};

/// Far longer than a rule with a comment, or a hosts file's line.
const MAX_LINE: usize = 64 << 10;

impl Policy {
    /// The most rules that a [`Loader`] leaves in a policy.
    pub const MAX_RULES: usize = 200_000;
    /// The most names among them with `*` elsewhere than as the whole first label.
    pub const MAX_GLOBS: usize = 1_000;
    /// The most rules among them with `via`, `to` or `upload`.
    pub const MAX_TERMS: usize = 1_000;
    /// The most bytes in one file.
    pub const MAX_TEXT: usize = 16 << 20;

    /// Adds the rules of a file in [`Format::Rules`] after the others, or none of them.
    pub fn push_lines(&mut self, file: &[u8]) -> Result<(), Error> {
        let mut loader = Loader::new(self.clone(), usize::MAX);
        loader.feed(Format::Rules, file)?;
        loader.end_file(Format::Rules)?;
        *self = loader.finish();
        Ok(())
    }
}

/// Adds rules and files to a policy. The time that a call takes depends only on what it is given.
#[derive(Debug)]
pub struct Loader {
    policy: Policy,
    memory_limit: usize,
    file: Position,
}

#[derive(Debug, Default)]
struct Position {
    bytes: usize,
    lines: usize,
    /// The start of a line whose end has not come.
    partial: Vec<u8>,
    after_cr: bool,
}

impl Loader {
    /// Adds to `policy`, until [`Policy::memory`] passes `memory_limit`.
    pub fn new(policy: Policy, memory_limit: usize) -> Self {
        Self {
            policy,
            memory_limit,
            file: Position::default(),
        }
    }

    /// Adds one rule.
    pub fn push(&mut self, action: Action, pattern: Pattern) -> Result<(), Error> {
        if self.policy.own.len() >= Policy::MAX_RULES {
            return Err(Error::PolicyFull);
        }
        pattern.check(action)?;
        self.policy.push(action, pattern);
        if self.policy.own.terms().len() > Policy::MAX_TERMS {
            return Err(Error::TooManyTerms);
        }
        if self.policy.own.glob_count() > Policy::MAX_GLOBS {
            return Err(Error::TooManyGlobs);
        }
        if self.policy.memory() > self.memory_limit {
            return Err(Error::NoMemory(self.memory_limit));
        }
        Ok(())
    }

    /// Adds the next `bytes` of a file, which may end anywhere.
    pub fn feed(&mut self, format: Format, bytes: &[u8]) -> Result<(), Error> {
        self.file.bytes += bytes.len();
        if self.file.bytes > Policy::MAX_TEXT {
            return Err(Error::PolicyFull);
        }
        for piece in bytes.split_inclusive(|byte| b"\r\n".contains(byte)) {
            let after_cr = mem::replace(&mut self.file.after_cr, piece.ends_with(b"\r"));
            if after_cr && piece == b"\n" {
                continue;
            }
            if self.file.partial.len() + piece.len() > MAX_LINE {
                return Err(self.in_line(Error::LongLine(MAX_LINE)));
            }
            self.file.partial.extend_from_slice(piece);
            if self.file.after_cr || piece.ends_with(b"\n") {
                self.end_line(format)?;
            }
        }
        Ok(())
    }

    /// Ends a file, whose last line needs no line ending.
    pub fn end_file(&mut self, format: Format) -> Result<(), Error> {
        self.end_line(format)?;
        self.file = Position::default();
        Ok(())
    }

    /// The rules so far.
    pub const fn policy(&self) -> &Policy {
        &self.policy
    }

    /// The policy, with no memory to spare.
    pub fn finish(mut self) -> Policy {
        if let Some(list) = Arc::get_mut(&mut self.policy.own) {
            list.shrink_to_fit();
        }
        self.policy
    }

    fn end_line(&mut self, format: Format) -> Result<(), Error> {
        let mut line = mem::take(&mut self.file.partial);
        let added = format.parse(&line, |Rule { action, pattern }| self.push(action, pattern));
        added.map_err(|cause| self.in_line(cause))?;
        line.clear();
        self.file.partial = line;
        self.file.lines += 1;
        Ok(())
    }

    fn in_line(&self, cause: Error) -> Error {
        Error::Line {
            number: self.file.lines + 1,
            cause: cause.into(),
        }
    }
}
