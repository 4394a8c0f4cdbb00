//! Connections through an HTTP proxy, whose first address may be silent or closed.

use passt_engine::{Proxy, ProxyScheme};
use passt_sim::for_each_seed;

use super::*;

/// Returns the proxy's end of the guest's next connection.
fn world_with_proxy(seed: u64) -> (World, Box<dyn Stream>) {
    let addresses = vec![at(far(8).v6, 3128), at(far(8).v4, 3128)];
    let working = addresses[(seed % 3).min(1) as usize];
    let world = World::new(seed, |_, config, kernel| {
        if seed % 3 == 2 {
            kernel.black_holes.insert(addresses[0].addr);
        }
        config.proxy = Some(Proxy::new(ProxyScheme::Http, addresses));
    });
    let proxy = world.listen(REMOTE, working).unwrap();
    (world, proxy)
}

#[test]
fn a_tunnel_is_asked_for_by_name_and_then_carries_the_stream() {
    for_each_seed(60, |seed| {
        let (mut world, mut proxy) = world_with_proxy(seed);
        let (address, has_left) = look_up(&mut world, "good.test");
        assert!(!has_left);
        let (mut client, start) = (
            world.connect(Place::Guest, at(address.unwrap(), 7000)),
            world.elapsed(),
        );
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") {
            head.extend(carry(&mut world, &mut *client, &mut *proxy, b"", 1));
        }
        assert!(head.starts_with(b"CONNECT good.test:7000 "));
        assert!(world.elapsed() - start < 2 * SECOND);
        let reply = b"HTTP/1.1 200 OK\r\n\r\ngreeting";
        assert_eq!(
            carry(&mut world, &mut *proxy, &mut *client, reply, 8),
            b"greeting"
        );
        assert!(Conversation::new(&mut world, client, proxy).finish(&mut world));
        world.finish();
    });
}

#[test]
fn plain_http_becomes_requests_for_the_proxy() {
    for_each_seed(60, |seed| {
        let (mut world, mut proxy) = world_with_proxy(seed);
        let address = look_up(&mut world, "good.test").0.unwrap();
        let mut client = world.connect(Place::Guest, at(address, 80));
        for _ in 0..2 {
            let sent = request(&mut world, "good.test");
            let expected = [b"PUT http://good.test", &sent[4..]].concat();
            assert!(
                carry(&mut world, &mut *client, &mut *proxy, &sent, expected.len()) == expected
            );
            let reply = b"HTTP/1.1 204 No Content\r\n\r\n";
            assert_eq!(
                carry(&mut world, &mut *proxy, &mut *client, reply, reply.len()),
                reply
            );
        }
        client.abort();
        proxy.abort();
        world.finish();
    });
}
