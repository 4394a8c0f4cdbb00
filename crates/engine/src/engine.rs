//! The loop itself.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use passt_flow::FlowId;
use passt_linux::{Interest, Poller, Watcher};
use passt_tap::{Link, LinkEvent};

use crate::flow::Kind;
use crate::migrate::Parked;
use crate::outbox::Outbox;
use crate::pace::{Pace, Wait};
use crate::ports::PortId;
use crate::schedule::{Next, Task};
use crate::state::{State, class};
use crate::{Config, GuestSockets};

/// Something for the caller of [`Engine::turn`].
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// A descriptor that was added through [`Engine::watcher`] is ready.
    Ready {
        /// The token that it was added with.
        token: u64,
        /// What happened to it.
        ready: Interest,
    },
    /// The link's state has changed.
    Link(LinkEvent),
}

/// Connects one guest to the host's network. See the [crate's contract](crate#calling-contract).
pub struct Engine {
    poller: Poller,
    pub(crate) link: Box<dyn Link>,
    pub(crate) state: State,
    /// The link may have frames.
    pub(crate) link_readable: bool,
    /// The link has refused a frame, and has had no event since.
    link_full: bool,
    /// Present from the saving or loading of the state until the guest runs here.
    pub(crate) parked: Option<Parked>,
    pace: Pace,
    events: VecDeque<Event>,
}

impl Engine {
    /// An engine for the guest behind `link`, which forwards no port yet.
    ///
    /// With `guest_sockets`, loopback traffic can bypass the link; without a link, only that flows.
    pub fn new(
        config: Config,
        link: Option<Box<dyn Link>>,
        guest_sockets: Option<Box<dyn GuestSockets>>,
    ) -> io::Result<Self> {
        let poller = Poller::new()?;
        let state = State::new(config.completed(), &poller, link.is_some(), guest_sockets)?;
        let mut link = link.unwrap_or_else(|| Box::new(Outbox::default()));
        link.attach(poller.watcher(class::LINK))?;
        Ok(Self {
            poller,
            link,
            state,
            link_readable: true,
            link_full: false,
            parked: None,
            pace: Pace::default(),
            events: VecDeque::new(),
        })
    }

    /// Adds the caller's own descriptors to the loop; see [`Event::Ready`].
    pub fn watcher(&self) -> Watcher {
        self.poller.watcher(class::CALLER)
    }

    /// Waits until there is work or `deadline` comes, and does one round of work.
    ///
    /// It may return early, and does so while it polls for a fast exchange. During a
    /// one-way stream it naps for about 0.2 ms at a time, and events wait that long.
    /// It does neither within a millisecond of `deadline`. It fails only if epoll does.
    pub fn turn(&mut self, deadline: Option<Instant>) -> io::Result<()> {
        let timeout = self.prepare_to_wait(deadline);
        self.wait(timeout)?;
        if self
            .link
            .deadline()
            .is_some_and(|due| due <= self.state.now)
        {
            self.link.on_timer();
            (self.link_readable, self.link_full) = (true, false);
        }
        self.take_link_events();
        // Frames for parked flows would be answered with resets.
        self.link_readable &= self.parked.is_none();
        if self.link_readable {
            self.link_readable = self.link.receive(&mut |batch| self.state.on_batch(batch));
        }
        self.take_link_events();
        self.state.run_timers();
        if self
            .state
            .schedule
            .acks_due()
            .is_some_and(|due| due <= self.state.now)
        {
            self.state.hurry_acks();
        }
        self.transmit();
        Ok(())
    }

    /// The next event of the last turn. Take them all before the next.
    pub fn next_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    /// When a turn is needed even if the engine's descriptor does not become readable.
    pub fn next_deadline(&self) -> Option<Instant> {
        let state = &self.state;
        if self.has_work() {
            return Some(state.now);
        }
        let deadlines = [
            state.flows.next_deadline(),
            state.responder.next_deadline(),
            state.schedule.acks_due(),
            state.forwarding.stalled.deadline(),
            self.link.deadline(),
        ];
        deadlines.into_iter().flatten().min()
    }

    fn has_work(&self) -> bool {
        let is_waiting = !self.state.outbox.is_empty() || self.state.schedule.blocked() > 0;
        self.link_readable || self.state.schedule.has_work() || (is_waiting && !self.link_full)
    }

    /// Returns how long to sleep at most.
    fn prepare_to_wait(&mut self, deadline: Option<Instant>) -> Option<Duration> {
        if self.has_work() {
            return Some(Duration::ZERO);
        }
        let now = Instant::now();
        let is_hurried =
            deadline.is_some_and(|deadline| deadline <= now + Duration::from_millis(1));
        let wait = if is_hurried {
            Wait::Sleep
        } else {
            self.pace.on_idle(now, self.state.counters.traffic())
        };
        if wait == Wait::Poll {
            // Whoever we wait for may be waiting for this processor.
            std::thread::yield_now();
            return Some(Duration::ZERO);
        }
        if self.state.schedule.acks_due().is_some() {
            self.state.hurry_acks();
            self.transmit();
        }
        if let Wait::Nap(length) = wait {
            std::thread::sleep(length);
            return Some(Duration::ZERO);
        }
        let deadline = deadline.into_iter().chain(self.next_deadline()).min()?;
        Some(deadline.saturating_duration_since(now))
    }

    fn wait(&mut self, timeout: Option<Duration>) -> io::Result<()> {
        let (events, state) = (self.poller.wait(timeout)?, &mut self.state);
        state.now = Instant::now();
        if events.len() > 0 {
            self.pace.on_event(state.now);
        }
        for passt_linux::Event {
            class,
            token,
            ready,
            ..
        } in events
        {
            match class {
                class::LINK => {
                    self.link.on_ready(token, ready);
                    (self.link_readable, self.link_full) = (true, false);
                }
                class::PORT => state.on_port_ready(PortId(token as u32), ready),
                class::FLOW | class::FLOW_ONWARD => {
                    state.on_flow_ready(FlowId::from_bits(token), class, ready)
                }
                _ => self.events.push_back(Event::Ready { token, ready }),
            }
        }
        Ok(())
    }

    fn take_link_events(&mut self) {
        while let Some(event) = self.link.next_event() {
            match event {
                LinkEvent::Up => {
                    // What waits was made for another guest's offloads.
                    self.state.outbox.clear();
                    self.state.greet();
                    self.state.resend_now();
                    self.link_full = false;
                }
                LinkEvent::Disconnected => self.state.responder.stop(),
                _ => {}
            }
            self.events.push_back(Event::Link(event));
        }
    }

    fn transmit(&mut self) {
        let (state, link) = (&mut self.state, &mut *self.link);
        let mut is_full = self.link_full || state.outbox.drain_into(link).is_err();
        let bulk_share = state.schedule.bulk_share();
        for _ in 0..state.schedule.blocked() {
            let Some(task) = (!is_full).then(|| state.schedule.pop_blocked()).flatten() else {
                break;
            };
            is_full = state.serve(task, true, link) == Next::LinkRoom;
        }
        while let Some(task) = state.schedule.pop_woken() {
            is_full |= state.serve(task, false, link) == Next::LinkRoom;
        }
        for _ in 0..bulk_share {
            let Some(task) = state.schedule.pop_bulk() else {
                break;
            };
            is_full |= state.serve(task, true, link) == Next::LinkRoom;
        }
        self.link_full = is_full || state.outbox.drain_into(link).is_err();
        link.flush();
        self.take_link_events();
    }
}

/// Readable when a turn is needed.
impl AsFd for Engine {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}

impl State {
    pub(crate) fn on_port_ready(&mut self, id: PortId, ready: Interest) {
        if let Some(port) = self.ports.get_mut(id) {
            port.has_errors |= ready.contains(Interest::ERROR);
            self.schedule.wake(Task::Port(id), &mut port.queued);
        }
    }

    fn on_flow_ready(&mut self, id: FlowId, class: u8, ready: Interest) {
        match self.flows.get_mut(id).map(|flow| &mut flow.kind) {
            Some(Kind::Tcp(_)) => self.on_tcp_ready(id, ready),
            Some(Kind::Splice(splice)) => splice.on_ready(usize::from(class - class::FLOW), ready),
            _ => {}
        }
        self.wake(id);
    }
}
