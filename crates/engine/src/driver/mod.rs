//! The real world around a worker: epoll, the kernel's sockets, the link, and how to wait.

mod adopted;
mod pace;
mod sockets;
mod token;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use passt_linux::{Interest, Poller, Watcher};
use passt_tap::{Link, LinkEvent};
use passt_wire::{Batch, Sink};

use self::pace::{Pace, Wait};
use self::sockets::Kernel;
use self::token::{Class, Source, Watchers};
use crate::event::Event;
use crate::key::Token;
use crate::network::{GuestSockets, Network};
use crate::worker::Worker;

/// This close to the caller's deadline, there are neither naps nor polls.
const NO_PACING: Duration = Duration::from_millis(1);
/// The nap while a download is held. The kernel adds its timer slack, by default 50 µs.
const HELD_NAP: Duration = Duration::from_micros(1);

/// What a [`Driver`] runs.
pub(crate) trait Driven {
    fn worker(&mut self) -> &mut Worker;
    fn next_deadline(&self) -> Option<Instant>;
    fn on_ready(&mut self, token: Token, ready: Interest);
    fn on_link_event(&mut self, event: LinkEvent);
    /// Whether frames are taken from the link at present.
    fn takes_frames(&self) -> bool;
    fn on_batch(&mut self, batch: &Batch<'_>);
    fn transmit(&mut self, link: &mut dyn Sink);
}

/// How to wait before the next round.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Pause {
    /// For at most this long, if given.
    UntilEvent(Option<Duration>),
    Yield,
    Nap(Duration),
}

impl Pause {
    pub(crate) const NONE: Self = Self::UntilEvent(Some(Duration::ZERO));
}

pub(crate) struct Driver {
    poller: Poller,
    /// Those of the last wait.
    events: Vec<passt_linux::Event>,
    pace: Pace,
    pub(crate) link: Option<Box<dyn Link>>,
    /// The link may have frames.
    pub(crate) link_readable: bool,
    /// A descriptor of [`Self::host_watcher`] was ready.
    pub(crate) host_readable: bool,
}

impl Driver {
    pub(crate) fn new(mut link: Option<Box<dyn Link>>) -> io::Result<Self> {
        let poller = Poller::new()?;
        if let Some(link) = &mut link {
            link.attach(poller.watcher(Class::Link as u8))?;
        }
        Ok(Self {
            poller,
            events: Vec::with_capacity(Poller::MAX_EVENTS),
            pace: Pace::default(),
            link_readable: link.is_some(),
            host_readable: false,
            link,
        })
    }

    /// The kernel's sockets, reported to this driver.
    pub(crate) fn network(&self, guest: Option<Box<dyn GuestSockets>>) -> Box<dyn Network> {
        let watchers = Watchers::new(&self.poller);
        Box::new(Kernel { watchers, guest })
    }

    /// Adds descriptors whose events become [`Event::Ready`].
    pub(crate) fn watcher(&self) -> Watcher {
        self.poller.watcher(Class::Caller as u8)
    }

    pub(crate) fn host_watcher(&self) -> Watcher {
        self.poller.watcher(Class::Host as u8)
    }

    pub(crate) fn link_deadline(&self) -> Option<Instant> {
        self.link.as_ref()?.deadline()
    }

    /// Adds descriptors that only end a wait.
    pub(crate) fn wakeup_watcher(&self) -> Watcher {
        self.poller.watcher(Class::Wakeup as u8)
    }

    /// Whether the link may have more frames, or epoll more events.
    pub(crate) fn has_work(&self) -> bool {
        self.link_readable || self.events.len() == Poller::MAX_EVENTS
    }

    /// Chooses how to wait, by the traffic, and sends what must not wait that long.
    pub(crate) fn plan_wait(
        &mut self,
        driven: &mut impl Driven,
        deadline: Option<Instant>,
    ) -> Pause {
        let worker = driven.worker();
        let context = &worker.context;
        let is_near = |now| deadline.is_some_and(|deadline| deadline <= now + NO_PACING);
        if context.interactive.hold.has_held() && !self.has_work() && !is_near(context.now) {
            // Only an idle processor takes over a program that is queued on a busy one.
            return Pause::Nap(HELD_NAP);
        }
        if self.has_work() || worker.has_work() {
            // The program that a message has just woken may be waiting for this processor.
            return match context.interactive.expects_message(context.now) {
                true => Pause::Yield,
                false => Pause::NONE,
            };
        }
        let now = Instant::now();
        let wait = match is_near(now) {
            true => Wait::Sleep,
            false => (self.pace).on_idle(now, context.counters.traffic(), &context.interactive),
        };
        if wait != Wait::Poll && worker.schedule.acks_due().is_some() {
            worker.hurry_acks();
            self.transmit(driven);
        }
        if wait == Wait::Sleep {
            driven.worker().renew_first_deadline();
        }
        let until_due = || {
            let deadlines = [deadline, driven.next_deadline(), self.link_deadline()];
            let earliest = deadlines.into_iter().flatten().min();
            earliest.map(|due| due.saturating_duration_since(now))
        };
        match wait {
            Wait::Poll => Pause::Yield,
            Wait::Nap(length) => Pause::Nap(until_due().map_or(length, |left| length.min(left))),
            Wait::Sleep => Pause::UntilEvent(until_due()),
        }
    }

    /// Waits, and keeps the events for [`Self::dispatch`].
    pub(crate) fn wait(&mut self, pause: Pause) -> io::Result<()> {
        let mut timeout = Some(Duration::ZERO);
        match pause {
            // Whoever we wait for may be waiting for this processor.
            Pause::Yield => std::thread::yield_now(),
            Pause::Nap(length) => std::thread::sleep(length),
            Pause::UntilEvent(at_most) => timeout = at_most,
        }
        self.events.clear();
        self.events.extend(self.poller.wait(timeout)?);
        Ok(())
    }

    /// Reads the clock, and notes what has become ready.
    pub(crate) fn dispatch(&mut self, driven: &mut impl Driven) {
        let now = Instant::now();
        driven.worker().context.now = now;
        if !self.events.is_empty() {
            self.pace.on_event(now);
        }
        for event in &self.events {
            let ready = event.ready;
            match (token::decode(event), &mut self.link) {
                (Source::Socket(token), _) => driven.on_ready(token, ready),
                (Source::Host, _) => self.host_readable = true,
                (Source::Link(token), Some(link)) => {
                    link.on_ready(token, ready);
                    self.link_readable = true;
                    driven.worker().link_full = false;
                }
                (Source::Caller(token), _) => {
                    let events = &mut driven.worker().context.events;
                    events.push(Event::Ready { token, ready });
                }
                (Source::Link(_) | Source::Wakeup, _) => {}
            }
        }
    }

    pub(crate) fn shrink_to_fit(&mut self) {
        if let Some(link) = &mut self.link {
            link.shrink_to_fit();
        }
    }

    /// Takes one batch of frames from the link, and sends it what there is to send.
    pub(crate) fn exchange(&mut self, driven: &mut impl Driven) {
        let Some(link) = &mut self.link else { return };
        let worker = driven.worker();
        if link.deadline().is_some_and(|due| due <= worker.context.now) {
            link.on_timer();
            self.link_readable = true;
            worker.link_full = false;
        }
        take_link_events(&mut **link, driven);
        self.link_readable = self.link_readable
            && driven.takes_frames()
            && link.receive(&mut |batch| driven.on_batch(batch));
        take_link_events(&mut **link, driven);
        self.transmit(driven);
    }

    fn transmit(&mut self, driven: &mut impl Driven) {
        if let Some(link) = &mut self.link {
            let context = &mut driven.worker().context;
            context.interactive.hold.begin_round(context.now);
            driven.transmit(&mut **link);
            driven.worker().context.interactive.hold.end_round();
            link.flush();
            take_link_events(&mut **link, driven);
        }
    }
}

fn take_link_events(link: &mut dyn Link, driven: &mut impl Driven) {
    while let Some(event) = link.next_event() {
        driven.on_link_event(event);
    }
}

impl AsFd for Driver {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}
