//! What stands in for features that an older kernel lacks, or that a path rules out.

use std::net::UdpSocket;

use passt_testkit::*;

on_links!(segmented_sends_pass_without_udp_offloads: tap Tap, vhost_user VhostUser);
on_links!(datagrams_beyond_the_hosts_mtu_leave_one_by_one: tap Tap, stream Stream);

fn assert_segments_arrive(source: &UdpSocket, sink: &UdpSocket, segment: usize) {
    let whole = noise(10 * segment + 77);
    send_segmented(source, &whole, segment);
    for datagram in whole.chunks(segment) {
        assert_same(&receive(sink).0, datagram);
    }
}

/// What the daemon's descriptors lead to.
fn open_files(daemon: &Process) -> String {
    sh(&format!("ls -l {}/", daemon.proc("fd")))
}

fn segmented_sends_pass_without_udp_offloads(link: Link) {
    let guest = as_oldest_kernel(|| Guest::start(link, "--mtu 1500"));
    for far in FAR {
        let (client, server) = (guest.udp_to((far, 7000)), REMOTE.udp((far, 7000)));
        server.connect(round_trip(&client, &server, 1)).unwrap();
        assert_segments_arrive(&client, &server, 1200);
        assert_segments_arrive(&server, &client, 1200);
    }
}

/// The kernel segments no send whose datagrams it would have to fragment.
fn datagrams_beyond_the_hosts_mtu_leave_one_by_one(link: Link) {
    let guest = Guest::start(link, "");
    for far in FAR {
        let (client, server) = (guest.udp_to((far, 7000)), REMOTE.udp((far, 7000)));
        round_trip(&client, &server, 1);
        assert_segments_arrive(&client, &server, 3000);
    }
}

#[test]
#[ignore = "needs root, for a lab"]
fn services_are_found_without_sock_diag() {
    lab(|| {
        let guest = as_oldest_kernel(|| Guest::pasta("-t auto -u auto"));
        assert_contains(&open_files(&guest.daemon), &["/net/tcp"]);
        let (listener, server) = (guest.listen((HOST6, 8000)), guest.udp((HOST4, 8001)));
        eventually("both ports are forwarded", || {
            HOST.listens_on(8000) && !sh("ss -Hlun sport = 8001").is_empty()
        });
        let client = REMOTE.connect((HOST6, 8000)).unwrap();
        exchange((client, accept(&listener)), MIB);
        round_trip(&REMOTE.udp_to((HOST4, 8001)), &server, 100);
        drop(listener);
        eventually("the port is released", || !HOST.listens_on(8000));
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn the_end_of_the_process_is_noticed_without_a_pidfd() {
    lab(|| {
        let mut guest = as_oldest_kernel(|| Guest::pasta(""));
        assert!(!open_files(&guest.daemon).contains("pidfd"));
        outlast("the interval at which the process is looked for", 1200);
        chat(&guest.pair(REMOTE, (FAR4, 7000)));
        guest.container.holder.kill();
        guest.daemon.wait();
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn leaked_descriptors_are_closed_without_close_range() {
    lab(|| {
        as_oldest_kernel(|| {
            // `cat` ends only when the daemon and its helper have let go of the pipe.
            as_user("passt -q -s vm 7>&1 | cat").success();
            let open = as_user("pasta -q -- ls /proc/self/fd 7</dev/null").success();
            assert_eq!(open, "0\n1\n2\n3\n");
        });
    });
}
