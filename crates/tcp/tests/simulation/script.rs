//! A scripted guest. Positions count from each stream's first byte.

use std::ops::Range;
use std::time::Duration;

use etherparse::{TcpHeader, TcpOptionElement};
use passt_inany::Family;

use crate::link::Packet;
use crate::rig::{GUEST_PORT, PEER_PORT, Rig};

pub(crate) const MSS: usize = 1460;
/// Both streams cross the end of the sequence space in their third segment.
const GUEST_FIRST: u32 = u32::MAX - 3000;
const OUR_FIRST: u32 = u32::MAX - 4000;
/// The shift count of the guest's windows.
const SCALE: u8 = 4;

pub(crate) fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// These bytes of either stream.
pub(crate) fn bytes(range: Range<usize>) -> Vec<u8> {
    range.map(|position| (position % 251) as u8).collect()
}

/// A bare acknowledgement of nothing, from the start of the guest's stream.
pub(crate) fn bare() -> Packet {
    let mut header = TcpHeader::new(GUEST_PORT, PEER_PORT, GUEST_FIRST, u16::MAX);
    (header.ack, header.acknowledgment_number) = (true, OUR_FIRST);
    Packet {
        header,
        payload: Vec::new(),
    }
}

pub(crate) fn syn(mss: u16, sack: bool) -> Packet {
    let mut options = vec![
        TcpOptionElement::Timestamp(1, 0),
        TcpOptionElement::MaximumSegmentSize(mss),
        TcpOptionElement::WindowScale(SCALE),
    ];
    options.extend(sack.then_some(TcpOptionElement::SelectiveAcknowledgementPermitted));
    bare().at(-1).with(|header| {
        (header.syn, header.ack) = (true, false);
        header.set_options(&options).unwrap();
    })
}

pub(crate) fn syn_ack() -> Packet {
    syn(MSS as u16, true).with(|header| header.ack = true)
}

pub(crate) fn data(range: Range<usize>) -> Packet {
    Packet {
        payload: bytes(range.clone()),
        ..bare().at(range.start as i32)
    }
}

/// `range` in full segments.
pub(crate) fn segments(range: Range<usize>) -> Vec<Packet> {
    range
        .clone()
        .step_by(MSS)
        .map(|start| data(start..range.end.min(start + MSS)))
        .collect()
}

pub(crate) fn ack(position: usize) -> Packet {
    bare().acking(position)
}

impl Packet {
    pub(crate) fn with(mut self, change: impl FnOnce(&mut TcpHeader)) -> Self {
        change(&mut self.header);
        self
    }

    pub(crate) fn at(self, position: i32) -> Self {
        self.with(|header| header.sequence_number = GUEST_FIRST.wrapping_add_signed(position))
    }

    pub(crate) fn acking(self, position: usize) -> Self {
        self.with(|header| header.acknowledgment_number = OUR_FIRST.wrapping_add(position as u32))
    }

    pub(crate) fn window(self, len: usize) -> Self {
        self.with(|header| header.window_size = (len >> SCALE) as u16)
    }

    pub(crate) fn sacking(self, range: Range<usize>) -> Self {
        let [start, end] =
            [range.start, range.end].map(|position| OUR_FIRST.wrapping_add(position as u32));
        self.with(|header| {
            header
                .set_options(&[TcpOptionElement::SelectiveAcknowledgement(
                    (start, end),
                    [None; 3],
                )])
                .unwrap()
        })
    }

    pub(crate) fn fin(self) -> Self {
        self.with(|header| header.fin = true)
    }

    pub(crate) fn rst(self) -> Self {
        self.with(|header| header.rst = true)
    }

    /// Of a segment that we sent: its flags, position, length and acknowledgement, as `FPA 0+5 ack 3`.
    pub(crate) fn brief(&self) -> String {
        let header = &self.header;
        let flags = [
            (header.syn, 'S'),
            (header.fin, 'F'),
            (header.rst, 'R'),
            (header.psh, 'P'),
            (header.ack, 'A'),
        ];
        let flags: String = flags
            .iter()
            .filter(|(is_set, _)| *is_set)
            .map(|(_, letter)| letter)
            .collect();
        let position = header.sequence_number.wrapping_sub(OUR_FIRST) as i32;
        if !self.payload.is_empty() {
            assert_eq!(
                self.payload,
                bytes(position as usize..position as usize + self.payload.len())
            );
        }
        let ack = if header.ack {
            format!(" ack {}", self.acked())
        } else {
            String::new()
        };
        format!("{flags} {position}+{}{ack}", self.payload.len())
    }

    pub(crate) fn acked(&self) -> usize {
        self.header.acknowledgment_number.wrapping_sub(GUEST_FIRST) as usize
    }

    /// The window that we offer in it, after the handshake.
    pub(crate) fn offered(&self) -> usize {
        usize::from(self.header.window_size) << 7
    }

    pub(crate) fn sacks(&self) -> Vec<Range<usize>> {
        let position = |number: u32| number.wrapping_sub(GUEST_FIRST) as usize;
        let blocks = self
            .header
            .options_iterator()
            .flatten()
            .flat_map(|option| match option {
                TcpOptionElement::SelectiveAcknowledgement(first, [a, b, c]) => {
                    [Some(first), a, b, c]
                }
                _ => [None; 4],
            });
        blocks
            .flatten()
            .map(|(start, end)| position(start)..position(end))
            .collect()
    }
}

impl Rig {
    pub(crate) fn scripted(family: Family, mtu: u16) -> Self {
        Self {
            isn: passt_tcp::Seq(OUR_FIRST - 1),
            ..Self::new(family, mtu)
        }
    }

    pub(crate) fn closed() -> Self {
        Self::scripted(Family::V4, 1500)
    }

    pub(crate) fn opened_with(mut self, syn: Packet) -> Self {
        self.guest_sends(&[syn]);
        self.peer_accepts();
        self.guest_sends(&[bare()]);
        self.take();
        self
    }

    pub(crate) fn established() -> Self {
        Self::closed().opened_with(syn(MSS as u16, true))
    }

    /// Asserts what the guest was sent since the last look.
    #[track_caller]
    pub(crate) fn expect(&mut self, briefs: &[&str]) {
        assert_eq!(
            self.take().iter().map(Packet::brief).collect::<Vec<_>>(),
            briefs
        );
    }

    /// The last segment that the guest was sent; the others are dropped.
    #[track_caller]
    pub(crate) fn last(&mut self) -> Packet {
        self.take().pop().expect("a segment for the guest")
    }

    /// All that the socket has taken.
    pub(crate) fn uploaded(&self) -> Vec<u8> {
        [&self.socket.delivered[..], &self.socket.queued].concat()
    }
}
