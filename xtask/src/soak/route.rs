//! The ways that a connection can take through the daemon.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};

use passt_testkit::*;

/// The forwarded TCP ports: for the remote machine, and for the host's loopback.
pub(super) const PORTS: [u16; 2] = [8000, 8001];

/// Both ends of a connection.
pub(super) type Pair = (TcpStream, TcpStream);

pub(super) struct Route {
    client: Net,
    to: SocketAddr,
    listener: TcpListener,
}

impl Route {
    /// Out over either IP version, in from afar, and in from loopback, which pasta splices.
    pub(super) fn all(guest: &Net) -> [Self; 4] {
        let route = |client: &Net, to, listener| Self {
            client: client.clone(),
            to,
            listener,
        };
        let outward = |far| route(guest, (far, 7000).into(), REMOTE.listen((far, 7000)));
        let inward = |client, to: SocketAddr| route(client, to, guest.listen((HOST4, to.port())));
        [
            outward(FAR4),
            outward(FAR6),
            inward(REMOTE, (HOST4, PORTS[0]).into()),
            inward(HOST, (Ipv4Addr::LOCALHOST, PORTS[1]).into()),
        ]
    }

    pub(super) fn open(&self) -> Pair {
        let client = self.client.connect(self.to);
        let client = client.unwrap_or_else(|error| panic!("cannot reach {}: {error}", self.to));
        (client, accept(&self.listener))
    }
}

/// Passes `len` checked bytes each way, and leaves the connection open.
pub(super) fn converse((near, far): &Pair, len: usize) {
    /// Up to this much fits in the sockets, so the sender needs no thread.
    const BUFFERED: usize = 16 << 10;
    for (mut source, mut sink) in [(near, far), (far, near)] {
        let (sent, mut got) = (noise(len), vec![0; len]);
        std::thread::scope(|scope| {
            let data = &sent;
            let mut send = move || source.write_all(data).expect("cannot send");
            if len <= BUFFERED {
                send();
            } else {
                scope.spawn(send);
            }
            sink.read_exact(&mut got).expect("cannot receive");
        });
        assert_same(&got, &sent);
    }
}

/// Ends one direction and then the other. Each must end cleanly, with nothing left over.
pub(super) fn close((first, second): Pair) {
    for (source, sink) in [(&first, &second), (&second, &first)] {
        send_all(source, &[]);
        assert_same(&read_all(sink), &[]);
    }
}
