//! What we offer is valid as it stands: a VMM may show it to the driver unchanged.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use passt_vhost_user::{Link, Poller, VhostUserLink, Vmm};

use crate::protocol::message;

const GET_FEATURES: u32 = 1;

const CSUM: u32 = 0;
const GUEST_CSUM: u32 = 1;
const GUEST_TSO: [u32; 2] = [7, 8];
const HOST_TSO: [u32; 2] = [11, 12];
const CTRL_VQ: u32 = 17;

/// Virtio 1.3, 5.1.3.1: each of the first features requires one of the second.
const REQUIREMENTS: &[(&[u32], &[u32])] = &[
    // GUEST_TSO4, GUEST_TSO6, GUEST_UFO, GUEST_USO4 and GUEST_USO6.
    (&[7, 8, 10, 54, 55], &[GUEST_CSUM]),
    // GUEST_ECN.
    (&[9], &GUEST_TSO),
    // HOST_TSO4, HOST_TSO6, HOST_UFO and HOST_USO.
    (&[11, 12, 14, 56], &[CSUM]),
    // HOST_ECN and RSC_EXT.
    (&[13, 61], &HOST_TSO),
    // CTRL_RX, CTRL_VLAN, GUEST_ANNOUNCE, MQ, CTRL_MAC_ADDR, HASH_TUNNEL, VQ_NOTF_COAL,
    // NOTF_COAL and RSS.
    (&[18, 19, 21, 22, 23, 51, 52, 53, 60], &[CTRL_VQ]),
];
/// Those of ours that require nothing. A new one must be looked up, and listed here or above.
const INDEPENDENT: &[u32] = &[CSUM, GUEST_CSUM, 15, CTRL_VQ, 26, 27, 28, 29, 30, 32];

fn offered(pairs: usize, has_offloads: bool) -> u64 {
    let (ours, mut vmm) = UnixStream::pair().unwrap();
    let mut link = VhostUserLink::with_queue_pairs(Vmm::connected(ours), pairs).unwrap();
    if !has_offloads {
        link = link.without_offloads();
    }
    let _queues = link.take_queues();
    let mut poller = Poller::new().unwrap();
    link.attach(poller.watcher(0)).unwrap();
    vmm.write_all(&message(GET_FEATURES, 0, &[])).unwrap();
    for event in poller.wait(None).unwrap() {
        link.on_ready(event.token, event.ready);
    }
    let mut reply = [0; 20];
    vmm.read_exact(&mut reply).unwrap();
    u64::from_ne_bytes(*reply.last_chunk().unwrap())
}

#[test]
fn every_offered_feature_comes_with_those_that_it_requires() {
    for (pairs, has_offloads) in [(1, true), (1, false), (4, true), (4, false)] {
        let offered = offered(pairs, has_offloads);
        let is_offered = |bit: &u32| offered >> bit & 1 == 1;
        assert!(is_offered(&22));
        for bit in (0..64).filter(is_offered) {
            match REQUIREMENTS.iter().find(|(bits, _)| bits.contains(&bit)) {
                Some((_, needed)) => assert!(needed.iter().any(is_offered), "{bit}: {needed:?}"),
                None => assert!(INDEPENDENT.contains(&bit), "{bit} is not listed"),
            }
        }
    }
}
