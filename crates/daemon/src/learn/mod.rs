//! `--learn`: the rules that would have allowed a run.
//!
//! The run is an audit of the file's rules and a final `deny any`. What that would have denied is
//! what the file lacks.

mod file;
mod lessons;

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use passt_control::RuleSource;
use passt_engine::Request;
use passt_rules::{Action, Format, Pattern, Policy};
use tracing::{debug, error, info};

pub(crate) use self::file::RulesFile;
use self::lessons::Lessons;
use crate::error::{Result, ensure};
use crate::helpers::RuleWriter;
use crate::search::SearchList;

/// How soon a new rule is written while the guest runs on.
const WRITE_DELAY: Duration = Duration::from_secs(1);

/// Refuses to run open where the user has closed something, since that would come as a surprise.
pub(crate) fn check_nothing_is_closed(policy: &Policy) -> Result {
    let mut closing = (policy.rules())
        .filter(|rule| rule.action != Action::Allow && rule.pattern != Pattern::ANY);
    let Some(rule) = closing.next() else {
        return Ok(());
    };
    let what = if policy.is_isolating() {
        "--isolate".into()
    } else {
        format!("\"{rule}\"")
    };
    Err(format!("--learn stops nothing, so {what} would not hold: leave it out, or add --audit to accept that").into())
}

/// Appends the rules of the file at `path`, if there is one yet, and denies the rest.
pub(crate) fn complete_policy(policy: &mut Policy, path: &Path, memory_limit: usize) -> Result {
    match fs::metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        Ok(found) if !found.is_file() => {
            return Err(format!("--learn {path:?}: name a regular file").into());
        }
        _ => {
            let source = RuleSource::File(Format::Rules, path.into());
            let loaded = RuleSource::load_as_written(&[source], memory_limit);
            let loaded = loaded.map_err(|error| error.replacen("--rules", "--learn", 1))?;
            (loaded.policy.rules()).for_each(|rule| policy.push(rule.action, rule.pattern));
        }
    }
    ensure(
        policy.catch_all() != Some(Action::Allow),
        "--learn has nothing to learn under \"allow any\": remove that rule",
    )?;
    if policy.catch_all().is_none() {
        policy.push(Action::Deny, Pattern::ANY);
    }
    Ok(())
}

/// Collects the rules, and has them written.
pub(crate) struct Learner {
    path: PathBuf,
    writer: RuleWriter,
    lessons: Lessons,
    /// A spawned command is kept from the file by a mount, which replacing the file would remove.
    writes_only_at_end: bool,
    due: Option<Instant>,
}

impl Learner {
    pub(crate) fn new(
        path: &Path,
        writer: RuleWriter,
        search: SearchList,
        writes_only_at_end: bool,
    ) -> Self {
        Self {
            path: path.into(),
            writer,
            lessons: Lessons::new(search),
            writes_only_at_end,
            due: None,
        }
    }

    /// Takes something that the rules would have denied.
    pub(crate) fn note(&mut self, request: &Request, policy: &Policy) {
        // What a rule singles out, the user has decided.
        let is_decided = (request.rule.as_ref()).is_some_and(|rule| rule.pattern != Pattern::ANY);
        if !is_decided && self.lessons.add(request, policy) && !self.writes_only_at_end {
            self.due.get_or_insert_with(|| Instant::now() + WRITE_DELAY);
        }
    }

    pub(crate) const fn deadline(&self) -> Option<Instant> {
        self.due
    }

    pub(crate) fn serve(&mut self) {
        self.due = None;
        let sent = self.writer.send(&self.lessons.rules());
        sent.unwrap_or_else(|error| debug!("cannot pass the learned rules on: {error}"));
    }

    /// Writes the file, and says whether that now allows the whole run.
    pub(crate) fn finish(mut self) -> bool {
        let (rules, path) = (self.lessons.rules(), self.path);
        let sent = self.writer.send(&rules).map_err(Into::into);
        if let Err(error) = sent.and_then(|()| self.writer.finish()) {
            error!("cannot write the learned rules to {path:?}: {error}");
            return false;
        }
        info!("New rules in {path:?}: {}", rules.len());
        if self.lessons.has_overflowed() {
            let limit = Lessons::LIMIT;
            error!(
                "--learn keeps {limit} destinations, so {path:?} lacks some: put in wider rules, and learn again"
            );
        }
        !self.lessons.has_overflowed()
    }
}
