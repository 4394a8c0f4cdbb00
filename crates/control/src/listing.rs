//! The server's status, written a few lines at a time.

use std::io;

use crate::Instance;
use crate::reply::Reply;

/// The flows or rules listed in one step, which keeps a step near a tenth of a millisecond.
const PER_STEP: usize = 128;

/// What a client is owed next.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Listing {
    Configuration,
    /// The outbound rules from this place on.
    Rules(usize),
    /// The flows after this cursor.
    Flows(Option<u64>),
}

impl Listing {
    /// Appends the next lines to `output`, and returns what follows them.
    pub(crate) fn step(
        self,
        instance: &impl Instance,
        output: &mut Vec<u8>,
    ) -> io::Result<Option<Self>> {
        match self {
            Self::Configuration => {
                let settings = instance.configuration().into_iter();
                let settings = settings.map(|(name, value)| (name.into(), value));
                Reply::Configuration(settings.collect()).append_to(output)?;
                Reply::Runtime(instance.runtime()).append_to(output)?;
                Ok(Some(Self::Rules(0)))
            }
            Self::Rules(start) => {
                let policy = instance.policy();
                let end = policy.len().min(start + PER_STEP);
                let rules = (start..end).filter_map(|place| policy.rule(place));
                Reply::Policy(rules.map(|rule| rule.to_string()).collect()).append_to(output)?;
                Reply::PolicyCounts(instance.policy_counts(start..end)).append_to(output)?;
                if end < policy.len() {
                    return Ok(Some(Self::Rules(end)));
                }
                for quota in instance.quotas() {
                    Reply::Quota(quota).append_to(output)?;
                }
                let counters = instance
                    .counters()
                    .map(|(name, count)| (name.into(), count));
                Reply::Counters(counters.collect()).append_to(output)?;
                Ok(Some(Self::Flows(None)))
            }
            Self::Flows(after) => {
                let mut next = None;
                for (cursor, flow) in instance.flows(after).take(PER_STEP) {
                    next = Some(Self::Flows(Some(cursor)));
                    Reply::Flow(flow).append_to(output)?;
                }
                Ok(next)
            }
        }
    }
}
