//! Putting a guest's IP fragments together, in bounded memory and time.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use etherparse::IpNumber;
use etherparse::defrag::IpDefragBuf;
use passt_inany::Addr;

use crate::{Bytes, Packet, Span};

/// Reassembles fragmented packets of both IP versions.
///
/// It holds up to [`MAX_PACKETS`](Self::MAX_PACKETS) unfinished packets of up to
/// 64 KiB, each for [`LIFETIME`](Self::LIFETIME); past that the oldest is dropped.
#[derive(Debug, Default)]
pub struct Reassembly {
    /// Oldest first.
    pending: VecDeque<Pending>,
    piece: Vec<u8>,
}

#[derive(Debug)]
struct Pending {
    key: (Addr, Addr, u8, u32),
    started: Instant,
    buffer: IpDefragBuf,
}

impl Reassembly {
    /// The most packets that wait for more fragments.
    pub const MAX_PACKETS: usize = 64;
    /// How long a packet waits for its fragments.
    pub const LIFETIME: Duration = Duration::from_secs(5);
    /// The most gaps in one packet, which bounds the work for each fragment.
    const MAX_GAPS: usize = 64;

    /// Adds a fragment, and calls `whole` if that completes a packet.
    ///
    /// Returns how many packets were given up: too old, too many, or inconsistent.
    /// Overlapping fragments are harmless, as only the whole is ever interpreted.
    pub fn add(
        &mut self,
        packet: &Packet<'_>,
        now: Instant,
        whole: impl FnOnce(Packet<'_>),
    ) -> u64 {
        let Some(fragment) = packet.fragment else {
            whole(*packet);
            return 0;
        };
        let waiting = self.pending.len();
        self.pending
            .retain(|pending| now < pending.started + Self::LIFETIME);
        let mut dropped = (waiting - self.pending.len()) as u64;

        let key = (packet.from, packet.to, packet.protocol, fragment.id);
        let index = self.pending.iter().position(|pending| pending.key == key);
        let index = index.unwrap_or_else(|| {
            if self.pending.len() == Self::MAX_PACKETS {
                self.pending.pop_front();
                dropped += 1;
            }
            let buffer = IpDefragBuf::new(IpNumber(packet.protocol), Vec::new(), Vec::new());
            self.pending.push_back(Pending {
                key,
                started: now,
                buffer,
            });
            self.pending.len() - 1
        });

        self.piece.resize(packet.payload.len(), 0);
        let buffer = &mut self.pending[index].buffer;
        let added = buffer.add(
            fragment.offset,
            fragment.more,
            packet.payload.head(&mut self.piece),
        );
        if added.is_err() || buffer.sections().len() > Self::MAX_GAPS {
            dropped += 1;
        } else if buffer.is_complete() {
            let payload = [Span::from(&buffer.data()[..])];
            whole(Packet {
                dont_fragment: false,
                fragment: None,
                payload: Bytes::new(&payload),
                ..*packet
            });
        } else {
            return dropped;
        }
        self.pending.remove(index);
        dropped
    }
}
