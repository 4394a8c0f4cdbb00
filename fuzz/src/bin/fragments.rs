//! IP fragments that overlap, contradict each other, expire and crowd each other out.
//!
//! A packet that comes out has only bytes that were sent for that place in that
//! packet, and a well-formed packet still gets through afterwards.

#![no_main]

use std::collections::HashMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use arbitrary::Arbitrary;
use etherparse::IpNumber;
use passt_fuzz::frames::{Place, address, build};
use passt_fuzz::{Blob, Damage, Size, Steps, copy, pattern, sealed_target};
use passt_tap::Bytes;
use passt_wire::{Frame, Reassembly};

/// Sets apart the packets that [`Step::Damaged`] makes, whatever one byte of them becomes.
const DAMAGED: Packet = Packet {
    v6: false,
    tcp: false,
    id: 0xffff,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Packet {
    v6: bool,
    tcp: bool,
    id: u16,
}

impl Packet {
    fn bytes(self, range: Range<usize>) -> Vec<u8> {
        let shift = 4 * usize::from(self.id) + 2 * usize::from(self.v6) + usize::from(self.tcp);
        pattern(shift + range.start, range.len())
    }

    fn frame(self, range: Range<usize>, more: bool) -> Vec<u8> {
        let place = Place {
            id: self.id,
            offset: range.start as u16,
            more,
        };
        let protocol = if self.tcp {
            IpNumber::TCP
        } else {
            IpNumber::UDP
        };
        build(
            address(self.v6, 0),
            address(self.v6, 1),
            protocol,
            &self.bytes(range),
            Some(place),
        )
    }
}

#[derive(Arbitrary, Debug)]
enum Step {
    Piece {
        v6: bool,
        tcp: bool,
        id: u8,
        offset: Size,
        len: Size,
        more: bool,
        aligned: bool,
    },
    Damaged {
        v6: bool,
        offset: u8,
        len: u8,
        more: bool,
        damage: Damage,
    },
    Wait {
        tenths: u8,
    },
}

/// The payload of the packet that `frame` completes.
fn add(reassembly: &mut Reassembly, frame: &[u8], now: Instant) -> Option<Vec<u8>> {
    let (spans, mut whole) = ([frame.into()], None);
    if let Ok((_, Frame::Ip(packet))) = Frame::parse(Bytes::new(&spans)) {
        reassembly.add(&packet, now, |packet| whole = Some(copy(packet.payload)));
    }
    whole
}

/// `pieces` are all that were ever sent of `packet`, each with whether more follows it.
fn check_whole(packet: Packet, whole: &[u8], pieces: &mut [(Range<usize>, bool)]) {
    assert!(whole == packet.bytes(0..whole.len()), "foreign bytes");
    assert!(
        pieces
            .iter()
            .any(|(range, more)| !more && range.end == whole.len()),
        "the wrong end"
    );
    pieces.sort_by_key(|(range, _)| range.start);
    let covered = pieces.iter().fold(0, |end, (range, _)| {
        if range.start <= end {
            end.max(range.end)
        } else {
            end
        }
    });
    assert!(covered >= whole.len(), "a gap");
}

sealed_target!(check: (bool, Blob<32>, Steps<Step>));

fn check((v6, order, steps): (bool, Blob<32>, Steps<Step>)) {
    let (mut reassembly, mut now) = (Reassembly::default(), Instant::now());
    let mut sent: HashMap<Packet, Vec<_>> = HashMap::new();
    for step in steps.0 {
        match step {
            Step::Piece {
                v6,
                tcp,
                id,
                offset,
                len,
                more,
                aligned,
            } => {
                let (packet, start) = (
                    Packet {
                        v6,
                        tcp,
                        id: id.into(),
                    },
                    offset.get() & !7,
                );
                let len = len.get().min(65_500) & if aligned { !7 } else { !0 };
                let pieces = sent.entry(packet).or_default();
                pieces.push((start..start + len, more));
                if let Some(whole) = add(
                    &mut reassembly,
                    &packet.frame(start..start + len, more),
                    now,
                ) {
                    check_whole(packet, &whole, pieces);
                }
            }
            Step::Damaged {
                v6,
                offset,
                len,
                more,
                damage,
            } => {
                let start = 8 * usize::from(offset);
                let frame = Packet { v6, ..DAMAGED }.frame(start..start + usize::from(len), more);
                // One changed byte could still turn the identifier into that of another packet.
                if !matches!(damage, Damage::Byte { value: 0 | 1, .. }) {
                    add(&mut reassembly, &damage.apply(frame), now);
                }
            }
            Step::Wait { tenths } => now += Duration::from_millis(100) * tenths.into(),
        }
    }

    let (packet, count) = (
        Packet {
            v6,
            tcp: false,
            id: 0x100,
        },
        order.0.len(),
    );
    let mut indices: Vec<_> = (0..count).collect();
    indices.sort_by_key(|&index| order.0[index]);
    for (done, index) in (1..).zip(indices) {
        let frame = packet.frame(16 * index..16 * index + 16, index + 1 < count);
        let expected = (done == count).then(|| packet.bytes(0..16 * count));
        assert_eq!(add(&mut reassembly, &frame, now), expected);
    }
}
