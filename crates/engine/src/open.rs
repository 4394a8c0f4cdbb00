//! A new flow's way: admission, dialling, and a place in the table.

use std::io;

use passt_flow::FlowId;
use passt_rules::Protocol;
use passt_wire::{Bytes, Sink};

use crate::admit::{Admission, Admitted, Applicant, Occupancy, Outcome, Refusal};
use crate::close::{self, close, detach};
use crate::context::Fate;
use crate::counters::Counter;
use crate::datagrams::Datagrams;
use crate::dial::{Dialed, STREAM_INTEREST};
use crate::dns::DnsFlow;
use crate::event::Event;
use crate::evict;
use crate::flow::{Flow, Kind, Opener, Undecided};
use crate::guest::Guest;
use crate::hook::{RequestId, Verdict};
use crate::icmp::{self, Unreachable};
use crate::inspect;
use crate::kept::{FirstDatagrams, Kept};
use crate::key::{Key, Owner, Token};
use crate::label::Label;
use crate::leg::{Leg, LinkLeg};
use crate::plan::{Origin, Plan};
use crate::side::{PerSide, Side};
use crate::splice::SpliceFlow;
use crate::status::CloseReason;
use crate::tcp::TcpFlow;
use crate::udp::DatagramFlow;
use crate::worker::Worker;

/// Opens a flow, or tells its client why not. An ICMP error quotes `first`, the first datagram.
pub(crate) fn open(
    guest: &mut Guest,
    worker: &mut Worker,
    origin: Origin,
    opener: Opener,
    first: Bytes<'_>,
) -> Option<FlowId> {
    let outcome = apply(guest, worker, &origin, Admission::admit);
    carry_out(guest, worker, origin, opener, outcome, first)
}

/// Has `judge` decide about a flow from `origin`, after making room for it.
pub(crate) fn apply<T>(
    guest: &mut Guest,
    worker: &mut Worker,
    origin: &Origin,
    judge: impl FnOnce(&mut Admission, Applicant<'_>) -> T,
) -> T {
    evict::make_room(worker, &guest.view.config);
    let flows = Occupancy {
        count: worker.flows.len(),
        is_taken: &|key| worker.flows.find(&Key::Link(*key)).is_some(),
    };
    let (view, context) = (&guest.view, &mut worker.context);
    judge(
        &mut guest.admission,
        Applicant {
            origin,
            view,
            flows,
            context,
        },
    )
}

fn carry_out(
    guest: &mut Guest,
    worker: &mut Worker,
    origin: Origin,
    opener: Opener,
    outcome: Outcome,
    first: Bytes<'_>,
) -> Option<FlowId> {
    let (opener, refusal, may_fall_back) = match outcome {
        Outcome::Admitted(Admitted {
            plan,
            label,
            inspection,
        }) => match dial(guest, worker, &origin, opener, plan) {
            Ok(mut kind) => {
                if let (Kind::Tcp(tcp), Some(inspection)) = (&mut kind, inspection) {
                    tcp.inspect(inspection, &worker.context.budget);
                }
                return insert(guest, worker, origin, label, kind);
            }
            Err((opener, error)) => {
                let mut dialer = guest.dialer(&mut worker.sockets, &mut worker.context);
                (
                    *opener,
                    dialer.note_failure(origin.protocol(), origin.asked(), &error),
                    true,
                )
            }
        },
        Outcome::Undecided(request) => {
            let first = FirstDatagrams::default();
            let undecided = Box::new(Undecided {
                request,
                opener,
                first,
            });
            return insert(
                guest,
                worker,
                origin,
                Label::default(),
                Kind::Undecided(undecided),
            );
        }
        Outcome::Refused(refusal) => (opener, refusal, matches!(refusal, Refusal::Unreachable(_))),
    };
    if let Some(other) = origin.fallback().filter(|_| may_fall_back) {
        return open(guest, worker, other, opener, first);
    }
    report(guest, worker, &origin, &opener, refusal, first);
    close::turn_away(worker, &origin, opener);
    None
}

/// Sends the guest the ICMP error that `refusal` calls for, if any.
fn report(
    guest: &Guest,
    worker: &mut Worker,
    origin: &Origin,
    opener: &Opener,
    refusal: Refusal,
    first: Bytes<'_>,
) {
    let (Origin::Link(key), view, context) = (origin, &guest.view, &mut worker.context) else {
        return;
    };
    match (opener, refusal) {
        (Opener::Syn(connection, _), Refusal::Unreachable(why)) => {
            if let Some(syn) = connection.unanswered_syn() {
                icmp::report_unreachable_syn(key, why, syn, view, context);
            }
        }
        (Opener::Datagrams(_), Refusal::Unreachable(why)) => {
            icmp::report_unreachable(key, why, first, view, context)
        }
        (Opener::Datagrams(_), Refusal::Denied) => {
            icmp::report_unreachable(key, Unreachable::Prohibited, first, view, context)
        }
        _ => {}
    }
}

/// Joins the client's half of a flow to the other, which `plan` describes.
fn dial(
    guest: &mut Guest,
    worker: &mut Worker,
    origin: &Origin,
    opener: Opener,
    plan: Plan,
) -> Result<Kind, (Box<Opener>, io::Error)> {
    let now = worker.context.now;
    match (opener, plan) {
        (Opener::Accepted(socket), Plan::Link(key)) => {
            let (connection, peer) = (guest.new_connection(&key, None, now), origin.client());
            Ok(Kind::Tcp(TcpFlow::new(
                key,
                connection,
                Dialed { socket, peer },
                None,
                &guest.view,
            )))
        }
        (Opener::Datagrams(Leg::Link(leg)), Plan::Resolvers(_) | Plan::StandIns) => {
            Ok(Kind::Dns(DnsFlow::new(leg, now)))
        }
        (Opener::Datagrams(near), plan) => {
            let far = dial_leg(guest, worker, origin, plan)
                .map_err(|error| (Box::new(Opener::Datagrams(near)), error))?;
            Ok(Kind::Datagram(DatagramFlow::new(
                *origin,
                PerSide::with(origin.side(), near, far),
                now,
            )))
        }
        (opener, plan) => {
            let mut dialer = guest.dialer(&mut worker.sockets, &mut worker.context);
            if let Opener::Syn(_, class) = opener {
                dialer.traffic_class = class;
            }
            match (opener, dialer.dial_stream(plan), origin) {
                (Opener::Syn(connection, class), Ok((dialed, search)), Origin::Link(key)) => {
                    let mut flow = TcpFlow::new(*key, connection, dialed, search, &guest.view);
                    flow.mark(class);
                    Ok(Kind::Tcp(flow))
                }
                (Opener::Accepted(client), Ok((server, _)), _) => {
                    Ok(Kind::Splice(SpliceFlow::new(origin, client, server)))
                }
                (opener, dialed, _) => Err((
                    Box::new(opener),
                    dialed.err().unwrap_or(io::ErrorKind::InvalidInput.into()),
                )),
            }
        }
    }
}

fn dial_leg(
    guest: &mut Guest,
    worker: &mut Worker,
    origin: &Origin,
    plan: Plan,
) -> io::Result<Leg> {
    if let Plan::Link(key) = plan {
        return Ok(Leg::Link(LinkLeg::new(key, &guest.view)));
    }
    let is_taken = |key: &_| worker.flows.find(&Key::Socket(*key)).is_some();
    let mut dialer = guest.dialer(&mut worker.sockets, &mut worker.context);
    dialer
        .dial_datagrams(origin.protocol(), origin.client(), plan, &is_taken)
        .map(Leg::Socket)
}

/// The keys that a flow is found by.
fn keys(origin: &Origin, kind: &Kind, worker: &mut Worker) -> (Key, Option<Key>) {
    if let Kind::Undecided(undecided) = kind
        && let Opener::Datagrams(leg) = &undecided.opener
    {
        return (leg.key(), None);
    }
    match (kind, origin) {
        (Kind::Tcp(tcp), _) => (Key::Link(tcp.key), None),
        (Kind::Datagram(flow), _) => (flow.legs.guest.key(), Some(flow.legs.host.key())),
        (_, Origin::Link(key)) => (Key::Link(*key), None),
        _ => (Key::Serial(worker.context.take_serials(1)), None),
    }
}

/// Puts an admitted flow into the table, and starts it.
pub(crate) fn insert(
    guest: &mut Guest,
    worker: &mut Worker,
    origin: Origin,
    label: Label,
    kind: Kind,
) -> Option<FlowId> {
    let (key, other_key) = keys(&origin, &kind, worker);
    let mut retained = arrayvec::ArrayVec::<_, 2>::new();
    kind.for_shared_sockets(|socket| retained.push(socket));
    retained
        .iter()
        .for_each(|socket| worker.sockets.retain(*socket));
    let flow = Flow {
        origin,
        opened: worker.context.now,
        queued: false,
        label,
        kind,
    };
    let Ok(id) = worker.flows.insert(key, other_key, flow) else {
        retained
            .iter()
            .for_each(|socket| worker.sockets.release(*socket));
        return None;
    };
    if let Err(error) = start(guest, worker, id) {
        worker.context.note_no_socket(&error);
        close(worker, id, CloseReason::Reset);
        return None;
    }
    if matches!((key, origin.side()), (Key::Link(_), Side::Host)) {
        guest.greet_if_unknown(&mut worker.context);
        worker.wake(id);
    }
    Some(id)
}

/// Announces a flow, watches its sockets, and sets its timer.
fn start(guest: &Guest, worker: &mut Worker, id: FlowId) -> io::Result<()> {
    let (flow, context) = (
        worker.flows.get(id).ok_or(io::ErrorKind::NotFound)?,
        &mut worker.context,
    );
    let (origin, now) = (&flow.origin, context.now);
    let (counter, fate) = match &flow.kind {
        Kind::Tcp(tcp) => (Counter::TcpFlows, tcp.fate()),
        Kind::Splice(_) => (Counter::SplicedFlows, Fate::Keep(None)),
        Kind::Away => return Ok(()),
        Kind::Datagram(flow) if origin.protocol() == Protocol::Icmp => (
            Counter::PingFlows,
            Fate::Keep(Some(flow.deadline(&guest.view))),
        ),
        Kind::Datagram(flow) => (
            Counter::UdpFlows,
            Fate::Keep(Some(flow.deadline(&guest.view))),
        ),
        Kind::Dns(flow) => (
            Counter::UdpFlows,
            Fate::Keep(Some(flow.deadline(&guest.view))),
        ),
        Kind::Undecided(undecided) => {
            worker.undecided.insert(undecided.request.id, id);
            worker.flows.wake_by(id, now + Undecided::TIMEOUT);
            return Ok(());
        }
    };
    context.counters.add(counter, 1);
    tracing::trace!(
        "{} {} flow from {} to {}",
        origin.direction(),
        origin.protocol(),
        origin.client(),
        origin.asked()
    );
    context
        .events
        .report(|| Event::Opened(Box::new(flow.status(id, &worker.sockets, now))));
    for side in Side::BOTH {
        if let Some(socket) = flow.kind.own_sockets()[side] {
            context
                .network
                .watch(socket, Token(Owner::Flow(id, side)), STREAM_INTEREST)?;
        }
    }
    if let Fate::Keep(Some(deadline)) = fate {
        worker.flows.wake_by(id, deadline);
    }
    Ok(())
}

/// Does with a flow what its handler has asked for.
#[inline]
pub(crate) fn settle(guest: &mut Guest, worker: &mut Worker, id: FlowId, fate: Fate) {
    match fate {
        Fate::Keep(None) => {}
        Fate::Keep(Some(deadline)) => worker.flows.wake_by(id, deadline),
        Fate::Close(reason) => close(worker, id, reason),
        Fate::FallBack => fall_back(guest, worker, id),
    }
}

/// A flow was refused: its client starts again over the other IP version, if that is untried.
#[cold]
fn fall_back(guest: &mut Guest, worker: &mut Worker, id: FlowId) {
    let Some(origin) = worker.flows.get(id).and_then(|flow| flow.origin.fallback()) else {
        return close(worker, id, CloseReason::Refused);
    };
    let (opener, first) = match detach(worker, id, CloseReason::Refused).map(|flow| flow.kind) {
        Some(Kind::Tcp(tcp)) => (
            Opener::Accepted(tcp.into_socket(&mut worker.context)),
            Vec::new(),
        ),
        Some(Kind::Splice(splice)) => (
            Opener::Accepted(splice.into_client(&mut worker.context)),
            Vec::new(),
        ),
        Some(Kind::Datagram(flow)) => {
            let (leg, first) = flow.into_start();
            (Opener::Datagrams(leg), first)
        }
        _ => return,
    };
    if let Some(id) = open(guest, worker, origin, opener, Bytes::default()) {
        replay(guest, worker, id, origin.side(), &first);
    }
}

/// Goes on with a flow that waited for `verdict`. Returns whether it still did.
pub(crate) fn decide(
    guest: &mut Guest,
    worker: &mut Worker,
    request: RequestId,
    verdict: Verdict,
) -> bool {
    let flow = worker
        .undecided
        .get(&request)
        .copied()
        .and_then(|id| detach(worker, id, CloseReason::Ended));
    let Some(Flow {
        origin,
        kind: Kind::Undecided(undecided),
        ..
    }) = flow
    else {
        return false;
    };
    let Undecided {
        request,
        opener,
        first,
    } = *undecided;
    let outcome = apply(guest, worker, &origin, |admission, applicant| {
        admission.resume(applicant, request, verdict)
    });
    let quote = first.0.first().map_or([[].as_slice().into()], Kept::spans);
    if let Some(id) = carry_out(guest, worker, origin, opener, outcome, Bytes::new(&quote)) {
        replay(guest, worker, id, origin.side(), &first.0);
    }
    true
}

fn replay(guest: &mut Guest, worker: &mut Worker, id: FlowId, from: Side, kept: &[Kept]) {
    for payload in kept {
        relay(
            guest,
            worker,
            id,
            from,
            Datagrams::one(Bytes::new(&payload.spans())),
            None,
        );
    }
}

/// Gives a flow datagrams that came from one side. Without `link`, frames wait in the outbox.
#[inline]
pub(crate) fn relay(
    guest: &mut Guest,
    worker: &mut Worker,
    id: FlowId,
    from: Side,
    datagrams: Datagrams<'_>,
    link: Option<&mut dyn Sink>,
) {
    if !inspect::is_screened(guest, worker, id) {
        return deliver(guest, worker, id, from, datagrams, link);
    }
    for datagram in datagrams.split() {
        if let Some((from, message)) = inspect::screen(guest, worker, id, from, datagram) {
            let spans = [message[..].into()];
            let (payload, segment) = (Bytes::new(&spans), message.len());
            deliver(
                guest,
                worker,
                id,
                from,
                Datagrams {
                    payload,
                    segment,
                    ..datagrams
                },
                None,
            );
        }
    }
}

#[inline]
fn deliver(
    guest: &mut Guest,
    worker: &mut Worker,
    id: FlowId,
    from: Side,
    datagrams: Datagrams<'_>,
    link: Option<&mut dyn Sink>,
) {
    let io = &mut guest.dialer(&mut worker.sockets, &mut worker.context);
    let deadline = match worker.flows.get_mut(id).map(|flow| &mut flow.kind) {
        Some(Kind::Datagram(flow)) => {
            flow.relay(from, datagrams, link, io);
            flow.deadline(io.view)
        }
        Some(Kind::Dns(flow)) if from == Side::Host => {
            flow.deliver(datagrams, None, io);
            flow.deadline(io.view)
        }
        Some(Kind::Dns(flow)) => {
            datagrams
                .split()
                .for_each(|query| flow.on_query(id, query, io));
            flow.deadline(io.view)
        }
        Some(Kind::Undecided(undecided)) => {
            return undecided.first.extend(&datagrams, &io.context.budget);
        }
        _ => return,
    };
    worker.flows.wake_by(id, deadline);
}
