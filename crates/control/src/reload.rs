//! New outbound rules, from their first byte until they can be put in force.
//!
//! The rules are parsed as they arrive and then checked in slices, so that no step holds up
//! traffic, and their text is never held whole.

use std::mem;

use passt_rules::{Format, Loader, Policy, Review};

use crate::{Error, Instance};

#[derive(Debug)]
pub(crate) enum Reload {
    /// This many bytes of text are still to come.
    Reading(Loader, usize),
    Reviewing(Review),
}

impl Reload {
    pub(crate) fn new(text_len: usize, instance: &impl Instance) -> Self {
        let loader = Loader::new(Policy::default(), instance.memory_for_rules());
        Self::Reading(loader, text_len)
    }

    pub(crate) const fn needs_text(&self) -> bool {
        matches!(self, Self::Reading(..))
    }

    /// Takes the next `bytes` that the client sent.
    pub(crate) fn feed(&mut self, bytes: &[u8], instance: &impl Instance) -> Result<(), Error> {
        let Self::Reading(loader, missing) = self else {
            return Ok(());
        };
        let text = &bytes[..bytes.len().min(*missing)];
        *missing -= text.len();
        loader.feed(Format::Rules, text)?;
        if *missing == 0 {
            loader.end_file(Format::Rules)?;
            let rules = mem::replace(loader, Loader::new(Policy::default(), 0)).finish();
            *self = Self::Reviewing(Review::new(instance.policy().replaced_by(rules)));
        }
        Ok(())
    }

    /// Checks some more of the rules, and says whether [`Reload::apply`] may follow.
    pub(crate) fn review(&mut self, instance: &impl Instance) -> bool {
        match self {
            Self::Reading(..) => false,
            Self::Reviewing(review) => review.step(instance.host(), instance.translation()),
        }
    }

    /// Puts the rules in force, and returns the warnings about them, or why it did not.
    pub(crate) fn apply(self, instance: &mut impl Instance) -> Result<Vec<String>, String> {
        let Self::Reviewing(review) = self else {
            return Err("the rules are incomplete".into());
        };
        let (new, warnings) = review.finish();
        let opens_unawares = !new.is_allow_list() && new.catch_all().is_none();
        if instance.policy().is_allow_list() && opens_unawares {
            return Err(
                "these rules would replace an allow-list, and leave all else open: give \
                        the whole list again, or end with --allow any to open it"
                    .into(),
            );
        }
        instance.set_policy(new)?;
        Ok(warnings)
    }
}
