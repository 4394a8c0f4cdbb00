//! The back end as a [`Link`].

use std::collections::VecDeque;
use std::io;
use std::net::Shutdown;
use std::sync::Arc;
use std::time::Instant;

use passt_linux::{Interest, Span, Watcher};
use passt_tap::{Batch, Burst, Bytes, Full, Link, LinkEvent, Offload, Offloads, Shape, Sink, Vmm};

use crate::device::Device;
use crate::fault::{Fault, Result};
use crate::features::Features;
use crate::further::{FurtherLink, SharedPair, Waker};
use crate::pair::{Pair, RECEIVE_KICK, Sent, WAKE};
use crate::session::Session;

/// The most requests served before others get their turn.
const REQUESTS_PER_TURN: usize = 64;
/// Past this many events that the owner has not taken, the oldest is forgotten.
const MAX_EVENTS: usize = 2 * REQUESTS_PER_TURN;

/// Serves one VMM at a time over vhost-user.
///
/// [`LinkEvent::Up`] is reported whenever the rings start: at boot, after the
/// driver or the VM was stopped, and on either end of a migration.
#[derive(Debug)]
pub struct VhostUserLink {
    vmm: Vmm,
    watcher: Option<Watcher>,
    session: Option<Session>,
    events: VecDeque<LinkEvent>,
    offered: Features,
    /// The further pairs, until their links are taken.
    untaken: Vec<Arc<SharedPair>>,
    further: Vec<Arc<SharedPair>>,
    /// Lets those links report a fault.
    waker: Option<Arc<Waker>>,
}

impl VhostUserLink {
    /// The most queue pairs that the protocol can name.
    pub const MAX_QUEUE_PAIRS: usize = 128;

    /// A link to whichever VMM comes through `vmm`.
    ///
    /// This installs the process's handler for `SIGBUS`, so call it before a
    /// sandbox forbids that.
    pub fn new(vmm: Vmm) -> Self {
        // A failure is reported when there is memory to guard.
        let _ = crate::sigbus::install();
        Self {
            vmm,
            watcher: None,
            session: None,
            events: VecDeque::new(),
            offered: Features::all(),
            untaken: Vec::new(),
            further: Vec::new(),
            waker: None,
        }
    }

    /// As [`VhostUserLink::new`], offering up to `count` queue pairs; see [`Link::take_queues`].
    ///
    /// Fails if `count` is not from 1 to [`MAX_QUEUE_PAIRS`](Self::MAX_QUEUE_PAIRS).
    pub fn with_queue_pairs(vmm: Vmm, count: usize) -> io::Result<Self> {
        if !(1..=Self::MAX_QUEUE_PAIRS).contains(&count) {
            let message = format!(
                "vhost-user has 1 to {} queue pairs, not {count}",
                Self::MAX_QUEUE_PAIRS
            );
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        let mut link = Self::new(vmm);
        if count > 1 {
            let waker = link.waker.insert(Arc::new(Waker::new()?));
            let further = (1..count).map(|_| SharedPair::new(waker.clone()).map(Arc::new));
            link.untaken = further.collect::<io::Result<_>>()?;
        }
        Ok(link)
    }

    /// Offers no offloads: in both directions, each frame is one finished packet.
    #[must_use]
    pub fn without_offloads(mut self) -> Self {
        self.offered -= Features::OFFLOADS;
        self
    }

    fn begin_session(&mut self) {
        let device = self
            .watcher
            .clone()
            .map(|watcher| Device::new(watcher, self.further.clone()));
        self.session = device.map(|device| Session::new(device, self.offered));
    }

    fn accept(&mut self) {
        if self.vmm.accept() {
            self.begin_session();
        }
    }

    fn on_connection(&mut self) {
        if let Err(fault) = self.serve() {
            self.fail(fault);
        }
        if self.session.is_none() && self.vmm.connection().is_some() {
            self.vmm.disconnect();
            self.events.push_back(LinkEvent::Disconnected);
            self.accept();
        }
        self.events
            .drain(..self.events.len().saturating_sub(MAX_EVENTS));
    }

    fn serve(&mut self) -> Result<()> {
        let (Some(session), Some(socket), Some(watcher)) =
            (&mut self.session, self.vmm.connection(), &self.watcher)
        else {
            return Ok(());
        };
        for _ in 0..REQUESTS_PER_TURN {
            if !session.serve(socket, &mut self.events)? {
                return Ok(());
            }
        }
        // Have the rest reported again.
        Ok(watcher.modify(socket, Vmm::CONNECTION, Interest::READ | Interest::EDGE)?)
    }

    /// Ends the session. The hang-up wakes our owner, wherever the fault was found.
    #[cold]
    fn fail(&mut self, fault: Fault) {
        if !matches!(fault, Fault::Closed) {
            tracing::warn!("disconnecting the VMM: {fault}");
        }
        self.session = None;
        if let Some(socket) = self.vmm.connection() {
            // This fails only if the VMM has hung up already.
            let _ = socket.shutdown(Shutdown::Both);
        }
    }

    fn with_session(&mut self, work: impl FnOnce(&mut Session) -> Result<()>) {
        if let Some(Err(fault)) = self.session.as_mut().map(work) {
            self.fail(fault);
        }
    }

    /// Does `work` on the first pair, unless its rings are stopped or turn out to be broken.
    #[inline]
    fn with_pair<T>(&mut self, work: impl FnOnce(&mut Pair) -> Result<T>) -> Option<T> {
        let pair = self.session.as_mut()?.device.first_mut()?;
        work(pair).map_err(|fault| self.fail(fault)).ok()
    }
}

impl Link for VhostUserLink {
    fn attach(&mut self, watcher: Watcher) -> io::Result<()> {
        self.vmm.attach(watcher.clone())?;
        if let Some(waker) = &self.waker {
            waker.attach(&watcher)?;
        }
        self.watcher = Some(watcher);
        if self.vmm.connection().is_some() {
            self.begin_session();
        }
        Ok(())
    }

    fn take_queues(&mut self) -> Vec<Box<dyn Link>> {
        self.further.extend(self.untaken.iter().cloned());
        let links = self.untaken.drain(..).map(FurtherLink::new);
        links.map(|link| Box::new(link) as _).collect()
    }

    fn on_ready(&mut self, token: u64, _ready: Interest) {
        match token {
            Vmm::LISTENER => self.accept(),
            Vmm::CONNECTION => self.on_connection(),
            RECEIVE_KICK => {
                self.with_pair(|pair| {
                    pair.on_receive_kick();
                    Ok(())
                });
            }
            WAKE => self.with_session(|session| session.device.check_further()),
            _ => {}
        }
    }

    fn deadline(&self) -> Option<Instant> {
        let unmap = self.session.as_ref().and_then(Session::deadline);
        [self.vmm.deadline(), unmap].into_iter().flatten().min()
    }

    fn on_timer(&mut self) {
        self.with_session(Session::on_timer);
        self.accept();
    }

    fn receive(&mut self, deliver: &mut dyn FnMut(&Batch<'_>)) -> bool {
        if let Some(mac) = self
            .session
            .as_mut()
            .and_then(|session| session.announcement.take())
        {
            announce(mac, deliver);
        }
        self.with_pair(|pair| pair.receive(deliver))
            .unwrap_or(false)
    }

    fn flush(&mut self) {
        self.with_pair(Pair::flush);
    }

    fn next_event(&mut self) -> Option<LinkEvent> {
        self.events.pop_front()
    }

    fn state_transferred(&mut self, success: bool) {
        if let (Some(session), Some(socket)) = (&mut self.session, self.vmm.connection())
            && let Err(fault) = session.end_transfer(socket, success)
        {
            self.fail(fault);
        }
    }
}

impl Sink for VhostUserLink {
    fn offloads(&self) -> Offloads {
        let Some(Session { device, .. }) = &self.session else {
            return Offloads::empty();
        };
        let negotiated = || device.setup().features.offloads();
        device.first().map_or_else(negotiated, Pair::offloads)
    }

    fn send(&mut self, frame: Bytes<'_>, offload: Offload) -> Sent {
        self.with_pair(|pair| pair.send(frame, offload))
            .unwrap_or(Err(Full))
    }

    fn send_burst(&mut self, shape: Shape, burst: &mut dyn Burst) -> Sent {
        self.with_pair(|pair| pair.send_burst(shape, burst))
            .unwrap_or(Err(Full))
    }
}

/// Delivers a reverse ARP request (RFC 903) from `mac`, by which a network finds a guest that moved.
#[cold]
fn announce(mac: [u8; 6], deliver: &mut dyn FnMut(&Batch<'_>)) {
    const REVERSE_REQUEST: [u8; 10] = [0x80, 0x35, 0, 1, 8, 0, 6, 4, 0, 3];
    let parts: [&[u8]; 7] = [
        &[0xff; 6],
        &mac,
        &REVERSE_REQUEST,
        &mac,
        &[0; 4],
        &mac,
        &[0; 22],
    ];
    let mut batch = Batch::new();
    if batch
        .push(Offload::default(), parts.map(Span::from))
        .is_ok()
    {
        deliver(&batch);
    }
}
