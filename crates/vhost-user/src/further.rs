//! The queue pairs after the first, each of which is a [`Link`] on another thread.
//!
//! The first link serves the VMM, and must stop every ring before it answers a request.
//! So a further pair is behind a mutex, which nobody else wants between requests.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use nix::sys::eventfd::{EfdFlags, EventFd};
use passt_linux::{Interest, Watcher};
use passt_tap::{Batch, Burst, Bytes, Full, Link, LinkEvent, Offload, Offloads, Shape, Sink};

use crate::fault::{Fault, Result};
use crate::pair::{Pair, RECEIVE_KICK, Sent, WAKE};
use crate::setup::{Ring, Setup};

/// Wakes a link from another thread.
#[derive(Debug)]
pub(crate) struct Waker(EventFd);

impl Waker {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self(EventFd::from_flags(
            EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC,
        )?))
    }

    pub(crate) fn attach(&self, watcher: &Watcher) -> io::Result<()> {
        watcher.add(&self.0, WAKE, Interest::READ | Interest::EDGE)
    }

    fn wake(&self) {
        // This fails only if the counter is full, which takes centuries.
        let _ = self.0.write(1);
    }
}

/// What the first link shares with the link of one further pair.
#[derive(Debug)]
pub(crate) struct SharedPair {
    state: Mutex<PairState>,
    own_link: Waker,
    first_link: Arc<Waker>,
}

impl SharedPair {
    pub(crate) fn new(first_link: Arc<Waker>) -> io::Result<Self> {
        Ok(Self {
            state: Mutex::default(),
            own_link: Waker::new()?,
            first_link,
        })
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, PairState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes the pair's link look at the state and the rings again.
    pub(crate) fn wake(&self) {
        self.own_link.wake();
    }

    /// Abandons the rings, because their VMM has gone.
    pub(crate) fn reset(&self) {
        let mut state = self.lock();
        *state = PairState {
            watcher: state.watcher.take(),
            starts: state.starts,
            ..PairState::default()
        };
        self.wake();
    }
}

/// One further pair, between the VMM's requests.
#[derive(Debug, Default)]
pub(crate) struct PairState {
    /// Present while the rings are started, even if they are disabled.
    pair: Option<Pair>,
    /// The rings are started and enabled.
    is_up: bool,
    /// How often they have come up.
    starts: u64,
    /// What the pair's link found. The first link disconnects the VMM for it.
    pub(crate) fault: Option<Fault>,
    watcher: Option<Watcher>,
}

impl PairState {
    /// Stops the rings for a request, after which [`PairState::start`] must follow.
    pub(crate) fn stop(&mut self, rings: &mut [Ring; 2]) -> Result<()> {
        if let Some(fault) = self.fault.take() {
            return Err(fault);
        }
        self.pair.take().map_or(Ok(()), |pair| pair.stop(rings))
    }

    pub(crate) fn start(&mut self, setup: &Setup, index: usize) -> Result<()> {
        self.pair = Pair::start(setup, index)?;
        let is_up = self.pair.is_some() && setup.is_enabled(index);
        self.starts += u64::from(is_up && !self.is_up);
        self.is_up = is_up;
        self.watch()
    }

    fn watch(&mut self) -> Result<()> {
        match (&mut self.pair, &self.watcher) {
            (Some(pair), Some(watcher)) => pair.watch(watcher),
            _ => Ok(()),
        }
    }
}

/// The link of a further pair.
pub(crate) struct FurtherLink {
    shared: Arc<SharedPair>,
    /// The start for which [`LinkEvent::Up`] was reported, until [`LinkEvent::Down`] is.
    reported: Option<u64>,
    /// The state may differ from what was reported.
    has_news: bool,
}

impl FurtherLink {
    pub(crate) fn new(shared: Arc<SharedPair>) -> Self {
        Self {
            shared,
            reported: None,
            has_news: false,
        }
    }

    /// Does `work` on the rings, unless they are stopped or turn out to be broken.
    /// Its second argument says whether they are enabled.
    fn with_pair<T>(&self, work: impl FnOnce(&mut Pair, bool) -> Result<T>) -> Option<T> {
        let state = &mut *self.shared.lock();
        let result = work(state.pair.as_mut()?, state.is_up).map_err(|fault| {
            state.pair = None;
            state.fault = Some(fault);
            self.shared.first_link.wake();
        });
        result.ok()
    }

    fn send_with(&self, send: impl FnOnce(&mut Pair) -> Result<Sent>) -> Sent {
        self.with_pair(|pair, is_up| if is_up { send(pair) } else { Ok(Err(Full)) })
            .unwrap_or(Err(Full))
    }
}

impl Link for FurtherLink {
    fn attach(&mut self, watcher: Watcher) -> io::Result<()> {
        self.shared.own_link.attach(&watcher)?;
        let mut state = self.shared.lock();
        state.watcher = Some(watcher);
        if let Err(fault) = state.watch() {
            state.fault = Some(fault);
            self.shared.first_link.wake();
        }
        Ok(())
    }

    fn on_ready(&mut self, token: u64, _ready: Interest) {
        self.has_news |= token == WAKE;
        if token == RECEIVE_KICK
            && let Some(pair) = &mut self.shared.lock().pair
        {
            pair.on_receive_kick();
        }
    }

    /// Frames in a disabled ring are discarded. A guest that lowers its number of queues
    /// leaves some there, and its sockets would stall until those are completed.
    fn receive(&mut self, deliver: &mut dyn FnMut(&Batch<'_>)) -> bool {
        self.with_pair(|pair, is_up| match is_up {
            true => pair.receive(deliver),
            false => pair.receive(&mut |_| {}),
        })
        .unwrap_or(false)
    }

    fn flush(&mut self) {
        self.with_pair(|pair, _| pair.flush());
    }

    fn next_event(&mut self) -> Option<LinkEvent> {
        if !self.has_news {
            return None;
        }
        let state = self.shared.lock();
        let current = state.is_up.then_some(state.starts);
        if self.reported == current {
            self.has_news = false;
            None
        } else if self.reported.take().is_some() {
            Some(LinkEvent::Down)
        } else {
            self.reported = current;
            Some(LinkEvent::Up)
        }
    }
}

impl Sink for FurtherLink {
    fn offloads(&self) -> Offloads {
        let state = self.shared.lock();
        state.pair.as_ref().map(Pair::offloads).unwrap_or_default()
    }

    fn send(&mut self, frame: Bytes<'_>, offload: Offload) -> Sent {
        self.send_with(|pair| pair.send(frame, offload))
    }

    fn send_burst(&mut self, shape: Shape, burst: &mut dyn Burst) -> Sent {
        self.send_with(|pair| pair.send_burst(shape, burst))
    }
}
