//! The engine's flows, as the status and the flow log show them.

use std::io;

use passt_control::{Flow, FlowEvent, FlowLog, FlowRecord, LogFile, RuleEdit};
use passt_engine::{CloseReason, Counter, Engine, Event, FlowStatus, Request};
use passt_rules::Direction;
use tracing::error;

/// The engine drops events only when far more than this many wait. Asking how many it has dropped
/// involves every worker, so it is not done for each turn.
const EVENTS_PER_COUNT: u32 = 256;

/// Turns the engine's events into the flow log's.
pub(crate) struct Recorder {
    log: FlowLog,
    /// The events that the engine had no room for, as far as the log knows of them.
    dropped: u64,
    events_since_count: u32,
}

impl Recorder {
    /// See [`FlowLog::start`].
    pub(crate) fn start(file: LogFile, memory_limit: usize) -> io::Result<Self> {
        let log = FlowLog::start(file, memory_limit)?;
        Ok(Self {
            log,
            dropped: 0,
            events_since_count: 0,
        })
    }

    /// Writes a line if `event` is about a flow.
    pub(super) fn record(&mut self, event: &Event, engine: &Engine) {
        self.log.record(match event {
            Event::Opened(flow) => flow_record(FlowEvent::Open, flow),
            Event::Closed(flow, reason) => close_record(flow, *reason),
            Event::Denied(request) => request_record(FlowEvent::Deny, request, "denied"),
            Event::Audited(request) => request_record(FlowEvent::Audit, request, "audited"),
            Event::Lookup(request) => request_record(FlowEvent::Lookup, request, "unanswered"),
            _ => return,
        });
        self.events_since_count += 1;
        if self.events_since_count == EVENTS_PER_COUNT {
            self.count_dropped(engine);
        }
    }

    /// See [`FlowLog::record_rules`].
    pub(super) fn record_rules(&self, total: usize, edit: Option<&RuleEdit>) {
        self.log.record_rules(total, edit);
    }

    fn count_dropped(&mut self, engine: &Engine) {
        self.events_since_count = 0;
        let dropped = engine.counter(Counter::EventsDropped);
        if dropped > self.dropped {
            self.log.record_dropped(dropped - self.dropped);
            self.dropped = dropped;
        }
    }

    /// Closes the flows that are left, and waits for the last lines.
    pub(super) fn finish(mut self, engine: Engine) {
        self.count_dropped(&engine);
        for flow in engine.flows(None) {
            self.log.record(close_record(&flow, CloseReason::Ended));
        }
        // Peers need not wait for the log.
        drop(engine);
        match self.log.finish() {
            0 => {}
            1 => error!("1 event is missing from the flow log"),
            missing => error!("{missing} events are missing from the flow log"),
        }
    }
}

fn flow_record(event: FlowEvent, flow: &FlowStatus) -> FlowRecord {
    let mut record = FlowRecord::new(event, describe(flow));
    record.rule = flow.rule.as_ref().map(ToString::to_string);
    record
}

fn close_record(flow: &FlowStatus, reason: CloseReason) -> FlowRecord {
    let reason = match reason {
        CloseReason::Finished => "finished",
        CloseReason::Reset => "reset",
        CloseReason::Refused => "refused",
        CloseReason::Unreachable => "unreachable",
        CloseReason::Expired => "expired",
        CloseReason::Evicted => "evicted",
        CloseReason::Denied => "denied",
        CloseReason::Migrated => "migrated",
        _ => "ended",
    };
    let mut record = flow_record(FlowEvent::Close, flow);
    record.reason = Some(reason.into());
    record
}

fn request_record(event: FlowEvent, request: &Request, state: &str) -> FlowRecord {
    let mut record = FlowRecord::new(event, describe_request(request, state));
    record.rule = request.rule.as_ref().map(ToString::to_string);
    let reason = request.reason.filter(|_| event != FlowEvent::Lookup);
    record.reason = reason.map(|reason| reason.code().into());
    record
}

pub(super) fn describe(flow: &FlowStatus) -> Flow {
    let mut described = Flow::new(
        flow.protocol,
        flow.direction,
        flow.guest.into(),
        flow.guest_peer.into(),
    );
    described.host = flow.host.map(Into::into);
    described.host_peer = flow.host_peer.map(Into::into);
    described.spliced = flow.spliced;
    described.state = flow.state.name().to_owned();
    described.age_seconds = flow.age.as_secs();
    described.bytes_from_guest = flow.bytes_from_guest;
    described.bytes_to_guest = flow.bytes_to_guest;
    described.name = flow.name.as_ref().map(ToString::to_string);
    described
}

fn describe_request(request: &Request, state: &str) -> Flow {
    let (guest, peer, host_peer) = match request.direction {
        Direction::Outbound => (request.source, request.destination, request.translated),
        Direction::Inbound => (
            request.translated.unwrap_or(request.destination),
            request.source,
            Some(request.source),
        ),
    };
    let mut described = Flow::new(
        request.protocol,
        request.direction,
        guest.into(),
        peer.into(),
    );
    described.host_peer = host_peer.map(Into::into);
    described.spliced = guest.addr.is_loopback();
    described.state = state.to_owned();
    described.name = request.name.as_ref().map(ToString::to_string);
    described
}
