//! When acknowledged bytes leave the socket, which is when the peer may send more.

use crate::rig::Rig;
use crate::script::*;

#[test]
fn the_peer_of_a_slow_guest_sees_every_step() {
    const STEP: usize = 20 * MSS;
    const TOTAL: usize = 10 * STEP;
    let mut rig = Rig::established();
    rig.guest_sends(&[bare().window(STEP)]);
    rig.peer_sends(&bytes(0..TOTAL));
    for received in (STEP..=TOTAL).step_by(STEP) {
        let sent = rig.take().into_iter().flat_map(|packet| packet.payload);
        assert_eq!(Vec::from_iter(sent), bytes(received - STEP..received));
        rig.guest_sends(&[ack(received).window(STEP)]);
        assert_eq!(rig.socket.incoming.len(), TOTAL - received);
    }
}
