//! The lab itself, on which every other test relies.

use std::io::ErrorKind;
use std::time::{Duration, Instant};

use passt_testkit::*;

#[test]
#[ignore = "needs root, for a lab"]
fn holds_only_its_own_machines_and_files() {
    lab(|| {
        for machine in [HOST, REMOTE] {
            assert_eq!(
                machine.ip("link show").matches("link/").count(),
                2,
                "lo and eth0"
            );
        }
        let elsewhere = REMOTE.connect("203.0.113.1:80").unwrap_err();
        assert_eq!(elsewhere.kind(), ErrorKind::NetworkUnreachable);
        assert_eq!(
            sh("cat /etc/resolv.conf; ls -A /tmp"),
            "nameserver 198.51.100.1\nsearch lab.test\n"
        );
        assert_eq!(as_user("id -un; : <>/dev/net/tun").success(), "lab\n");
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn its_resolver_answers_the_c_library_and_our_client() {
    lab(|| {
        let dns = Dns::serve(REMOTE, FAR4, "203.0.113.1");
        assert_eq!(HOST.lookup(FAR4).unwrap(), "203.0.113.1");
        assert_eq!(HOST.lookup_over_tcp(FAR4).unwrap(), "203.0.113.1");
        assert_eq!(dns.queries(), 2);
        assert_contains(&sh("getent ahostsv4 anything"), &["203.0.113.1"]);
        Dns::refuse(REMOTE, FAR6);
        assert_eq!(HOST.lookup(FAR6), None);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn its_wire_delays_and_loses_frames() {
    lab(|| {
        let delay = Duration::from_millis(50);
        let wire = impair_uplink(Impairment::round_trip(delay));
        let (client, server) = (HOST.udp_to((FAR6, 7000)), REMOTE.udp((FAR6, 7000)));
        let start = Instant::now();
        round_trip(&client, &server, 100);
        assert!(start.elapsed() >= delay);
        wire.set_loss(1.0);
        client.send(b"lost").unwrap();
        assert_silent(&server);
        eventually("the loss is counted", || wire.lost() > 0);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn it_can_hide_the_peek_offset() {
    lab(|| {
        let set = || try_sh("socat -u /dev/null UDP:127.0.0.1:9,setsockopt-int=1:42:0").status;
        assert_ne!(without_peek_offset(set), 0);
        assert_eq!(set(), 0);
    });
}
