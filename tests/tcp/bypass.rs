//! pasta's loopback bypass, which joins sockets without frames.

use std::io::{ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Shutdown, TcpStream};

use nix::sys::signal::Signal;
use passt_testkit::*;

const LOOPBACK4: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
const BOTH_WAYS: &str = "-t 8000 -u 8000 -T 8001 -U 8001";

/// Runs `check` on a connection from the host and on one from the guest, each from both of its ends.
fn on_each_connection(check: impl Fn(&Guest, TcpStream, TcpStream)) {
    let guest = Guest::pasta(BOTH_WAYS);
    for (client, server, port) in [(HOST, &*guest, 8000), (&*guest, HOST, 8001)] {
        let pair = || client.pair_via((LOOPBACK4, port), server, ("0.0.0.0", port));
        let (near, far) = pair();
        check(&guest, near, far);
        let (near, far) = pair();
        check(&guest, far, near);
    }
}

/// The bytes that have crossed the tap.
fn tap_bytes(guest: &Guest) -> usize {
    let line = guest.sh("grep eth0: /proc/thread-self/net/dev");
    let counts: Vec<usize> = line.split([' ', ':']).flat_map(str::parse).collect();
    counts[0] + counts[8]
}

/// Writes until every buffer on the way is full, and returns what was written.
fn fill(mut stream: &TcpStream, sink: &TcpStream) -> Vec<u8> {
    stream.set_nonblocking(true).unwrap();
    let (mut sent, chunk, mut refusals) = (Vec::new(), noise(100_003), 0);
    while refusals < 3 {
        match stream.write(&chunk) {
            Ok(len) => sent.extend(&chunk[..len]),
            Err(error) => {
                assert_eq!(error.kind(), ErrorKind::WouldBlock);
                refusals += 1;
                await_stall(stream, sink);
            }
        }
    }
    stream.set_nonblocking(false).unwrap();
    sent
}

#[test]
#[ignore = "needs root, for a lab"]
fn loopback_traffic_avoids_the_tap() {
    lab(|| {
        let guest = Guest::pasta(BOTH_WAYS);
        for loopback in LOOPBACKS {
            exchange(
                HOST.pair_via((loopback, 8000), &guest, (any(loopback), 8000)),
                8 * MIB,
            );
            exchange(guest.pair(HOST, (loopback, 8001)), 8 * MIB);
            for (client, server) in [
                (
                    HOST.udp_to((loopback, 8000)),
                    guest.udp((any(loopback), 8000)),
                ),
                (guest.udp_to((loopback, 8001)), HOST.udp((loopback, 8001))),
            ] {
                for len in [0, 1, 60_000] {
                    let seen = round_trip(&client, &server, len);
                    assert_eq!(seen.port(), client.local_addr().unwrap().port());
                }
            }
        }
        assert!(tap_bytes(&guest) < 50_000);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn only_loopback_sockets_get_reno() {
    lab(|| {
        let guest = Guest::pasta("-t 8000 -T 8001");
        let is_reno = |net: &Net, filter: &str| {
            let socket = net.sh(&format!("ss -Htin state established {filter}"));
            assert_contains(&socket, &["rtt:"]);
            socket.split_whitespace().any(|word| word == "reno")
        };
        let _outward = guest.pair(HOST, (LOOPBACK4, 8001));
        assert!(is_reno(HOST, "dport 8001") && is_reno(&guest, "sport 8001"));

        let _far = guest.pair(REMOTE, (FAR4, 7000));
        let _inward = REMOTE.pair_via((HOST4, 8000), &guest, ("0.0.0.0", 8000));
        let by_default = HOST
            .sh("cat /proc/sys/net/ipv4/tcp_congestion_control")
            .trim()
            == "reno";
        assert_eq!(
            [is_reno(HOST, "dport 7000"), is_reno(HOST, "sport 8000")],
            [by_default; 2]
        );
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_paused_receiver_costs_no_cpu_and_later_gets_everything() {
    lab(|| {
        on_each_connection(|guest, source, mut sink| {
            let sent = fill(&source, &sink);
            guest.daemon.assert_idle();
            let mut got = vec![0; sent.len()];
            sink.read_exact(&mut got).unwrap();
            assert_same(&got, &sent);
        });
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn data_in_the_middle_is_delivered_after_both_sides_have_closed() {
    lab(|| {
        on_each_connection(|guest, source, sink| {
            send_all(&sink, b"request");
            assert_eq!(read_all(&source), b"request");
            let sent = fill(&source, &sink);
            drop(source);
            guest.daemon.assert_idle();
            assert_same(&read_all(&sink), &sent);
        });
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn last_data_and_close_may_arrive_together() {
    lab(|| {
        on_each_connection(|guest, source, sink| {
            sink.shutdown(Shutdown::Write).unwrap();
            assert_eq!(read_all(&source), b"");
            guest.daemon.signal(Signal::SIGSTOP);
            let sent = noise(20_000);
            send_all(&source, &sent);
            drop(source);
            guest.daemon.signal(Signal::SIGCONT);
            assert_same(&read_all(&sink), &sent);
        });
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn signals_do_not_disturb_a_transfer_and_its_end_is_quiet() {
    lab(|| {
        on_each_connection(|guest, source, sink| {
            let transfer = Transfer::start(&source, &sink, 16 * MIB);
            let reading = background(|| transfer.finish());
            while !reading.is_finished() {
                for signal in [Signal::SIGSTOP, Signal::SIGCONT] {
                    guest.daemon.signal(signal);
                    pace(2);
                }
            }
            reading.join();
            guest.daemon.assert_idle();
        });
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn an_abort_is_passed_on_as_a_reset() {
    lab(|| {
        on_each_connection(|_, one, other| {
            let pair = (one, other);
            chat(&pair);
            abort(pair.0);
            assert_reset(&pair.1);
        });
    });
}

/// The reset may come before `connect` has returned.
#[track_caller]
fn assert_turned_away(net: &Net, address: IpAddr, port: u16) {
    match net.connect((address, port)) {
        Ok(stream) => assert_reset(&stream),
        Err(error) => assert_eq!(error.kind(), ErrorKind::ConnectionReset),
    }
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_failed_onward_connection_resets_its_client_and_leaks_nothing() {
    lab(|| {
        let guest = Guest::pasta("-t 8000,8002 -T 8001");
        let bystander = HOST.pair_via((LOOPBACK4, 8002), &guest, (HOST4, 8002));
        chat(&bystander);
        let before = guest.daemon.descriptors();
        for loopback in LOOPBACKS.into_iter().cycle().take(100) {
            assert_turned_away(HOST, loopback, 8000);
            assert_turned_away(&guest, loopback, 8001);
        }
        eventually("descriptors are released", || {
            guest.daemon.descriptors() <= before
        });
        chat(&bystander);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn without_descriptors_new_clients_are_reset_and_old_ones_carry_on() {
    lab(|| {
        let guest = Guest::pasta("-t 8000");
        let listener = guest.listen((HOST4, 8000));
        let connect = || (HOST.connect((LOOPBACK4, 8000)).unwrap(), accept(&listener));
        let bystander = connect();
        chat(&bystander);
        let limit = |soft| set_descriptor_limit(guest.daemon.pid, soft);
        let highest = sh(&format!(
            "ls {} | sort -n | tail -1",
            guest.daemon.proc("fd")
        ));
        limit(highest.trim().parse::<usize>().unwrap() + 1);
        // These take any descriptors that are free below the highest.
        let _clients: Vec<_> = (0..20).map(|_| HOST.connect((LOOPBACK4, 8000))).collect();
        assert_turned_away(HOST, LOOPBACK4, 8000);
        guest.daemon.assert_idle();
        exchange(bystander, MIB);

        limit(1000);
        drop(listener);
        chat(&HOST.pair_via((LOOPBACK4, 8000), &guest, (HOST4, 8000)));
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_closed_udp_port_costs_only_that_datagram() {
    lab(|| {
        let guest = Guest::pasta(BOTH_WAYS);
        for (net, server, port) in [(HOST, &*guest, 8000), (&*guest, HOST, 8001)] {
            let client = net.udp_to((LOOPBACK4, port));
            client.send(b"lost").unwrap();
            guest.daemon.assert_idle();
            client.take_error().unwrap();
            round_trip(&client, &server.udp(("0.0.0.0", port)), 100);
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn services_on_the_guests_loopback_are_private() {
    lab(|| {
        let guest = Guest::pasta(BOTH_WAYS);
        for loopback in LOOPBACKS {
            let (tcp, udp) = (guest.listen((loopback, 8000)), guest.udp((loopback, 8000)));
            assert_turned_away(HOST, loopback, 8000);
            HOST.udp_to((loopback, 8000)).send(b"anyone?").unwrap();
            guest.await_handled();
            assert_nothing_came(tcp);
            assert_nothing_came(udp);
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn loopback_to_loopback_keeps_the_exact_address() {
    lab(|| {
        let guest = Guest::pasta(&format!("--host-lo-to-ns-lo {BOTH_WAYS}"));
        for address in ["127.0.0.1", "127.0.0.53", "::1"] {
            for (client, server, port) in [(HOST, &*guest, 8000), (&*guest, HOST, 8001)] {
                chat(&client.pair(server, (address, port)));
                round_trip(
                    &client.udp_to((address, port)),
                    &server.udp((address, port)),
                    100,
                );
            }
        }
        // Others still arrive on the guest's public address.
        chat(&REMOTE.pair(&guest, (HOST4, 8000)));
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn outbound_forwards_map_ports_and_serve_only_loopback() {
    lab(|| {
        let guest = Guest::pasta("-T 8001:7001 -U 8001:7001");
        chat(&guest.pair_via((LOOPBACK4, 8001), HOST, (LOOPBACK4, 7001)));
        let (tcp, udp) = (HOST.listen(("::", 7001)), HOST.udp(("::", 7001)));
        round_trip(&guest.udp_to((LOOPBACK4, 8001)), &udp, 100);

        let _attempt = guest.connect((HOST4, 8001));
        guest.udp_to((HOST4, 8001)).send(b"anyone?").unwrap();
        guest.await_handled();
        assert_nothing_came(tcp);
        assert_nothing_came(udp);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn no_splice_sends_the_hosts_clients_through_the_tap() {
    lab(|| {
        let guest = Guest::pasta(&format!("--no-splice {BOTH_WAYS}"));
        let (near, far) = HOST.pair_via((LOOPBACK4, 8000), &guest, (HOST4, 8000));
        assert_eq!(far.peer_addr().unwrap().ip(), GATEWAY4);
        exchange((near, far), MIB);
        assert!(tap_bytes(&guest) > 2 * MIB);
        let seen = round_trip(&HOST.udp_to(("::1", 8000)), &guest.udp((HOST6, 8000)), 100);
        assert_eq!(seen.ip(), GATEWAY6);
        chat(&guest.pair(HOST, (LOOPBACK4, 8001)));
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn splice_only_makes_no_tap() {
    lab(|| {
        let guest = Container::start();
        guest.pasta(&format!("--splice-only {BOTH_WAYS}"));
        assert_eq!(guest.ip("link show").matches("mtu").count(), 1);
        for loopback in LOOPBACKS {
            for (client, server, port) in [(HOST, &*guest, 8000), (&*guest, HOST, 8001)] {
                exchange(client.pair(server, (loopback, port)), MIB);
                round_trip(
                    &client.udp_to((loopback, port)),
                    &server.udp((loopback, port)),
                    100,
                );
            }
        }
        let listener = guest.listen(("::", 8000));
        let _attempt = REMOTE.connect((HOST4, 8000));
        assert_silent(listener);
    });
}
