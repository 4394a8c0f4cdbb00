//! TCP when frames are lost or late, the kernel is old, or the VMM comes and goes.

use std::io::{ErrorKind, Read, Write};
use std::time::Duration;

use passt_testkit::*;

on_every_link!(
    survives_loss,
    survives_a_cut_cable,
    works_without_a_peek_offset,
    survives_a_slow_and_lossy_uplink,
    a_repeated_syn_makes_one_connection,
);

on_passt_links!(
    connections_outlive_their_vmm,
    a_client_may_connect_before_the_vmm,
    a_restarted_passt_reaches_a_silent_guest_and_resets_old_connections,
);

fn survives_loss(link: Link) {
    exchange_with_loss(&Guest::behind_wire(link, "--mtu 1500"));
}

fn works_without_a_peek_offset(link: Link) {
    exchange_with_loss(&without_peek_offset(|| {
        Guest::behind_wire(link, "--mtu 1500")
    }));
    let guest = without_peek_offset(|| Guest::start(link, ""));
    for far in FAR {
        exchange(guest.pair(REMOTE, (far, 7000)), 4 * MIB);
    }
}

fn exchange_with_loss((guest, wire): &(Guest, Wire)) {
    let pairs = FAR.map(|far| guest.pair(REMOTE, (far, 7000)));
    wire.set_loss(0.02);
    for pair in pairs {
        exchange(pair, MIB);
    }
    assert!(wire.lost() > 20);
}

fn survives_a_cut_cable(link: Link) {
    let (guest, wire) = Guest::behind_wire(link, "--mtu 1500");
    let pairs = FAR.map(|far| guest.pair(REMOTE, (far, 7000)));
    wire.set_loss(1.0);
    // The short ones lose their FIN too.
    let mut transfers = Vec::new();
    for ((near, far), len) in pairs.iter().zip([100, MIB]) {
        transfers.extend([
            Transfer::start(near, far, len),
            Transfer::start(far, near, len),
        ]);
    }
    guest.daemon.assert_idle();
    wire.set_loss(0.0);
    transfers.into_iter().for_each(Transfer::finish);
}

fn survives_a_slow_and_lossy_uplink(link: Link) {
    let wire = impair_uplink(Impairment::round_trip(Duration::from_millis(20)));
    let guest = Guest::start(link, "");
    let pairs = FAR.map(|far| guest.pair(REMOTE, (far, 7000)));
    wire.set_loss(0.01);
    for pair in pairs {
        exchange(pair, 2 * MIB);
    }
}

/// A window that kept the host's send buffer from growing would leave it at its first size.
#[test]
#[ignore = "needs root, for a lab"]
fn an_upload_over_a_long_path_grows_the_hosts_buffer_and_is_not_repeated() {
    lab(|| {
        let _wire = impair_uplink(Impairment::round_trip(Duration::from_millis(200)));
        let guest = Guest::pasta("");
        guest.sysctl("net.ipv4.tcp_early_retrans", "0");
        guest.ip(&format!("route add {FAR4} via {GATEWAY4} rto_min 5s"));
        let (near, far) = guest.pair(REMOTE, (FAR4, 7000));
        transfer(&near, &far, 16 * MIB);
        let memory = HOST.sh("ss -Htnm dport = 7000 | grep -o 'tb[0-9]*' | tr -d tb");
        assert!(
            memory.trim().parse::<usize>().unwrap() >= 2 * MIB,
            "{memory}"
        );
        assert_eq!(
            guest.counter("TcpRetransSegs"),
            guest.counter("TcpExtTCPSynRetrans")
        );
    });
}

fn a_repeated_syn_makes_one_connection(link: Link) {
    let wire = impair_uplink(Impairment::default());
    let guest = Guest::start(link, "");
    let listeners = FAR.map(|far| REMOTE.listen((far, 7000)));
    wire.set_loss(1.0);
    let clients = FAR.map(|far| {
        let guest = Net::clone(&guest);
        background(move || guest.connect((far, 7000)).unwrap())
    });
    eventually("the guest repeats itself", || {
        guest.counter("TcpExtTCPSynRetrans") >= 2
    });
    wire.set_loss(0.0);
    for (client, listener) in clients.into_iter().zip(listeners) {
        chat(&(client.join(), accept(&listener)));
        guest.await_handled();
        assert_nothing_came(listener);
    }
}

fn connections_outlive_their_vmm(link: Link) {
    let mut guest = Guest::start(link, "");
    let pairs = FAR.map(|far| guest.pair(REMOTE, (far, 7000)));
    let mut transfers = Vec::new();
    for (near, far) in &pairs {
        for (source, sink) in [(near, far), (far, near)] {
            transfers.push((Transfer::start(source, sink, 8 * MIB), sink));
        }
    }
    for (_, sink) in &transfers {
        eventually("the transfer is under way", || unread(sink) > 0);
    }
    let finish = |(transfer, _): (Transfer, _)| background(|| transfer.finish());
    let running: Vec<_> = transfers.into_iter().map(finish).collect();
    guest.disconnect_vmm();
    guest.daemon.assert_idle();
    guest.connect_vmm();
    running.into_iter().for_each(Task::join);
    chat(&guest.pair(REMOTE, (FAR4, 7001)));
}

#[test]
#[ignore = "needs root, for a lab"]
fn peers_are_reset_when_the_vmm_stays_away() {
    lab(|| {
        let mut guest = Guest::start(Link::Stream, "");
        let [(_near, idle), (_other, mut talking)] = FAR.map(|far| guest.pair(REMOTE, (far, 7000)));
        guest.disconnect_vmm();
        talking.write_all(b"waits for the link").unwrap();
        for mut peer in [idle, talking] {
            peer.set_read_timeout(Some(Duration::from_secs(50)))
                .unwrap();
            assert_eq!(
                peer.read(&mut [0]).unwrap_err().kind(),
                ErrorKind::ConnectionReset
            );
        }
    });
}

fn a_client_may_connect_before_the_vmm(link: Link) {
    let mut guest = Guest::start(link, "-t 8000");
    guest.disconnect_vmm();
    let waiting = [HOST4, HOST6].map(|host| {
        let listener = guest.listen((host, 8000));
        (REMOTE.connect((host, 8000)).unwrap(), listener)
    });
    guest.daemon.assert_idle();
    guest.connect_vmm();
    for (client, listener) in waiting {
        chat(&(client, accept(&listener)));
    }
}

fn a_restarted_passt_reaches_a_silent_guest_and_resets_old_connections(link: Link) {
    let mut guest = Guest::start(link, "-t 8000");
    let old = FAR.map(|far| guest.pair(REMOTE, (far, 7000)));
    guest.restart_passt("-t 8000");
    for host in [HOST4, HOST6] {
        chat(&REMOTE.pair(&guest, (host, 8000)));
    }
    for (mut near, _) in old {
        near.write_all(b"still there?").unwrap();
        assert_reset(&near);
    }
}
