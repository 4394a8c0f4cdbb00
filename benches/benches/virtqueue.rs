//! Frames through the vhost-user rings, the driver's work included.

use std::hint::black_box;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use divan::Bencher;
use divan::counter::ItemsCount;
use passt_tap::{Burst, Offload, Shape, Sink, SpanMut};
use passt_testkit::background;
use passt_testkit::vmm::{BackEnd, Card, Profile};
use passt_vhost_user::{Bytes, Link, Poller, VhostUserLink, Vmm};

const FRAME: [u8; 64] = [0; 64];
const VIRTIO_HEADER: usize = 12;

fn main() {
    divan::main();
}

fn connect() -> (VhostUserLink, Card) {
    let (ours, theirs) = UnixStream::pair().unwrap();
    let (mut link, mut poller) = (
        VhostUserLink::new(Vmm::connected(ours)),
        Poller::new().unwrap(),
    );
    link.attach(poller.watcher(0)).unwrap();
    let vmm = background(|| {
        let mut card = Card::new(BackEnd::new(theirs)?, Profile::LINUX)?;
        card.start().map(|()| card)
    });
    while !vmm.is_finished() {
        for event in poller.wait(Some(Duration::from_millis(1))).unwrap() {
            link.on_ready(event.token, event.ready);
        }
    }
    (link, vmm.join().unwrap())
}

/// Small frames from the guest and as many back, with the kick that a batch costs.
#[divan::bench(args = [1, 32])]
fn round_trip(bencher: Bencher, batch: usize) {
    let (mut link, mut card) = connect();
    bencher.counter(ItemsCount::new(batch)).bench_local(|| {
        card.replenish();
        (0..batch).for_each(|_| card.transmit.offer(VIRTIO_HEADER + FRAME.len()));
        card.transmit.publish();
        let mut received = 0;
        while link.receive(&mut |frames| received += frames.len()) {}
        for _ in 0..received {
            link.send(Bytes::new(&[FRAME[..].into()]), Offload::default())
                .unwrap();
        }
        link.flush();
        assert_eq!(
            (card.transmit.reclaim(), card.receive.reclaim()),
            (batch, batch)
        );
    });
}

/// Claims to have read this many bytes.
struct Reads(usize);

impl Burst for Reads {
    fn fill(&mut self, room: &[SpanMut<'_>]) -> usize {
        black_box(room);
        self.0
    }

    fn seal(&mut self, _header: &mut [u8], _payload: Bytes<'_>) -> Offload {
        Offload::default()
    }
}

/// Lending 256 KiB to a read of `len` bytes, without the read itself.
#[divan::bench(args = [64, 256 << 10])]
fn burst(bencher: Bencher, len: usize) {
    let (mut link, mut card) = connect();
    let shape = Shape::new(54, 65000, 256 << 10);
    bencher.bench_local(|| {
        card.replenish();
        link.send_burst(shape, &mut Reads(len)).unwrap();
        link.flush();
        assert!(card.receive.reclaim() > 0);
    });
}
