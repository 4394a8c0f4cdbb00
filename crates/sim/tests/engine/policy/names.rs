//! Rules about names: lookups, the addresses that they open, and every request on a connection.

use passt_sim::for_each_seed;

use super::*;

#[test]
fn only_an_allowed_name_leaves_and_opens_its_address() {
    for_each_seed(40, |seed| {
        let mut world = World::new(seed, |_, config, _| {
            config.policy = policy("allow tcp:good.test:7000")
        });
        let server = at(far(1).v4, 7000);
        assert_eq!(look_up(&mut world, "bad.test"), (None, false));
        assert!(!converse(&mut world, server, server).finish(&mut world));
        assert_eq!(look_up(&mut world, "good.test"), (Some(server.addr), true));
        assert!(converse(&mut world, server, server).finish(&mut world));
        world.finish();
    });
}

#[test]
fn requests_pass_unchanged_up_to_the_first_for_a_denied_name() {
    for_each_seed(100, |seed| {
        let rules = ["allow good.test", "deny bad.test"][seed as usize % 2];
        let mut world = World::new(seed, |_, config, _| config.policy = policy(rules));
        let address = look_up(&mut world, "good.test").0.unwrap();
        let mut server = world.listen(REMOTE, at(address, 80)).unwrap();
        let mut client = world.connect(Place::Guest, at(address, 80));
        for _ in 0..world.rng.u8(..3) {
            let count = world.rng.usize(1..3);
            let sent: Vec<_> = (0..count)
                .flat_map(|_| request(&mut world, "good.test"))
                .collect();
            assert!(carry(&mut world, &mut *client, &mut *server, &sent, sent.len()) == sent);
            let reply = b"HTTP/1.1 204 No Content\r\n\r\n".repeat(count);
            assert_eq!(
                carry(&mut world, &mut *server, &mut *client, &reply, reply.len()),
                reply
            );
        }
        let denied = request(&mut world, "bad.test");
        let arrived = carry(
            &mut world,
            &mut *client,
            &mut *server,
            &denied,
            denied.len(),
        );
        // A block-list lets the start of a slow request go, but never a whole head.
        let is_head_whole = arrived.windows(4).any(|bytes| bytes == b"\r\n\r\n");
        assert!(arrived.is_empty() || (rules.starts_with("deny") && !is_head_whole));
        client.abort();
        server.abort();
        world.finish();
    });
}
