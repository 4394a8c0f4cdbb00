//! The back end as a [`Link`].

use std::collections::VecDeque;
use std::io;
use std::net::Shutdown;
use std::time::Instant;

use passt_linux::{Interest, Span, Watcher};
use passt_tap::{Batch, Burst, Bytes, Full, Link, LinkEvent, Offload, Offloads, Shape, Vmm};

use crate::device::{RECEIVE_KICK, Running};
use crate::fault::{Fault, Result};
use crate::memory::GuestMemory;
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
}

impl VhostUserLink {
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
        }
    }

    fn begin_session(&mut self) {
        self.session = self.watcher.clone().map(Session::new);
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

    /// Does `work` on the rings, unless they are stopped or turn out to be broken.
    #[inline]
    fn with_rings<T>(
        &mut self,
        work: impl FnOnce(&mut Running, &GuestMemory) -> Result<T>,
    ) -> Option<T> {
        let (rings, memory) = self.session.as_mut()?.device.running()?;
        work(rings, memory).map_err(|fault| self.fail(fault)).ok()
    }
}

impl Link for VhostUserLink {
    fn attach(&mut self, watcher: Watcher) -> io::Result<()> {
        self.vmm.attach(watcher.clone())?;
        self.watcher = Some(watcher);
        if self.vmm.connection().is_some() {
            self.begin_session();
        }
        Ok(())
    }

    fn on_ready(&mut self, token: u64, _ready: Interest) {
        match token {
            Vmm::LISTENER => self.accept(),
            Vmm::CONNECTION => self.on_connection(),
            RECEIVE_KICK => {
                self.with_rings(|rings, _| {
                    rings.inbound.queue.stop_listening();
                    Ok(())
                });
            }
            _ => {}
        }
    }

    fn deadline(&self) -> Option<Instant> {
        self.vmm.deadline()
    }

    fn on_timer(&mut self) {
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
        self.with_rings(|rings, memory| rings.outbound.receive(memory, deliver))
            .unwrap_or(false)
    }

    fn offloads(&self) -> Offloads {
        let features = self
            .session
            .as_ref()
            .map(|session| session.device.features());
        features.unwrap_or_default().offloads()
    }

    fn send(&mut self, frame: Bytes<'_>, offload: Offload) -> std::result::Result<(), Full> {
        self.with_rings(|rings, memory| rings.inbound.send(memory, frame, offload))
            .unwrap_or(Err(Full))
    }

    fn send_burst(&mut self, shape: Shape, burst: &mut dyn Burst) -> std::result::Result<(), Full> {
        self.with_rings(|rings, memory| rings.inbound.send_burst(memory, shape, burst))
            .unwrap_or(Err(Full))
    }

    fn flush(&mut self) {
        if let Some(Err(fault)) = self.session.as_mut().map(|session| session.device.flush()) {
            self.fail(fault);
        }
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
