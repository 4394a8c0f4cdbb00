//! Running out of memory, of room in a table, or of disk.

use super::*;

/// Makes it look as if a control group, of either version, capped all memory.
fn feign_control_group(bytes: usize) {
    sh(&format!(
        "mount -t tmpfs groups /sys/fs/cgroup; cd /sys/fs/cgroup; mkdir memory
         echo {bytes} | tee memory.max memory/memory.limit_in_bytes"
    ));
}

/// In KiB.
fn memory(daemon: &Process) -> usize {
    let kib = daemon.status("RssAnon").expect("the daemon is gone");
    kib.parse().unwrap()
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
        bystander(&guest);
        assert_nothing_came(&server);
        assert_eq!(counter("refused_table_full"), 1);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_saved_state_that_would_exceed_the_memory_is_refused() {
    lab(|| {
        cap_daemons(200, 16);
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
