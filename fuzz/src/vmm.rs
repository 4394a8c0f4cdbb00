//! A vhost-user link, and a VMM on the same thread that never waits for it.

use std::fs::File;
use std::io::IoSlice;
use std::os::fd::{AsRawFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::FileExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

use nix::sys::eventfd::EventFd;
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use passt_linux::Poller;
use passt_tap::{Burst, Bytes, Link, LinkEvent, Offload, Shape, Sink, SpanMut, Vmm};
use passt_testkit::vmm::{Features, Ring};
use passt_wire::{MAX_FRAME, MAX_ROOM_SPANS};

use crate::{copy, pattern};

pub const PAGE: u64 = 4096;
/// The first page and the length of each region. Two adjoin, and a hole comes before the third.
const REGIONS: [[u64; 2]; 3] = [[0, 16], [16, 16], [33, 30]];
/// Pages of the memory file that are in no region.
pub const HOLES: [u64; 2] = [32, 63];
pub const MEMORY: u64 = 64 * PAGE;
/// Where the buffers start, after both rings.
pub const BUFFERS: u64 = 8 * PAGE;
/// What the VMM's addresses exceed the guest's by.
const VMM_OFFSET: u64 = 1 << 40;
const HEADER: usize = 12;

pub const RECEIVE: usize = 0;
pub const TRANSMIT: usize = 1;

/// Where a ring of up to 256 entries has its descriptors, its used ring and its available ring.
pub fn layout(ring: usize) -> [u64; 3] {
    [0, 1, 2].map(|part| (4 * ring as u64 + part) * PAGE)
}

/// A request, with its payload in words of 64 bits.
#[derive(Clone, Debug)]
pub struct Request {
    pub code: u32,
    pub flags: u32,
    pub words: Vec<u64>,
    pub fds: Vec<RawFd>,
}

impl Request {
    pub fn new(code: u32, words: &[u64], fds: &[RawFd]) -> Self {
        Self {
            code,
            flags: 1,
            words: words.into(),
            fds: fds.into(),
        }
    }

    pub fn bytes(&self) -> Vec<u8> {
        let header = [self.code, self.flags, 8 * self.words.len() as u32].map(u32::to_ne_bytes);
        let payload: Vec<_> = self.words.iter().map(|word| word.to_ne_bytes()).collect();
        [header.as_flattened(), payload.as_flattened()].concat()
    }
}

/// Two fields of 32 bits.
pub fn pair(first: u32, second: u32) -> u64 {
    u64::from_ne_bytes(
        *[first, second]
            .map(u32::to_ne_bytes)
            .as_flattened()
            .as_array()
            .unwrap(),
    )
}

/// One VMM and its guest. Its memory is not mapped here, so that it can shrink.
pub struct Machine {
    pub socket: UnixStream,
    pub memory: File,
    pub log: File,
    pub kicks: [EventFd; 2],
    pub call: EventFd,
}

fn zeros(len: u64) -> File {
    let file = File::from(memfd_create("guest", MFdFlags::empty()).unwrap());
    file.set_len(len).unwrap();
    file
}

impl Machine {
    /// The requests that start both rings, with writes logged if `features` say so.
    pub fn set_up(&self, features: u64, size: u16, base: u16) -> Vec<Request> {
        let regions = REGIONS.map(|[start, len]| {
            [
                start * PAGE,
                len * PAGE,
                VMM_OFFSET + start * PAGE,
                start * PAGE,
            ]
        });
        let table = [&[pair(3, 0)], regions.as_flattened()].concat();
        let mut requests = vec![
            Request::new(2, &[features], &[]),
            Request::new(5, &table, &[self.memory.as_raw_fd(); 3]),
            Request::new(6, &[MEMORY / PAGE / 8, 0], &[self.log.as_raw_fd()]),
        ];
        for (ring, kick) in (0..).zip(&self.kicks) {
            let [descriptors, used, available] = layout(ring as usize).map(|at| VMM_OFFSET + at);
            requests.extend([
                Request::new(8, &[pair(ring, size.into())], &[]),
                Request::new(10, &[pair(ring, base.into())], &[]),
                Request::new(
                    9,
                    &[
                        pair(ring, 1),
                        descriptors,
                        used,
                        available,
                        used - VMM_OFFSET,
                    ],
                    &[],
                ),
                Request::new(13, &[ring.into()], &[self.call.as_raw_fd()]),
                Request::new(12, &[ring.into()], &[kick.as_raw_fd()]),
                Request::new(18, &[pair(ring, 1)], &[]),
            ]);
        }
        requests
    }

    /// Does nothing once the link has hung up.
    pub fn send(&self, bytes: &[u8], fds: &[RawFd]) {
        let rights = (!fds.is_empty()).then_some(ControlMessage::ScmRights(fds));
        let (socket, flags) = (self.socket.as_raw_fd(), MsgFlags::MSG_NOSIGNAL);
        let _ = sendmsg::<()>(
            socket,
            &[IoSlice::new(bytes)],
            rights.as_slice(),
            flags,
            None,
        );
    }

    pub fn start(&self, features: u64, size: u16, base: u16) {
        for request in self.set_up(features, size, base) {
            self.send(&request.bytes(), &request.fds);
        }
    }

    pub fn write(&self, at: u64, bytes: &[u8]) {
        self.memory.write_all_at(bytes, at).unwrap();
    }

    pub fn read(&self, at: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.memory.read_exact_at(&mut bytes, at).unwrap();
        bytes
    }

    /// Writes the descriptor at `at`.
    pub fn describe(&self, at: u64, address: u64, len: u32, flags: u16, next: u16) {
        self.write(
            at,
            Ring::descriptor(address, len, flags, next).as_flattened(),
        );
    }

    /// Puts `head` in `count` slots of the available ring, from `slot` on.
    pub fn put_heads(&self, ring: usize, slot: u16, head: u16, count: u16) {
        let [.., available] = layout(ring);
        let heads = head.to_le_bytes().repeat(count.into());
        self.write(available + 4 + 2 * u64::from(slot), &heads);
    }

    /// Sets the available ring's index, and kicks.
    pub fn publish(&self, ring: usize, index: u16) {
        let [.., available] = layout(ring);
        self.write(available + 2, &index.to_le_bytes());
        self.kicks[ring].write(1).unwrap();
    }

    /// Offers an empty buffer and a frame, which it returns, as the first entries of the rings.
    pub fn offer_both(&self) -> Vec<u8> {
        let frame = pattern(0, 100);
        self.write(BUFFERS + PAGE + HEADER as u64, &frame);
        for (ring, flags) in [(RECEIVE, Ring::WRITE), (TRANSMIT, 0)] {
            let (buffer, len) = (BUFFERS + ring as u64 * PAGE, HEADER + frame.len());
            self.describe(layout(ring)[0], buffer, len as u32, flags, 0);
            self.put_heads(ring, 0, 0, 1);
            self.publish(ring, 1);
        }
        frame
    }
}

pub struct Rig {
    pub link: passt_vhost_user::VhostUserLink,
    poller: Poller,
    address: SocketAddr,
}

impl Default for Rig {
    fn default() -> Self {
        let address = SocketAddr::from_abstract_name("link").unwrap();
        let listener = UnixListener::bind_addr(&address).unwrap();
        let mut link = passt_vhost_user::VhostUserLink::new(Vmm::listening(listener));
        let poller = Poller::new().unwrap();
        link.attach(poller.watcher(0)).unwrap();
        Self {
            link,
            poller,
            address,
        }
    }
}

impl Rig {
    pub fn connect(&self) -> Machine {
        let socket = UnixStream::connect_addr(&self.address).unwrap();
        socket.set_nonblocking(true).unwrap();
        let eventfd = || EventFd::new().unwrap();
        Machine {
            socket,
            memory: zeros(MEMORY),
            log: zeros(PAGE),
            kicks: [eventfd(), eventfd()],
            call: eventfd(),
        }
    }

    /// Runs the link until it rests, and returns the frames that it delivered.
    pub fn settle(&mut self) -> Vec<Vec<u8>> {
        let mut frames = Vec::new();
        let comes_to_rest = (0..1000).any(|_| {
            !turn(&mut self.link, &mut self.poller, |frame| {
                frames.push(copy(frame.take(2 * MAX_FRAME)))
            })
        });
        assert!(comes_to_rest, "the link spins");
        frames
    }

    /// Sends a frame, if the link has room.
    pub fn send(&mut self, frame: &[u8]) {
        let _ = self
            .link
            .send(Bytes::new(&[frame.into()]), Offload::default());
    }

    /// Takes the link's events, and returns the last.
    pub fn last_event(&mut self) -> Option<LinkEvent> {
        std::iter::from_fn(|| self.link.next_event()).last()
    }

    /// Asserts that after `machine` has gone, the next one gets a frame through each way.
    pub fn assert_recovers(&mut self, machine: Machine) {
        drop(machine);
        self.settle();
        self.last_event();
        let machine = self.connect();
        machine.start(Features::VERSION_1.bits(), 4, 0);
        let frame = machine.offer_both();
        assert_eq!(self.settle(), [frame.as_slice()]);
        assert!(matches!(self.last_event(), Some(LinkEvent::Up)));
        self.send(&frame);
        assert_eq!(machine.read(BUFFERS + HEADER as u64, frame.len()), frame);
    }
}

/// Gives `link` one turn, as its owner would. Returns whether it had anything to do.
pub fn turn(link: &mut dyn Link, poller: &mut Poller, mut take: impl FnMut(Bytes<'_>)) -> bool {
    let events = poller.wait(Some(Duration::ZERO)).unwrap();
    let woke = events.len() > 0;
    events.for_each(|event| link.on_ready(event.token, event.ready));
    if link.deadline().is_some() {
        link.on_timer();
    }
    let has_more = link.receive(&mut |batch| batch.iter().for_each(|(frame, _)| take(frame)));
    link.flush();
    woke || has_more
}

/// Sends up to `available` bytes of [`pattern`] as a burst, and returns the payload of each frame.
///
/// Asserts that the link keeps to the shape.
pub fn burst(
    link: &mut dyn Link,
    frame_payload: usize,
    total_payload: usize,
    available: usize,
) -> Vec<Vec<u8>> {
    let shape = Shape::new(
        BURST_HEADER.len(),
        frame_payload.clamp(1, MAX_FRAME - BURST_HEADER.len()),
        total_payload.max(1),
    );
    let mut source = Source {
        shape,
        data: pattern(0, available),
        filled: 0,
        sealed: Vec::new(),
    };
    if link.send_burst(shape, &mut source).is_ok() {
        assert_eq!(
            source.sealed.iter().map(Vec::len).sum::<usize>(),
            source.filled
        );
    }
    source.sealed
}

/// What [`burst`] starts each frame with.
pub const BURST_HEADER: [u8; 54] = [0xfe; 54];

struct Source {
    shape: Shape,
    data: Vec<u8>,
    filled: usize,
    sealed: Vec<Vec<u8>>,
}

impl Burst for Source {
    fn fill(&mut self, room: &[SpanMut<'_>]) -> usize {
        assert!(room.len() <= MAX_ROOM_SPANS);
        assert!(room.iter().map(|span| span.len()).sum::<usize>() <= self.shape.total_payload);
        self.filled = room
            .iter()
            .fold(0, |done, span| done + span.copy_from(&self.data[done..]));
        self.filled
    }

    fn seal(&mut self, header: &mut [u8], payload: Bytes<'_>) -> Offload {
        assert!((1..=self.shape.frame_payload).contains(&payload.len()));
        header.copy_from_slice(&BURST_HEADER);
        self.sealed.push(copy(payload));
        Offload::default()
    }
}
