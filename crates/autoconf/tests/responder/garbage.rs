use crate::*;

#[test]
fn damaged_requests_get_a_well_formed_reply_or_none() {
    let mut random = fastrand::Rng::with_seed(1);
    for valid in [
        dhcp::discover(),
        dhcpv6::renew(),
        neighbours::solicit(ROUTER6, GUEST6),
        neighbours::solicit_router(),
        neighbours::who_has(GATEWAY4, GUEST4),
    ] {
        let (mut responder, mut replies) = (Responder::new(config(), 1), 0);
        for _ in 0..3000 {
            let mut frame = valid.clone();
            for _ in 0..random.usize(1..6) {
                frame[random.usize(..valid.len())] = random.u8(..);
            }
            if random.u8(..8) == 0 {
                frame.truncate(random.usize(..valid.len()));
            }
            responder.respond(&frame, &|_| NEIGHBOUR_MAC, &mut |reply| {
                SlicedPacket::from_ethernet(reply).unwrap();
                assert!((60..=14 + 1280).contains(&reply.len()));
                replies += 1;
            });
        }
        assert!((300..3000).contains(&replies), "{replies} replies");
    }
}
