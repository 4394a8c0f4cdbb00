//! However a connection ends, acknowledged bytes arrive, and only a whole stream ends cleanly.

use std::io::{ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, TcpStream};
use std::os::fd::AsRawFd;

use passt_testkit::*;

pub(crate) const LOOPBACKS: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::LOCALHOST),
    IpAddr::V6(Ipv6Addr::LOCALHOST),
];

/// The way that connections take.
#[derive(Clone, Copy)]
pub(crate) enum Path {
    Link(Link),
    Bypass,
}

/// Runs each function as a test on every link and in pasta's bypass.
macro_rules! on_every_path {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            use passt_testkit::Link::*;
            use $crate::tcp::endings::Path::*;

            $crate::tcp::endings::on_every_path!(@each $test: tap Link(Tap), stream Link(Stream), vhost_user Link(VhostUser),
                plain_vhost_user Link(PlainVhostUser), bypass Bypass);
        }
    )+};
    (@each $test:ident: $($name:ident $path:expr),+) => {$(
        #[test]
        #[ignore = "needs root, for a lab"]
        fn $name() {
            passt_testkit::lab(|| super::$test($path));
        }
    )+};
}
pub(crate) use on_every_path;

impl Path {
    /// Readers have small buffers, so that most of what is acknowledged is still with us.
    pub(crate) fn start(self) -> Guest {
        let enlarge_buffers = |net: &Net| {
            net.sysctl("net.ipv4.tcp_rmem", "4096 1048576 1048576");
            net.sysctl("net.ipv4.tcp_wmem", "4096 1048576 1048576");
        };
        // Accepted sockets inherit the sizes that their listener had.
        [HOST, REMOTE].into_iter().for_each(enlarge_buffers);
        let guest = match self {
            Self::Link(link) => Guest::start(link, "--mtu 1500 -t 8000"),
            Self::Bypass => Guest::pasta("-t 8000 -T 8001"),
        };
        enlarge_buffers(&guest);
        guest
    }

    /// A connection that the guest opens and one that it accepts, in different IP versions.
    /// The guest's ends come first.
    pub(crate) fn connections(self, guest: &Guest) -> [(TcpStream, TcpStream); 2] {
        let (peer, server, published) = match self {
            Self::Link(_) => (REMOTE, (FAR6, 8001), (HOST4, 8000)),
            Self::Bypass => (HOST, (LOOPBACKS[1], 8001), (LOOPBACKS[0], 8000)),
        };
        let (near, far) = pair((guest, server), (peer, server));
        let (client, served) = pair((peer, published), (guest, (any(published.0), 8000)));
        [(near, far), (served, client)]
    }

    /// Runs `check` with each end of each kind of connection as the first.
    fn check_each_end(self, check: fn(&Guest, TcpStream, TcpStream)) {
        let guest = self.start();
        for (near, far) in self.connections(&guest) {
            check(&guest, near, far);
        }
        for (near, far) in self.connections(&guest) {
            check(&guest, far, near);
        }
    }
}

type Place<'a> = (&'a Net, (IpAddr, u16));

/// A connection whose ends take only some kilobytes until they are read.
fn pair((client, to): Place<'_>, (server, at): Place<'_>) -> (TcpStream, TcpStream) {
    let listener = server.listen(at);
    let near = client.socket(to.0, socket2::Type::STREAM);
    for socket in [(&listener).into(), socket2::SockRef::from(&near)] {
        socket.set_recv_buffer_size(16_384).unwrap();
    }
    near.connect(&std::net::SocketAddr::from(to).into())
        .unwrap();
    let ends = (near.into(), accept(&listener));
    chat(&ends);
    ends
}

#[allow(unsafe_code, reason = "socket2 lacks this request")]
pub(crate) fn unacknowledged(stream: &TcpStream) -> usize {
    let mut count: libc::c_int = 0;
    // SAFETY: the request writes an `int`.
    let result = unsafe { libc::ioctl(stream.as_raw_fd(), libc::TIOCOUTQ, &mut count) };
    assert_eq!(result, 0);
    count as usize
}

/// Sends far more than the other end has room for, and waits until all is acknowledged.
pub(crate) fn send_acknowledged(mut stream: &TcpStream) -> Vec<u8> {
    let data = noise(200_000);
    stream.write_all(&data).unwrap();
    eventually("all is acknowledged", || unacknowledged(stream) == 0);
    data
}

/// The stream must give exactly `data`, and then a reset.
#[track_caller]
pub(crate) fn assert_reset_after(mut stream: &TcpStream, data: &[u8]) {
    let mut got = Vec::new();
    let end = stream.read_to_end(&mut got).map_err(|error| error.kind());
    assert_same(&got, data);
    assert_eq!(end, Err(ErrorKind::ConnectionReset));
}

on_every_path!(
    a_reset_follows_the_data_to_a_reader_that_pauses,
    a_stream_that_was_closed_before_a_reset_ends_cleanly,
    a_late_word_to_a_closed_sender_does_not_cost_its_data,
    a_side_that_is_blocked_in_writing_is_reset,
    data_and_a_reset_may_precede_the_handshake_with_the_guest,
);

fn a_reset_follows_the_data_to_a_reader_that_pauses(path: Path) {
    let guest = path.start();
    let sockets = || {
        sh(&format!("ls -l {}", guest.daemon.proc("fd")))
            .matches("socket:")
            .count()
    };
    let swapped = path.connections(&guest).map(|(near, far)| (far, near));
    let mut readers = Vec::new();
    for (source, sink) in path.connections(&guest).into_iter().chain(swapped) {
        readers.push((send_acknowledged(&source), sink));
        abort(source);
    }
    let open = sockets();
    // With the second that follows, longer than a side that writes is waited for.
    pause(2500);
    guest.daemon.assert_idle();
    for (data, sink) in readers {
        assert_reset_after(&sink, &data);
    }
    let each = if matches!(path, Path::Bypass) { 2 } else { 1 };
    eventually("the sockets are closed", || sockets() <= open - 4 * each);
}

fn a_stream_that_was_closed_before_a_reset_ends_cleanly(path: Path) {
    path.check_each_end(|_, source, sink| {
        let data = send_acknowledged(&source);
        source.shutdown(Shutdown::Write).unwrap();
        eventually("the end is acknowledged", || unacknowledged(&source) == 0);
        abort(source);
        assert_same(&read_all(&sink), &data);
    });
}

/// The word draws a reset, as a keep-alive does once the sender's kernel has forgotten.
fn a_late_word_to_a_closed_sender_does_not_cost_its_data(path: Path) {
    path.check_each_end(|_, source, mut sink| {
        let data = send_acknowledged(&source);
        source.shutdown(Shutdown::Write).unwrap();
        eventually("the end is acknowledged", || unacknowledged(&source) == 0);
        drop(source);
        sink.write_all(b"still there?").unwrap();
        pause(100);
        assert_same(&read_all(&sink), &data);
    });
}

fn a_side_that_is_blocked_in_writing_is_reset(path: Path) {
    let guest = path.start();
    let swapped = path.connections(&guest).map(|(near, far)| (far, near));
    let mut writers = Vec::new();
    for (quitter, mut writer) in path.connections(&guest).into_iter().chain(swapped) {
        send_acknowledged(&quitter);
        send_acknowledged(&writer);
        abort(quitter);
        writers.push(background(move || writer.write_all(&vec![0; 64 * MIB])));
    }
    for writer in writers {
        assert_eq!(
            writer.join().unwrap_err().kind(),
            ErrorKind::ConnectionReset
        );
    }
}

fn data_and_a_reset_may_precede_the_handshake_with_the_guest(path: Path) {
    let guest = path.start();
    let listener = guest.listen(("0.0.0.0", 8000));
    guest.daemon.signal(Signal::SIGSTOP);
    eventually("it has stopped", || {
        guest.daemon.status("State").unwrap() == "T"
    });
    let client = match path {
        Path::Link(_) => REMOTE.connect((HOST4, 8000)),
        Path::Bypass => HOST.connect((LOOPBACKS[0], 8000)),
    };
    let mut client = client.unwrap();
    client.write_all(b"in haste").unwrap();
    eventually("the host has it", || unacknowledged(&client) == 0);
    abort(client);
    guest.daemon.signal(Signal::SIGCONT);
    assert_reset_after(&accept(&listener), b"in haste");
}
