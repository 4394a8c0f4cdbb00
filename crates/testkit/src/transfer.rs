//! Transfers whose every byte is checked.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::time::Duration;

use nix::sys::socket::{setsockopt, sockopt};
use socket2::SockRef;

use crate::{Task, background};

/// 1,048,576 bytes.
pub const MIB: usize = 1 << 20;

/// `len` random bytes, different on each call.
pub fn noise(len: usize) -> Vec<u8> {
    // Repeating is quick in a debug build, and no buffer's size is a multiple of this prime.
    const PERIOD: usize = 262_147;
    let mut period = vec![0; len.min(PERIOD)];
    fastrand::Rng::new().fill(&mut period);
    let mut bytes = period.repeat(len.div_ceil(PERIOD));
    bytes.truncate(len);
    bytes
}

/// The next connection, which must come within some seconds.
#[track_caller]
pub fn accept(listener: &TcpListener) -> TcpStream {
    listener.accept().expect("nobody connected").0
}

/// Writes `data` and then ends that direction.
#[track_caller]
pub fn send_all(mut stream: &TcpStream, data: &[u8]) {
    stream.write_all(data).expect("cannot send");
    stream
        .shutdown(Shutdown::Write)
        .expect("cannot end the stream");
}

/// Everything up to a clean end of stream.
#[track_caller]
pub fn read_all(mut stream: &TcpStream) -> Vec<u8> {
    let mut data = Vec::new();
    if let Err(error) = stream.read_to_end(&mut data) {
        panic!("no end of stream after {} bytes: {error}", data.len());
    }
    data
}

/// Compares without printing megabytes.
#[track_caller]
pub fn assert_same(got: &[u8], sent: &[u8]) {
    if got != sent {
        let right = got.iter().zip(sent).take_while(|(a, b)| a == b).count();
        panic!(
            "got {} bytes of {}, and the first {right} are right",
            got.len(),
            sent.len()
        );
    }
}

/// Bytes on their way, which nobody reads until [`Transfer::finish`].
#[derive(Debug)]
#[must_use = "nothing is checked before `finish`"]
pub struct Transfer {
    sender: Task<Vec<u8>>,
    sink: TcpStream,
}

impl Transfer {
    /// Starts to send `len` random bytes into `source`, followed by the end of the stream.
    pub fn start(source: &TcpStream, sink: &TcpStream, len: usize) -> Self {
        let [source, sink] = [source, sink].map(|end| end.try_clone().expect("no descriptor"));
        let sender = background(move || {
            let data = noise(len);
            send_all(&source, &data);
            data
        });
        Self { sender, sink }
    }

    /// Reads from the sink, which must give exactly those bytes and a clean end.
    #[track_caller]
    pub fn finish(self) {
        assert_same(&read_all(&self.sink), &self.sender.join());
    }
}

/// A whole [`Transfer`].
#[track_caller]
pub fn transfer(source: &TcpStream, sink: &TcpStream, len: usize) {
    Transfer::start(source, sink, len).finish();
}

/// A [`transfer`] each way at once.
#[track_caller]
pub fn exchange((near, far): (TcpStream, TcpStream), len: usize) {
    let back = Transfer::start(&far, &near, len);
    let back = background(|| back.finish());
    transfer(&near, &far, len);
    back.join();
}

/// Passes a short message each way, and leaves the connection open.
#[track_caller]
pub fn chat((near, far): &(TcpStream, TcpStream)) {
    for (mut source, mut sink) in [(near, far), (far, near)] {
        let (sent, mut got) = (noise(100), [0; 100]);
        source.write_all(&sent).expect("cannot send");
        sink.read_exact(&mut got).expect("the message is lost");
        assert_same(&got, &sent);
    }
}

/// Closes with a reset.
pub fn abort(stream: TcpStream) {
    SockRef::from(&stream)
        .set_linger(Some(Duration::ZERO))
        .expect("a TCP socket");
}

/// The next thing to read must be a reset.
#[track_caller]
pub fn assert_reset(mut stream: &TcpStream) {
    let read = stream.read(&mut [0]).map_err(|error| error.kind());
    assert_eq!(read, Err(ErrorKind::ConnectionReset));
}

/// The next datagram, which must come within some seconds, and its source.
#[track_caller]
pub fn receive(socket: &UdpSocket) -> (Vec<u8>, SocketAddr) {
    let mut datagram = vec![0; 1 << 16];
    let (len, source) = socket.recv_from(&mut datagram).expect("no datagram");
    datagram.truncate(len);
    (datagram, source)
}

/// Sends `len` random bytes from a connected client and echoes them. Returns whom the server saw.
#[track_caller]
pub fn round_trip(client: &UdpSocket, server: &UdpSocket, len: usize) -> SocketAddr {
    let sent = noise(len);
    client.send(&sent).expect("cannot send");
    let (got, source) = receive(server);
    assert_same(&got, &sent);
    server.send_to(&got, source).expect("cannot answer");
    assert_same(&receive(client).0, &sent);
    source
}

/// Sends `whole` in datagrams of `segment` bytes, in one call if the kernel can. Before Linux
/// 6.11 it cannot on an interface without checksum offload.
#[track_caller]
pub fn send_segmented(source: &UdpSocket, whole: &[u8], segment: usize) {
    setsockopt(source, sockopt::UdpGsoSegment, &(segment as i32)).expect("no UDP_SEGMENT");
    let sent = source.send(whole);
    setsockopt(source, sockopt::UdpGsoSegment, &0).expect("no UDP_SEGMENT");
    if let Err(error) = sent {
        assert_eq!(error.raw_os_error(), Some(nix::libc::EIO));
        for datagram in whole.chunks(segment) {
            source.send(datagram).expect("cannot send");
        }
    }
}

/// `text` must hold every one of `facts`.
#[track_caller]
pub fn assert_contains(text: &str, facts: &[&str]) {
    for fact in facts {
        assert!(text.contains(fact), "no {fact:?} in:\n{text}");
    }
}
