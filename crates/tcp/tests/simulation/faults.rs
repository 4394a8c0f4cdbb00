//! Whole transfers with smoltcp, under seeded faults.
//!
//! `SIMULATION_SEEDS=FIRST..END` chooses the runs; a failure prints its own.

use std::time::{Duration, Instant};

use etherparse::TcpOptionElement;
use fastrand::Rng;
use passt_inany::Family;
use passt_tap::Offloads;
use passt_tcp::{Ending, Pool, Seq};
use smoltcp::socket::tcp::State;

use crate::link::Packet;
use crate::rig::{GUEST_PORT, Rig};
use crate::stack::Stack;

const STEP: Duration = Duration::from_micros(500);
const TIME_LIMIT: Duration = Duration::from_secs(4 * 3600);

/// One direction of an unreliable link; chances are in thousandths.
#[derive(Default)]
struct Path {
    loss: u32,
    duplication: u32,
    reordering: u32,
    on_the_way: Vec<(Instant, Packet)>,
}

impl Path {
    fn new(rng: &mut Rng) -> Self {
        let mut chance = || rng.choice([0, 0, 10, 50, 100]).unwrap();
        Self {
            loss: chance(),
            duplication: chance(),
            reordering: chance(),
            ..Self::default()
        }
    }

    fn send(&mut self, packet: Packet, now: Instant, rng: &mut Rng) {
        let copies = usize::from(rng.u32(..1000) >= self.loss)
            + usize::from(rng.u32(..1000) < self.duplication);
        for packet in std::iter::repeat_n(packet, copies) {
            let steps = if rng.u32(..1000) < self.reordering {
                rng.u32(2..20)
            } else {
                1
            };
            self.on_the_way.push((now + STEP * steps, packet));
        }
    }

    fn arrivals(&mut self, now: Instant) -> Vec<Packet> {
        self.on_the_way
            .extract_if(.., |(due, _)| *due <= now)
            .map(|(_, packet)| packet)
            .collect()
    }
}

/// Moves the guest's sequence numbers to where the run wants them, and may hide its SACK.
struct Disguise {
    first: u32,
    shift: Option<u32>,
    /// The end of what the guest has sent.
    sent: Seq,
    sack: bool,
}

impl Disguise {
    fn outward(&mut self, mut packet: Packet) -> Packet {
        let header = &mut packet.header;
        if header.syn {
            self.shift
                .get_or_insert(self.first.wrapping_sub(header.sequence_number));
        }
        header.sequence_number = header.sequence_number.wrapping_add(self.shift.unwrap_or(0));
        let end = Seq(header.sequence_number) + packet.payload.len();
        self.sent += end.since(self.sent);
        let is_sack = |option: &_| {
            matches!(
                option,
                TcpOptionElement::SelectiveAcknowledgementPermitted
                    | TcpOptionElement::SelectiveAcknowledgement(..)
            )
        };
        let options: Vec<_> = header
            .options_iterator()
            .flatten()
            .filter(|option| self.sack || !is_sack(option))
            .collect();
        header.set_options(&options).unwrap();
        packet
    }

    /// SACK blocks stay as they are: smoltcp sends them, but reads none.
    fn inward(&self, mut packet: Packet) -> Packet {
        let ack = &mut packet.header.acknowledgment_number;
        // A zero window makes smoltcp forget that it has data to resend.
        if Seq(*ack) < self.sent {
            packet.header.window_size = packet.header.window_size.max(1);
        }
        *ack = ack.wrapping_sub(self.shift.unwrap_or(0));
        packet
    }
}

/// Shown with a run that is replayed alone.
fn trace(time: Duration, way: &str, Packet { header, payload }: &Packet) {
    if seeds().count() == 1 {
        let flags = [
            (header.syn, " SYN"),
            (header.fin, " FIN"),
            (header.rst, " RST"),
        ];
        let flags: String = flags
            .iter()
            .filter(|flag| flag.0)
            .map(|flag| flag.1)
            .collect();
        let (seq, ack, window) = (
            header.sequence_number,
            header.acknowledgment_number,
            header.window_size,
        );
        println!(
            "{time:?} {way} guest:{flags} {seq}+{} ack {ack} window {window}",
            payload.len()
        );
    }
}

fn seeds() -> std::ops::Range<u64> {
    let seeds = std::env::var("SIMULATION_SEEDS").unwrap_or("0..400".into());
    let (first, end) = seeds.split_once("..").expect("FIRST..END");
    first.parse().unwrap()..end.parse().unwrap()
}

struct Run {
    rng: Rng,
    rig: Rig,
    stack: Stack,
    disguise: Disguise,
    /// From the guest, and to it.
    paths: [Path; 2],
    data: [Vec<u8>; 2],
    written: [usize; 2],
    downloaded: Vec<u8>,
    /// The chance, in hundredths, that an application acts in a step; how much it moves at most.
    diligence: u32,
    gulp: usize,
    link_is_narrow: bool,
    start: Instant,
}

impl Run {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let mtu = rng.choice([1280, 1500, 1500, 9000, 65520]).unwrap();
        let mut rig = Rig::new(rng.choice(Family::ALL).unwrap(), mtu);
        let mut near_wrap = || u32::MAX - rng.u32(..100_000);
        let (first, isn) = (near_wrap(), near_wrap());
        rig.isn = Seq(isn);
        rig.link.offloads = if rng.bool() {
            Offloads::all()
        } else {
            Offloads::empty()
        };
        rig.socket.capacity = rng.choice([2000, 46_000, 1 << 20]).unwrap();
        rig.socket.boast = rng.choice([0, 0, 30_000]).unwrap();
        rig.socket.reach = rng.bool().then_some(20_000);
        rig.pool = Pool::new(
            rng.choice([0, 64 << 10, Pool::DEFAULT_LIMIT, Pool::DEFAULT_LIMIT])
                .unwrap(),
        );
        let stack = Stack::new(rig.route, mtu, rng.choice([3000, 65_000, 300_000]).unwrap());
        let data = [(); 2].map(|()| {
            let longest = rng.choice([1, 3000, 200_000]).unwrap();
            let mut bytes = vec![0; rng.usize(..longest)];
            rng.fill(&mut bytes);
            bytes
        });
        Self {
            disguise: Disguise {
                first,
                shift: None,
                sent: Seq(first),
                sack: rng.u32(..4) > 0,
            },
            paths: [Path::new(&mut rng), Path::new(&mut rng)],
            diligence: rng.choice([20, 100]).unwrap(),
            gulp: rng.choice([3000, 200_000]).unwrap(),
            link_is_narrow: rng.u32(..4) == 0,
            start: rig.now,
            written: [0; 2],
            downloaded: Vec::new(),
            data,
            rng,
            rig,
            stack,
        }
    }

    /// How many bytes an application moves in this step.
    fn gulp(&mut self) -> usize {
        if self.rng.u32(..100) < self.diligence {
            self.rng.usize(1..self.gulp)
        } else {
            0
        }
    }

    /// Returns whether the guest's application has more that it could do at once.
    fn run_guest_application(&mut self) -> bool {
        let (to_write, to_read, upload) = (self.gulp(), self.gulp(), &self.data[0]);
        let socket = self.stack.socket();
        if socket.may_send() {
            let rest = &upload[self.written[0]..];
            self.written[0] += socket
                .send_slice(&rest[..rest.len().min(to_write)])
                .unwrap();
            // In LAST-ACK smoltcp ignores window updates, so it must not get there with data.
            let is_safe = socket.state() != State::CloseWait || socket.send_queue() == 0;
            if self.written[0] == upload.len() && is_safe {
                socket.close();
            }
        }
        let mut buffer = vec![0; to_read.min(socket.recv_queue())];
        let read = socket.recv_slice(&mut buffer).unwrap_or(0);
        self.downloaded.extend(&buffer[..read]);
        (socket.can_send() && self.written[0] < upload.len()) || socket.can_recv()
    }

    /// The same for the peer.
    fn run_peer(&mut self) -> bool {
        let (to_write, to_read) = (self.gulp(), self.gulp());
        let Some(connection) = &self.rig.connection else {
            return false;
        };
        if connection.unanswered_syn().is_some() {
            if to_write > 0 {
                self.rig.peer_accepts();
            }
            return true;
        }
        if to_write > 0 && !self.rig.socket.peer_closed {
            let rest = &self.data[1][self.written[1]..];
            self.written[1] += rest.len().min(to_write);
            self.rig.socket.peer_closed =
                rest.is_empty() || (rest.len() <= to_write && self.rng.bool());
            self.rig.peer_sends(&rest[..rest.len().min(to_write)]);
        }
        self.rig.peer_reads(to_read);
        !self.rig.socket.peer_closed
            || !self.rig.socket.queued.is_empty()
            || self.rig.socket.awaits_room
    }

    fn step(&mut self) {
        let now = self.rig.now;
        let mut is_busy = self.link_is_narrow && self.rig.link.room == Some(0);
        if self.link_is_narrow {
            self.rig.link.room = Some(self.rng.usize(..4));
        }
        self.rig.guest_sends(&self.paths[0].arrivals(now));
        is_busy |= self.run_peer();
        for packet in self.rig.take() {
            trace(now - self.start, "to", &packet);
            self.paths[1].send(packet, now, &mut self.rng);
        }
        let arrivals = self.paths[1].arrivals(now);
        is_busy |= self.run_guest_application() || !arrivals.is_empty();
        arrivals
            .into_iter()
            .for_each(|packet| self.stack.receive(self.disguise.inward(packet)));
        let (sent, guest_delay) = self.stack.poll(now - self.start);
        for packet in sent {
            trace(now - self.start, "from", &packet);
            self.paths[0].send(self.disguise.outward(packet), now, &mut self.rng);
        }
        is_busy |= self.rig.link.room == Some(0)
            || self.paths.iter().any(|path| !path.on_the_way.is_empty());
        let next = guest_delay
            .into_iter()
            .chain(self.rig.deadline().map(|deadline| deadline - now))
            .min();
        self.rig
            .wait(next.filter(|_| !is_busy).unwrap_or(STEP).max(STEP));
    }

    fn is_over(&mut self) -> bool {
        let socket = self.stack.socket();
        matches!(socket.state(), State::Closed | State::TimeWait)
            && !socket.can_recv()
            && self.rig.connection.is_none()
    }

    fn check(mut self) {
        if self.rng.bool() {
            self.stack.connect();
        } else {
            self.stack.socket().listen(GUEST_PORT).unwrap();
            self.rig.peer_connects();
        }
        while !self.is_over() {
            self.step();
            let state = self.stack.socket().state();
            assert!(
                self.rig.now - self.start < TIME_LIMIT,
                "stuck: guest in {state}, {:?}",
                self.rig.connection
            );
        }
        self.rig.socket.drain(usize::MAX);
        assert_eq!(self.rig.ending, Some(Ending::Finished));
        assert!(
            self.rig.socket.delivered == self.data[0],
            "the upload is damaged"
        );
        assert!(self.downloaded == self.data[1], "the download is damaged");
        assert!(
            self.rig.socket.incoming.is_empty(),
            "unread data would make closing a reset"
        );
        assert_eq!((self.rig.pool.held(), self.rig.pool.promised()), (0, 0));
    }
}

#[test]
fn streams_survive_faults_and_leave_nothing_behind() {
    for seed in seeds() {
        let passed = std::panic::catch_unwind(|| Run::new(seed).check()).is_ok();
        assert!(
            passed,
            "to replay this run: SIMULATION_SEEDS={seed}..{}",
            seed + 1
        );
    }
}
