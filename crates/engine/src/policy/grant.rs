//! What a flow keeps of the decision that let it open.

use std::sync::Arc;
use std::time::Instant;

use passt_fence::Decision;
use passt_fence::inspect::{Claim, Target};
use passt_inany::Endpoint;
use passt_rules::{Name, Rule};

use super::Origin;
use super::questions::Findings;
use crate::api::{FlowId, FlowState, FlowStatus, RequestId};
use crate::io::{PerSide, Quota};

/// What the rules were asked about.
#[derive(Clone, Copy, Debug)]
pub(super) enum Subject {
    /// Nothing: the rules are about the flows that the guest opens.
    Inbound,
    /// The DNS forwarding address.
    Forwarder,
    /// Where the flow is translated to.
    Server {
        is_offered_resolver: bool,
        is_other_protocol: bool,
    },
}

#[derive(Clone, Debug)]
pub(crate) struct Grant {
    origin: Origin,
    since: Instant,
    subject: Subject,
    /// Where it leads. `None` stands for the host's resolvers.
    translated: Option<Endpoint>,
    /// Most flows of most guests have none.
    details: Option<Box<Details>>,
}

#[derive(Clone, Debug, Default)]
struct Details {
    /// Present unless the flow simply goes to its destination, unread.
    decision: Option<Decision>,
    rule: Option<Arc<Rule>>,
    /// The latest SNI or `Host`, and where a proxy was asked to send it.
    server_name: Option<Arc<Name>>,
    proxy_target: Option<Box<Target>>,
    /// Present while the flow waits, with the time at which it is denied.
    question: Option<(RequestId, Instant)>,
    quota: Option<Quota>,
}

impl Grant {
    pub(super) fn new(
        origin: Origin,
        subject: Subject,
        translated: Option<Endpoint>,
        now: Instant,
    ) -> Self {
        Self {
            origin,
            since: now,
            subject,
            translated,
            details: None,
        }
    }

    #[inline]
    pub(crate) fn origin(&self) -> &Origin {
        &self.origin
    }

    /// Whether the flow waits for a verdict.
    #[inline]
    pub(crate) fn is_undecided(&self) -> bool {
        self.question().is_some()
    }

    /// When an undecided flow is denied.
    pub(crate) fn verdict_due(&self) -> Option<Instant> {
        Some(self.details.as_ref()?.question?.1)
    }

    /// What the guest's bytes count against.
    #[inline]
    pub(crate) fn quota(&self) -> Option<&Quota> {
        self.details.as_ref()?.quota.as_ref()
    }

    pub(super) fn set_quota(&mut self, quota: Option<Quota>) {
        self.details.get_or_insert_default().quota = quota;
    }

    /// What its decision rests on.
    pub(super) fn findings(&self) -> Findings {
        Findings {
            is_other_protocol: matches!(
                self.subject,
                Subject::Server {
                    is_other_protocol: true,
                    ..
                }
            ),
            is_approved: self.decision().is_some_and(Decision::is_approved),
            resolved: self.decision().and_then(Decision::resolved),
        }
    }

    /// All that can be said of the flow without a look at its sockets.
    pub(crate) fn status(&self, id: FlowId, now: Instant) -> FlowStatus {
        let origin = &self.origin;
        let ends = PerSide::with(origin.side(), origin.client(), origin.asked());
        FlowStatus {
            id,
            protocol: origin.protocol(),
            direction: origin.direction(),
            spliced: false,
            guest: ends.guest,
            guest_peer: ends.host,
            host: None,
            host_peer: None,
            state: FlowState::Undecided,
            age: now.duration_since(self.since),
            bytes_from_guest: 0,
            bytes_to_guest: 0,
            name: self.name().cloned(),
            rule: self.rule().cloned(),
        }
    }

    pub(super) fn subject(&self) -> Subject {
        self.subject
    }

    pub(super) fn translated(&self) -> Option<Endpoint> {
        self.translated
    }

    pub(super) fn decision(&self) -> Option<&Decision> {
        self.details.as_ref()?.decision.as_ref()
    }

    pub(super) fn rule(&self) -> Option<&Arc<Rule>> {
        self.details.as_ref()?.rule.as_ref()
    }

    /// The name in its stream, or else the one that led to its address.
    pub(super) fn name(&self) -> Option<&Arc<Name>> {
        let details = self.details.as_ref()?;
        details
            .server_name
            .as_ref()
            .or(details.decision.as_ref()?.name.as_ref())
    }

    /// Whom its stream last said that it is for.
    pub(super) fn claim(&self) -> Option<Claim> {
        let details = self.details.as_ref()?;
        let (name, target) = (
            details.server_name.as_deref().copied(),
            details.proxy_target.as_deref().cloned(),
        );
        (name.is_some() || target.is_some()).then_some(Claim { name, target })
    }

    pub(super) fn question(&self) -> Option<RequestId> {
        Some(self.details.as_ref()?.question?.0)
    }

    pub(super) fn set_decision(&mut self, decision: Decision, rule: Option<Arc<Rule>>) {
        let details = self.details.get_or_insert_default();
        (details.decision, details.rule) = (Some(decision), rule);
    }

    /// There are no rules any longer.
    pub(super) fn forget_rule(&mut self) {
        if let Some(details) = &mut self.details {
            (details.rule, details.quota) = (None, None);
        }
    }

    /// Its stream has named a server, which `rule` allows.
    pub(super) fn set_claim(
        &mut self,
        name: Option<Arc<Name>>,
        target: Option<Target>,
        rule: Option<Arc<Rule>>,
    ) {
        let details = self.details.get_or_insert_default();
        details.server_name = name;
        details.proxy_target = target.map(Box::new);
        details.rule = rule;
    }

    pub(super) fn set_question(&mut self, question: RequestId, due: Instant) {
        self.details.get_or_insert_default().question = Some((question, due));
    }
}
