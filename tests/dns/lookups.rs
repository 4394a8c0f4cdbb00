//! Whose reply a lookup gets when resolvers disagree, and what lookups cost the host.

use std::fs;
use std::net::UdpSocket;

use passt_testkit::*;

const FORWARDER: (&str, u16) = ("169.254.1.1", 53);
const FORWARD: &str = "--dns-forward 169.254.1.1";
const QUERY: &[u8] = b"\x12\x34\x01\0\0\x01\0\0\0\0\0\0\x03git\x04corp\0\0\x01\0\x01";
const NO_ERROR: u8 = 0;
const SERVER_FAILURE: u8 = 2;
const NO_SUCH_NAME: u8 = 3;
const REFUSED: u8 = 5;

on_links!(no_such_name_does_not_beat_an_earlier_resolver: tap Tap, stream Stream);
on_links!(failures_go_on_to_the_next_resolver: tap Tap, stream Stream);
on_links!(answered_lookups_free_their_sockets: tap Tap, stream Stream);
on_links!(idle_flows_give_way_when_descriptors_run_short: tap Tap, stream Stream);

/// A VPN's resolver, a public one, and a client of the guest that has both.
fn split_horizon(link: Link) -> (UdpSocket, UdpSocket, UdpSocket) {
    fs::write(
        "/etc/resolv.conf",
        format!("nameserver {FAR4}\nnameserver {FAR6}\n"),
    )
    .unwrap();
    let [vpn, public] = FAR.map(|far| REMOTE.udp((far, 53)));
    (vpn, public, Guest::start(link, FORWARD).udp_to(FORWARDER))
}

/// Waits for a query, and replies with `code`.
fn reply(resolver: &UdpSocket, code: u8) {
    let (mut message, client) = receive(resolver);
    message[2..4].copy_from_slice(&[0x81, 0x80 | code]);
    if code == NO_ERROR {
        message[7] = 1;
        message.extend(b"\xc0\x0c\0\x01\0\x01\0\0\0\x01\0\x04\xcb\0\x71\x01");
    }
    resolver.send_to(&message, client).unwrap();
}

fn code_of_reply(client: &UdpSocket) -> u8 {
    receive(client).0[3] & 0xf
}

fn no_such_name_does_not_beat_an_earlier_resolver(link: Link) {
    let (vpn, public, client) = split_horizon(link);
    client.send(QUERY).unwrap();
    receive(&vpn);
    reply(&public, NO_SUCH_NAME);
    // The query was lost, so it is asked again.
    reply(&vpn, NO_ERROR);
    assert_eq!(code_of_reply(&client), NO_ERROR);

    client.send(QUERY).unwrap();
    reply(&vpn, NO_SUCH_NAME);
    assert_eq!(
        code_of_reply(&client),
        NO_SUCH_NAME,
        "the first is still first"
    );

    client.send(QUERY).unwrap();
    reply(&public, NO_SUCH_NAME);
    assert_eq!(
        code_of_reply(&client),
        NO_SUCH_NAME,
        "it stands if the first stays silent"
    );
}

fn failures_go_on_to_the_next_resolver(link: Link) {
    let (vpn, public, client) = split_horizon(link);
    for (first, second) in [
        (SERVER_FAILURE, NO_ERROR),
        (REFUSED, NO_SUCH_NAME),
        (REFUSED, SERVER_FAILURE),
    ] {
        client.send(QUERY).unwrap();
        reply(&vpn, first);
        reply(&public, second);
        assert_eq!(code_of_reply(&client), second);
    }
}

fn answered_lookups_free_their_sockets(link: Link) {
    Dns::serve(REMOTE, FAR4, "203.0.113.1");
    let guest = limited(link, 200, 16, FORWARD);
    let before = guest.daemon.descriptors();
    for server in [FORWARDER.0.to_owned(), FAR4.to_string()] {
        (0..500).for_each(|_| assert!(guest.lookup(&server).is_some()));
        eventually("they are closed", || guest.daemon.descriptors() == before);
    }
}

/// Opens `count` flows, each from a port of its own, beside one that stays busy.
fn crowd(guest: &Guest, count: u16, mut after_each: impl FnMut()) {
    let (busy, server) = (guest.udp_to((FAR4, 7)), REMOTE.udp((FAR4, 7)));
    let source = round_trip(&busy, &server, 10);
    for port in 0..count {
        let client = guest.udp((HOST4, 40000 + port));
        client.connect((FAR4, 7)).unwrap();
        round_trip(&client, &server, 10);
        // Only a flow that is still there takes a datagram that it has not asked for.
        server.send_to(b"news", source).unwrap();
        assert_eq!(receive(&busy).0, b"news");
        after_each();
    }
}

fn idle_flows_give_way_when_descriptors_run_short(link: Link) {
    let guest = limited(link, 200, 16, "");
    guest.sysctl("net.ipv4.ip_local_port_range", "50000 60000");
    crowd(&guest, 600, || {});
    let connections: Vec<_> = (0..120).map(|_| guest.pair(REMOTE, (FAR4, 7000))).collect();
    connections.iter().for_each(chat);
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_guest_never_takes_most_of_the_hosts_ephemeral_ports() {
    lab(|| {
        HOST.sysctl("net.ipv4.ip_local_port_range", "40000 40399");
        let guest = Guest::pasta("");
        guest.sysctl("net.ipv4.ip_local_port_range", "50000 60000");
        let before = guest.daemon.descriptors();
        crowd(&guest, 400, || {
            assert!(guest.daemon.descriptors() <= before + 100)
        });
    });
}
