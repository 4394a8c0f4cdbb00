//! A link on this thread, with a card connected to it.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

use passt_tap::{Burst, Full, Offload, Shape, Sink, SpanMut};
use passt_testkit::noise;
use passt_testkit::vmm::{BackEnd, Card, Features, Profile};
use passt_vhost_user::{Bytes, Link, LinkEvent, Poller, VhostUserLink, Vmm};

pub(crate) const HEADER: usize = 12;
/// The length of each header that [`Rig::burst`] writes.
pub(crate) const BURST_HEADER: usize = 54;

/// Drivers that differ in all that the rings are concerned with.
pub(crate) const PROFILES: [Profile; 4] = [
    Profile::LINUX,
    Profile::PLAIN,
    Profile {
        features: Features::VERSION_1.union(Features::INDIRECT_DESC),
        ..Profile::PLAIN
    },
    Profile {
        features: Features::all().difference(Features::EVENT_IDX),
        receive: &[HEADER, 30, 1500],
        transmit: &[5, 9, 100, 70000],
        ..Profile::LINUX
    },
];

pub(crate) struct Rig {
    pub(crate) link: VhostUserLink,
    pub(crate) poller: Poller,
    address: SocketAddr,
}

impl Rig {
    pub(crate) fn new() -> Self {
        Self::of(VhostUserLink::new)
    }

    pub(crate) fn of(link: impl FnOnce(Vmm) -> VhostUserLink) -> Self {
        let name = format!("passt-vhost-user-test-{}", fastrand::u64(..));
        let address = SocketAddr::from_abstract_name(name).unwrap();
        let listener = UnixListener::bind_addr(&address).unwrap();
        let mut link = link(Vmm::listening(listener));
        let poller = Poller::new().unwrap();
        link.attach(poller.watcher(0)).unwrap();
        Self {
            link,
            poller,
            address,
        }
    }

    /// A link that is up, with an empty receive ring.
    pub(crate) fn with(profile: Profile) -> (Self, Card) {
        let mut rig = Self::new();
        let card = rig.plug_in(profile);
        (rig, card)
    }

    pub(crate) fn connect(&self) -> UnixStream {
        UnixStream::connect_addr(&self.address).unwrap()
    }

    pub(crate) fn stopped_card(&mut self, profile: Profile) -> Card {
        let socket = self.connect();
        self.serve(|| Card::new(BackEnd::new(socket)?, profile))
            .unwrap()
    }

    pub(crate) fn plug_in(&mut self, profile: Profile) -> Card {
        let mut card = self.stopped_card(profile);
        self.serve(|| card.start()).unwrap();
        assert!(matches!(self.link.next_event(), Some(LinkEvent::Up)));
        assert_eq!(self.received(), [[0; 0]; 0]);
        self.wake();
        card
    }

    /// Runs the link while `vmm` talks to it.
    pub(crate) fn serve<T: Send>(&mut self, vmm: impl FnOnce() -> T + Send) -> T {
        std::thread::scope(|scope| {
            let vmm = scope.spawn(vmm);
            while !vmm.is_finished() {
                self.wait(Duration::from_millis(1));
            }
            vmm.join().unwrap()
        })
    }

    /// Handles what is ready, and returns whether there was anything.
    pub(crate) fn wake(&mut self) -> bool {
        self.wait(Duration::ZERO)
    }

    fn wait(&mut self, time: Duration) -> bool {
        let events = self.poller.wait(Some(time)).unwrap();
        events
            .map(|event| self.link.on_ready(event.token, event.ready))
            .count()
            > 0
    }

    pub(crate) fn received_with_offloads(&mut self) -> Vec<(Vec<u8>, Offload)> {
        let mut frames = Vec::new();
        while self.link.receive(&mut |batch| {
            frames.extend(batch.iter().map(|(frame, offload)| (copy(frame), offload)));
        }) {}
        self.link.flush();
        frames
    }

    pub(crate) fn received(&mut self) -> Vec<Vec<u8>> {
        let frames = self.received_with_offloads();
        frames.into_iter().map(|(frame, _)| frame).collect()
    }

    /// Sends `frame` in two spans, without flushing.
    pub(crate) fn send(&mut self, frame: &[u8]) -> Result<(), Full> {
        let (front, back) = frame.split_at(frame.len() / 3);
        self.link
            .send(Bytes::new(&[front.into(), back.into()]), Offload::default())
    }

    /// Offers `data` for a burst of `total_payload`, and returns the frames that were sealed.
    pub(crate) fn burst(
        &mut self,
        data: &[u8],
        frame_payload: usize,
        total_payload: usize,
    ) -> Result<Vec<Vec<u8>>, Full> {
        let shape = Shape::new(BURST_HEADER, frame_payload, total_payload);
        let mut source = Source {
            data,
            sealed: Vec::new(),
        };
        self.link.send_burst(shape, &mut source)?;
        Ok(source.sealed)
    }

    /// Checks that the VMM was dropped, that the link is at rest, and that the next VMM is served.
    #[track_caller]
    pub(crate) fn assert_dropped(&mut self) {
        assert!((0..10).any(|_| !self.wake()), "the link spins");
        let last = std::iter::from_fn(|| self.link.next_event()).last();
        assert!(matches!(last, Some(LinkEvent::Disconnected)), "{last:?}");
        let mut card = self.plug_in(Profile::LINUX);
        self.assert_carries(&mut card);
        drop(card);
        while self.wake() {}
        assert!(matches!(
            self.link.next_event(),
            Some(LinkEvent::Disconnected)
        ));
    }

    /// Checks that a frame passes each way.
    #[track_caller]
    pub(crate) fn assert_carries(&mut self, card: &mut Card) {
        let frame = noise(200);
        transmit(card, &frame);
        assert!(self.wake(), "no kick");
        assert_eq!(self.received(), [frame.as_slice()]);
        card.transmit.reclaim();
        card.replenish();
        self.send(&frame).unwrap();
        self.link.flush();
        assert_eq!(arrived(card), [frame]);
    }
}

struct Source<'a> {
    data: &'a [u8],
    sealed: Vec<Vec<u8>>,
}

impl Burst for Source<'_> {
    fn fill(&mut self, room: &[SpanMut<'_>]) -> usize {
        room.iter()
            .fold(0, |done, span| done + span.copy_from(&self.data[done..]))
    }

    fn seal(&mut self, header: &mut [u8], payload: Bytes<'_>) -> Offload {
        header.copy_from_slice(&noise(BURST_HEADER));
        self.sealed.push([header, &copy(payload)[..]].concat());
        Offload::default()
    }
}

pub(crate) fn copy(bytes: Bytes<'_>) -> Vec<u8> {
    let mut copy = vec![0; bytes.len()];
    bytes.copy_to(&mut copy);
    copy
}

pub(crate) fn transmit(card: &mut Card, frame: &[u8]) {
    card.enqueue(&[&[0; HEADER], frame].concat());
    card.transmit.publish();
}

/// The frames that the guest has, without their virtio headers.
pub(crate) fn arrived(card: &mut Card) -> Vec<Vec<u8>> {
    std::iter::from_fn(|| Some(card.dequeue()?.split_off(HEADER))).collect()
}

pub(crate) fn padded(mut frame: Vec<u8>) -> Vec<u8> {
    frame.resize(frame.len().max(60), 0);
    frame
}
