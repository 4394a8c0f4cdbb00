//! Running out: new work is refused, old work carries on, nothing spins, and all recovers.
//!
//! Every daemon here runs under a cap on its memory.

use std::fs;
use std::io::{ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpStream};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use passt_testkit::*;
use socket2::{SockRef, Socket, Type};

on_links!(without_descriptors_flows_are_refused_until_some_end: tap Tap, stream Stream, vhost_user VhostUser);
on_links!(a_vmm_can_return_to_a_daemon_without_descriptors: stream Stream, vhost_user VhostUser);
on_links!(a_vmm_that_cannot_be_accepted_yet_is_accepted_later: stream Stream, vhost_user VhostUser);
on_links!(a_flood_of_clients_that_the_guest_ignores_passes: tap Tap, stream Stream);

type Pair = (TcpStream, TcpStream);

/// The remote machine drops what is sent here, without a word.
const SILENT: IpAddr = IpAddr::V4(Ipv4Addr::new(203, 0, 113, 1));

/// Starts a guest whose daemon may have `descriptors`, and `mebibytes` of memory.
pub(crate) fn limited(link: Link, descriptors: usize, mebibytes: usize, options: &str) -> Guest {
    cap(descriptors, mebibytes);
    Guest::start(link, &format!("-c control {options}"))
}

fn cap(descriptors: usize, mebibytes: usize) {
    let limits = format!("--nofile={descriptors} --data={}", mebibytes * MIB);
    sh(&format!(
        r#"mkdir real
           for name in passt pasta; do
               mv {BIN}/$name real
               printf '#!/bin/sh\nexec prlimit {limits} {SCRATCH}/real/%s "$@"' $name >{BIN}/$name
               chmod +x {BIN}/$name
           done"#
    ));
}

/// Makes it look as if a control group, of either version, capped all memory.
fn feign_control_group(bytes: usize) {
    sh(&format!(
        "mount -t tmpfs groups /sys/fs/cgroup; cd /sys/fs/cgroup; mkdir memory
         echo {bytes} | tee memory.max memory/memory.limit_in_bytes"
    ));
}

/// Makes it look as if the host forgot UDP flows after `seconds`.
pub(crate) fn set_udp_timeouts(seconds: u32) {
    sh(&format!("mkdir timeouts; mount --bind timeouts /proc/sys/net/netfilter
         echo {seconds} | tee timeouts/nf_conntrack_udp_timeout timeouts/nf_conntrack_udp_timeout_stream"));
}

fn counter(name: &str) -> u64 {
    let status = crate::control::pesto::status();
    status["counters"][name].as_u64().expect("no such counter")
}

/// In KiB.
fn memory(daemon: &Process) -> usize {
    let kib = daemon.status("RssAnon").expect("the daemon is gone");
    kib.parse().unwrap()
}

fn bystander(guest: &Guest) -> Pair {
    let pair = guest.pair(REMOTE, (FAR4, 7100));
    chat(&pair);
    pair
}

/// Opens connections until one is refused.
fn fill_with_connections(guest: &Guest) -> Vec<Pair> {
    let (listener, mut pairs) = (REMOTE.listen((FAR4, 7000)), Vec::new());
    loop {
        match guest.connect((FAR4, 7000)) {
            Ok(near) => pairs.push((near, accept(&listener))),
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => return pairs,
            Err(error) => panic!("after {} connections: {error}", pairs.len()),
        }
    }
}

#[track_caller]
fn assert_client_is_reset(port: u16) {
    match REMOTE.connect((HOST4, port)) {
        Ok(stream) => assert_reset(&stream),
        Err(error) => assert_eq!(error.kind(), ErrorKind::ConnectionReset),
    }
}

/// A socket that has sent its SYN, and does not wait for an answer.
fn begin_connecting(net: &Net, to: SocketAddr) -> Socket {
    let socket = net.socket(to.ip(), Type::STREAM);
    socket.set_nonblocking(true).unwrap();
    let _ = socket.connect(&to.into());
    socket
}

fn without_descriptors_flows_are_refused_until_some_end(link: Link) {
    let guest = limited(link, 200, 16, "-t 8000");
    let (_bystander, before) = (bystander(&guest), guest.daemon.descriptors());
    let pairs = fill_with_connections(&guest);
    assert!(pairs.len() > 150, "only {} connections", pairs.len());

    assert_client_is_reset(8000);
    let (client, server) = (guest.udp_to((FAR4, 7)), REMOTE.udp((FAR4, 7)));
    client.send(b"refused").unwrap();
    assert_silent(&server);
    assert_eq!(counter("refused_no_socket"), 3);
    eventually("the remedy is logged", || syslog().contains("ulimit -n"));
    guest.daemon.assert_idle();
    pairs.iter().for_each(chat);

    drop(pairs);
    eventually("all are closed", || guest.daemon.descriptors() == before);
    round_trip(&client, &server, 100);
    exchange(REMOTE.pair(&guest, (HOST4, 8000)), MIB);
}

fn a_vmm_can_return_to_a_daemon_without_descriptors(link: Link) {
    let mut guest = limited(link, 200, 16, "-t 8000");
    let pairs = fill_with_connections(&guest);
    let full = guest.daemon.descriptors();
    guest.disconnect_vmm();
    eventually("the VMM is gone", || guest.daemon.descriptors() < full);
    // These take every descriptor that the VMM had.
    let _clients: Vec<_> = (0..20).map(|_| REMOTE.connect((HOST4, 8000))).collect();
    assert_client_is_reset(8000);
    guest.connect_vmm();
    pairs.iter().for_each(chat);
}

pub(crate) fn set_descriptor_limit(pid: i32, soft: usize) {
    as_user(&format!("prlimit --pid {pid} --nofile={soft}:")).success();
}

fn a_vmm_that_cannot_be_accepted_yet_is_accepted_later(link: Link) {
    let mut guest = limited(link, 200, 16, "");
    let (bystander, connected) = (bystander(&guest), guest.daemon.descriptors());
    guest.disconnect_vmm();
    eventually("the VMM is gone", || guest.daemon.descriptors() < connected);
    let pid = guest.daemon.pid;
    set_descriptor_limit(pid, 1);
    let relief = background(move || {
        pause(1000);
        set_descriptor_limit(pid, 200);
    });
    guest.connect_vmm();
    chat(&bystander);
    relief.join();
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_client_that_cannot_even_be_refused_is_accepted_later() {
    lab(|| {
        let guest = limited(Link::Tap, 200, 16, "-t 8000");
        let listener = guest.listen((HOST4, 8000));
        set_descriptor_limit(guest.daemon.pid, 1);
        let client = REMOTE.connect((HOST4, 8000)).unwrap();
        guest.daemon.assert_idle();
        set_descriptor_limit(guest.daemon.pid, 200);
        chat(&(client, accept(&listener)));
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn automatic_forwards_leave_descriptors_for_flows() {
    lab(|| {
        let guest = limited(Link::Tap, 200, 16, "-t auto -u auto");
        let _services: Vec<_> = (8000..8200)
            .map(|port| guest.listen((HOST4, port)))
            .collect();
        eventually("they are forwarded", || guest.daemon.descriptors() > 100);
        pause(1500);
        assert!(fill_with_connections(&guest).len() > 40);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn the_bypass_refuses_nobody_once_descriptors_are_free_again() {
    lab(|| {
        let guest = limited(Link::Tap, 200, 16, "-t 8000");
        let (before, mut pairs) = (guest.daemon.descriptors(), fill_with_connections(&guest));
        pairs.truncate(pairs.len() - 3);
        eventually("three are closed", || {
            guest.daemon.descriptors() <= 200 - 16 - 3
        });
        let connect = || chat(&HOST.pair_via(("127.0.0.1", 8000), &guest, (HOST4, 8000)));
        connect();
        drop(pairs);
        eventually("all are closed", || {
            guest.daemon.descriptors() <= before + 16
        });
        (0..20).for_each(|_| connect());
    });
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
fn the_bypass_leaves_the_last_descriptors_alone() {
    lab(|| {
        let guest = limited(Link::Tap, 200, 16, "-t 8000");
        let connect = |_| HOST.pair_via(("127.0.0.1", 8000), &guest, (HOST4, 8000));
        let spliced: Vec<_> = (0..12).map(connect).collect();
        let _rest = fill_with_connections(&guest);
        // Stalled, each would keep a pipe.
        let start = |(near, far): &Pair| Transfer::start(near, far, 12 * MIB);
        let stalled: Vec<_> = spliced.iter().map(start).collect();
        pause(1500);
        assert!(guest.daemon.descriptors() <= 200 - 16);
        stalled.into_iter().for_each(Transfer::finish);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_control_groups_cap_lowers_the_limits_and_strangers_get_half_of_the_flows() {
    lab(|| {
        feign_control_group(12 * MIB);
        let guest = Guest::pasta("-c control -u 8000");
        assert_contains(&as_user("passt").stderr, &["at most 1024 flows"]);
        let server = guest.udp((HOST4, 8000));
        let stranger = || {
            let client = REMOTE.udp_to((HOST4, 8000));
            client.send(b"hello").unwrap();
            client
        };
        let _heard: Vec<_> = (0..512).map(|_| (stranger(), receive(&server))).collect();
        stranger();
        assert_silent(&server);
        assert_eq!(counter("refused_table_full"), 1);
        bystander(&guest);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_saved_state_that_would_exceed_the_memory_is_refused() {
    lab(|| {
        cap(200, 16);
        let (daemon, socket) = Link::VhostUser.passt("");
        assert!(
            vmm::BackEnd::connect(&socket)
                .unwrap()
                .load(&vec![0; 32 * MIB])
                .is_err()
        );
        eventually("it says why", || syslog().contains("exceeds 4194304 bytes"));
        assert!(daemon.is_alive());
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_full_flow_table_refuses_flows_until_some_expire() {
    lab_within(Duration::from_secs(300), || {
        // No flow may expire before a slow machine has filled the table.
        set_udp_timeouts(75);
        let guest = limited(Link::Tap, 200, 266, "-t 8000");
        let (bystander, before) = (bystander(&guest), memory(&guest.daemon));
        let (sprayer, mut ports) = (guest.udp((HOST4, 0)), (1..=u16::MAX).cycle());
        for round in 0.. {
            let address = Ipv4Addr::new(203, 0, 113, (round / 128) as u8);
            for port in ports.by_ref().take(500) {
                sprayer.send_to(b"x", (address, port)).unwrap();
            }
            // Its answer shows that the datagrams before it were taken.
            chat(&bystander);
            if syslog().contains("all 131072 are in use") {
                break;
            }
        }
        let _listener = REMOTE.listen((FAR4, 7000));
        let refusal = guest.connect((FAR4, 7000)).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::ConnectionRefused);
        assert_client_is_reset(8000);
        guest.daemon.assert_idle();
        chat(&bystander);

        within(Duration::from_secs(150), "the memory is returned", || {
            memory(&guest.daemon) < before + 2048
        });
        exchange(REMOTE.pair(&guest, (HOST4, 8000)), MIB);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_full_pool_holds_senders_back_and_loses_nothing() {
    const UPLOAD: usize = 128 << 10;
    lab_within(Duration::from_secs(300), || {
        // Sockets that take next to nothing, so that first windows land in the pool.
        HOST.sysctl("net.ipv4.tcp_wmem", "4096 16384 16384");
        // The pool gets a quarter of what exceeds 10 MiB, and one worker has all of that.
        let guest = limited(Link::Tap, 4000, 42, "--threads 1");
        let (bystander, before) = (bystander(&guest), memory(&guest.daemon));
        let (listener, data) = (REMOTE.listen((FAR4, 7000)), noise(UPLOAD));
        SockRef::from(&listener).set_recv_buffer_size(4096).unwrap();
        let mut uploads = Vec::new();
        while counter("dropped_pool_full") == 0 {
            uploads.extend((0..50).map(|_| {
                let near = guest.connect((FAR4, 7000)).unwrap();
                SockRef::from(&near).set_send_buffer_size(UPLOAD).unwrap();
                send_all(&near, &data);
                (near, accept(&listener))
            }));
        }
        assert!(memory(&guest.daemon) > 8 << 10);
        exchange(bystander, MIB);

        for (_, far) in uploads {
            assert_same(&read_all(&far), &data);
        }
        eventually("the memory is returned", || {
            memory(&guest.daemon) < before + 2048
        });
        guest.daemon.assert_idle();
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn without_free_ports_on_the_host_flows_are_refused_until_there_are_some() {
    lab(|| {
        HOST.sysctl("net.ipv4.ip_local_port_range", "40000 40019");
        let guest = limited(Link::Tap, 200, 16, "");
        let pairs = fill_with_connections(&guest);
        assert_eq!(pairs.len(), 20);

        let _taken: Vec<_> = (40000..40020).map(|port| HOST.udp((HOST4, port))).collect();
        let (client, server) = (guest.udp((HOST4, 40000)), REMOTE.udp((FAR4, 7)));
        client.connect((FAR4, 7)).unwrap();
        client.send(b"refused").unwrap();
        assert_silent(&server);
        guest.daemon.assert_idle();
        pairs.iter().for_each(chat);

        HOST.sysctl("net.ipv4.ip_local_port_range", "40000 40099");
        round_trip(&client, &server, 100);
        exchange(guest.pair(REMOTE, (FAR4, 7000)), MIB);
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
    eventually("the attempts have slowed down", || {
        let before = guest.daemon.cpu_time();
        pause(1000);
        guest.daemon.cpu_time() - before < Duration::from_millis(50)
    });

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
        cap(200, 16);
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

#[test]
#[ignore = "needs root, for a lab"]
fn traffic_outlasts_a_full_disk_and_the_files_resume_whole() {
    lab(|| {
        sh("mkdir d; mount -t tmpfs -o size=4k,mode=777 small d; head -c 4096 /dev/zero >d/filler");
        let guest = limited(Link::Tap, 200, 16, "--trace -l d/log -p d/pcap");
        exchange(bystander(&guest), MIB);
        guest.daemon.assert_idle();

        // Room, which runs out again in the middle of a record.
        sh("mount -o remount,size=256k d");
        exchange(guest.pair(REMOTE, (FAR4, 7001)), MIB);
        sh("mount -o remount,size=1m d");
        let (client, server) = (guest.udp_to((FAR4, 7)), REMOTE.udp((FAR4, 7)));
        client.send(b"the last frame").unwrap();
        receive(&server);
        guest.daemon.signal(Signal::SIGTERM);
        eventually("it has ended", || !guest.daemon.is_alive());

        let frames = captured_frames(&fs::read("d/pcap").unwrap());
        assert!(
            frames
                .iter()
                .any(|frame| frame.ends_with(b"the last frame"))
        );
        let log = fs::read_to_string("d/log").unwrap();
        assert_contains(&log, &[&format!("{FAR4}:7\n")]);
        assert!(!log.contains('\0'));
    });
}

/// The frames of a pcap file, which must consist of its header and whole records.
fn captured_frames(file: &[u8]) -> Vec<Vec<u8>> {
    let (header, mut rest) = file.split_at(24);
    assert_eq!(header[..4], 0xa1b2_c3d4_u32.to_ne_bytes());
    let mut frames = Vec::new();
    while let Some((record, after)) = rest.split_first_chunk::<16>() {
        let len = u32::from_ne_bytes(record[8..12].try_into().unwrap());
        let (frame, after) = after.split_at(len as usize);
        frames.push(frame.to_vec());
        rest = after;
    }
    assert!(rest.is_empty());
    frames
}
