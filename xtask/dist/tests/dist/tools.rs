//! The examples of the small crates do their jobs, as [`crate::outside`] has built them.

use std::fs::{self, File};
use std::net::{IpAddr, TcpListener};
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::time::Duration;

use etherparse::{PacketBuilder, SlicedPacket, TransportSlice};
use passt_testkit::*;
use xshell::{Shell, TempDir};

use crate::outside::{EXAMPLES, example};

fn folder() -> TempDir {
    Shell::new().unwrap().create_temp_dir().unwrap()
}

fn filter(name: &str, arguments: &[&str], input: &[u8]) -> Vec<u8> {
    let folder = folder();
    let path = folder.path().join("input");
    fs::write(&path, input).unwrap();
    let input = File::open(path).unwrap();
    let output = example(name).args(arguments).stdin(input).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    output.stdout
}

/// A TCP request and its answer, a datagram over each IP version, and a scrap.
fn capture(client: [u8; 4]) -> Vec<u8> {
    let (server, ethernet) = ([198, 51, 100, 1], || {
        PacketBuilder::ethernet2([2; 6], [4; 6])
    });
    let [mut request, mut answer, mut query] = [const { Vec::new() }; 3];
    let tcp = |from, to, ports: [u16; 2]| {
        ethernet()
            .ipv4(from, to, 64)
            .tcp(ports[0], ports[1], 1, 1000)
    };
    tcp(client, server, [4000, 80])
        .write(&mut request, b"odd")
        .unwrap();
    tcp(server, client, [80, 4000])
        .write(&mut answer, &[7; 1400])
        .unwrap();
    let datagram = ethernet().ipv4(client, server, 64).udp(4000, 53);
    datagram.write(&mut query, b"query").unwrap();
    let over_ipv6 = frames::udp((HOST6, 4000), (FAR6, 53), b"query");

    // Magic, version 2.4, two reserved words, the longest frame, Ethernet.
    let header = [0xa1b2_c3d4, 4 << 16 | 2, 0, 0, 65535, 1];
    let mut capture = header.map(u32::to_le_bytes).concat();
    for frame in [request, query, over_ipv6, answer, b"no frame".into()] {
        let len = frame.len() as u32;
        capture.extend([0, 0, len, len].map(u32::to_le_bytes).concat());
        capture.extend(frame);
    }
    capture
}

#[test]
fn a_capture_is_sorted_into_flows() {
    let listed = filter("flows", &["/dev/stdin"], &capture([192, 0, 2, 2]));
    assert_eq!(
        String::from_utf8(listed).unwrap(),
        "tcp 192.0.2.2:4000 > 198.51.100.1:80 packets=2 bytes=1403\n\
         udp 192.0.2.2:4000 > 198.51.100.1:53 packets=1 bytes=5\n\
         udp [2001:db8:1::2]:4000 > [2001:db8:2::1]:53 packets=1 bytes=5\n"
    );
}

#[test]
fn a_readdressed_capture_is_as_if_made_with_the_new_address() {
    let changed = filter(
        "readdress",
        &["192.0.2.2", "203.0.113.77"],
        &capture([192, 0, 2, 2]),
    );
    assert_same(&changed, &capture([203, 0, 113, 77]));
}

#[test]
fn addresses_are_found_in_any_spelling() {
    let wanted = "from 192.0.2.7.\npeer=[::ffff:192.0.2.9]:443\nvia [fe80::1%2]:80, twice\n";
    let log = format!("192.0.20.7\n{wanted}2001:db8::1\n");
    let found = filter("ipgrep", &["192.0.2.0/24", "fe80::/10"], log.as_bytes());
    assert_eq!(String::from_utf8(found).unwrap(), wanted);
}

#[test]
fn datagrams_are_echoed_in_fragments_and_put_together_again() {
    for (guest, far) in [(HOST4, FAR4), (HOST6, FAR6)] {
        let echo = |input: &[u8]| filter("echo", &[], input);
        let datagram =
            |payload: &[u8]| frames::with_length(&frames::udp((guest, 4000), (far, 7), payload));
        let answer = echo(&datagram(b"hello"));
        let Some(TransportSlice::Udp(udp)) =
            SlicedPacket::from_ethernet(&answer[4..]).unwrap().transport
        else {
            panic!("no datagram: {answer:?}")
        };
        assert_eq!(
            (udp.destination_port(), udp.payload()),
            (4000, &b"hello"[..])
        );

        // Its own fragments are a datagram for it too.
        let payload = noise(2000);
        let fragments = echo(&echo(&datagram(&payload)));
        let first_len = u32::from_be_bytes(*fragments.first_chunk().unwrap());
        assert!((1500..=1514).contains(&first_len), "{first_len}");
        assert!(fragments.ends_with(&payload[1500..]));
    }
}

#[test]
fn a_guests_connection_is_funnelled_to_a_server() {
    let folder = folder();
    let [ours, vm] = ["ours", "vm"].map(|name| folder.path().join(name));
    let (link, server) = (
        UnixDatagram::bind(&vm).unwrap(),
        TcpListener::bind("127.0.0.1:0").unwrap(),
    );
    link.set_read_timeout(Some(Duration::from_secs(30)))
        .unwrap();
    let mut funnel = example("funnel");
    let funnel = Process::spawn(
        funnel
            .args([&ours, &vm])
            .arg(server.local_addr().unwrap().to_string()),
    );
    eventually("it listens", || link.connect(&ours).is_ok());

    let segment = |seq| frames::ip(HOST4, FAR4).tcp(4000, 80, seq, 8000);
    let send = |segment: etherparse::PacketBuilderStep<etherparse::TcpHeader>, payload: &[u8]| {
        let mut frame = Vec::new();
        segment.write(&mut frame, payload).unwrap();
        link.send(&frame).unwrap();
    };
    let receive = || {
        let mut frame = [0; 2000];
        let len = link.recv(&mut frame).unwrap();
        match SlicedPacket::from_ethernet(&frame[..len])
            .unwrap()
            .transport
        {
            Some(TransportSlice::Tcp(tcp)) => (tcp.to_header(), tcp.payload().to_vec()),
            other => panic!("{other:?}"),
        }
    };
    send(segment(0).syn(), b"");
    let (accepted, _) = receive();
    assert!(accepted.syn && accepted.ack);
    let mut next = accepted.sequence_number.wrapping_add(1);
    send(segment(1).ack(next).fin(), b"request");

    let (peer, answer) = (accept(&server), noise(50_000));
    assert_eq!(read_all(&peer), b"request");
    send_all(&peer, &answer);
    let mut received = Vec::new();
    loop {
        let (header, payload) = receive();
        assert!(!header.rst);
        if header.sequence_number != next {
            continue;
        }
        next = next.wrapping_add(payload.len() as u32);
        received.extend(payload);
        if header.fin {
            break;
        }
        send(segment(9).ack(next), b"");
    }
    assert_same(&received, &answer);
    funnel.signal(Signal::SIGTERM);
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_vm_is_plugged_into_a_tap() {
    // Opened first, since the lab's own /tmp may hide it.
    let program = File::open(EXAMPLES.join("plug")).unwrap();
    lab(|| {
        let (pid, fd) = (std::process::id(), program.as_raw_fd());
        sh(&format!("install /proc/{pid}/fd/{fd} {BIN}/plug"));
        let (socket, capture) = (scratch("socket"), scratch("capture"));
        let _plug = spawn(&format!("plug vm0 {socket} {capture}"));
        let vm = Frames::new(eventually("it listens", || {
            UnixStream::connect(&socket).ok()
        }));
        HOST.ip("address add 10.9.0.1/24 dev vm0\nlink set vm0 up");

        let [guest, host] = [2, 1].map(|last| IpAddr::from([10, 9, 0, last]));
        vm.send(&frames::arp_request(guest, host));
        let answerer = vm.find(|packet| match packet.net? {
            etherparse::NetSlice::Arp(arp) => Some(arp.sender_protocol_addr().to_vec()),
            _ => None,
        });
        assert_eq!(answerer, [10, 9, 0, 1]);
        assert_contains(
            &sh(&format!("tcpdump -nr - <{capture}")),
            &["who-has 10.9.0.1"],
        );
    });
}
