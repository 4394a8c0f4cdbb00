//! Running out of descriptors or ports.

use super::*;

on_links!(without_descriptors_flows_are_refused_until_some_end: tap Tap, stream Stream, vhost_user VhostUser);

fn without_descriptors_flows_are_refused_until_some_end(link: Link) {
    let guest = limited(link, 200, 16, "-t 8000");
    let (_bystander, before) = (bystander(&guest), guest.daemon.descriptors());
    let pairs = fill_with_connections(&guest);
    assert!(pairs.len() > 150, "only {} connections", pairs.len());

    assert_client_is_reset(8000);
    let (client, server) = (guest.udp_to((FAR4, 7)), REMOTE.udp((FAR4, 7)));
    client.send(b"refused").unwrap();
    chat(&pairs[0]);
    assert_nothing_came(&server);
    assert_eq!(counter("refused_no_socket"), 3);
    eventually("the remedy is logged", || syslog().contains("ulimit -n"));
    guest.daemon.assert_idle();
    pairs.iter().for_each(chat);

    drop(pairs);
    eventually("all are closed", || guest.daemon.descriptors() == before);
    round_trip(&client, &server, 100);
    exchange(REMOTE.pair(&guest, (HOST4, 8000)), MIB);
}

on_links!(a_vmm_can_return_to_a_daemon_without_descriptors: stream Stream, vhost_user VhostUser);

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

on_links!(a_vmm_that_cannot_be_accepted_yet_is_accepted_later: stream Stream, vhost_user VhostUser);

fn a_vmm_that_cannot_be_accepted_yet_is_accepted_later(link: Link) {
    let mut guest = limited(link, 200, 16, "");
    let (bystander, connected) = (bystander(&guest), guest.daemon.descriptors());
    guest.disconnect_vmm();
    eventually("the VMM is gone", || guest.daemon.descriptors() < connected);
    let (pid, socket) = (guest.daemon.pid, guest.socket_path().to_owned());
    set_descriptor_limit(pid, 1);
    let relief = background(move || {
        let (daemon, listening) = (Process::new(pid), format!("ss -Hxl src {socket}"));
        eventually("the VMM waits", || {
            sh(&listening).split_whitespace().nth(2) == Some("1")
        });
        let before = daemon.sleeps();
        eventually("accepting it was tried again", || {
            daemon.sleeps() >= before + 2
        });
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
        outlast("the interval until the next scan for listeners", 1500);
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
fn the_bypass_leaves_the_last_descriptors_alone() {
    lab(|| {
        let guest = limited(Link::Tap, 200, 16, "-t 8000");
        let connect = |_| HOST.pair_via(("127.0.0.1", 8000), &guest, (HOST4, 8000));
        let spliced: Vec<_> = (0..12).map(connect).collect();
        let _rest = fill_with_connections(&guest);
        // Stalled, each would keep a pipe.
        let start = |(near, far): &Pair| Transfer::start(near, far, 12 * MIB);
        let stalled: Vec<_> = spliced.iter().map(start).collect();
        spliced
            .iter()
            .for_each(|(near, far)| await_stall(near, far));
        assert!(guest.daemon.descriptors() <= 200 - 16);
        stalled.into_iter().for_each(Transfer::finish);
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
        pairs.iter().for_each(chat);
        guest.daemon.assert_idle();
        assert_nothing_came(&server);

        HOST.sysctl("net.ipv4.ip_local_port_range", "40000 40099");
        round_trip(&client, &server, 100);
        exchange(guest.pair(REMOTE, (FAR4, 7000)), MIB);
    });
}
