//! An engine between a guest that the fuzzer plays and servers on the sealed loopback.

use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv6Addr, TcpListener, TcpStream, UdpSocket};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use arbitrary::Arbitrary;
use etherparse::{IpNumber, NetSlice, SlicedPacket, TransportSlice};
use nix::sys::eventfd::EventFd;
use nix::sys::socket::{setsockopt, sockopt};
use passt_engine::{Config, Engine};
use passt_inany::{Addr, Family, Port};
use passt_rules::{Action, Forward, HostView, Protocol, Resolver};
use passt_tap::{Batch, Bytes, ETHERNET_HEADER, Full, Interest, Link, Offload, Span, Watcher};

use crate::frames::{self, Place, address};
use crate::{Blob, Damage, Size, copy, pattern, pick};

/// Echoes TCP and UDP. It is the port of DNS, so that this server is also the resolver.
const ECHO: u16 = 53;
/// Has servers that the policy keeps the guest from.
const DENIED: u16 = 9;
const FORWARDED: u16 = 8080;
const PORTS: [u16; 8] = [ECHO, 4000, DENIED, FORWARDED, 4001, 67, 547, 0];
/// Leads to the resolver, by its index for [`address`].
const DNS_FORWARD: u8 = 2;

/// Two ends, as indices of addresses and ports. All zeros lead from the guest to the echo server.
#[derive(Arbitrary, Clone, Copy, Debug)]
pub struct Ends {
    v6: bool,
    addresses: u8,
    ports: u8,
}

/// A TCP segment, with numbers relative to those that are expected.
#[derive(Arbitrary, Debug)]
pub struct Segment {
    flags: u8,
    shifts: Option<(i16, i16)>,
    window: u16,
    options: Blob<40>,
    len: Option<Size>,
}

#[derive(Arbitrary, Debug)]
pub enum Message {
    Tcp(Ends, Segment),
    Udp(Ends, Blob<40>, Size),
    Ping(Ends, Size),
    Other(Ends, u8, Blob<255>),
    /// The rest are about a frame that the guest was sent, counted from the last.
    Answer(u8, Segment),
    Refuse(u8),
}

#[derive(Arbitrary, Debug)]
pub enum Packing {
    Whole,
    Damaged(Damage),
    Offloaded(Size),
    Fragments { len: u8, reversed: bool },
}

#[derive(Arbitrary, Debug)]
pub enum Step {
    Guest(Message, Packing),
    Raw(Blob<255>),
    Turn,
    /// The guest has room for this many frames more.
    Room(Option<u8>),
    PeerConnects {
        v6: bool,
    },
    PeerSendsDatagram {
        v6: bool,
        len: Size,
    },
    PeerSends {
        which: u8,
        len: Size,
    },
    PeerCloses {
        which: u8,
        resets: bool,
    },
}

#[derive(Default)]
struct Wire {
    from_guest: Vec<(Vec<u8>, Offload)>,
    to_guest: Vec<Vec<u8>>,
    room: Option<u8>,
}

struct FakeLink(Arc<Mutex<Wire>>, Arc<EventFd>);

impl Link for FakeLink {
    fn attach(&mut self, watcher: Watcher) -> io::Result<()> {
        watcher.add(&self.1, 0, Interest::READ | Interest::EDGE)
    }

    fn receive(&mut self, deliver: &mut dyn FnMut(&Batch<'_>)) -> bool {
        let frames = std::mem::take(&mut self.0.lock().unwrap().from_guest);
        for frames in frames.chunks(Batch::MAX_FRAMES) {
            let mut batch = Batch::new();
            for (index, (frame, offload)) in frames.iter().enumerate() {
                let pieces = frame.split_at((index * 7).min(frame.len()));
                batch
                    .push(*offload, <[_; 2]>::from(pieces).map(Span::from))
                    .unwrap();
            }
            deliver(&batch);
        }
        false
    }

    fn send(&mut self, frame: Bytes<'_>, _: Offload) -> Result<(), Full> {
        let (mut wire, frame) = (self.0.lock().unwrap(), copy(frame));
        if let Some(room) = &mut wire.room {
            *room = room.checked_sub(1).ok_or(Full)?;
        }
        frames::verify(&frame);
        wire.to_guest.push(frame);
        Ok(())
    }
}

struct Server(TcpListener, UdpSocket);

impl Server {
    fn new(port: u16) -> Self {
        let at = (Ipv6Addr::UNSPECIFIED, port);
        let server = Self(TcpListener::bind(at).unwrap(), UdpSocket::bind(at).unwrap());
        server.0.set_nonblocking(true).unwrap();
        server.1.set_nonblocking(true).unwrap();
        server
    }
}

/// The host's end of a connection. Dropping it resets, which leaves nothing for the next run.
struct Peer(TcpStream);

impl Peer {
    fn new(stream: TcpStream) -> Self {
        let linger = nix::libc::linger {
            l_onoff: 1,
            l_linger: 0,
        };
        setsockopt(&stream, sockopt::Linger, &linger).unwrap();
        stream.set_nonblocking(true).unwrap();
        Self(stream)
    }
}

pub struct Network {
    peers: Vec<Peer>,
    pub engine: Engine,
    wire: Arc<Mutex<Wire>>,
    kick: Arc<EventFd>,
    echo: Server,
    denied: Server,
    buffer: Vec<u8>,
}

fn config(mtu: u16) -> Config {
    let mut config = Config::default();
    config.guest = frames::guest_config();
    config.guest.mtu = Some(mtu);
    config
        .policy
        .push(Action::Deny, format!("any:{DENIED}").parse().unwrap());
    for family in Family::ALL {
        let alias = |index| Some(address(family == Family::V6, index).into());
        let aliases = &mut config.translation.aliases[family];
        (aliases.guest, aliases.ours) = (alias(0), alias(1));
        (aliases.host_loopback, aliases.dns_forward) = (alias(1), alias(DNS_FORWARD));
    }
    config
}

fn loopback(v6: bool) -> IpAddr {
    address(v6, 5)
}

impl Network {
    /// `mtu` is an index.
    pub fn new(mtu: u8) -> Self {
        let (wire, kick) = (Arc::default(), Arc::new(EventFd::new().unwrap()));
        let link = FakeLink(Arc::clone(&wire), kick.clone());
        let config = config(pick(&[65520, 1500, 1280], mtu));
        let mut engine = Engine::new(config, Some(Box::new(link)), None).unwrap();
        let resolvers = Family::ALL.map(|family| Resolver::new(Addr::loopback(family), 0));
        let mut host = HostView::default();
        host.resolvers = resolvers.into();
        engine.set_host(host);
        let forward = |protocol| {
            let mut rule = Forward::new(protocol, Port(FORWARDED), Port(FORWARDED));
            rule.best_effort = true;
            rule
        };
        engine
            .set_forwards(&[Protocol::Tcp, Protocol::Udp].map(forward), &[])
            .unwrap();
        Self {
            peers: Vec::new(),
            engine,
            wire,
            kick,
            echo: Server::new(ECHO),
            denied: Server::new(DENIED),
            buffer: vec![0; 1 << 16],
        }
    }

    /// Failures of the peers' sockets are ignored: the fuzzer is free to break those.
    pub fn step(&mut self, step: Step) {
        match step {
            Step::Guest(message, packing) => {
                if let Some((from, to, protocol, payload)) = self.compose(message) {
                    self.pack(from, to, protocol, &payload, packing);
                }
            }
            Step::Raw(frame) => self.push(frame.0, Offload::default()),
            Step::Turn => self.settle(),
            Step::Room(room) => self.wire.lock().unwrap().room = room,
            Step::PeerConnects { v6 } => {
                let stream = TcpStream::connect((loopback(v6), FORWARDED));
                self.peers.extend(stream.map(Peer::new));
                self.settle();
            }
            Step::PeerSendsDatagram { v6, len } => {
                let _ = self
                    .echo
                    .1
                    .send_to(&pattern(0, len.get()), (loopback(v6), FORWARDED));
            }
            Step::PeerSends { which, len } => {
                if let Some(Peer(stream)) = self.peers.get_mut(usize::from(which % 4)) {
                    let _ = stream.write(&pattern(0, len.get()));
                }
            }
            Step::PeerCloses { which, resets } => match usize::from(which % 4) {
                index if index >= self.peers.len() => {}
                index if resets => drop(self.peers.remove(index)),
                index => drop(self.peers[index].0.shutdown(std::net::Shutdown::Write)),
            },
        }
    }

    fn push(&mut self, frame: Vec<u8>, offload: Offload) {
        self.wire.lock().unwrap().from_guest.push((frame, offload));
    }

    fn compose(&self, message: Message) -> Option<(IpAddr, IpAddr, IpNumber, Vec<u8>)> {
        let wire = self.wire.lock().unwrap();
        let sent = |back: u8| wire.to_guest.iter().nth_back(usize::from(back % 8));
        let between = |ends: Ends, protocol, payload| {
            let [from, to] = [ends.addresses >> 4, ends.addresses ^ 1];
            Some((
                address(ends.v6, from),
                address(ends.v6, to),
                protocol,
                payload,
            ))
        };
        let ports =
            |ends: Ends| [(ends.ports >> 4) ^ 1, ends.ports].map(|index| pick(&PORTS, index));
        let icmp = |v6, [old, new]: [u8; 2]| match v6 {
            false => (IpNumber::ICMP, old),
            true => (IpNumber::IPV6_ICMP, new),
        };
        match message {
            Message::Tcp(ends, segment) => {
                between(ends, IpNumber::TCP, segment.bytes(ports(ends), [0; 2]))
            }
            Message::Udp(ends, head, len) => {
                let ([from, to], payload) = (ports(ends), [head.0, pattern(0, len.get())].concat());
                between(ends, IpNumber::UDP, frames::datagram(from, to, &payload))
            }
            Message::Ping(ends, len) => {
                let (protocol, kind) = icmp(ends.v6, [8, 128]);
                between(
                    ends,
                    protocol,
                    [
                        vec![kind, 0, 0, 0, 0, ends.ports, 0, 1],
                        pattern(0, len.get()),
                    ]
                    .concat(),
                )
            }
            Message::Other(ends, protocol, payload) => between(ends, IpNumber(protocol), payload.0),
            Message::Answer(back, segment) => {
                let packet = SlicedPacket::from_ethernet(sent(back)?).unwrap();
                let (from, to) = reversed(&packet)?;
                let (protocol, payload) = segment.answering(packet.transport?)?;
                Some((from, to, protocol, payload))
            }
            Message::Refuse(back) => {
                let frame = sent(back)?;
                let (from, to) = reversed(&SlicedPacket::from_ethernet(frame).unwrap())?;
                let (protocol, kind) = icmp(from.is_ipv6(), [3, 1]);
                let header = [kind, 3 + u8::from(from.is_ipv6()), 0, 0, 0, 0, 0, 0];
                Some((
                    from,
                    to,
                    protocol,
                    [&header, &frame[ETHERNET_HEADER..frame.len().min(200)]].concat(),
                ))
            }
        }
    }

    fn pack(
        &mut self,
        from: IpAddr,
        to: IpAddr,
        protocol: IpNumber,
        payload: &[u8],
        packing: Packing,
    ) {
        let (whole, plain) = (
            frames::packet(from, to, protocol, payload),
            Offload::default(),
        );
        match packing {
            Packing::Whole => self.push(whole, plain),
            Packing::Damaged(damage) => self.push(damage.apply(whole), plain),
            Packing::Offloaded(size) => {
                // Links never report a size of zero.
                let gso = passt_tap::Gso::Udp(size.get().max(1) as u16);
                self.push(whole, plain.segmented(gso, 0));
            }
            Packing::Fragments { len, reversed } => {
                let len = (8 * usize::from(len) + 8).max((payload.len() / 64) & !7);
                let mut pieces: Vec<_> = (0..).step_by(len).zip(payload.chunks(len)).collect();
                if reversed {
                    pieces.reverse();
                }
                for (offset, piece) in pieces {
                    let place = Place {
                        id: 1,
                        offset: offset as u16,
                        more: offset + len < payload.len(),
                    };
                    self.push(frames::build(from, to, protocol, piece, Some(place)), plain);
                }
            }
        }
    }

    /// Lets the engine and the servers work until they have nothing to do.
    pub fn settle(&mut self) {
        self.kick.write(1).unwrap();
        let comes_to_rest = (0..20_000).any(|_| {
            let now = Instant::now();
            self.engine.turn(Some(now)).unwrap();
            while self.engine.next_event().is_some() {}
            let served = self.serve();
            !served
                && self
                    .engine
                    .next_deadline()
                    .is_none_or(|due| due > Instant::now())
                && !self.is_readable()
        });
        assert!(comes_to_rest, "the engine spins");
    }

    fn is_readable(&self) -> bool {
        use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
        let fd = PollFd::new(std::os::fd::AsFd::as_fd(&self.engine), PollFlags::POLLIN);
        poll(&mut [fd], PollTimeout::ZERO) == Ok(1)
    }

    /// Returns whether the servers had work.
    fn serve(&mut self) -> bool {
        let (buffer, mut served) = (&mut self.buffer, false);
        while let Ok((stream, _)) = self.echo.0.accept() {
            self.peers.push(Peer::new(stream));
        }
        while let Ok((len, from)) = self.echo.1.recv_from(buffer) {
            // As a DNS message, it is now a response.
            buffer[2] |= 0x80;
            served |= self.echo.1.send_to(&buffer[..len], from).is_ok();
        }
        for Peer(stream) in &mut self.peers {
            if let Ok(len @ 1..) = stream.read(buffer) {
                served |= stream.write(&buffer[..len]).is_ok();
            }
        }
        served
    }

    /// Asserts that the policy has held, and that the engine still carries traffic.
    pub fn assert_sound(&mut self) {
        const PORT: u16 = 4002;
        const TEXT: &[u8] = b"\xff\xff\xff still there?";
        self.step(Step::Room(None));
        self.settle();
        assert!(
            self.denied.0.accept().is_err(),
            "a denied connection was made"
        );
        assert!(
            self.denied.1.recv(&mut []).is_err(),
            "a denied datagram arrived"
        );
        assert!(
            self.engine
                .flows(None)
                .all(|flow| flow.guest.addr.family() == flow.guest_peer.addr.family())
        );

        self.wire.lock().unwrap().to_guest.clear();
        let question = frames::datagram(PORT, ECHO, TEXT);
        self.pack(
            address(false, 0),
            address(false, 1),
            IpNumber::UDP,
            &question,
            Packing::Whole,
        );
        let is_echo = |frame: &Vec<u8>| frame.windows(TEXT.len()).any(|window| window == TEXT);
        let is_echoed = (0..1000).any(|_| {
            self.settle();
            self.wire.lock().unwrap().to_guest.iter().any(is_echo)
        });
        assert!(is_echoed, "a new flow is not carried");
    }
}

/// The source and the destination of an answer to `packet`.
fn reversed(packet: &SlicedPacket<'_>) -> Option<(IpAddr, IpAddr)> {
    match packet.net.as_ref()? {
        NetSlice::Ipv4(ip) => Some((
            ip.header().destination().into(),
            ip.header().source().into(),
        )),
        NetSlice::Ipv6(ip) => Some((
            ip.header().destination().into(),
            ip.header().source().into(),
        )),
        NetSlice::Arp(_) => None,
    }
}

impl Segment {
    fn payload(&self) -> Vec<u8> {
        pattern(0, self.len.map_or(0, Size::get))
    }

    fn bytes(&self, ports: [u16; 2], [seq, ack]: [u32; 2]) -> Vec<u8> {
        let shifts = self.shifts.unwrap_or_default();
        let numbers = [(seq, shifts.0), (ack, shifts.1)]
            .map(|(number, shift)| number.wrapping_add_signed(shift.into()).to_be_bytes());
        let options = &self.options.0[..self.options.0.len() & !3];
        let control = u16::from_be_bytes([(20 + options.len() as u8) << 2, self.flags]);
        let rest = [control, self.window, 0, 0].map(u16::to_be_bytes);
        let ports = ports.map(u16::to_be_bytes);
        [
            ports.as_flattened(),
            numbers.as_flattened(),
            rest.as_flattened(),
            options,
            &self.payload(),
        ]
        .concat()
    }

    /// To a datagram, the answer is a datagram of this length.
    fn answering(&self, sent: TransportSlice<'_>) -> Option<(IpNumber, Vec<u8>)> {
        match sent {
            TransportSlice::Tcp(tcp) => {
                let len = tcp.payload().len() as u32 + u32::from(tcp.syn() || tcp.fin());
                let seq = tcp.acknowledgment_number();
                let numbers = [seq, tcp.sequence_number().wrapping_add(len)];
                Some((
                    IpNumber::TCP,
                    self.bytes([tcp.destination_port(), tcp.source_port()], numbers),
                ))
            }
            TransportSlice::Udp(udp) => Some((
                IpNumber::UDP,
                frames::datagram(udp.destination_port(), udp.source_port(), &self.payload()),
            )),
            _ => None,
        }
    }
}
