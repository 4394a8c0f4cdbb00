//! What the options do to a server's outbound rules.

use passt_control::{Client, Error, RuleEdit, RuleSource};
use passt_rules::Policy;

use crate::change::Mode;

pub(crate) enum RuleChange {
    Replace(Policy),
    Edit(Box<RuleEdit>),
}

impl RuleChange {
    /// Reads the files among `sources`. `None` if there is no source.
    pub(crate) fn load(sources: &[(Mode, RuleSource)]) -> Result<Option<Self>, String> {
        let of_mode = |wanted| -> Vec<_> {
            let chosen = sources.iter().filter(|(mode, _)| *mode == wanted);
            chosen.map(|(_, source)| source.clone()).collect()
        };
        Ok(match sources.first() {
            None => None,
            Some((Mode::Replace, _)) => {
                let loaded = RuleSource::load_all(&of_mode(Mode::Replace), usize::MAX)?;
                Some(Self::Replace(loaded.policy))
            }
            Some(_) => Some(Self::Edit(Box::new(RuleEdit {
                added: RuleSource::load_as_written(&of_mode(Mode::Add), usize::MAX)?.policy,
                removed: RuleSource::load_as_written(&of_mode(Mode::Delete), usize::MAX)?.policy,
            }))),
        })
    }

    /// Returns the server's warnings.
    pub(crate) fn send(&self, client: Client) -> Result<Vec<String>, Error> {
        match self {
            Self::Replace(policy) => client.set_policy(policy),
            Self::Edit(edit) => client.edit_policy(edit),
        }
    }
}
