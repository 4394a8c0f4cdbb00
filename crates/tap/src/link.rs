//! The seam between a guest's frames and everything else.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Instant;

use passt_linux::{Interest, Span, SpanMut, Watcher};

use crate::{Batch, Bytes, Offload, Offloads};

/// The shortest frame that a VM is sent; links pad shorter ones with zeros.
pub const MIN_FRAME: usize = 60;
/// The longest frame that a guest is sent, on any link.
pub const MAX_FRAME: usize = 65535;
/// The most header bytes in a frame of a [`Burst`].
pub const MAX_HEADER: usize = 128;

/// There is no room for the frame now.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("no room for the frame")]
pub struct Full;

/// A change in a link's state.
#[derive(Debug)]
#[non_exhaustive]
pub enum LinkEvent {
    /// A guest can be reached, for the first time or again.
    Up,
    /// The VMM has gone, or was dropped for breaking the protocol. Another may connect.
    Disconnected,
    /// The VMM wants our state written to this pipe, and the pipe closed.
    SaveState(OwnedFd),
    /// The VMM offers a saved state on this pipe.
    LoadState(OwnedFd),
}

/// The frames that a [`Burst`] would like to fill.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Shape {
    /// Header bytes in each frame, from the Ethernet header on; at most [`MAX_HEADER`].
    pub header_len: usize,
    /// The most payload in one frame; with the header, at most [`MAX_FRAME`].
    pub frame_payload: usize,
    /// The most payload in all frames together; not zero.
    pub total_payload: usize,
}

impl Shape {
    /// Takes the fields in their order.
    pub const fn new(header_len: usize, frame_payload: usize, total_payload: usize) -> Self {
        Self {
            header_len,
            frame_payload,
            total_payload,
        }
    }
}

/// A byte stream that is read straight into a link's buffers.
///
/// The link calls [`Burst::fill`] once, then [`Burst::seal`] for each frame that
/// got payload, in order. Every sealed frame counts as sent.
pub trait Burst {
    /// Reads the stream into `room`, and returns the number of bytes read.
    ///
    /// `room` has at most [`MAX_ROOM_SPANS`] spans.
    fn fill(&mut self, room: &[SpanMut<'_>]) -> usize;

    /// Writes the header, [`Shape::header_len`] bytes, of the frame that holds `payload`.
    fn seal(&mut self, header: &mut [u8], payload: Bytes<'_>) -> Offload;
}

/// The most spans that a link lends to [`Burst::fill`].
pub const MAX_ROOM_SPANS: usize = 512;

/// Carries Ethernet frames to and from one guest, without ever blocking.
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
pub trait Link: Send {
    /// Adds the link's descriptors to the owner's event loop, now and as they come.
    fn attach(&mut self, watcher: Watcher) -> io::Result<()>;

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

    /// What the guest finishes by itself.
    fn offloads(&self) -> Offloads {
        Offloads::empty()
    }

    /// Sends one frame, of at most [`MAX_FRAME`] bytes. A frame that the guest's
    /// buffers can never hold is dropped, not refused.
    fn send(&mut self, frame: Bytes<'_>, offload: Offload) -> Result<(), Full>;

    /// Lends buffers to `burst`, sends the frames that it fills, and takes back the rest.
    ///
    /// The link may lend less than `shape` asks for, in all or for a frame. It
    /// fails, without calling `burst`, if it can lend nothing.
    ///
    /// The default goes through [`send`](Link::send), a frame at a time; one
    /// that is then refused is lost, and `Full` is returned.
    fn send_burst(&mut self, shape: Shape, burst: &mut dyn Burst) -> Result<(), Full> {
        let mut frame = [0; MAX_FRAME];
        let (header, room) = frame.split_at_mut(shape.header_len);
        let room = SpanMut::from(room).take(shape.frame_payload.min(shape.total_payload));
        let payload = room.take(burst.fill(&[room])).as_span();
        if payload.is_empty() {
            return Ok(());
        }
        let offload = burst.seal(header, Bytes::new(&[payload]));
        self.send(Bytes::new(&[Span::from(&*header), payload]), offload)
    }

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
