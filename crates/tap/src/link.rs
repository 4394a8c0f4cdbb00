//! The seam between a guest's frames and everything else.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Instant;

use passt_linux::{Interest, Watcher};

use crate::{Batch, Sink};

/// A change in a link's state.
#[derive(Debug)]
#[non_exhaustive]
pub enum LinkEvent {
    /// A guest can be reached, for the first time or again.
    Up,
    /// The guest has stopped using this further queue; see [`Link::take_queues`].
    Down,
    /// The VMM has gone, or was dropped for breaking the protocol. Another may connect.
    Disconnected,
    /// The VMM wants our state written to this pipe, and the pipe closed.
    SaveState(OwnedFd),
    /// The VMM offers a saved state on this pipe.
    LoadState(OwnedFd),
}

/// Carries Ethernet frames to and from one guest, without ever blocking.
/// Frames for the guest go to it as to any [`Sink`].
///
/// Its owner calls [`attach`](Link::attach) once. After each
/// [`on_ready`](Link::on_ready) it calls [`receive`](Link::receive) until that
/// returns `false`, takes all events, and retries whatever the link had no room
/// for. It calls [`flush`](Link::flush) after sending, and before it sleeps,
/// and [`on_timer`](Link::on_timer) at the [`deadline`](Link::deadline).
///
/// A link that has refused a frame, also because no guest is there, must see to it
/// that one of its descriptors becomes ready when there is room again. A link
/// handles its own failures: it drops the frame, or the VMM.
pub trait Link: Sink + Send {
    /// Adds the link's descriptors to the owner's event loop, now and as they come.
    fn attach(&mut self, watcher: Watcher) -> io::Result<()>;

    /// Hands out, once, a link for each further queue to the same guest.
    ///
    /// Each is attached and driven by itself, usually on its own thread. It reports
    /// [`LinkEvent::Up`] when the guest starts to use it and [`LinkEvent::Down`] when
    /// that ends, and must be driven in between too. All other events come from the
    /// first link. Any flow's frames may arrive on any queue.
    ///
    /// Call this before [`attach`](Link::attach). A guest is offered only queues that were taken.
    fn take_queues(&mut self) -> Vec<Box<dyn Link>> {
        Vec::new()
    }

    /// The descriptor that was added with `token` is ready.
    fn on_ready(&mut self, _token: u64, _ready: Interest) {}

    /// When the link needs [`on_timer`](Link::on_timer), if ever.
    fn deadline(&self) -> Option<Instant> {
        None
    }

    /// The [`deadline`](Link::deadline) has come. Go on as after [`on_ready`](Link::on_ready).
    fn on_timer(&mut self) {}

    /// Passes at most one batch of the guest's frames to `deliver`.
    ///
    /// Returns whether to call again without waiting for [`on_ready`](Link::on_ready).
    fn receive(&mut self, deliver: &mut dyn FnMut(&Batch<'_>)) -> bool;

    /// Lets the guest see what was sent.
    fn flush(&mut self) {}

    /// Frees memory that is kept for the next burst.
    fn shrink_to_fit(&mut self) {}

    /// The next change of state, if any.
    fn next_event(&mut self) -> Option<LinkEvent> {
        None
    }

    /// Reports how [`LinkEvent::SaveState`] or [`LinkEvent::LoadState`] ended.
    fn state_transferred(&mut self, _success: bool) {}
}
