//! The record: events for the caller, and lines for the log.

use super::Grant;
use crate::api::{CloseReason, Event, FlowStatus, Request, RequestId};
use crate::io::{Counter, Env};

#[derive(Debug)]
pub(super) struct Record {
    reports_flows: bool,
    requests: u64,
}

impl Record {
    pub(super) fn new(reports_flows: bool) -> Self {
        Self {
            reports_flows,
            requests: 0,
        }
    }

    pub(super) fn reports_flows(&self) -> bool {
        self.reports_flows
    }

    /// A request with a new id, for the flow of `grant`.
    pub(super) fn request(&mut self, grant: &Grant) -> Request {
        let origin = grant.origin();
        self.requests += 1;
        Request {
            id: RequestId(self.requests),
            protocol: origin.protocol(),
            direction: origin.direction(),
            source: origin.client(),
            destination: origin.asked(),
            translated: grant.translated(),
            name: grant.name().cloned(),
            rule: grant.rule().cloned(),
            reason: None,
            is_restored: false,
        }
    }

    pub(super) fn opened(&self, grant: &Grant, status: impl FnOnce() -> FlowStatus, env: &mut Env) {
        tracing::trace!("{} {}", grant.origin().direction(), grant.origin());
        self.report(|| Event::Opened(Box::new(status())), env);
    }

    pub(super) fn closed(
        &self,
        grant: &Grant,
        reason: CloseReason,
        status: impl FnOnce() -> FlowStatus,
        env: &mut Env,
    ) {
        tracing::trace!("end of {}: {reason:?}", grant.origin());
        self.report(|| Event::Closed(Box::new(status()), reason), env);
    }

    pub(super) fn lookup(&self, request: &Request, env: &mut Env) {
        self.report(|| Event::Lookup(Box::new(request.clone())), env);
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
        self.report(|| Event::Denied(Box::new(request)), env);
    }

    #[inline]
    fn report(&self, event: impl FnOnce() -> Event, env: &mut Env) {
        if self.reports_flows {
            env.events().push_bounded(event);
        }
    }
}
