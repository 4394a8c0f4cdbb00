//! The engine as its caller sees it: turns, frames and events.

mod builder;
mod follow;
mod migration;
mod primary;
mod settings;
mod status;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use passt_linux::{Interest, Watcher};
use passt_tap::Link;
use passt_wire::{Batch, Sink};

pub use self::builder::Builder;
use self::primary::Primary;
use crate::config::Config;
use crate::drain::{self, Drain};
use crate::driver::{Driven, Driver, Pause};
use crate::event::Event;
use crate::flow::Kind;
use crate::host::Host;
use crate::key::Token;
use crate::network::GuestSockets;
use crate::outbox::NoLink;
use crate::threads::{QueueWorker, Threads};

/// Connects one guest to the host's network. See the [crate's contract](crate#calling-contract).
pub struct Engine {
    /// It is dropped first: a tap takes its addresses with it, and resets in the guest need those.
    primary: Primary,
    driver: Driver,
    host: Option<Host>,
    /// Until the caller takes them.
    workers: Vec<QueueWorker>,
}

impl Engine {
    /// Starts describing an engine.
    pub fn builder(config: Config) -> Builder {
        Builder::new(config)
    }

    /// An engine for the guest behind `link`, which forwards no port yet.
    ///
    /// With `guest_sockets`, loopback traffic can bypass the link; without a link, only that flows.
    pub fn new(
        config: Config,
        link: Option<Box<dyn Link>>,
        guest_sockets: Option<Box<dyn GuestSockets>>,
    ) -> io::Result<Self> {
        let builder = match link {
            Some(link) => Self::builder(config).link(link),
            None => Self::builder(config).without_link(),
        };
        guest_sockets
            .into_iter()
            .fold(builder, Builder::guest_sockets)
            .build()
    }

    /// Hands out, once, a worker for each further queue of the link. Run each on a thread of its own.
    ///
    /// Connections that carry bulk then spread over the threads. All else stays with the
    /// engine's own turns, and its methods cover every thread.
    pub fn take_workers(&mut self) -> Vec<QueueWorker> {
        std::mem::take(&mut self.workers)
    }

    /// Adds the caller's own descriptors to the loop; see [`Event::Ready`].
    pub fn watcher(&self) -> Watcher {
        self.driver.watcher()
    }

    /// Waits until there is work or `deadline` comes, and does one round of work.
    ///
    /// It may return early, and does so while it polls for a fast exchange. During a
    /// one-way stream it naps for up to 2 ms at a time, and events wait that long.
    /// It starts neither within a millisecond of `deadline`. It fails only if epoll does.
    ///
    /// If frames are passed by calls, follow it with [`transmit`](Self::transmit).
    pub fn turn(&mut self, deadline: Option<Instant>) -> io::Result<()> {
        let deadline = deadline.into_iter().chain(self.host_deadline()).min();
        let pause = self.driver.plan_wait(&mut self.primary, deadline);
        self.turn_after(pause)
    }

    /// A [`turn`](Self::turn) that never waits, for when the engine's descriptor is
    /// readable or its deadline has come.
    pub fn poll(&mut self) -> io::Result<()> {
        self.turn_after(Pause::NONE)
    }

    #[inline]
    fn turn_after(&mut self, pause: Pause) -> io::Result<()> {
        self.driver.wait(pause)?;
        self.driver.dispatch(&mut self.primary);
        self.follow_host();
        match self.primary.guest.view.has_link {
            true => self.driver.exchange(&mut self.primary),
            false => self.primary.transmit(&mut NoLink),
        }
        Ok(())
    }

    /// Takes frames that the guest has sent. Their payload goes to the sockets before this
    /// returns; answers wait for [`transmit`](Self::transmit). The more at once, the fewer calls.
    pub fn receive(&mut self, frames: &Batch<'_>, now: Instant) {
        self.advance_to(now);
        if self.primary.takes_frames() {
            self.primary.on_batch(frames);
        }
    }

    /// Does what is due, and gives `guest` its frames, for as long as that takes them.
    ///
    /// What it refuses is not lost: call this again when there is room. A [`Sink`] of
    /// your own can lend its buffers and take offloads; [`Copied`](crate::Copied) is the simple one.
    pub fn transmit(&mut self, guest: &mut dyn Sink, now: Instant) {
        self.advance_to(now);
        self.primary.worker.link_full = false;
        self.primary.transmit(guest);
    }

    /// A socket of your own [`Network`](crate::Network) is ready. Follow it with
    /// [`transmit`](Self::transmit).
    pub fn on_ready(&mut self, token: Token, ready: Interest, now: Instant) {
        self.advance_to(now);
        self.primary.on_ready(token, ready);
    }

    fn advance_to(&mut self, now: Instant) {
        let context = &mut self.primary.worker.context;
        context.now = context.now.max(now);
    }

    /// The next event. Take them all before the next turn.
    pub fn next_event(&mut self) -> Option<Event> {
        self.primary.worker.context.events.pop()
    }

    /// When a turn is needed even if the engine's descriptor does not become readable.
    pub fn next_deadline(&self) -> Option<Instant> {
        let has_frames = self
            .driver
            .has_work()
            .then_some(self.primary.worker.context.now);
        let deadlines = [
            has_frames,
            self.primary.next_deadline(),
            self.driver.link_deadline(),
            self.host_deadline(),
        ];
        deadlines.into_iter().flatten().min()
    }

    /// Starts to stop after the guest's programs have ended, and returns at once. Keep
    /// turning until [`Event::Drained`].
    ///
    /// Forwarded ports are released. The guest's kernel may send the rest of each stream,
    /// and each peer is waited for until it takes nothing for 10 seconds. A peer sees the end
    /// of its stream only if the guest had closed it and all has arrived; otherwise it sees a reset.
    pub fn drain(&mut self) {
        if self.primary.drain.is_some() {
            return;
        }
        self.primary.recall_all();
        drain::accept_queued(&mut self.primary.guest, &mut self.primary.worker);
        // Removing rules cannot fail.
        let _ = self.set_forwards(&[], &[]);
        self.primary.drain = Some(Drain::new(&mut self.primary.worker));
    }

    /// A [`drain`](Self::drain) that takes nothing more from the guest, which may live on.
    /// It may follow one.
    ///
    /// The guest's connections are reset, and the link is then closed for a successor to have,
    /// unless a connection bypasses it. Peers still get what the guest was told has arrived.
    pub fn stop(&mut self) {
        self.drain();
        self.primary.guest.view.is_stopped = true;
        let worker = &mut self.primary.worker;
        if let Some(drain) = &self.primary.drain {
            drain.dismiss_guest(worker);
        }
        // A spliced connection is reset later, perhaps at an address that is the link's.
        let is_needed = (worker.flows.iter()).any(|(_, flow)| matches!(flow.kind, Kind::Splice(_)));
        if let Some(mut link) = self.driver.link.take_if(|_| !is_needed) {
            // A reset that does not fit is lost, as on any network.
            let _ = worker.context.outbox.drain_into(&mut *link);
            link.flush();
            worker.link_full = false;
            self.driver.link_readable = false;
            self.primary.guest.view.has_link = false;
            self.workers.clear();
            self.primary.threads.iter().for_each(Threads::dismiss);
        }
    }

    /// Does all of a [`drain`](Self::drain), and blocks meanwhile: for at most 30 seconds, or
    /// 2 without progress. Close your own watched descriptors before.
    pub fn finish(mut self) {
        const LIMIT: Duration = Duration::from_secs(30);
        let until = Instant::now() + LIMIT;
        self.drain();
        if let Some(drain) = &mut self.primary.drain {
            drain.patience = drain::BRIEF_PATIENCE;
        }
        while self.primary.drain.is_some() && Instant::now() < until && self.turn(None).is_ok() {
            if self.driver.link.is_none() {
                self.primary.transmit(&mut NoLink);
            }
            while self.next_event().is_some() {}
        }
    }
}

/// Readable when a turn is needed.
impl AsFd for Engine {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.driver.as_fd()
    }
}
