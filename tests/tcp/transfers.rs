//! TCP between a real kernel as the guest and another machine, on a link that loses nothing.

use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown;
use std::time::Duration;

use nix::sys::signal::Signal;
use passt_testkit::*;
use socket2::{SockRef, TcpKeepalive};

on_every_link!(
    is_byte_exact_at_every_mtu,
    is_byte_exact_on_a_forwarded_port,
    concurrent_connections_keep_their_own_data_and_leave_nothing_behind,
    an_upload_needs_no_retransmission,
    a_server_in_the_guest_may_speak_first,
    data_and_a_half_close_may_precede_the_accept,
    either_side_may_half_close_and_then_download,
    a_closed_port_is_refused_at_once,
    an_unreachable_destination_is_not_reported_as_refused,
    a_reset_is_passed_on_both_ways,
    stalled_readers_cost_no_cpu_and_can_resume,
    data_for_a_stalled_guest_arrives_later,
    urgent_data_keeps_its_place_in_the_stream,
    what_precedes_a_reset_is_delivered_even_past_urgent_data,
    keep_alives_are_answered_and_passed_on,
    exiting_delivers_what_was_acknowledged_or_resets,
);

fn exiting_delivers_what_was_acknowledged_or_resets(link: Link) {
    HOST.sysctl("net.ipv4.tcp_wmem", "4096 4096 4096");
    REMOTE.sysctl("net.ipv4.tcp_rmem", "4096 4096 4096");
    // With small segments, the first window stays open until all of this is in.
    let (guest, data) = (Guest::start(link, "--mtu 1500 -t 8000"), noise(60_000));
    let [(slow, reader), (stuck, mut deaf)] = FAR.map(|far| guest.pair(REMOTE, (far, 7000)));
    for near in [&slow, &stuck] {
        send_all(near, &data);
    }
    eventually("the guest has its acknowledgements", || {
        guest.sh("ss -Htn state fin-wait-2").lines().count() == 2
    });
    guest.daemon.signal(Signal::SIGTERM);
    eventually("the port is released", || !HOST.listens_on(8000));
    assert_same(&read_all(&reader), &data);
    eventually("the daemon exits", || !guest.daemon.is_alive());
    let end = deaf.read_to_end(&mut Vec::new());
    assert_eq!(end.unwrap_err().kind(), ErrorKind::ConnectionReset);
}

fn is_byte_exact_at_every_mtu(link: Link) {
    for mtu in [65520, 9001, 1500, 1280] {
        let guest = Guest::start(link, &format!("--mtu {mtu}"));
        for far in FAR {
            exchange(guest.pair(REMOTE, (far, 7000)), 2 * MIB + 1);
        }
    }
}

fn is_byte_exact_on_a_forwarded_port(link: Link) {
    let guest = Guest::start(link, "-t 8000:80");
    for host in [HOST4, HOST6] {
        let (client, server) = REMOTE.pair_via((host, 8000), &guest, (host, 80));
        assert_eq!(server.peer_addr().unwrap(), client.local_addr().unwrap());
        exchange((client, server), 2 * MIB + 1);
    }
}

fn concurrent_connections_keep_their_own_data_and_leave_nothing_behind(link: Link) {
    let guest = Guest::start(link, "--mtu 1500");
    // Once this is through, the link has all its descriptors.
    let first = guest.pair(REMOTE, (FAR4, 6999));
    chat(&first);
    let before = guest.daemon.descriptors();
    let pairs: Vec<_> = (0..40)
        .map(|index| guest.pair(REMOTE, (FAR[index % 2], 7000)))
        .collect();
    let running: Vec<_> = pairs
        .into_iter()
        .map(|pair| background(|| exchange(pair, 200_001)))
        .collect();
    running.into_iter().for_each(Task::join);
    eventually("the sockets are closed", || {
        guest.daemon.descriptors() <= before
    });
}

fn an_upload_needs_no_retransmission(link: Link) {
    for (mtu, far, gateway) in [(65520, FAR4, GATEWAY4), (1500, FAR6, GATEWAY6)] {
        // A move to another worker reorders frames, which the guest takes for a loss.
        let guest = Guest::start(link, &format!("--mtu {mtu} --threads 1"));
        // So that only a loss makes the guest send again, and a busy machine does not.
        guest.sysctl("net.ipv4.tcp_early_retrans", "0");
        guest.ip(&format!("route add {far} via {gateway} rto_min 5s"));
        for _ in 0..3 {
            let (near, far) = guest.pair(REMOTE, (far, 7000));
            let upload = Transfer::start(&near, &far, 8 * MIB);
            await_stall(&near, &far);
            upload.finish();
        }
        let resent = guest.counter("TcpRetransSegs") - guest.counter("TcpExtTCPSynRetrans");
        assert_eq!(resent, 0, "at MTU {mtu}");
    }
}

fn a_server_in_the_guest_may_speak_first(link: Link) {
    let guest = Guest::start(link, "-t 8000");
    for host in [HOST4, HOST6] {
        let (client, server) = REMOTE.pair(&guest, (host, 8000));
        chat(&(server, client));
    }
}

fn data_and_a_half_close_may_precede_the_accept(link: Link) {
    let guest = Guest::start(link, "-t 8000");
    for host in [HOST4, HOST6] {
        let listener = guest.listen((host, 8000));
        guest.daemon.signal(Signal::SIGSTOP);
        let client = REMOTE.connect((host, 8000)).unwrap();
        send_all(&client, b"early");
        guest.daemon.signal(Signal::SIGCONT);
        let server = accept(&listener);
        assert_eq!(read_all(&server), b"early");
        transfer(&server, &client, 1000);
    }
}

fn either_side_may_half_close_and_then_download(link: Link) {
    let guest = Guest::start(link, "");
    for address in FAR {
        let (near, far) = guest.pair(REMOTE, (address, 7000));
        transfer(&near, &far, 7);
        transfer(&far, &near, 6 * MIB);

        let (near, far) = guest.pair(REMOTE, (address, 7001));
        far.shutdown(Shutdown::Write).unwrap();
        assert_eq!(read_all(&near), b"");
        transfer(&near, &far, 6 * MIB);
    }
}

fn a_closed_port_is_refused_at_once(link: Link) {
    let guest = Guest::start(link, "-t 8000");
    for (far, host) in [(FAR4, HOST4), (FAR6, HOST6)] {
        let error = guest.connect((far, 7000)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
        // The host's kernel has accepted this one already, so a reset is all that is left.
        match REMOTE.connect((host, 8000)) {
            Ok(client) => assert_reset(&client),
            Err(error) => assert_eq!(error.kind(), ErrorKind::ConnectionReset),
        }
    }
    assert_eq!(guest.counter("TcpExtTCPSynRetrans"), 0);
}

fn an_unreachable_destination_is_not_reported_as_refused(link: Link) {
    let guest = Guest::start(link, "");
    HOST.ip("route add unreachable 203.0.113.1; route add unreachable 2001:db8:9::1");
    REMOTE.sysctl("net.ipv4.ip_forward", "1");
    // The host has no route to the first two, and its gateway none to the others.
    for address in [
        "203.0.113.1",
        "2001:db8:9::1",
        "203.0.113.2",
        "2001:db8:9::2",
    ] {
        let kind = guest.connect((address, 80)).unwrap_err().kind();
        let unreachable = [ErrorKind::HostUnreachable, ErrorKind::NetworkUnreachable];
        assert!(unreachable.contains(&kind), "{address}: {kind:?}");
    }
}

fn a_reset_is_passed_on_both_ways(link: Link) {
    let guest = Guest::start(link, "");
    for address in FAR {
        let (near, far) = guest.pair(REMOTE, (address, 7000));
        abort(near);
        assert_reset(&far);

        let ends = guest.pair(REMOTE, (address, 7000));
        chat(&ends);
        abort(ends.1);
        assert_reset(&ends.0);
    }
}

fn stalled_readers_cost_no_cpu_and_can_resume(link: Link) {
    // Small buffers fill soon, even for a debug build.
    let guest = Guest::start(link, "");
    for net in [HOST, REMOTE, &guest] {
        net.sysctl("net.ipv4.tcp_rmem", "4096 131072 524288");
        net.sysctl("net.ipv4.tcp_wmem", "4096 16384 524288");
    }
    let mut stalled = Vec::new();
    for address in FAR {
        let (near, far) = guest.pair(REMOTE, (address, 7000));
        stalled.push(Transfer::start(&near, &far, 6 * MIB));
        stalled.push(Transfer::start(&far, &near, 6 * MIB));
        await_stall(&near, &far);
        await_stall(&far, &near);
    }
    guest.daemon.assert_idle();
    stalled.into_iter().for_each(Transfer::finish);
}

fn data_for_a_stalled_guest_arrives_later(link: Link) {
    let guest = Guest::start(link, "");
    guest.sysctl("net.ipv4.tcp_rmem", "4096 4096 4096");
    let (mut near, mut far) = guest.pair(REMOTE, (FAR4, 7000));
    SockRef::from(&near).set_out_of_band_inline(true).unwrap();
    far.set_nodelay(true).unwrap();
    let sent = noise(20_300);
    let (bulk, trickle) = sent.split_at(20_000);
    far.write_all(bulk).unwrap();
    for (index, byte) in trickle.chunks(1).enumerate() {
        match index {
            150 => SockRef::from(&far)
                .send_out_of_band(byte)
                .map(drop)
                .unwrap(),
            _ => far.write_all(byte).unwrap(),
        }
    }
    guest.daemon.assert_idle();
    let mut got = vec![0; sent.len()];
    near.read_exact(&mut got).unwrap();
    assert_same(&got, &sent);
    chat(&(near, far));
}

fn urgent_data_keeps_its_place_in_the_stream(link: Link) {
    let guest = Guest::start(link, "");
    for address in FAR {
        let (near, far) = guest.pair(REMOTE, (address, 7000));
        for (mut source, mut sink) in [(&near, &far), (&far, &near)] {
            SockRef::from(sink).set_out_of_band_inline(true).unwrap();
            source.write_all(b"before").unwrap();
            SockRef::from(source).send_out_of_band(b"!").unwrap();
            source.write_all(b"after").unwrap();
            let mut got = [0; 12];
            sink.read_exact(&mut got).unwrap();
            assert_eq!(&got, b"before!after");
        }
        exchange((near, far), MIB);
    }
}

fn what_precedes_a_reset_is_delivered_even_past_urgent_data(link: Link) {
    let guest = Guest::start(link, "");
    let ends = guest.pair(REMOTE, (FAR4, 7000));
    chat(&ends);
    let (mut near, mut far) = ends;
    SockRef::from(&near).set_out_of_band_inline(true).unwrap();
    far.set_nodelay(true).unwrap();
    // So that one event tells of all of it.
    guest.daemon.signal(Signal::SIGSTOP);
    eventually("it has stopped", || {
        guest.daemon.status("State").unwrap() == "T"
    });
    far.write_all(b"before").unwrap();
    SockRef::from(&far).send_out_of_band(b"!").unwrap();
    far.write_all(b"after").unwrap();
    eventually("the host has it", || {
        let socket = REMOTE.sh("ss -Htn sport = 7000");
        let unacknowledged = socket.split_whitespace().nth(2);
        unacknowledged == Some("0")
    });
    abort(far);
    guest.daemon.signal(Signal::SIGCONT);
    let mut got = [0; 12];
    near.read_exact(&mut got).unwrap();
    assert_eq!(&got, b"before!after");
    assert_reset(&near);
}

fn keep_alives_are_answered_and_passed_on(link: Link) {
    let guest = Guest::start(link, "");
    let second = Duration::from_secs(1);
    let impatient = TcpKeepalive::new()
        .with_time(second)
        .with_interval(second)
        .with_retries(3);
    let pairs = FAR.map(|far| guest.pair(REMOTE, (far, 7000)));
    for (near, _) in &pairs {
        SockRef::from(near).set_tcp_keepalive(&impatient).unwrap();
    }
    eventually("each has sent more than may go unanswered", || {
        guest.counter("TcpExtTCPKeepAlive") >= 10
    });
    eventually("the host's sockets keep alive too", || {
        HOST.sh("ss -Htno dport = 7000")
            .matches("keepalive")
            .count()
            == 2
    });
    pairs.iter().for_each(chat);

    FAR.iter()
        .for_each(|far| _ = HOST.ip(&format!("route add blackhole {far}")));
    for (near, _) in &pairs {
        let error = (&*near).read(&mut [0]).unwrap_err();
        assert_eq!(error.kind(), std::io::ErrorKind::TimedOut);
    }
}

/// The peer's acknowledgements are lost, so a write that waited for one would never leave.
#[test]
#[ignore = "needs root, for a lab"]
fn small_writes_are_not_held_back() {
    lab(|| {
        let guest = Guest::pasta("-t 7000");
        // A timeout would hold writes back too, and a probe would carry them along.
        HOST.sysctl("net.ipv4.tcp_early_retrans", "0");
        HOST.ip(&format!(
            "route add {FAR4} via {GATEWAY4} rto_min 30s; route add {GATEWAY4} dev eth0 rto_min 30s
             route change local 127.0.0.1 dev lo rto_min 30s"
        ));
        let (client, server) = REMOTE.pair(&guest, (HOST4, 7000));
        let (spliced, inner) = HOST.pair_via(("127.0.0.1", 7000), &guest, (HOST4, 7000));
        let pairs = [
            guest.pair(REMOTE, (FAR4, 7001)),
            (server, client),
            (inner, spliced),
        ];
        let lose = |net: &Net, which| {
            net.sh(&format!(
                "nft 'table inet loss {{ chain acks {{ type filter hook output priority 0; {which} drop; }}; }}'"
            ))
        };
        lose(REMOTE, "meta l4proto tcp");
        lose(HOST, "oif lo tcp dport 7000");
        for (source, _) in &pairs {
            source.set_nodelay(true).unwrap();
        }
        for byte in [b"a", b"b", b"c"] {
            for (source, sink) in &pairs {
                Write::write_all(&mut &*source, byte).unwrap();
                let mut got = [0];
                Read::read_exact(&mut &*sink, &mut got).unwrap();
                assert_eq!(&got, byte);
            }
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_downloads_socket_gets_a_buffer_that_can_grow() {
    lab(|| {
        // What the kernel would add by itself is left out.
        HOST.sysctl("net.ipv4.tcp_moderate_rcvbuf", "0");
        let guest = Guest::start(Link::Tap, "");
        let ends = guest.pair(REMOTE, (FAR4, 7000));
        let buffer = || {
            let socket = HOST.sh("ss -Htmn dport 7000 | grep -o 'rb[0-9]*'");
            socket.trim()[2..].parse::<usize>().unwrap()
        };
        chat(&ends);
        assert!(buffer() < 512 << 10);
        Transfer::start(&ends.1, &ends.0, 100_000).finish();
        eventually("the buffer has grown", || buffer() >= 512 << 10);
    });
}
