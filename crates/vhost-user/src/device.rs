//! The network device as the VMM has set it up, and its rings while they run.

use std::os::fd::OwnedFd;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::stat::fstat;
use passt_linux::{Interest, Watcher};
use passt_tap::Vmm;

use crate::dirty::LogFile;
use crate::fault::{Fault, Result};
use crate::features::Features;
use crate::inbound::Inbound;
use crate::memory::GuestMemory;
use crate::message::RingLayout;
use crate::outbound::Outbound;
use crate::queue::{Access, Queue};

const RECEIVE: usize = 0;
const TRANSMIT: usize = 1;
/// The token of the receive ring's kicks. The transmit ring's is the next.
pub(crate) const RECEIVE_KICK: u64 = Vmm::FIRST_FREE_TOKEN;

/// Anything but an anonymous inode could block us or fill a disk.
fn require_eventfd(fd: &OwnedFd) -> Result<()> {
    match fstat(fd)?.st_mode & libc::S_IFMT {
        0 => Ok(()),
        _ => Err(Fault::Protocol("passed something else for an eventfd")),
    }
}

/// The eventfd by which the guest wakes us.
///
/// It is never read: an edge-triggered watch reports every write, and the
/// counter takes centuries to fill.
#[derive(Debug)]
pub(crate) struct Kick {
    fd: OwnedFd,
    watcher: Watcher,
}

impl Kick {
    pub(crate) fn new(fd: OwnedFd, ring: u32, watcher: Watcher) -> Result<Self> {
        require_eventfd(&fd)?;
        let token = RECEIVE_KICK + u64::from(ring);
        watcher.add(&fd, token, Interest::READ | Interest::EDGE)?;
        Ok(Self { fd, watcher })
    }
}

impl Drop for Kick {
    fn drop(&mut self) {
        // The VMM's copy would keep it in the set.
        let _ = self.watcher.remove(&self.fd);
    }
}

/// The eventfd by which we interrupt the guest.
#[derive(Debug)]
pub(crate) struct Call(OwnedFd);

impl Call {
    /// Signals once, in case a call went to the descriptor that this one replaces.
    pub(crate) fn new(fd: OwnedFd) -> Result<Self> {
        require_eventfd(&fd)?;
        fcntl(&fd, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        let call = Self(fd);
        call.signal().map(|()| call)
    }

    fn signal(&self) -> Result<()> {
        match nix::unistd::write(&self.0, &1_u64.to_ne_bytes()) {
            // A full counter is signalled already.
            Ok(_) | Err(Errno::EAGAIN) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }
}

/// What the VMM has said about a ring.
#[derive(Debug, Default)]
pub(crate) struct Ring {
    /// A power of two.
    pub(crate) size: Option<u16>,
    pub(crate) layout: Option<RingLayout>,
    pub(crate) base: u16,
    /// Present while the ring is started.
    pub(crate) kick: Option<Kick>,
    pub(crate) call: Option<Call>,
    pub(crate) enabled: bool,
}

/// All that the VMM has said.
#[derive(Debug, Default)]
pub(crate) struct Setup {
    pub(crate) features: Features,
    pub(crate) memory: GuestMemory,
    pub(crate) log: Option<LogFile>,
    pub(crate) rings: [Ring; 2],
}

impl Setup {
    pub(crate) fn ring(&mut self, index: u32) -> Result<&mut Ring> {
        let ring = self.rings.get_mut(index as usize);
        ring.ok_or(Fault::Protocol("named a ring other than 0 and 1"))
    }

    fn start(&self) -> Result<Option<Running>> {
        let always_enabled = !self.features.contains(Features::PROTOCOL_FEATURES);
        let is_live = |ring: &Ring| ring.kick.is_some() && (ring.enabled || always_enabled);
        if !self.rings.iter().all(is_live) {
            return Ok(None);
        }
        let header_len = self.features.header_len();
        let logs_all = self.features.contains(Features::LOG_ALL);
        let log = self.log.as_ref().filter(|_| logs_all);
        let inbound = Inbound {
            queue: self.queue(RECEIVE, Access::Write)?,
            header_len,
            merges: self.features.contains(Features::MRG_RXBUF),
            log: log.map(LogFile::open).transpose()?,
        };
        let queue = self.queue(TRANSMIT, Access::Read)?;
        let outbound = Outbound { queue, header_len };
        Ok(Some(Running { inbound, outbound }))
    }

    fn queue(&self, index: usize, access: Access) -> Result<Queue> {
        let ring = &self.rings[index];
        let (Some(size), Some(layout)) = (ring.size, &ring.layout) else {
            return Err(Fault::Protocol("started a ring without a size or address"));
        };
        let log = self.log.as_ref().map(LogFile::open).transpose()?;
        Queue::new(
            &self.memory,
            layout,
            (size, ring.base),
            self.features,
            access,
            log,
        )
    }
}

/// Both rings, while both are started and enabled.
#[derive(Debug)]
pub(crate) struct Running {
    pub(crate) inbound: Inbound,
    pub(crate) outbound: Outbound,
}

impl Running {
    fn queues(&mut self) -> [&mut Queue; 2] {
        [&mut self.inbound.queue, &mut self.outbound.queue]
    }
}

/// One VMM's network device.
#[derive(Debug, Default)]
pub(crate) struct Device {
    setup: Setup,
    running: Option<Running>,
}

impl Device {
    pub(crate) fn features(&self) -> Features {
        self.setup.features
    }

    /// The rings and the memory that they refer to, if frames can pass.
    #[inline]
    pub(crate) fn running(&mut self) -> Option<(&mut Running, &GuestMemory)> {
        Some((self.running.as_mut()?, &self.setup.memory))
    }

    /// Stops the rings, applies `change`, and starts them afresh if they are still to run.
    ///
    /// So any request may come at any time, and no ring outlives what it was built from.
    pub(crate) fn reconfigure<T>(
        &mut self,
        change: impl FnOnce(&mut Setup) -> Result<T>,
    ) -> Result<T> {
        self.flush()?;
        if let Some(mut running) = self.running.take() {
            for (queue, ring) in running.queues().into_iter().zip(&mut self.setup.rings) {
                ring.base = queue.base();
                queue.leave();
            }
        }
        let result = change(&mut self.setup)?;
        self.running = self.setup.start()?;
        Ok(result)
    }

    /// Publishes what is completed, and calls the guest if it wants that.
    pub(crate) fn flush(&mut self) -> Result<()> {
        let Some(running) = &mut self.running else {
            return Ok(());
        };
        for (queue, ring) in running.queues().into_iter().zip(&self.setup.rings) {
            if let (true, Some(call)) = (queue.announce(), &ring.call) {
                call.signal()?;
            }
        }
        if self.setup.memory.is_lost() || self.setup.log.as_ref().is_some_and(LogFile::is_lost) {
            return Err(Fault::Protocol(
                "shrank its memory file, or that ran out of space",
            ));
        }
        Ok(())
    }
}
