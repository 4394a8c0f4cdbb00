//! Everything that an engine has, but for its link and its epoll set.
//!
//! Keeping those apart lets a link call in here with a batch of frames. The
//! methods of [`State`] are spread over the modules, by protocol.

use std::fmt;
use std::io;
use std::time::{Duration, Instant};

use passt_autoconf::Responder;
use passt_flow::{FlowId, Table};
use passt_inany::Endpoint;
use passt_linux::{Inbox, Poller, Watcher, random_bytes};
use passt_rules::{Direction, HostView, Protocol};
use passt_tap::{Link, Reassembly};
use passt_tcp::{IsnGenerator, Pool};

use crate::counters::{Counter, Counters};
use crate::flow::{Flow, Key, Kind};
use crate::forward::Forwarding;
use crate::guest::Guest;
use crate::icmp::Unreachable;
use crate::outbox::Outbox;
use crate::ports::{PortId, Ports};
use crate::resolvers::Preference;
use crate::schedule::{Next, Schedule, Task};
use crate::sockets::Sockets;
use crate::splice::Pipes;
use crate::{Config, GuestSockets};

/// Whose descriptor an epoll event is about.
pub(crate) mod class {
    pub(crate) const CALLER: u8 = 0;
    pub(crate) const LINK: u8 = 1;
    pub(crate) const PORT: u8 = 2;
    /// A flow's socket; of a spliced flow, the one to the client.
    pub(crate) const FLOW: u8 = 3;
    /// A spliced flow's socket to the server.
    pub(crate) const FLOW_ONWARD: u8 = 4;
}

/// The least time between two attempts to make a silent guest speak.
const GREETING_INTERVAL: Duration = Duration::from_millis(50);
/// The size of [`State::scratch`], which holds any one frame.
const SCRATCH: usize = 128 << 10;

/// A source of numbers that repeat only after 2³².
pub(crate) struct Serial(u32);

impl Serial {
    pub(crate) fn next(&mut self) -> u32 {
        self.0 = self.0.wrapping_add(1);
        self.0
    }
}

pub(crate) struct State {
    pub(crate) config: Config,
    /// The time at which this turn's events were read.
    pub(crate) now: Instant,
    pub(crate) host: HostView,
    pub(crate) guest: Guest,
    pub(crate) has_link: bool,
    pub(crate) responder: Responder,
    greeted: Option<Instant>,

    pub(crate) flows: Table<Key, Flow>,
    pub(crate) flow_watchers: [Watcher; 2],
    pub(crate) schedule: Schedule,
    pub(crate) sockets: Sockets,
    pub(crate) ports: Ports,
    pub(crate) forwarding: Forwarding,
    pub(crate) preference: Preference,

    pub(crate) pool: Pool,
    pub(crate) isn: IsnGenerator,
    pub(crate) pipes: Pipes,
    /// These are taken out while in use, so that the rest can be borrowed.
    pub(crate) inbox: Option<Inbox>,
    pub(crate) reassembly: Reassembly,
    pub(crate) scratch: Box<[u8]>,
    pub(crate) outbox: Outbox,

    /// Numbers spliced flows and fragmented datagrams.
    pub(crate) serial: Serial,
    /// Datagrams that are kept to be sent again.
    pub(crate) kept_datagrams: usize,
    pub(crate) warned_about_ping: bool,
    pub(crate) counters: Counters,
}

impl State {
    pub(crate) fn new(
        config: Config,
        poller: &Poller,
        has_link: bool,
        guest_sockets: Option<Box<dyn GuestSockets>>,
    ) -> io::Result<Self> {
        let now = Instant::now();
        Ok(Self {
            now,
            host: HostView::default(),
            guest: Guest::new(&config),
            has_link,
            responder: Responder::new(config.guest.clone(), u64::from_ne_bytes(random_bytes()?)),
            greeted: None,
            flows: Table::new(config.max_flows, random_bytes()?),
            flow_watchers: [class::FLOW, class::FLOW_ONWARD].map(|class| poller.watcher(class)),
            schedule: Schedule::default(),
            sockets: Sockets::new(guest_sockets, config.outbound.clone()),
            ports: Ports::new(poller.watcher(class::PORT)),
            forwarding: Forwarding::default(),
            preference: Preference::default(),
            pool: Pool::new(config.max_held),
            isn: IsnGenerator::new(random_bytes()?, now),
            pipes: Pipes::default(),
            inbox: None,
            reassembly: Reassembly::default(),
            scratch: vec![0; SCRATCH].into(),
            outbox: Outbox::default(),
            serial: Serial(u32::from_ne_bytes(random_bytes()?)),
            kept_datagrams: 0,
            warned_about_ping: false,
            counters: Counters::default(),
            config,
        })
    }

    pub(crate) fn note(&mut self, counter: Counter, message: fmt::Arguments<'_>) {
        self.counters.note(counter, self.now, message);
    }

    pub(crate) fn note_no_socket(&mut self, error: &io::Error) {
        let is_limit = error.raw_os_error() == Some(libc::EMFILE);
        let remedy = if is_limit {
            "; raise the limit on open files (ulimit -n)"
        } else {
            ""
        };
        self.note(
            Counter::NoSocket,
            format_args!("refused a flow: {error}{remedy}"),
        );
    }

    /// Counts a failure to open a flow to `peer`, and returns what it says about that peer.
    pub(crate) fn note_failure(
        &mut self,
        peer: Endpoint,
        error: &io::Error,
    ) -> Option<Unreachable> {
        let why = Unreachable::from_error(error);
        match why {
            Some(_) => self.note(
                Counter::NoRoute,
                format_args!("cannot reach {peer}: {error}"),
            ),
            None => self.note_no_socket(error),
        }
        why
    }

    /// Whether another flow fits. Ask before opening its socket.
    pub(crate) fn has_room_for_flow(&mut self) -> bool {
        let limit = self.flows.limit();
        let has_room = self.flows.len() < limit;
        if !has_room {
            self.note(
                Counter::TableFull,
                format_args!("refused a flow: all {limit} are in use"),
            );
        }
        has_room
    }

    /// Adds a flow that is found by `key`, the guest's side, and by `other`.
    pub(crate) fn add_flow(
        &mut self,
        key: Key,
        other: Option<Key>,
        direction: Direction,
        kind: Kind,
    ) -> Option<FlowId> {
        let counter = match (&kind, key.protocol) {
            (Kind::Splice(_), _) => Counter::SplicedFlows,
            (_, Protocol::Tcp) => Counter::TcpFlows,
            (_, Protocol::Udp) => Counter::UdpFlows,
            (_, Protocol::Icmp) => Counter::PingFlows,
        };
        let flow = Flow {
            key,
            direction,
            opened: self.now,
            queued: false,
            kind,
        };
        let id = self.flows.insert(key, other, flow).ok()?;
        self.counters.add(counter, 1);
        tracing::trace!(
            "{direction} {} flow between {} and {}",
            key.protocol,
            key.remote,
            key.local
        );
        Some(id)
    }

    /// Removes a flow, and closes its sockets as they are set to close.
    pub(crate) fn remove_flow(&mut self, id: FlowId) {
        let Some(Flow { key, kind, .. }) = self.flows.remove(id) else {
            return;
        };
        tracing::trace!(
            "end of {} flow between {} and {}",
            key.protocol,
            key.remote,
            key.local
        );
        match kind {
            Kind::Tcp(tcp) => tcp.connection.release(&mut self.pool),
            Kind::Splice(splice) => splice.release(&mut self.pipes),
            Kind::Datagram(flow) => self.release_datagram_flow(&flow),
            Kind::Dns(flow) => self.release_dns_flow(&flow),
        }
    }

    /// Gives a flow a turn.
    pub(crate) fn wake(&mut self, id: FlowId) {
        if let Some(flow) = self.flows.get_mut(id) {
            self.schedule.wake(Task::Flow(id), &mut flow.queued);
        }
    }

    /// Gives `task` its turn. `is_bulk` says that it has had one since its event.
    pub(crate) fn serve(&mut self, task: Task, is_bulk: bool, link: &mut dyn Link) -> Next {
        let next = match task {
            Task::Flow(id) => match self.flows.get(id).map(|flow| &flow.kind) {
                Some(Kind::Tcp(_)) => self.serve_tcp(id, link),
                Some(Kind::Splice(_)) => self.serve_splice(id),
                _ => Next::Event,
            },
            Task::Port(id) => self.serve_port(id, is_bulk, link),
        };
        let queued = match task {
            Task::Flow(id) => self.flows.get_mut(id).map(|flow| &mut flow.queued),
            Task::Port(id) => self.ports.get_mut(id).map(|port| &mut port.queued),
        };
        if let Some(queued) = queued {
            self.schedule.file(task, queued, next);
        }
        if next == Next::LinkRoom
            && self.schedule.blocked() > 2 * (self.flows.len() + self.ports.len())
        {
            self.schedule.retain_blocked(|task| match *task {
                Task::Flow(id) => self.flows.get(id).is_some(),
                Task::Port(id) => self.ports.get(id).is_some(),
            });
        }
        next
    }

    fn serve_port(&mut self, id: PortId, is_bulk: bool, link: &mut dyn Link) -> Next {
        match self.ports.get(id).map(|port| port.protocol) {
            Some(Protocol::Tcp) => self.serve_listener(id, is_bulk),
            Some(_) => self.serve_datagram_port(id, link),
            None => Next::Event,
        }
    }

    pub(crate) fn run_timers(&mut self) {
        while let Some(id) = self.flows.pop_due(self.now) {
            match self.flows.get(id).map(|flow| &flow.kind) {
                Some(Kind::Tcp(_)) => self.on_tcp_timer(id),
                Some(Kind::Datagram(_)) => self.on_datagram_timer(id),
                Some(Kind::Dns(_)) => self.on_dns_timer(id),
                Some(Kind::Splice(_)) | None => {}
            }
        }
        self.retry_stalled_listeners();
        if self
            .responder
            .next_deadline()
            .is_some_and(|deadline| deadline <= self.now)
        {
            self.responder
                .on_timer(self.now, &mut |frame| self.outbox.push(frame));
        }
    }

    /// Asks the guest for its MAC address.
    pub(crate) fn greet(&mut self) {
        self.greeted = Some(self.now);
        self.responder
            .greet(self.now, &mut |frame| self.outbox.push(frame));
    }

    /// A guest ignores TCP that is sent to the broadcast address, so ask again.
    pub(crate) fn greet_if_unknown(&mut self) {
        let is_due = self
            .greeted
            .is_some_and(|greeted| self.now >= greeted + GREETING_INTERVAL);
        if !self.guest.mac.is_unicast() && is_due && self.outbox.is_empty() {
            self.greet();
        }
    }
}
