//! The real world around a worker: epoll, the kernel's sockets, the link, and how to wait.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use passt_linux::{Poller, Watcher};
use passt_tap::Link;

use super::{Role, Worker};
use crate::api::Event;
use crate::io::pacing::{NAP, Pace, Wait};
use crate::io::{Class, GuestSockets, Kernel, Network, Source};

/// This close to the caller's deadline, there are neither naps nor polls.
const NO_PACING: Duration = Duration::from_millis(1);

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
    link: Option<Box<dyn Link>>,
    /// The link may have frames.
    link_readable: bool,
    /// A descriptor of [`Self::host_watcher`] was ready.
    host_readable: bool,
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
        Box::new(Kernel::new(&self.poller, guest))
    }

    /// Adds descriptors whose events become [`Event::Ready`].
    pub(crate) fn watcher(&self) -> Watcher {
        self.poller.watcher(Class::Caller as u8)
    }

    pub(crate) fn host_watcher(&self) -> Watcher {
        self.poller.watcher(Class::Host as u8)
    }

    pub(crate) fn link(&mut self) -> Option<&mut (dyn Link + 'static)> {
        self.link.as_deref_mut()
    }

    pub(crate) fn take_link(&mut self) -> Option<Box<dyn Link>> {
        self.link_readable = false;
        self.link.take()
    }

    /// Frames that were left on the link are wanted again.
    pub(crate) fn read_link_again(&mut self) {
        self.link_readable = self.link.is_some();
    }

    /// Whether a descriptor of [`Self::host_watcher`] was ready since the last call.
    #[inline]
    pub(crate) fn take_host_readable(&mut self) -> bool {
        std::mem::take(&mut self.host_readable)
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

    /// Chooses how to wait, by the traffic.
    pub(crate) fn plan_wait(
        &mut self,
        worker: &mut Worker<impl Role>,
        deadline: Option<Instant>,
    ) -> Pause {
        if worker.env.interactive().download_pause().has_held() && !self.has_work() {
            return Pause::Yield;
        }
        if self.has_work() || worker.has_work() {
            return Pause::NONE;
        }
        let now = Instant::now();
        let wait = match deadline.is_some_and(|deadline| deadline <= now + NO_PACING) {
            true => Wait::Sleep,
            false => self.pace.on_idle(now, worker.env.traffic()),
        };
        if wait == Wait::Sleep {
            worker.streams.renew_first_deadline();
        }
        let until_due = || {
            let deadlines = [deadline, worker.next_deadline(), self.link_deadline()];
            let earliest = deadlines.into_iter().flatten().min();
            earliest.map(|due| due.saturating_duration_since(now))
        };
        match wait {
            Wait::Poll => Pause::Yield,
            Wait::Nap => Pause::Nap(until_due().map_or(NAP, |left| NAP.min(left))),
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
    pub(crate) fn dispatch(&mut self, worker: &mut Worker<impl Role>) {
        let now = Instant::now();
        worker.advance_to(now);
        if !self.events.is_empty() {
            self.pace.on_event(now);
        }
        for event in &self.events {
            let ready = event.ready;
            match (Source::of(event), &mut self.link) {
                (Source::Socket(owner), _) => worker.on_ready(owner, ready),
                (Source::Host, _) => self.host_readable = true,
                (Source::Link(token), Some(link)) => {
                    link.on_ready(token, ready);
                    self.link_readable = true;
                    worker.on_link_room();
                }
                (Source::Caller(token), _) => worker.push_event(Event::Ready { token, ready }),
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
    pub(crate) fn exchange(&mut self, worker: &mut Worker<impl Role>) {
        let Some(link) = &mut self.link else { return };
        if link.deadline().is_some_and(|due| due <= worker.now()) {
            link.on_timer();
            self.link_readable = true;
            worker.on_link_room();
        }
        take_link_events(&mut **link, worker);
        self.link_readable = self.link_readable
            && worker.role.takes_frames()
            && link.receive(&mut |batch| worker.on_batch(batch));
        take_link_events(&mut **link, worker);
        self.transmit(worker);
    }

    fn transmit(&mut self, worker: &mut Worker<impl Role>) {
        if let Some(link) = &mut self.link {
            let now = worker.now();
            worker.env.interactive().download_pause().begin_round(now);
            worker.transmit(&mut **link);
            worker.env.interactive().download_pause().end_round();
            link.flush();
            take_link_events(&mut **link, worker);
        }
    }
}

fn take_link_events(link: &mut dyn Link, worker: &mut Worker<impl Role>) {
    while let Some(event) = link.next_event() {
        worker.on_link_event(event);
    }
}

impl AsFd for Driver {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}
