//! A mock VMM: it joins either of passt's links to a tap, so that this kernel is the guest.
//!
//! It knows nothing of the back end but what that offers, and passes the offloads that it
//! gets on to the tap. One thread moves frames both ways, in batches.
//!
//! [`Card`] is its vhost-user half, which tests can also drive by hand.

mod back_end;
#[allow(
    missing_docs,
    reason = "the features are named as in the specification"
)]
mod card;
mod memory;
mod ring;
mod stream;
mod virtio;

use std::fs::File;
use std::io;
use std::os::unix::net::UnixStream;
use std::path::Path;

use nix::sys::eventfd::EventFd;
use passt_linux::{Interest, Poller, Watcher};

pub use back_end::BackEnd;
pub use card::{Card, Features, Profile};
pub use memory::Memory;
pub use ring::Ring;

use crate::{Task, background};
use stream::StreamPump;
use virtio::VirtioPump;

/// The size of a virtio-net header, on the tap and on the rings.
const HEADER: usize = 12;
/// The longest frame that the tap gives, with that header.
const MAX_READ: usize = HEADER + 18 + 40 + 65535;
/// A turn in one direction ends at this many frames,
const BATCH_FRAMES: usize = 64;
/// or at this many bytes.
const BATCH_BYTES: usize = 256 << 10;

const STOP: u64 = 0;
const TAP: u64 = 1;
const BACK_END: u64 = 2;

/// How the VMM speaks to passt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Driver {
    /// Frames with a length before each.
    Stream,
    /// vhost-user, with [`Profile::QEMU`].
    VhostUser,
    /// vhost-user, with [`Profile::PLAIN`].
    PlainVhostUser,
}

/// Opens `count` queues of a tap, or the only one that it can have.
fn open_taps(name: &str, count: usize) -> io::Result<Vec<File>> {
    passt_linux::open_tap(name, HEADER)
        .map(|tap| vec![tap])
        .or_else(|_| {
            (0..count)
                .map(|_| passt_linux::open_tap_queue(name, HEADER))
                .collect()
        })
}

/// Moves frames between the tap and a back end.
trait Pump {
    /// Watches its descriptors, edge-triggered, as [`TAP`] and [`BACK_END`].
    fn attach(&self, watcher: &Watcher) -> io::Result<()>;

    /// Takes a turn in each direction, and returns whether another is due at once.
    fn turn(&mut self, ready: &mut Ready) -> io::Result<bool>;
}

/// Which sides may have frames. A pump clears a side's flag when it finds none.
struct Ready {
    tap: bool,
    back_end: bool,
}

/// A pump at work on its own thread.
#[derive(Debug)]
struct Running<P> {
    stop: EventFd,
    task: Task<P>,
}

impl<P: Pump + Send + 'static> Running<P> {
    fn start(mut pump: P) -> io::Result<Self> {
        let (mut poller, stop) = (Poller::new()?, EventFd::new()?);
        poller.watcher(0).add(&stop, STOP, Interest::READ)?;
        pump.attach(&poller.watcher(0))?;
        let task = background(move || {
            // An error means that passt or the tap has gone, which tests bring about.
            let _ = Self::run(&mut pump, &mut poller);
            pump
        });
        Ok(Self { stop, task })
    }

    fn run(pump: &mut P, poller: &mut Poller) -> io::Result<()> {
        let mut ready = Ready {
            tap: true,
            back_end: true,
        };
        loop {
            let busy = pump.turn(&mut ready)?;
            for event in poller.wait(busy.then(Default::default))? {
                match event.token {
                    STOP => return Ok(()),
                    TAP => ready.tap = true,
                    _ => ready.back_end |= event.ready.contains(Interest::READ),
                }
            }
        }
    }

    fn stop(self) -> P {
        self.stop.write(1).expect("the counter is empty");
        self.task.join()
    }
}

#[derive(Debug)]
enum State {
    Stream(Running<StreamPump>),
    Virtio(Running<VirtioPump>),
    Stopped(Box<VirtioPump>),
}

/// A VMM with one network card. Dropping it disconnects it.
#[derive(Debug)]
pub struct Vmm(Option<State>);

impl Vmm {
    /// Connects passt's `socket` to the tap `tap_name` of the calling thread's namespace.
    ///
    /// If the tap is `multi_queue`, a vhost-user card uses every queue pair that passt offers.
    pub fn start(driver: Driver, socket: &Path, tap_name: &str) -> io::Result<Self> {
        let socket = UnixStream::connect(socket)?;
        let virtio = |socket, profile| Running::start(VirtioPump::new(socket, tap_name, profile)?);
        Ok(Self(Some(match driver {
            Driver::Stream => {
                let tap = open_taps(tap_name, 1)?.remove(0);
                State::Stream(Running::start(StreamPump::new(socket, tap)?)?)
            }
            Driver::VhostUser => State::Virtio(virtio(socket, Profile::QEMU)?),
            Driver::PlainVhostUser => State::Virtio(virtio(socket, Profile::PLAIN)?),
        })))
    }

    /// Stops the rings of a vhost-user card, as when a VM is paused, and gives access to it.
    #[track_caller]
    pub fn stop(&mut self) -> &mut Card {
        self.0 = match self.0.take() {
            Some(State::Virtio(running)) => {
                let mut pump = running.stop();
                pump.card.stop().expect("the rings do not stop");
                Some(State::Stopped(pump.into()))
            }
            other => other,
        };
        match &mut self.0 {
            Some(State::Stopped(pump)) => &mut pump.card,
            _ => panic!("only a vhost-user card can be stopped"),
        }
    }

    /// Stops the card and moves it to `target`, with its state. [`Vmm::resume`] is left to do.
    ///
    /// Returns the source, which is still connected.
    pub fn migrate(&mut self, target: BackEnd) -> io::Result<BackEnd> {
        let card = self.stop();
        target.load(&card.back_end.save()?)?;
        Ok(std::mem::replace(&mut card.back_end, target))
    }

    /// Starts the rings again after [`Vmm::stop`].
    #[track_caller]
    pub fn resume(&mut self) {
        let Some(State::Stopped(mut pump)) = self.0.take() else {
            panic!("the VMM is not stopped");
        };
        pump.fit_back_end();
        pump.card.start().expect("the rings do not start");
        self.0 = Some(State::Virtio(Running::start(*pump).expect("no thread")));
    }
}

impl Drop for Vmm {
    fn drop(&mut self) {
        match self.0.take() {
            Some(State::Stream(running)) => drop(running.stop()),
            Some(State::Virtio(running)) => drop(running.stop()),
            Some(State::Stopped(_)) | None => {}
        }
    }
}
