use super::*;
use crate::state::format::decode;

/// Saved by upstream's release 2025_06_11, on x86-64, while a firewall kept data in flight.
///
/// | Port | Socket | Unacknowledged |
/// |---|---|---|
/// | 7000 | CLOSE-WAIT | `0123456789` to the guest |
/// | 7001 | CLOSE-WAIT | The FIN to the guest |
/// | 7002 | LAST-ACK | `0123456789` to the guest, `abc` and a FIN to the peer |
/// | 7003 | CLOSING | `0123456789` to the guest, a FIN to the peer |
/// | 7004 | FIN-WAIT-1 | `abc` and a FIN to the peer |
/// | 7005 | CLOSE-WAIT | One byte to the guest |
/// | 7007 | ESTABLISHED | `to guest` and `to peer` |
/// | 8080 | ESTABLISHED, forwarded | |
const SAMPLE: &[u8] = include_bytes!("version-2.bin");

const COUNT: usize = 58;
const FIRST_CONNECTION: usize = 62;
const FIRST_SOCKET: usize = FIRST_CONNECTION + 8 * size_of::<Connection>();

fn endpoint(text: &str) -> Endpoint {
    text.parse::<std::net::SocketAddr>().unwrap().into()
}

fn flow(index: usize) -> FlowRecord {
    decode(SAMPLE).unwrap().1.remove(index)
}

fn changed(offset: usize, bytes: &[u8]) -> Vec<u8> {
    let mut state = SAMPLE.to_vec();
    state[offset..][..bytes.len()].copy_from_slice(bytes);
    state
}

#[test]
fn the_guest_is_known() {
    let expected = GuestRecord {
        mac: Mac([0x1a, 0x05, 0x70, 0x32, 0x54, 0x96]),
        addresses: ["192.0.2.2", "2001:db8:1::2", "fe80::1805:70ff:fe32:5496"]
            .map(|addr| addr.parse().ok()),
    };
    assert_eq!(decode(SAMPLE).unwrap().0, expected);
    let (unseen, _) = decode(&changed(16, &[0; 36])).unwrap();
    assert_eq!(unseen.addresses, [None; 3]);
}

#[test]
fn a_busy_connection_is_read_whole() {
    let flow = flow(6);
    assert_eq!(flow.direction, Direction::Outbound);
    assert_eq!(flow.guest, endpoint("[2001:db8:1::2]:36544"));
    assert_eq!(flow.far, endpoint("[2001:db8:2::1]:7007"));
    let snapshot = &flow.snapshot;
    assert_eq!((snapshot.in_flight, snapshot.send_window), (8, 64 << 10));
    assert_eq!((snapshot.send_scale, snapshot.send_mss), (10, 65460));
    assert_eq!(
        (snapshot.receive_scale, snapshot.receive_window),
        (8, 252 << 8)
    );
    assert!(!snapshot.sack && !snapshot.guest_closed && !snapshot.peer_closed);

    let mut image = TcpImage::default();
    image.send_first = 2_776_286_504;
    image.unacknowledged = b"to peer".into();
    image.receive_next = 3_553_969_409;
    image.unread = b"to guest".into();
    image.mss = 1440;
    image.scales = Some([10, 10]);
    image.sack = true;
    image.timestamp = Some(3_764_727_912);
    image.window = [3_553_969_401, 64512, 64512, 65536, 3_553_969_409];
    let expected = HostRecord {
        local: endpoint("[2001:db8:1::2]:36558"),
        peer: flow.far,
        image,
    };
    assert_eq!(flow.host, Some(expected));
}

#[test]
fn a_forwarded_connection_has_its_sides_swapped() {
    let flow = flow(7);
    assert_eq!(flow.direction, Direction::Inbound);
    assert_eq!(flow.guest, endpoint("192.0.2.2:8080"));
    assert_eq!(flow.host.unwrap().peer, endpoint("192.0.2.1:52538"));
}

#[test]
fn a_fin_is_not_taken_for_data() {
    let to_guest = flow(1).snapshot;
    assert!(to_guest.peer_closed && !to_guest.peer_close_acked);
    assert_eq!(to_guest.in_flight, 0);

    let to_peer = flow(4);
    assert!(to_peer.snapshot.guest_closed && to_peer.snapshot.shut_down);
    let image = to_peer.host.unwrap().image;
    assert_eq!((image.send_first, image.fin), (931_206_337, Fin::Sent));
    assert_eq!(image.unacknowledged, b"abc");

    let both = flow(3).host.unwrap().image;
    assert!(both.peer_closed && both.fin == Fin::Sent);
    assert_eq!(both.unread, b"0123456789");
}

#[test]
fn only_connections_whose_last_byte_was_not_saved_are_given_up() {
    let (_, flows) = decode(SAMPLE).unwrap();
    let lost = flows.iter().filter(|flow| flow.host.is_none());
    let ports: Vec<_> = lost.map(|flow| flow.far.port.0).collect();
    assert_eq!(ports, [7000, 7002, 7005]);
}

#[test]
fn a_socket_that_upstream_lost_costs_only_its_connection() {
    // The first socket's queue of nine bytes is then not there.
    let mut state = changed(FIRST_SOCKET + 50, &[LOST]);
    state.drain(FIRST_SOCKET + 52..FIRST_SOCKET + 61);
    assert_eq!(decode(&state), decode(SAMPLE));
}

#[test]
fn an_unspecified_local_address_takes_the_peers_ip_version() {
    let forwarded = FIRST_CONNECTION + 7 * size_of::<Connection>();
    let (_, mut flows) = decode(&changed(forwarded + 2, &[0; 16])).unwrap();
    assert_eq!(
        flows.remove(7).host.unwrap().local,
        endpoint("0.0.0.0:8080")
    );
}

#[test]
fn every_truncation_is_named_as_such() {
    for len in 0..SAMPLE.len() {
        assert_eq!(decode(&SAMPLE[..len]), Err(Truncated));
    }
    assert_eq!(decode(&changed(COUNT, &[0xff; 4])), Err(Truncated));
}

#[test]
fn impossible_contents_are_refused() {
    for (what, offset, byte) in [
        ("two host sides", FIRST_CONNECTION, HOST),
        ("two IP versions", FIRST_CONNECTION + 2, 0x20),
        ("the guest's window scale", FIRST_CONNECTION + 75, 15),
        ("our window scale", FIRST_CONNECTION + 76, 15),
        ("the segment size", FIRST_CONNECTION + 78, 1),
        ("more unsent than queued", FIRST_SOCKET + 15, 1),
        ("a listening socket", FIRST_SOCKET + 50, 10),
    ] {
        assert_eq!(decode(&changed(offset, &[byte])), Err(Damaged), "{what}");
    }
    assert_eq!(decode(&[SAMPLE, &[0]].concat()), Err(Damaged));
}

#[test]
fn another_version_is_loaded_only_if_it_says_that_it_is_compatible() {
    let with_versions = |written, compatible| changed(8, &[0, 0, 0, written, 0, 0, 0, compatible]);
    assert_eq!(decode(&with_versions(1, 1)), Err(UpstreamVersion(1)));
    assert_eq!(decode(&with_versions(3, 3)), Err(UpstreamVersion(3)));
    let extended = [&with_versions(3, 2)[..], b"more"].concat();
    assert_eq!(decode(&extended), decode(SAMPLE));
}
