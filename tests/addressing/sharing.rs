//! Forwarded ports beside a guest with one IP version, another sandbox, or too many clients.

use std::time::Duration;

use passt_testkit::*;

#[test]
#[ignore = "needs root, for a lab"]
fn a_vm_without_ipv6_is_found_over_either_loopback_address_and_refuses_closed_ports() {
    lab(|| {
        let mut guest = Guest::start(Link::Stream, "-t 7000-7001 -u 7000");
        guest.sysctl("net.ipv6.conf.all.disable_ipv6", "1");
        guest.restart_passt("-t 7000-7001 -u 7000");
        chat(&guest.pair(REMOTE, (FAR4, 9000)));
        let server = guest.udp(("0.0.0.0", 7000));
        round_trip(&HOST.udp_to("[::1]:7000"), &server, 100);
        for loopback in ["127.0.0.1", "::1"] {
            chat(&HOST.pair_via((loopback, 7000), &guest, ("0.0.0.0", 7000)));
            match HOST.connect((loopback, 7001)) {
                Ok(client) => assert_reset(&client),
                Err(error) => assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset),
            }
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn two_sandboxes_serve_one_port_at_their_own_addresses() {
    lab(|| {
        let _served = ["127.0.0.2", "127.0.0.3"].map(|address| {
            let guest = Guest::pasta(&format!("-t {address}/auto"));
            let listener = guest.listen(("0.0.0.0", 3000));
            let client = eventually("the port is forwarded", || {
                HOST.connect((address, 3000)).ok()
            });
            chat(&(client, accept(&listener)));
            (guest, listener)
        });
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn clients_of_a_hung_server_leave_the_guest_its_share_of_descriptors() {
    lab(|| assert_guest_keeps_its_share("--nofile=512"));
}

#[test]
#[ignore = "needs root, for a lab"]
fn clients_and_broadcasts_leave_the_guest_its_share_of_flows() {
    lab(|| assert_guest_keeps_its_share("--data=12582912"));
}

fn assert_guest_keeps_its_share(limit: &str) {
    let guest = Container::start();
    let pid = guest.holder.pid;
    as_user(&format!(
        "prlimit {limit} pasta --config-net -t 8000 -u 8000 -T none -U none {pid}"
    ))
    .success();
    let _hung = guest.listen(("0.0.0.0", 8000));
    for _ in 0..1500 {
        let sender = REMOTE.udp(("0.0.0.0", 0));
        sender.set_broadcast(true).unwrap();
        sender.send_to(b"anybody?", ("192.0.2.255", 8000)).unwrap();
    }
    let connect = |_| {
        REMOTE
            .connect_within((HOST4, 8000), Duration::from_millis(200))
            .ok()
    };
    let _clients: Vec<_> = (0..1100).filter_map(connect).collect();
    let _own: Vec<_> = (7000..7040)
        .map(|port| guest.pair(REMOTE, (FAR4, port)))
        .collect();
    round_trip(&guest.udp_to((FAR4, 7000)), &REMOTE.udp((FAR4, 7000)), 100);
}
