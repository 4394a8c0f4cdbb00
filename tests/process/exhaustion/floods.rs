//! Floods, and sides that stop reading.

use super::*;

/// A socket that has sent its SYN, and does not wait for an answer.
fn begin_connecting(net: &Net, to: SocketAddr) -> Socket {
    let socket = net.socket(to.ip(), Type::STREAM);
    socket.set_nonblocking(true).unwrap();
    let _ = socket.connect(&to.into());
    socket
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_crowd_of_vmms_is_turned_away_with_one_warning() {
    lab(|| {
        let guest = limited(Link::Stream, 200, 16, "");
        let bystander = bystander(&guest);
        guest.daemon.signal(Signal::SIGSTOP);
        let crowd: Vec<_> = (0..100)
            .map(|_| UnixStream::connect(guest.socket_path()).unwrap())
            .collect();
        guest.daemon.signal(Signal::SIGCONT);
        for mut vmm in crowd {
            assert_eq!(vmm.read(&mut [0]).unwrap(), 0);
        }
        chat(&bystander);
        eventually("it is logged", || syslog().contains("turned away"));
        assert_eq!(syslog().matches("turned away").count(), 1);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_flood_of_syns_from_the_guest_passes() {
    lab(|| {
        let guest = limited(Link::Tap, 1000, 16, "");
        let (bystander, before) = (bystander(&guest), guest.daemon.descriptors());
        for _ in 0..20 {
            // Closed before it is answered, a socket says nothing more.
            (0..200).for_each(|_| drop(begin_connecting(&guest, (SILENT, 80).into())));
            chat(&bystander);
        }
        assert!(counter("refused_no_socket") > 2000);
        let lines = syslog().matches("refused a flow").count();
        assert!((1..=20).contains(&lines), "{lines} lines were logged");
        guest.daemon.assert_idle();

        REMOTE.ip(&format!("address add {SILENT} dev lo"));
        within(Duration::from_secs(60), "all are closed", || {
            guest.daemon.descriptors() == before
        });
        exchange(guest.pair(REMOTE, (FAR4, 7000)), MIB);
        chat(&bystander);
    });
}

on_links!(a_flood_of_clients_that_the_guest_ignores_passes: tap Tap, stream Stream);

/// Bare SYNs never get past the host's kernel, so these clients finish their handshakes.
fn a_flood_of_clients_that_the_guest_ignores_passes(link: Link) {
    let guest = limited(link, 500, 16, "-t 8000,8001");
    let (bystander, before) = (bystander(&guest), guest.daemon.descriptors());
    // Once its queue is full, a listener drops SYNs.
    let deaf = guest.listen((HOST4, 8000));
    SockRef::from(&deaf).listen(0).unwrap();
    let mut clients = Vec::new();
    for _ in 0..20 {
        clients.extend((0..100).map(|_| begin_connecting(REMOTE, (HOST4, 8000).into())));
        chat(&bystander);
    }
    assert_client_is_reset(8001);
    eventually("the surplus is refused", || {
        counter("refused_no_socket") > 1000
    });
    eventually("the attempts have slowed down", || guest.daemon.is_idle());

    drop((clients, deaf));
    within(Duration::from_secs(30), "all are closed", || {
        guest.daemon.descriptors() == before
    });
    exchange(REMOTE.pair(&guest, (HOST4, 8001)), MIB);
    chat(&bystander);
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_vmm_that_stops_reading_is_still_heard_and_is_served_when_it_resumes() {
    lab(|| {
        cap_daemons(200, 16);
        let (daemon, link) = Frames::passt("-c control");
        let server = REMOTE.udp((FAR4, 7));
        let send = |payload: &[u8]| {
            link.send(&frames::udp((HOST4, 5000), (FAR4, 7), payload));
            let (got, source) = receive(&server);
            assert_eq!(got, payload);
            source
        };
        // From both sides come far more than passt may hold: datagrams, and questions to answer.
        let (source, datagram) = (send(b"first"), noise(1400));
        for _ in 0..30_000 {
            server.send_to(&datagram, source).unwrap();
        }
        let question = frames::with_length(&frames::arp_request(HOST4, GATEWAY4));
        (&link.0).write_all(&question.repeat(50_000)).unwrap();
        send(b"still heard");
        assert!(counter("dropped_link_full") > 0);
        daemon.assert_idle();

        let reader = background(move || while link.udp_payload(5000) != b"last" {});
        eventually("datagrams arrive again", || {
            server.send_to(b"last", source).unwrap();
            reader.is_finished()
        });
        reader.join();
    });
}
