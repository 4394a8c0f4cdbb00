use super::*;

/// Written by the first release. Never change it.
const VERSION_1: &[u8] = include_bytes!("version-1.bin");
/// The same, with timestamps on its first connection. Never change it.
const VERSION_2: &[u8] = include_bytes!("version-2.bin");

fn endpoint(text: &str) -> Endpoint {
    text.parse::<std::net::SocketAddr>().unwrap().into()
}

/// What the first of those files holds.
fn sample() -> (GuestRecord, Vec<FlowRecord>) {
    let guest = GuestRecord {
        mac: Mac([0x52, 0x54, 0, 0x12, 0x34, 0x56]),
        addresses: ["192.0.2.2", "none", "fe80::2"].map(|addr| addr.parse().ok()),
    };
    let mut snapshot = Snapshot::default();
    snapshot.receive_next = Seq(0xffff_fff0);
    snapshot.receive_window = 100_000;
    snapshot.receive_scale = 7;
    snapshot.receive_mss = 65480;
    snapshot.send_first = Seq(1000);
    snapshot.in_flight = 4;
    snapshot.send_window = 200_000;
    snapshot.send_scale = 9;
    snapshot.send_mss = 1460;
    let mut other = snapshot.clone();
    snapshot.held = b"held".into();
    snapshot.guest_closed = true;
    snapshot.sack = true;
    other.guest_closed = true;
    other.shut_down = true;
    other.peer_closed = true;
    let mut image = TcpImage::default();
    image.send_first = 5000;
    image.unacknowledged = b"sent".into();
    image.unsent = b"unsent".into();
    image.receive_next = 6000;
    image.unread = b"unread".into();
    image.mss = 1448;
    image.scales = Some([10, 8]);
    image.sack = true;
    image.timestamp = Some(123_456);
    image.window = [5990, 30_000, 40_000, 50_000, 5995];
    let (local, peer) = (endpoint("192.0.2.3:50000"), endpoint("198.51.100.1:443"));
    let moved = FlowRecord {
        direction: Direction::Outbound,
        guest: endpoint("192.0.2.2:40000"),
        far: endpoint("192.0.2.1:443"),
        snapshot,
        host: Some(HostRecord { local, peer, image }),
    };
    let lost = FlowRecord {
        direction: Direction::Inbound,
        guest: endpoint("[2001:db8:1::2]:22"),
        far: endpoint("[2001:db8:2::1]:60000"),
        snapshot: other,
        host: None,
    };
    (guest, vec![moved, lost])
}

#[test]
fn version_1_is_loaded() {
    assert_eq!(decode(VERSION_1), Ok(sample()));
}

#[test]
fn version_2_is_saved_and_loaded() {
    let (guest, mut flows) = sample();
    flows[0].snapshot.timestamps = Some([70_000, 0xffff_fff0]);
    assert_eq!(encode(&guest, flows.iter()), VERSION_2);
    assert_eq!(decode(VERSION_2), Ok((guest, flows)));
}

#[test]
fn every_truncation_is_named_as_such() {
    for state in [VERSION_1, VERSION_2] {
        for len in 0..state.len() {
            assert_eq!(decode(&state[..len]), Err(StateError::Truncated));
        }
    }
}

#[test]
fn every_changed_bit_is_noticed() {
    for bit in 0..8 * VERSION_1.len() {
        let mut state = VERSION_1.to_vec();
        state[bit / 8] ^= 1 << (bit % 8);
        let error = decode(&state).unwrap_err();
        assert!(bit / 8 < LENGTH.end || error == StateError::Damaged);
    }
    assert_eq!(
        decode(&[VERSION_1, &[0]].concat()),
        Err(StateError::Damaged)
    );
}

#[test]
fn impossible_contents_are_refused_despite_a_good_checksum() {
    let body = LENGTH.end..VERSION_1.len() - 8;
    let refused = body.clone().filter(|&index| {
        let mut state = VERSION_1[..body.end].to_vec();
        state[index] = 0xff;
        checksum(&state).put(&mut state);
        decode(&state) == Err(StateError::Damaged)
    });
    // Each flag, each choice, each byte of a length, and each zero that makes an end IPv4.
    assert_eq!(refused.count(), 3 + 2 * (2 + 5 + 4) + (5 + 3 * 4) + 2 * 10);
}

#[test]
fn a_flow_between_ip_versions_is_refused() {
    let (guest, flows) = sample();
    for (flow, other) in flows.iter().zip(flows.iter().rev()) {
        let mixed = FlowRecord {
            far: other.far,
            ..flow.clone()
        };
        let state = encode(&guest, [&mixed].into_iter());
        assert_eq!(decode(&state), Err(StateError::Damaged));
    }
}

#[test]
fn a_newer_version_is_named() {
    assert_eq!(decode(b"passt-rs\0\0\0\x03"), Err(StateError::Newer(3)));
}
