//! The record: events for the caller, and lines for the log.

use passt_inany::Endpoint;
use passt_rules::Detour;

use super::Grant;
use crate::api::{CloseReason, Event, FlowStatus, Request, RequestId, RequestKind};
use crate::io::{Counter, Env};

/// Which events the caller wants. Each includes the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Reports {
    Nothing,
    Denials,
    Flows,
}

#[derive(Debug)]
pub(super) struct Record {
    reports: Reports,
    requests: u64,
}

impl Record {
    pub(super) fn new(reports: Reports) -> Self {
        Self {
            reports,
            requests: 0,
        }
    }

    pub(super) fn reports_flows(&self) -> bool {
        self.reports == Reports::Flows
    }

    /// A request with a new id, for the flow of `grant`.
    pub(super) fn request(&mut self, grant: &Grant) -> Request {
        let origin = grant.origin();
        self.requests += 1;
        let decision = grant.decision();
        let resolved = decision.and_then(|decision| {
            Some(Endpoint::new(
                decision.resolved()?,
                decision.destination().port,
            ))
        });
        let translated = match decision.and_then(|decision| decision.detour()) {
            Some(Detour::Address(service))
                if decision.is_some_and(|decision| decision.is_allowed()) =>
            {
                Some(*service)
            }
            _ => resolved.or(grant.translated()),
        };
        Request {
            id: RequestId(self.requests),
            protocol: origin.protocol(),
            direction: origin.direction(),
            source: origin.client(),
            destination: origin.asked(),
            translated,
            kind: RequestKind::Flow,
            port: decision
                .map_or(origin.asked(), |decision| decision.destination())
                .port,
            remedy: None,
            name: grant.name().cloned(),
            rule: grant.rule().cloned(),
            reason: None,
            is_restored: false,
        }
    }

    pub(super) fn opened(&self, grant: &Grant, status: impl FnOnce() -> FlowStatus, env: &mut Env) {
        tracing::trace!("{} {}", grant.origin().direction(), grant.origin());
        self.report(Reports::Flows, || Event::Opened(Box::new(status())), env);
    }

    pub(super) fn closed(
        &self,
        grant: &Grant,
        reason: CloseReason,
        status: impl FnOnce() -> FlowStatus,
        env: &mut Env,
    ) {
        tracing::trace!("end of {}: {reason:?}", grant.origin());
        self.report(
            Reports::Flows,
            || Event::Closed(Box::new(status()), reason),
            env,
        );
    }

    pub(super) fn lookup(&self, request: &Request, env: &mut Env) {
        self.report(
            Reports::Flows,
            || Event::Lookup(Box::new(request.clone())),
            env,
        );
    }

    pub(super) fn audited(&self, request: Request, env: &mut Env) {
        self.report(Reports::Denials, || Event::Audited(Box::new(request)), env);
    }

    pub(super) fn denied(&self, request: Request, env: &mut Env) {
        let Request {
            protocol,
            source,
            destination,
            ..
        } = request;
        let name = request
            .name
            .as_ref()
            .map(|name| format!(" for {name}"))
            .unwrap_or_default();
        let reason = request
            .reason
            .map(|reason| format!(": {reason}"))
            .unwrap_or_default();
        env.note(
            Counter::Denied,
            format_args!("denied {protocol} from {source} to {destination}{name}{reason}"),
        );
        self.report(Reports::Denials, || Event::Denied(Box::new(request)), env);
    }

    #[inline]
    fn report(&self, level: Reports, event: impl FnOnce() -> Event, env: &mut Env) {
        if self.reports >= level {
            env.events().push_bounded(event);
        }
    }
}
