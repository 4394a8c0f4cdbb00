//! A VMM that sends and receives raw frames on passt's stream socket.

use std::io::{ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::os::unix::net::UnixStream;

use etherparse::{IpHeaders, PacketBuilder, PacketBuilderStep, SlicedPacket};

use crate::net::{TCP_TIMEOUT, resolve};
use crate::{Link, Process};

/// The source of the frames that this module builds.
pub const GUEST_MAC: [u8; 6] = [0x52, 0x54, 0, 0x12, 0x34, 0x56];
/// The translator's address, unless `--mac-addr` changes it.
pub const OUR_MAC: [u8; 6] = [0x9a, 0x55, 0x9a, 0x55, 0x9a, 0x55];

/// A connection to passt's stream socket.
#[derive(Debug)]
pub struct Frames(pub UnixStream);

impl Frames {
    /// Starts passt with `options`, and connects to it.
    #[track_caller]
    pub fn passt(options: &str) -> (Process, Self) {
        let (daemon, socket) = Link::Stream.passt(options);
        (daemon, Self::connect(&socket))
    }

    /// Starts `script` as the user, with one end of a link as its standard input.
    pub fn as_input_of(script: &str) -> (Process, Self) {
        let (ours, theirs) = UnixStream::pair().expect("no descriptor");
        let input = std::os::fd::OwnedFd::from(theirs);
        let process = Process::spawn(crate::user_shell(script).stdin(input));
        (process, Self::new(ours))
    }

    /// Connects to the socket at `path`.
    #[track_caller]
    pub fn connect(path: &str) -> Self {
        Self::new(UnixStream::connect(path).expect("cannot connect to passt"))
    }

    /// Uses a connected socket.
    pub fn new(stream: UnixStream) -> Self {
        stream
            .set_read_timeout(Some(TCP_TIMEOUT))
            .expect("a valid time");
        Self(stream)
    }

    /// Sends one frame.
    #[track_caller]
    pub fn send(&self, frame: &[u8]) {
        (&self.0)
            .write_all(&with_length(frame))
            .expect("passt hung up");
    }

    /// The next frame, which must come within some seconds, or `None` if passt hangs up.
    #[track_caller]
    pub fn receive(&self) -> Option<Vec<u8>> {
        let mut length = [0; 4];
        match (&self.0)
            .read_exact(&mut length)
            .map_err(|error| error.kind())
        {
            Err(ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset) => return None,
            other => other.expect("no frame came"),
        }
        let mut frame = vec![0; u32::from_be_bytes(length) as usize];
        (&self.0)
            .read_exact(&mut frame)
            .expect("the frame is cut short");
        Some(frame)
    }

    /// Skips frames until `pick` makes something of one.
    #[track_caller]
    pub fn find<T>(&self, mut pick: impl FnMut(SlicedPacket<'_>) -> Option<T>) -> T {
        loop {
            let frame = self.receive().expect("passt hung up");
            let packet = SlicedPacket::from_ethernet(&frame).expect("passt sent a malformed frame");
            if let Some(picked) = pick(packet) {
                return picked;
            }
        }
    }

    /// Asks for the gateway's MAC address, and waits for the answer. It follows the answers
    /// to all that was sent before.
    #[track_caller]
    pub fn assert_answers(&self) {
        self.send(&arp_request(crate::HOST4, crate::GATEWAY4));
        let is_reply = |frame: Vec<u8>| frame[12..14] == [8, 6] && frame[20..22] == [0, 2];
        while !is_reply(self.receive().expect("passt hung up")) {}
    }

    /// The payload of the next UDP datagram to `port`.
    #[track_caller]
    pub fn udp_payload(&self, port: u16) -> Vec<u8> {
        self.find(|packet| match packet.transport? {
            etherparse::TransportSlice::Udp(udp) if udp.destination_port() == port => {
                Some(udp.payload().to_vec())
            }
            _ => None,
        })
    }
}

/// A frame as it travels on the socket.
pub fn with_length(frame: &[u8]) -> Vec<u8> {
    [&(frame.len() as u32).to_be_bytes(), frame].concat()
}

/// The Ethernet and IP headers of a frame from the guest.
pub fn ip(from: IpAddr, to: IpAddr) -> PacketBuilderStep<IpHeaders> {
    let ethernet = PacketBuilder::ethernet2(GUEST_MAC, OUR_MAC);
    match (from, to) {
        (IpAddr::V4(from), IpAddr::V4(to)) => ethernet.ipv4(from.octets(), to.octets(), 64),
        (IpAddr::V6(from), IpAddr::V6(to)) => ethernet.ipv6(from.octets(), to.octets(), 64),
        _ => panic!("{from} and {to} differ in IP version"),
    }
}

/// A frame with one datagram from the guest.
pub fn udp(from: impl ToSocketAddrs, to: impl ToSocketAddrs, payload: &[u8]) -> Vec<u8> {
    let (from, to): (SocketAddr, SocketAddr) = (resolve(from), resolve(to));
    let mut frame = Vec::new();
    let headers = ip(from.ip(), to.ip()).udp(from.port(), to.port());
    headers
        .write(&mut frame, payload)
        .expect("the payload is too long");
    frame
}

/// A frame in which the guest at `from` asks for the MAC address of `target`.
pub fn arp_request(from: IpAddr, target: IpAddr) -> Vec<u8> {
    let (IpAddr::V4(from), IpAddr::V4(target)) = (from, target) else {
        panic!("ARP is for IPv4");
    };
    let kind = [8, 6, 0, 1, 8, 0, 6, 4, 0, 1];
    [
        &[0xff; 6][..],
        &GUEST_MAC,
        &kind,
        &GUEST_MAC,
        &from.octets(),
        &[0; 6],
        &target.octets(),
    ]
    .concat()
}
