//! Connections on every way that they can take, with data that waits in the daemon.

use std::io::{ErrorKind, Read};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpStream};

use crate::{FAR6, Guest, HOST, HOST4, Link, Net, REMOTE, accept, any, assert_same, chat};

/// The loopback addresses of both IP versions.
pub const LOOPBACKS: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::LOCALHOST),
    IpAddr::V6(Ipv6Addr::LOCALHOST),
];

/// The way that connections take.
#[derive(Clone, Copy, Debug)]
pub enum TcpPath {
    /// As frames.
    Link(Link),
    /// Through pasta's loopback bypass.
    Bypass,
}

/// Runs each function as a test on every link and in pasta's bypass.
#[macro_export]
macro_rules! on_every_path {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            use $crate::Link::*;
            use $crate::TcpPath::*;

            $crate::on_every_path!(@each $test: tap Link(Tap), stream Link(Stream), vhost_user Link(VhostUser),
                plain_vhost_user Link(PlainVhostUser), bypass Bypass);
        }
    )+};
    (@each $test:ident: $($name:ident $path:expr),+) => {$(
        #[test]
        #[ignore = "needs root, for a lab"]
        fn $name() {
            $crate::lab(|| super::$test($path));
        }
    )+};
}

impl TcpPath {
    /// Readers have small buffers, so that most of what is acknowledged is still with us.
    pub fn start(self) -> Guest {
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
    pub fn connections(self, guest: &Guest) -> [(TcpStream, TcpStream); 2] {
        let (peer, server, published) = match self {
            Self::Link(_) => (REMOTE, (FAR6, 8001), (HOST4, 8000)),
            Self::Bypass => (HOST, (LOOPBACKS[1], 8001), (LOOPBACKS[0], 8000)),
        };
        let (near, far) = pair((guest, server), (peer, server));
        let (client, served) = pair((peer, published), (guest, (any(published.0), 8000)));
        [(near, far), (served, client)]
    }

    /// Runs `check` with each end of each kind of connection as the first.
    pub fn check_each_end(self, check: fn(&Guest, TcpStream, TcpStream)) {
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

/// The stream must give exactly `data`, and then a reset.
#[track_caller]
pub fn assert_reset_after(mut stream: &TcpStream, data: &[u8]) {
    let mut got = Vec::new();
    let end = stream.read_to_end(&mut got).map_err(|error| error.kind());
    assert_same(&got, data);
    assert_eq!(end, Err(ErrorKind::ConnectionReset));
}
