//! New outbound rules, from their first byte until they can be put in force.
//!
//! The rules are parsed as they arrive, or copied from those in force, and then checked. All that
//! happens in slices, so that no step holds up traffic, and a file's text is never held whole.

use passt_rules::{Action, Format, Loader, Pattern, Policy, Review};

use crate::edit::{Editor, removes_catch_all};
use crate::{Error, Instance, NewRules, ProxyHosts, RuleEdit};

#[derive(Debug)]
pub(crate) struct Reload {
    stage: Stage,
    /// `None` if all rules are replaced.
    edit: Option<RuleEdit>,
    proxy_hosts: ProxyHosts,
}

#[derive(Debug)]
enum Stage {
    /// This many bytes of text are still to come.
    Reading(Loader, usize),
    Editing(Editor),
    Reviewing(Review),
}

/// What a step has led to.
pub(crate) enum Progress {
    Unfinished(Box<Reload>),
    /// The rules are in force, with these warnings.
    Applied(Vec<String>),
}

impl Reload {
    pub(crate) fn replacing(
        text_len: usize,
        proxy_hosts: ProxyHosts,
        instance: &impl Instance,
    ) -> Self {
        let loader = Loader::new(Policy::default(), instance.memory_for_rules());
        Self {
            stage: Stage::Reading(loader, text_len),
            edit: None,
            proxy_hosts,
        }
    }

    pub(crate) fn editing(
        edit: RuleEdit,
        proxy_hosts: ProxyHosts,
        instance: &impl Instance,
    ) -> Result<Self, Error> {
        let editor = Editor::new(&edit, instance.policy(), instance.memory_for_rules())?;
        Ok(Self {
            stage: Stage::Editing(editor),
            edit: Some(edit),
            proxy_hosts,
        })
    }

    pub(crate) const fn needs_text(&self) -> bool {
        matches!(self.stage, Stage::Reading(..))
    }

    /// Takes the next `bytes` that the client sent, and does a slice of the work. Few rules get
    /// through every stage at once. An error is for the user.
    pub(crate) fn step(
        self,
        bytes: &[u8],
        instance: &mut impl Instance,
    ) -> Result<Progress, String> {
        let Self {
            stage,
            edit,
            proxy_hosts,
        } = self;
        let mut stage = (stage.collect(bytes, instance)).map_err(|error| error.to_string())?;
        let is_reviewed = match &mut stage {
            Stage::Reviewing(review) => review.step(instance.host(), instance.translation()),
            _ => false,
        };
        match stage {
            Stage::Reviewing(review) if is_reviewed => {
                let (mut policy, mut warnings) = review.finish();
                warnings.extend(keep_default(instance.policy(), &mut policy, edit.as_ref())?);
                instance.set_policy(NewRules {
                    policy,
                    edit,
                    proxy_hosts,
                })?;
                Ok(Progress::Applied(warnings))
            }
            stage => Ok(Progress::Unfinished(
                Self {
                    stage,
                    edit,
                    proxy_hosts,
                }
                .into(),
            )),
        }
    }
}

impl Stage {
    /// Adds some rules, and starts their review once they are complete.
    fn collect(self, bytes: &[u8], instance: &impl Instance) -> Result<Self, Error> {
        let rules = match self {
            Self::Reading(mut loader, missing) => {
                let text = &bytes[..bytes.len().min(missing)];
                loader.feed(Format::Rules, text)?;
                if text.len() < missing {
                    return Ok(Self::Reading(loader, missing - text.len()));
                }
                loader.end_file(Format::Rules)?;
                loader.finish()
            }
            Self::Editing(mut editor) => match editor.step()? {
                true => editor.finish()?,
                false => return Ok(Self::Editing(editor)),
            },
            Self::Reviewing(_) => return Ok(self),
        };
        let rules = instance.policy().replaced_by(rules);
        Ok(Self::Reviewing(Review::new(rules)))
    }
}

/// Keeps `new` from changing, as a side effect, what becomes of flows that no rule matches.
/// Returns a warning, or why the rules are refused.
fn keep_default(
    old: &Policy,
    new: &mut Policy,
    edit: Option<&RuleEdit>,
) -> Result<Option<String>, String> {
    let opens = old.is_allow_list() && !new.is_allow_list() && new.catch_all().is_none();
    let closes = !old.is_allow_list() && new.is_allow_list() && new.catch_all().is_none();
    let is_side_effect = edit.is_some_and(|edit| !removes_catch_all(edit));
    if opens && !is_side_effect {
        let problem = "these rules would replace an allow-list, and leave all else open";
        let remedy = "give the whole list again, or end with --allow any to open it";
        return Err(format!("{problem}: {remedy}"));
    }
    if opens {
        new.push(Action::Deny, Pattern::ANY);
    } else if closes && is_side_effect && !old.is_empty() {
        new.push(Action::Allow, Pattern::ANY);
    } else if closes && edit.is_some() {
        return Ok(Some("what no rule allows is denied from now on".into()));
    }
    Ok(None)
}
