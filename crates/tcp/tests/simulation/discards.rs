//! When acknowledged bytes leave the socket, which is when the peer may send more.

use std::time::Duration;

use crate::rig::Rig;
use crate::script::*;

/// The window of a slow guest.
const STEP: usize = 20 * MSS;

/// Lets a guest take `total` bytes in steps, `pause` apart. Returns the size of each discard.
fn discards(mut rig: Rig, total: usize, pause: Duration) -> Vec<usize> {
    rig.guest_sends(&[bare().window(STEP)]);
    rig.peer_sends(&bytes(0..total));
    let (mut received, mut sizes) = (0, Vec::new());
    while received < total {
        let sent = rig.take().into_iter().flat_map(|packet| packet.payload);
        let sent = Vec::from_iter(sent);
        assert_eq!(sent, bytes(received..total.min(received + STEP)));
        received += sent.len();
        let before = rig.socket.incoming.len();
        rig.now += pause;
        rig.guest_sends(&[ack(received).window(STEP)]);
        sizes.push(before - rig.socket.incoming.len());
    }
    assert!(rig.socket.incoming.is_empty());
    sizes.retain(|&size| size > 0);
    sizes
}

#[test]
fn they_are_gathered_up_to_a_mebibyte_while_as_much_is_unsent() {
    let sizes = discards(Rig::established(), 100 * STEP, Duration::ZERO);
    let steps = [1, 36, 32, 16, 8, 4, 2, 1];
    assert_eq!(sizes, steps.map(|count| count * STEP));
}

#[test]
fn they_are_gathered_only_briefly() {
    let sizes = discards(Rig::established(), 100 * STEP, ms(4));
    assert_eq!(sizes.into_iter().max(), Some(4 * STEP));
}

#[test]
fn the_peer_of_a_trickle_sees_every_step() {
    let sizes = discards(Rig::established(), 10 * STEP, ms(16));
    assert_eq!(sizes, [STEP; 10]);
}

#[test]
fn a_socket_that_cannot_skip_them_keeps_none() {
    let mut rig = Rig::established();
    rig.socket.reach = Some(STEP);
    assert_eq!(discards(rig, 10 * STEP, Duration::ZERO), [STEP; 10]);
}
