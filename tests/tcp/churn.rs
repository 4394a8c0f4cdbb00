//! More short connections than there are ports, within one `TIME-WAIT`.

use std::net::{IpAddr, Shutdown, SocketAddr, TcpListener, TcpStream};

use passt_testkit::*;

/// One connection, which the client closes first.
fn visit(client: TcpStream, listener: &TcpListener) {
    let served = accept(listener);
    client.shutdown(Shutdown::Write).unwrap();
    assert_eq!(read_all(&served), b"");
    drop(served);
    assert_eq!(read_all(&client), b"");
}

/// A connection from `port`. A socket that names its port may take over one in `TIME-WAIT`,
/// if that had timestamps.
fn connect_from(net: &Net, port: u16, to: (IpAddr, u16)) -> TcpStream {
    let socket = net.socket(to.0, socket2::Type::STREAM);
    socket.set_reuse_address(true).unwrap();
    socket
        .bind(&SocketAddr::new(any(to.0), port).into())
        .unwrap();
    socket.connect(&SocketAddr::from(to).into()).unwrap();
    socket.into()
}

/// The translator's own sockets are in `net`, and must not use up its ports.
fn churn(net: &Net, client: &Net, to: (IpAddr, u16), listener: &TcpListener) {
    const PORTS: u16 = 5000;
    net.sysctl(
        "net.ipv4.ip_local_port_range",
        &format!("40000 {}", 40_000 + PORTS - 1),
    );
    for count in 0..PORTS + 1000 {
        visit(connect_from(client, 20_000 + count % 500, to), listener);
    }
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_published_port_takes_more_connections_than_the_guest_has_ports() {
    lab(|| {
        let guest = Guest::pasta("-t 8000");
        let listener = guest.listen((HOST4, 8000));
        churn(&guest, HOST, (LOOPBACKS[0], 8000), &listener);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_guest_makes_more_connections_than_the_host_has_ports() {
    lab(|| {
        let guest = Guest::pasta("");
        churn(HOST, &guest, (FAR6, 7000), &REMOTE.listen((FAR6, 7000)));
    });
}

on_every_link!(a_port_can_be_used_again_right_after_a_fast_transfer);

/// Sequence numbers have then outrun the clock that picks the next connection's first.
fn a_port_can_be_used_again_right_after_a_fast_transfer(link: Link) {
    let guest = Guest::start(link, "-t 8000");
    // The guest holds on to its `TIME-WAIT` in spite of our reset.
    guest.sysctl("net.ipv4.tcp_rfc1337", "1");
    let listener = guest.listen((HOST4, 8000));
    for _ in 0..3 {
        let client = connect_from(REMOTE, 20_000, (HOST4, 8000));
        let served = accept(&listener);
        served.shutdown(Shutdown::Write).unwrap();
        assert_eq!(read_all(&client), b"");
        transfer(&client, &served, 16 * MIB);
        drop((client, served));
        eventually("both ends have closed", || {
            REMOTE.sh("ss -Htn sport = 20000").is_empty()
        });
        outlast("a tick of the clock for TCP timestamps", 2);
    }
    // With timestamps, a `TIME-WAIT` accepts the SYN and has no need to answer for itself.
    let _ends = REMOTE
        .connect((HOST4, 8000))
        .map(|client| (client, accept(&listener)));
    assert_contains(&guest.sh("ss -Htino state established"), &["ts sack"]);
}

on_every_link!(a_connection_that_still_drains_does_not_hold_up_the_next);

fn a_connection_that_still_drains_does_not_hold_up_the_next(link: Link) {
    let guest = TcpPath::Link(link).start();
    let listener = REMOTE.listen((FAR4, 7000));
    socket2::SockRef::from(&listener)
        .set_recv_buffer_size(16_384)
        .unwrap();
    let (first, slow) = (
        connect_from(&guest, 20_000, (FAR4, 7000)),
        accept(&listener),
    );
    let data = send_acknowledged(&first);
    abort(first);
    chat(&(
        connect_from(&guest, 20_000, (FAR4, 7000)),
        accept(&listener),
    ));
    assert_reset_after(&slow, &data);
}
