//! `--no-offloads`: the guest's interface shows packets as a wire would.

use passt_testkit::*;

on_links!(each_frame_is_one_finished_packet: tap Tap, vhost_user VhostUser);

fn each_frame_is_one_finished_packet(link: Link) {
    let guest = Guest::start(link, "--no-offloads --mtu 1500 --pcap capture");
    for far in FAR {
        exchange(guest.pair(REMOTE, (far, 9000)), 100_000);
        let (client, server) = (guest.udp_to((far, 9000)), REMOTE.udp((far, 9000)));
        server.connect(round_trip(&client, &server, 1)).unwrap();
        for (source, sink) in [(&client, &server), (&server, &client)] {
            send_segmented(source, &noise(8000), 1000);
            (0..8).for_each(|_| assert_eq!(receive(sink).0.len(), 1000));
        }
    }
    let capture = |arguments| {
        HOST.try_sh(&format!("tcpdump -nr - {arguments} <capture"))
            .stdout
    };
    eventually("every datagram has its frame", || {
        capture("udp").matches("length 1000").count() == 32
    });
    assert_eq!(capture("greater 1515"), "");
    let details = capture("-vv port 9000");
    assert_contains(&details, &["(correct)", "udp sum ok"]);
    assert!(
        !details.contains("incorrect") && !details.contains("bad udp"),
        "{details}"
    );
}
