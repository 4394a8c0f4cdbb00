//! Flows that wait: for the user's answer, for their name to be resolved, or for the hook.

use std::collections::BTreeMap;
use std::time::Duration;

use passt_fence::dns::OwnQuery;
use passt_fence::{Reason, Topic};
use passt_inany::{Addr, Family};
use passt_rules::Name;

use super::Gatekeeper;
use crate::api::{Answer, Config, Event, FlowId, Request, RequestId, Verdict};
use crate::io::Env;

/// The most flows that wait for the user, and the most that wait for a lookup.
const MAX_WAITING: usize = 256;
/// Longer than any lookup of ours goes on.
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(30);
/// A longer timeout could not be added to the clock.
const MAX_TIMEOUT: Duration = Duration::from_secs(365 * 86400);

/// Whom a flow waits for, in the order in which they are asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Authority {
    User,
    Resolver,
    Hook,
}

impl Authority {
    pub(super) fn timeout(self, config: &Config) -> Duration {
        MAX_TIMEOUT.min(match self {
            Self::User => config.ask_timeout,
            Self::Resolver => RESOLVE_TIMEOUT,
            Self::Hook => config.verdict_timeout,
        })
    }
}

/// What is known of a flow beside its endpoints.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Findings {
    /// It is for port 53, but not DNS.
    pub(super) is_other_protocol: bool,
    /// The user has allowed it.
    pub(super) is_approved: bool,
    /// The real address of the name that its synthetic one stands for.
    pub(super) resolved: Option<Addr>,
}

/// A request that has been put off.
pub(crate) struct Question {
    pub(super) request: Request,
    pub(super) authority: Authority,
    pub(super) findings: Findings,
}

/// The end of a flow's wait, for its owner to give to [`Gatekeeper::resume`].
pub(crate) struct Settled {
    pub(crate) flow: FlowId,
    pub(crate) question: Question,
    pub(crate) verdict: Verdict,
}

#[derive(Default)]
pub(super) struct Questions {
    /// With the flow that waits, once that is in its table.
    open: BTreeMap<RequestId, (Question, Option<FlowId>)>,
    /// By [`Authority`].
    counts: [usize; 3],
    /// Those for the resolver whose lookups have not started.
    unresolved: Vec<RequestId>,
    /// Somebody answers questions.
    has_user: bool,
}

impl Questions {
    /// Whether one more flow can wait for `authority`.
    pub(super) fn has_room(&self, authority: Authority) -> bool {
        match authority {
            Authority::User if !self.has_user => false,
            Authority::Hook => true,
            _ => self.counts[authority as usize] < MAX_WAITING,
        }
    }

    pub(super) fn insert(&mut self, question: Question) {
        self.counts[question.authority as usize] += 1;
        self.open.insert(question.request.id, (question, None));
    }

    /// The flow of question `id` has its place in a table, so the question can be put.
    pub(super) fn put(&mut self, id: RequestId, flow: FlowId, env: &mut Env) {
        let Some((question, waiting)) = self.open.get_mut(&id) else {
            return;
        };
        *waiting = Some(flow);
        match question.authority {
            Authority::User => env
                .events()
                .push(Event::Asked(Box::new(question.request.clone()))),
            Authority::Resolver => self.unresolved.push(id),
            Authority::Hook => {}
        }
    }

    /// Takes question `id` back without its authority's word.
    pub(super) fn withdraw(
        &mut self,
        id: RequestId,
        env: &mut Env,
    ) -> Option<(Question, Option<FlowId>)> {
        let removed = self.remove(id)?;
        if removed.0.authority == Authority::User {
            env.events().push(Event::Withdrawn(id));
        }
        Some(removed)
    }

    fn remove(&mut self, id: RequestId) -> Option<(Question, Option<FlowId>)> {
        let removed = self.open.remove(&id)?;
        self.counts[removed.0.authority as usize] -= 1;
        Some(removed)
    }

    /// Takes question `id`, if it is for `authority`.
    fn take(&mut self, id: RequestId, authority: Authority, verdict: Verdict) -> Option<Settled> {
        self.open
            .get(&id)
            .filter(|(question, _)| question.authority == authority)?;
        let (question, flow) = self.remove(id)?;
        Some(Settled {
            flow: flow?,
            question,
            verdict,
        })
    }

    /// Withdraws the questions that are `wanted`, each with the same verdict.
    fn settle_all(
        &mut self,
        is_wanted: impl Fn(&Question) -> bool,
        verdict: fn() -> Verdict,
        env: &mut Env,
    ) -> Vec<Settled> {
        let wanted = self
            .open
            .iter()
            .filter(|(_, (question, _))| is_wanted(question));
        let ids: Vec<_> = wanted.map(|(id, _)| *id).collect();
        let settle = |id| {
            let (question, flow) = self.withdraw(id, env)?;
            Some(Settled {
                flow: flow?,
                question,
                verdict: verdict(),
            })
        };
        ids.into_iter().filter_map(settle).collect()
    }
}

fn topic(request: &Request) -> Topic<'_> {
    let addr = request.translated.unwrap_or(request.destination).addr;
    Topic::flows(
        request.protocol,
        request.name.as_deref(),
        addr,
        request.port,
    )
}

impl Gatekeeper {
    /// Takes the verdict that the hook has put off.
    pub(crate) fn on_verdict(&mut self, id: RequestId, verdict: Verdict) -> Option<Settled> {
        self.questions.take(id, Authority::Hook, verdict)
    }

    /// Takes the user's answer. One that is remembered settles the like questions too.
    pub(crate) fn on_answer(
        &mut self,
        id: RequestId,
        answer: Answer,
        env: &mut Env,
    ) -> Vec<Settled> {
        // Each flow is judged again, and then meets the answer.
        let Some(mut answered) = self.questions.take(id, Authority::User, Verdict::Allow) else {
            return Vec::new();
        };
        if answer == Answer::Once {
            answered.question.findings.is_approved = true;
            return vec![answered];
        }
        let about = topic(&answered.question.request);
        self.fence.remember(about, answer == Answer::Allow);
        let is_alike =
            |other: &Question| other.authority == Authority::User && topic(&other.request) == about;
        let mut settled = self.questions.settle_all(is_alike, || Verdict::Allow, env);
        settled.insert(0, answered);
        settled
    }

    /// Says whether somebody answers questions. If not, those that wait for that are denied.
    pub(crate) fn set_asking(&mut self, has_user: bool, env: &mut Env) -> Vec<Settled> {
        self.questions.has_user = has_user;
        let is_in_vain = |question: &Question| !has_user && question.authority == Authority::User;
        self.questions.settle_all(is_in_vain, || Verdict::Deny, env)
    }

    /// Denies every flow that waits.
    pub(crate) fn deny_waiting(&mut self, env: &mut Env) -> Vec<Settled> {
        self.questions.settle_all(|_| true, || Verdict::Deny, env)
    }

    pub(crate) fn questions_for_user(&self) -> impl Iterator<Item = &Request> {
        let questions = self.questions.open.values().map(|(question, _)| question);
        questions
            .filter(|question| question.authority == Authority::User)
            .map(|question| &question.request)
    }

    #[inline]
    pub(crate) fn has_names_to_resolve(&self) -> bool {
        !self.questions.unresolved.is_empty()
    }

    /// The requests whose lookups are to start.
    pub(crate) fn take_unresolved(&mut self) -> Vec<RequestId> {
        std::mem::take(&mut self.questions.unresolved)
    }

    /// The name that request `id` still waits to have resolved.
    pub(crate) fn name_to_resolve(&self, id: RequestId) -> Option<&Name> {
        self.questions.open.get(&id)?.0.request.name.as_deref()
    }

    /// The address that the host's hosts file has for that name.
    pub(crate) fn listed_address(&self, id: RequestId) -> Option<Addr> {
        self.fence.listed_address(self.name_to_resolve(id)?)
    }

    /// A query for that name.
    pub(crate) fn own_query(&mut self, id: RequestId, family: Family) -> Option<OwnQuery> {
        let name = *self.name_to_resolve(id)?;
        Some(self.fence.own_query(&name, family))
    }

    /// Takes the result of a lookup.
    pub(crate) fn on_resolved(&mut self, id: RequestId, addr: Option<Addr>) -> Option<Settled> {
        let mut settled = self
            .questions
            .take(id, Authority::Resolver, Verdict::Allow)?;
        settled.question.findings.resolved = addr;
        Some(settled)
    }
}

impl Question {
    /// The record of a flow that has waited in vain.
    pub(super) fn into_denial(self) -> Option<Request> {
        let reason = match self.authority {
            Authority::User => Reason::Unanswered,
            Authority::Resolver => return None,
            Authority::Hook => Reason::Hook,
        };
        Some(Request {
            reason: Some(reason),
            ..self.request
        })
    }
}
