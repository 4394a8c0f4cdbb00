//! The stream socket's framing, with bytes arriving and leaving in any portions.
//!
//! Exactly the frames before the first bad length are delivered, that length ends
//! the connection, and the VMM reads exactly the frames that the link took.

#![no_main]

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use arbitrary::Arbitrary;
use passt_fuzz::vmm::{BURST_HEADER, burst, turn};
use passt_fuzz::{Blob, Size, Steps, copy, pattern, sealed_target};
use passt_linux::Poller;
use passt_tap::{Bytes, Link, LinkEvent, Offload, Sink, StreamLink, Vmm};
use passt_testkit::frames::with_length;
use passt_wire::{ETHERNET_HEADER, MAX_FRAME, MIN_FRAME};

#[derive(Arbitrary, Debug)]
enum Step {
    QueueFrame(Size),
    QueueShortFrames(u8),
    QueueBytes(Blob<8>),
    VmmWrites(Size),
    VmmReads(Size),
    Send(Size),
    Burst([Size; 3]),
    Turn,
}

struct Run {
    link: StreamLink,
    poller: Poller,
    vmm: UnixStream,
    /// The VMM's stream, and how much of it is written.
    outgoing: Vec<u8>,
    written: usize,
    /// The frames that the link has delivered and taken, each after its length.
    delivered: Vec<u8>,
    taken: Vec<u8>,
    read: Vec<u8>,
}

impl Run {
    fn step(&mut self, step: Step) {
        match step {
            Step::QueueFrame(len) => self.queue(len.get()),
            Step::QueueShortFrames(count) => {
                (0..2 * usize::from(count)).for_each(|_| self.queue(ETHERNET_HEADER))
            }
            Step::QueueBytes(bytes) => self.outgoing.extend(bytes.0),
            Step::VmmWrites(len) => _ = self.write(4 * len.get() / 3),
            Step::VmmReads(len) => _ = self.read(len.get()),
            Step::Send(len) => {
                let frame = pattern(self.taken.len(), len.get());
                if self
                    .link
                    .send(Bytes::new(&[frame[..].into()]), Offload::default())
                    .is_ok()
                {
                    self.expect(frame);
                }
            }
            Step::Burst([frame, total, available]) => {
                let payloads = burst(
                    &mut self.link,
                    frame.get(),
                    4 * total.get(),
                    4 * available.get(),
                );
                let all = payloads.concat();
                assert!(all == pattern(0, all.len()), "a burst is damaged");
                for payload in payloads {
                    self.expect([&BURST_HEADER, &payload[..]].concat());
                }
            }
            Step::Turn => _ = self.turn(),
        }
    }

    fn queue(&mut self, len: usize) {
        self.outgoing
            .extend(with_length(&pattern(self.outgoing.len(), len)));
    }

    fn expect(&mut self, mut frame: Vec<u8>) {
        frame.resize(frame.len().max(MIN_FRAME), 0);
        self.taken.extend(with_length(&frame));
    }

    /// Like the next two, returns whether anything happened.
    fn write(&mut self, most: usize) -> bool {
        let rest = &self.outgoing[self.written..];
        let len = self.vmm.write(&rest[..rest.len().min(most)]).unwrap_or(0);
        self.written += len;
        len > 0
    }

    fn read(&mut self, most: usize) -> bool {
        let mut buffer = vec![0; most];
        let len = self.vmm.read(&mut buffer).unwrap_or(0);
        self.read.extend(&buffer[..len]);
        len > 0
    }

    fn turn(&mut self) -> bool {
        turn(&mut self.link, &mut self.poller, |frame| {
            self.delivered.extend(with_length(&copy(frame)))
        })
    }
}

/// The length of the whole frames that `stream` starts with, and whether a bad length follows.
fn good_part(stream: &[u8]) -> (usize, bool) {
    let mut end = 0;
    while let Some((prefix, rest)) = stream[end..].split_first_chunk() {
        match u32::from_be_bytes(*prefix) as usize {
            len if !(ETHERNET_HEADER..=ETHERNET_HEADER + MAX_FRAME).contains(&len) => {
                return (end, true);
            }
            len if len > rest.len() => break,
            len => end += prefix.len() + len,
        }
    }
    (end, false)
}

sealed_target!(check: Steps<Step>);

fn check(steps: Steps<Step>) {
    let ((ours, vmm), poller) = (UnixStream::pair().unwrap(), Poller::new().unwrap());
    vmm.set_nonblocking(true).unwrap();
    let mut link = StreamLink::new(Vmm::connected(ours));
    link.attach(poller.watcher(0)).unwrap();
    let [outgoing, delivered, taken, read] = Default::default();
    let mut run = Run {
        link,
        poller,
        vmm,
        outgoing,
        written: 0,
        delivered,
        taken,
        read,
    };
    steps.0.into_iter().for_each(|step| run.step(step));
    // The turn comes first: its last read may make room for the VMM.
    let comes_to_rest =
        (0..10_000).any(|_| !(run.turn() | run.write(usize::MAX) | run.read(1 << 16)));
    assert!(comes_to_rest, "the link spins");

    let (len, is_broken) = good_part(&run.outgoing);
    assert!(
        run.delivered == run.outgoing[..len],
        "the wrong frames were delivered"
    );
    let last = std::iter::from_fn(|| run.link.next_event()).last();
    assert_eq!(matches!(last, Some(LinkEvent::Disconnected)), is_broken);
    assert!(
        run.taken.starts_with(&run.read),
        "the VMM read the wrong bytes"
    );
    assert!(
        is_broken || run.read.len() == run.taken.len(),
        "frames are stuck"
    );
}
