//! Everything that wants to know what becomes of the guest's flows.

use passt_engine::{Engine, Event};

use super::{Denials, Recorder};
use crate::learn::Learner;

#[derive(Default)]
pub(crate) struct Observers {
    pub(crate) flow_log: Option<Recorder>,
    pub(crate) denials: Option<Denials>,
    pub(crate) learner: Option<Learner>,
}

impl Observers {
    pub(super) fn observe(&mut self, event: &Event, engine: &Engine) {
        if let Some(log) = &mut self.flow_log {
            log.record(event, engine);
        }
        if let (Some(denials), Event::Denied(request) | Event::Audited(request)) =
            (&mut self.denials, event)
        {
            denials.note(request, engine.policy());
        }
        if let (Some(learner), Event::Audited(request)) = (&mut self.learner, event) {
            learner.note(request, engine.policy());
        }
    }

    /// Ends the engine, and writes and reports what is left. Returns whether the run has failed.
    pub(super) fn finish(self, engine: Engine, fails_on_deny: bool) -> bool {
        match self.flow_log {
            Some(log) => log.finish(engine),
            None => drop(engine),
        }
        self.denials.iter().for_each(Denials::report);
        let has_denials = self.denials.is_some_and(|denials| !denials.is_empty());
        let has_learned_all = self.learner.is_none_or(Learner::finish);
        !has_learned_all || (fails_on_deny && has_denials)
    }
}
