//! Between a tap and a vhost-user card.

use std::fs::File;
use std::io;
use std::os::unix::net::UnixStream;

use passt_linux::{Interest, Watcher, set_tap_offloads, write_spans};

use super::stream::unless_blocked;
use super::{BACK_END, BATCH_BYTES, BATCH_FRAMES, HEADER, MAX_READ, Pump, Ready, TAP};
use super::{BackEnd, Card, Features, Profile};

const TAP_USO: u32 = libc::TUN_F_USO4 | libc::TUN_F_USO6;
const NEEDS_CHECKSUM: u8 = 1;
const DATA_VALID: u8 = 2;

#[derive(Debug)]
pub(super) struct VirtioPump {
    pub(super) card: Card,
    tap: File,
    /// The address and length of each part of the frame being received.
    parts: Vec<(usize, usize)>,
}

impl VirtioPump {
    pub(super) fn new(socket: UnixStream, tap: File, mut profile: Profile) -> io::Result<Self> {
        if set_tap_offloads(&tap, libc::TUN_F_CSUM | TAP_USO).is_err() {
            profile.features -= Features::GUEST_USO4 | Features::GUEST_USO6 | Features::HOST_USO;
        }
        let mut card = Card::new(BackEnd::new(socket)?, profile)?;
        let offloads = [
            (Features::CSUM, libc::TUN_F_CSUM),
            (Features::HOST_TSO4, libc::TUN_F_TSO4),
            (Features::HOST_TSO6, libc::TUN_F_TSO6),
            (Features::HOST_USO, TAP_USO),
        ];
        let taken = offloads
            .iter()
            .filter(|(feature, _)| card.features.contains(*feature));
        set_tap_offloads(&tap, taken.map(|(_, offload)| offload).sum())?;
        card.replenish();
        card.start()?;
        let parts = Vec::new();
        Ok(Self { card, tap, parts })
    }

    /// Returns whether there are frames to send and room for them.
    fn transmit(&mut self, readable: &mut bool) -> io::Result<bool> {
        let ring = &mut self.card.transmit;
        ring.reclaim();
        let (mut frames, mut bytes) = (0, 0);
        while *readable && frames < BATCH_FRAMES && bytes < BATCH_BYTES {
            let Some(address) = ring.next_buffer() else {
                break;
            };
            match unless_blocked(self.card.memory.read_from(&self.tap, address, MAX_READ))? {
                Some(len) => {
                    ring.offer(len);
                    (frames, bytes) = (frames + 1, bytes + len);
                }
                None => *readable = false,
            }
        }
        ring.publish();
        Ok(*readable && (ring.next_buffer().is_some() || ring.ask_for_call()))
    }

    /// Returns whether more frames have arrived.
    fn receive(&mut self) -> bool {
        let (mut frames, mut bytes) = (0, 0);
        let memory = self.card.memory.clone();
        let mut spans = arrayvec::ArrayVec::<_, { passt_linux::MAX_SPANS }>::new();
        while frames < BATCH_FRAMES && bytes < BATCH_BYTES && self.card.next_frame(&mut self.parts)
        {
            self.keep_checksum_valid();
            spans.clear();
            spans.extend(
                self.parts
                    .iter()
                    .map(|&(address, len)| memory.span(address, len)),
            );
            // A frame is lost while the interface is down.
            bytes += write_spans(&self.tap, &spans).unwrap_or(0);
            frames += 1;
        }
        self.card.replenish();
        self.card.receive.has_used() || self.card.receive.ask_for_call()
    }

    /// A driver skips the checksum of a frame that is marked as valid, but a tap does not.
    /// It does skip one that is marked as unfinished, so the mark is exchanged.
    fn keep_checksum_valid(&self) {
        let (address, len) = self.parts[0];
        let mut start = [0; HEADER + 24];
        self.card.memory.span(address, len).copy_to(&mut start);
        let (header, frame) = start.split_at_mut(HEADER);
        let (protocol, ip_len) = match (header[0], &frame[12..14]) {
            (DATA_VALID, [0x08, 0x00]) => (frame[23], 4 * u16::from(frame[14] & 0xf)),
            (DATA_VALID, [0x86, 0xdd]) => (frame[20], 40),
            _ => return,
        };
        let offset: u16 = match i32::from(protocol) {
            libc::IPPROTO_TCP => 16,
            libc::IPPROTO_UDP => 6,
            _ => return,
        };
        header[0] = NEEDS_CHECKSUM;
        header[6..8].copy_from_slice(&(14 + ip_len).to_le_bytes());
        header[8..10].copy_from_slice(&offset.to_le_bytes());
        self.card.memory.write(address, header);
    }
}

impl Pump for VirtioPump {
    fn attach(&self, watcher: &Watcher) -> io::Result<()> {
        let readable = Interest::READ | Interest::EDGE;
        watcher.add(&self.tap, TAP, readable)?;
        watcher.add(&self.card.receive.call, BACK_END, readable)?;
        watcher.add(&self.card.transmit.call, BACK_END, readable)
    }

    fn turn(&mut self, ready: &mut Ready) -> io::Result<bool> {
        Ok(self.receive() | self.transmit(&mut ready.tap)?)
    }
}
