//! One TCP connection, as a sequence of segments, socket events and clock steps.
//!
//! The guest may send any part of its stream at any time, acknowledge anything and
//! take back its window. No wrong byte passes either way. Unless it was aborted,
//! the connection finishes once the guest behaves, and it leaves the pool empty.

#![no_main]
#![allow(dead_code, reason = "the simulation's tests use the rest")]

#[path = "../../../crates/tcp/tests/simulation/link.rs"]
mod link;
#[path = "../../../crates/tcp/tests/simulation/rig.rs"]
mod rig;
#[path = "../../../crates/tcp/tests/simulation/script.rs"]
mod script;
#[path = "../../../crates/tcp/tests/simulation/socket.rs"]
mod socket;

use std::time::Duration;

use arbitrary::Arbitrary;
use passt_fuzz::{Size, Steps, pattern, pick, sealed_target};
use passt_inany::Family;

use passt_tcp::{Ending, Pool};
use passt_wire::Offloads;

use crate::link::Packet;
use crate::rig::Rig;

#[derive(Arbitrary, Debug)]
struct Setting {
    v6: bool,
    mtu: u8,
    offloads: bool,
    capacity: u8,
    boasts: bool,
    has_short_reach: bool,
    pool: u8,
    peer_opens: bool,
    mss: u8,
    sack: bool,
    upload: (Size, u8),
}

/// A distance from the number that is expected.
#[derive(Arbitrary, Clone, Copy, Debug)]
enum Shift {
    None,
    Near(i8),
    Far(i16),
    Any(i32),
}

impl Shift {
    fn from(self, position: usize) -> i32 {
        (position as i32).wrapping_add(match self {
            Self::None => 0,
            Self::Near(shift) => shift.into(),
            Self::Far(shift) => 4 * i32::from(shift),
            Self::Any(shift) => shift,
        })
    }
}

#[derive(Arbitrary, Debug)]
struct Segment {
    /// Counts from the end of the last segment, not from what was acknowledged.
    follows: bool,
    seq: Shift,
    len: Option<Size>,
    /// Counts from all that was received, not from the last acknowledgement.
    acks_all: bool,
    ack: Shift,
    window: Option<Size>,
    sack: Option<(Shift, Size)>,
}

#[derive(Arbitrary, Debug)]
enum Step {
    /// Joins the batch that the next step of another kind delivers.
    Segment(Segment),
    Deliver,
    Handshake,
    PeerSends(Size),
    PeerReads(Size),
    PeerCloses,
    Room(Option<u8>),
    Wait {
        milliseconds: u16,
    },
    LinkUp,
    Disaster(Disaster),
}

/// What may end the connection early.
#[derive(Arbitrary, Debug)]
enum Disaster {
    GuestResets(Shift),
    SocketFails,
    SocketBreaks,
    Silence { minutes: u8 },
}

/// Positions count from each stream's first byte, and a FIN takes one.
struct Run {
    rig: Rig,
    setting: Setting,
    batch: Vec<Packet>,
    upload: usize,
    /// Of the upload: the end of the last segment, the furthest end, and what is acknowledged.
    cursor: usize,
    furthest: usize,
    confirmed: usize,
    /// Of the download: what the peer sent, the furthest that the guest saw, and what it acknowledged.
    download: usize,
    seen: usize,
    acked: usize,
    may_abort: bool,
    started: std::time::Instant,
}

impl Run {
    fn new(setting: Setting) -> Self {
        let family = Family::ALL[usize::from(setting.v6)];
        let mut rig = Rig::scripted(family, pick(&[1500, 1280, 65520], setting.mtu));
        rig.link.offloads = if setting.offloads {
            Offloads::all()
        } else {
            Offloads::CHECKSUM
        };
        rig.socket.capacity = pick(&[1 << 20, 46_000, 2000], setting.capacity);
        rig.socket.boast = 30_000 * usize::from(setting.boasts);
        rig.socket.reach = setting.has_short_reach.then_some(20_000);
        rig.pool = Pool::new(pick(&[Pool::DEFAULT_LIMIT, 64 << 10, 0], setting.pool));
        if setting.peer_opens {
            rig.peer_connects();
        }
        Self {
            upload: setting.upload.0.get() << (setting.upload.1 % 3),
            started: rig.now,
            rig,
            setting,
            batch: Vec::new(),
            cursor: 0,
            furthest: 0,
            confirmed: 0,
            download: 0,
            seen: 0,
            acked: 0,
            may_abort: false,
        }
    }

    fn handshake(&mut self) {
        let syn = script::syn(
            pick(&[1460, 536, 65495, 1], self.setting.mss),
            self.setting.sack,
        );
        self.rig
            .guest_sends(&[syn.with(|header| header.ack = self.setting.peer_opens)]);
        self.rig.peer_accepts();
    }

    /// A segment with up to `len` bytes from `start` on, and a FIN if that is the end.
    fn segment(&mut self, start: i32, len: usize) -> Packet {
        let mut packet = script::bare().at(start);
        match usize::try_from(start) {
            Ok(start) if start <= self.upload => {
                packet.payload = pattern(start, len.min(self.upload - start));
                self.cursor = start + packet.payload.len();
                packet.header.fin = len > 0 && self.cursor == self.upload;
                self.furthest = self
                    .furthest
                    .max(self.cursor + usize::from(packet.header.fin));
            }
            // Bytes outside the stream must never arrive; those just after it would be taken for it.
            _ if start.unsigned_abs() > 1 << 30 => packet.payload = vec![0xff; len],
            _ => {}
        }
        packet
    }

    fn queue(&mut self, segment: &Segment) {
        let start = segment.seq.from(if segment.follows {
            self.cursor
        } else {
            self.confirmed
        });
        let ack = segment.ack.from(if segment.acks_all {
            self.seen
        } else {
            self.acked
        }) as u32 as usize;
        if ack <= self.seen {
            self.acked = self.acked.max(ack);
        }
        let mut packet = self
            .segment(start, segment.len.map_or(0, Size::get))
            .acking(ack);
        if let Some(window) = segment.window {
            packet.header.window_size = window.get() as u16;
        }
        if let Some((shift, len)) = segment.sack {
            let start = shift.from(ack) as u32 as usize;
            packet = packet.sacking(start..start + len.get());
        }
        self.batch.push(packet);
    }

    fn step(&mut self, step: &Step) {
        if let Step::Segment(segment) = step {
            return self.queue(segment);
        }
        self.rig.guest_sends(&std::mem::take(&mut self.batch));
        match *step {
            Step::Segment(_) | Step::Deliver => {}
            Step::Handshake => self.handshake(),
            Step::PeerSends(len) if self.may_send() => {
                self.rig.peer_sends(&pattern(self.download, len.get()));
                self.download += len.get();
            }
            Step::PeerSends(_) => {}
            Step::PeerReads(len) => self.rig.peer_reads(len.get()),
            Step::PeerCloses => self.rig.peer_closes(),
            Step::Room(room) => self.set_room(room.map(usize::from)),
            Step::Wait { milliseconds } => _ = self.rig.wait(script::ms(milliseconds.into())),
            Step::LinkUp => self
                .rig
                .event(|connection, host| connection.on_link_up(host.now)),
            Step::Disaster(ref disaster) => self.suffer(disaster),
        }
        self.look();
    }

    fn may_send(&self) -> bool {
        let socket = &self.rig.socket;
        !socket.peer_closed && !socket.has_hung_up && self.download < 200_000
    }

    fn set_room(&mut self, room: Option<usize>) {
        self.rig.link.room = room;
        self.rig.event(|_, _| {});
    }

    fn suffer(&mut self, disaster: &Disaster) {
        self.may_abort = true;
        match *disaster {
            Disaster::GuestResets(shift) => self
                .rig
                .guest_sends(&[script::bare().at(shift.from(self.confirmed)).rst()]),
            Disaster::SocketFails => self.rig.peer_resets(),
            Disaster::SocketBreaks => self.rig.socket.broken = true,
            Disaster::Silence { minutes } => {
                self.rig.wait(Duration::from_secs(60) * minutes.into());
            }
        }
    }

    /// Checks what the guest was sent, and returns the positions that each segment covers.
    fn look(&mut self) -> Vec<std::ops::Range<usize>> {
        let mut ranges = Vec::new();
        for packet in self.rig.take() {
            let Packet { header, payload } = &packet;
            let start = header.sequence_number.wrapping_sub((self.rig.isn + 1).0) as usize;
            if header.rst || header.syn {
                continue;
            }
            assert!(
                packet.acked() <= self.furthest,
                "what was not sent is acknowledged"
            );
            assert!(
                packet.acked() >= self.confirmed,
                "an acknowledgement is taken back"
            );
            self.confirmed = packet.acked();
            let end = start + payload.len();
            if header.fin {
                assert!(
                    self.rig.socket.peer_closed && end == self.download,
                    "an early FIN"
                );
            } else if payload.is_empty() {
                continue;
            }
            assert!(
                end <= self.download && *payload == pattern(start, payload.len()),
                "the download is damaged"
            );
            ranges.push(start..end + usize::from(header.fin));
            self.seen = self.seen.max(end + usize::from(header.fin));
        }
        ranges
    }

    /// A guest that has forgotten all that it did not acknowledge, and a peer that reads.
    fn behave(&mut self) {
        if self
            .rig
            .connection
            .as_ref()
            .is_none_or(|connection| connection.is_opening())
        {
            self.handshake();
            self.rig.guest_sends(&[script::bare()]);
        }
        let before = (self.confirmed, self.acked);
        let packet = self
            .segment(self.confirmed as i32, 30_000)
            .acking(self.acked);
        self.rig.guest_sends(&[packet]);
        self.rig.peer_reads(usize::MAX);
        for range in self.look() {
            if range.start <= self.acked {
                self.acked = self.acked.max(range.end);
            }
        }
        if before == (self.confirmed, self.acked) {
            self.rig.wait(Duration::from_secs(2));
        }
    }

    fn finish(mut self) {
        // The handshake's time limit.
        self.may_abort |= self.rig.now - self.started >= Duration::from_secs(120);
        self.step(&Step::Room(None));
        self.behave();
        self.rig.peer_closes();
        // Without SACK, a round may repair only one segment, of as little as 32 bytes.
        let ends = (0..20_000).any(|_| {
            self.behave();
            self.rig.ending.is_some()
        });
        assert!(ends, "stuck: {:?}", self.rig.connection);

        let (uploaded, rig) = (self.rig.uploaded(), self.rig);
        let is_whole = rig.socket.taken == self.upload;
        assert!(
            uploaded.len() <= self.upload && uploaded == pattern(0, uploaded.len()),
            "the upload is damaged"
        );
        assert!(!rig.socket.shut_down || is_whole, "an early shutdown");
        if rig.ending == Some(Ending::Finished) {
            assert!(is_whole, "the upload is incomplete");
            assert!(
                self.may_abort || self.acked == self.download + 1,
                "the download is incomplete"
            );
        } else {
            assert!(self.may_abort, "aborted without a cause");
        }
        assert_eq!((rig.pool.held(), rig.pool.promised()), (0, 0));
    }
}

sealed_target!(check: (Setting, Steps<Step>));

fn check((setting, steps): (Setting, Steps<Step>)) {
    let mut run = Run::new(setting);
    run.handshake();
    steps.0.iter().for_each(|step| run.step(step));
    run.finish();
}
