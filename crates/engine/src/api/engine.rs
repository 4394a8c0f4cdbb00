//! The engine as its caller sees it: turns, frames and events.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use passt_linux::{Interest, Watcher};
use passt_wire::{Batch, Sink};

use super::{Builder, Config, Event, Host};
use crate::io::{NoLink, Token};
use crate::worker::{Driver, Pause, Primary, QueueWorker, Worker};

/// Connects one guest to the host's network. See the [crate's contract](crate#calling-contract).
pub struct Engine {
    /// It is dropped first: a tap takes its addresses with it, and resets in the guest need those.
    pub(super) worker: Worker<Primary>,
    pub(super) driver: Driver,
    pub(super) host: Option<Host>,
    /// Until the caller takes them.
    pub(super) queue_workers: Vec<QueueWorker>,
}

impl Engine {
    /// Starts describing an engine.
    pub fn builder(config: Config) -> Builder {
        Builder::new(config)
    }

    /// Hands out, once, a worker for each further queue of the link. Run each on a thread of its own.
    ///
    /// Connections that carry bulk then spread over the threads. All else stays with the
    /// engine's own turns, and its methods cover every thread.
    pub fn take_workers(&mut self) -> Vec<QueueWorker> {
        std::mem::take(&mut self.queue_workers)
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
        let pause = self.driver.plan_wait(&mut self.worker, deadline);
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
        self.driver.dispatch(&mut self.worker);
        self.follow_host();
        match self.worker.has_link() {
            true => self.driver.exchange(&mut self.worker),
            false => self.worker.transmit(&mut NoLink),
        }
        Ok(())
    }

    /// Takes frames that the guest has sent. Their payload goes to the sockets before this
    /// returns; answers wait for [`transmit`](Self::transmit). The more at once, the fewer calls.
    pub fn receive(&mut self, frames: &Batch<'_>, now: Instant) {
        self.worker.advance_to(now);
        self.worker.on_batch(frames);
    }

    /// Does what is due, and gives `guest` its frames, for as long as that takes them.
    ///
    /// What it refuses is not lost: call this again when there is room. A [`Sink`] of
    /// your own can lend its buffers and take offloads; [`Copied`](crate::Copied) is the simple one.
    pub fn transmit(&mut self, guest: &mut dyn Sink, now: Instant) {
        self.worker.advance_to(now);
        self.worker.on_link_room();
        self.worker.transmit(guest);
    }

    /// A socket of your own [`Network`](crate::Network) is ready. Follow it with
    /// [`transmit`](Self::transmit).
    pub fn on_ready(&mut self, token: Token, ready: Interest, now: Instant) {
        self.worker.advance_to(now);
        self.worker.on_ready(token.0, ready);
    }

    /// The next event. Take them all before the next turn.
    pub fn next_event(&mut self) -> Option<Event> {
        self.worker.next_event()
    }

    /// When a turn is needed even if the engine's descriptor does not become readable.
    pub fn next_deadline(&self) -> Option<Instant> {
        let has_frames = self.driver.has_work().then_some(self.worker.now());
        let deadlines = [
            has_frames,
            self.worker.next_deadline(),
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
        self.worker.start_drain();
    }

    /// A [`drain`](Self::drain) that takes nothing more from the guest, which may live on.
    /// It may follow one.
    ///
    /// The guest's connections are reset, and the link is then closed for a successor to have,
    /// unless a connection bypasses it. Peers still get what the guest was told has arrived.
    /// Flows that wait for a verdict or an answer are denied.
    pub fn stop(&mut self) {
        let needs_link = self.worker.stop();
        if !needs_link && let Some(mut link) = self.driver.take_link() {
            self.worker.close_link(&mut *link);
            link.flush();
            self.queue_workers.clear();
        }
    }

    /// Does all of a [`drain`](Self::drain), and blocks meanwhile: for at most 30 seconds, or
    /// 2 without progress. Close your own watched descriptors before.
    ///
    /// Returns the number of connections that lost data which the guest was told had arrived.
    pub fn finish(mut self) -> usize {
        const LIMIT: Duration = Duration::from_secs(30);
        let until = Instant::now() + LIMIT;
        self.worker.start_drain().hurry();
        while Instant::now() < until && self.turn(None).is_ok() {
            if self.driver.link().is_none() {
                self.worker.transmit(&mut NoLink);
            }
            while let Some(event) = self.next_event() {
                if let Event::Drained { lost } = event {
                    return lost;
                }
            }
        }
        self.worker.abort_drain()
    }
}

/// Connections end with the engine, not when their threads notice.
impl Drop for Engine {
    fn drop(&mut self) {
        self.worker.recall_all();
    }
}

/// Readable when a turn is needed.
impl AsFd for Engine {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.driver.as_fd()
    }
}
